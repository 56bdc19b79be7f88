"""Telling operators that this gate exists, what it covers and whom it has seen."""

import logging
import os
import socket
import time
from typing import Any

from treeship_a2a.core.actors import MAX_TARGET_LENGTH, Actors, uris_of
from treeship_a2a.core.ed25519 import SigningKey
from treeship_a2a.core.errors import TreeshipError
from treeship_a2a.core.halts import principal
from treeship_a2a.core.presence import HEARTBEAT, encode_report
from treeship_a2a.core.text import clip, printable
from treeship_a2a.core.times import format_time
from treeship_a2a.store.pen import new_id
from treeship_a2a.store.writer import Writer

logger = logging.getLogger("treeship_a2a")

#: Callers kept of each kind of trust, so that claims cannot push out authenticated ones.
CALLERS_KEPT = 50
#: Seconds between reports that only new callers prompt.
_CALLERS_DELAY = 0.5


class Presence:
    def __init__(self) -> None:
        #: The stages at which this gate stops work.
        self.coverage: set[str] = set()
        self.identifies_callers = False
        self.after_fork()

    def after_fork(self) -> None:
        self.id = new_id("gate")
        #: The callers since `take_in_callers` last ran. Those found clear have the version of
        #: the halts at the time, which spares their next request the search.
        self.seen: dict[Actors | str | None, int | None] = {}
        self._callers: dict[str, dict[str, float]] = {}
        self._has_new_caller = self._is_failing = False
        self._reported: dict[str, Any] | None = None
        self._reported_at = 0.0

    def take_in_callers(self) -> None:
        if not self.seen:
            return
        seen, self.seen, now = self.seen, {}, time.time()
        # Built aside, as another thread may be reporting the old one.
        callers = {trust: dict(kept) for trust, kept in self._callers.items()}
        for each in filter(None, list(seen)[-2 * CALLERS_KEPT :]):
            actors = Actors(uris_of(each)) if isinstance(each, str) else each
            self.identifies_callers |= bool(actors.caller)
            claims = ((claim, "claimed") for claim in actors.claimed[:CALLERS_KEPT])
            for actor, trust in (principal(actors), *claims):
                name, kept = clip(actor, MAX_TARGET_LENGTH), callers.setdefault(trust, {})
                self._has_new_caller |= kept.pop(name, None) is None
                kept[name] = now
                if len(kept) > CALLERS_KEPT:
                    del kept[next(iter(kept))]
        self._callers = callers

    def publish(self, writer: Writer, state: dict[str, Any], *, force: bool = False) -> None:
        """Report if `state` has changed or a heartbeat is due."""
        state = {
            **state,
            "coverage": sorted(self.coverage),
            "identity": "authenticated" if self.identifies_callers else "claimed",
        }
        running = state.pop("running")  # changes too often to prompt a report
        due = self._reported_at + (_CALLERS_DELAY if self._has_new_caller else HEARTBEAT)
        if not force and state == self._reported and time.monotonic() < due:
            return
        self._reported, self._reported_at, self._has_new_caller = state, time.monotonic(), False
        key, key_state = _describe_key(writer)
        report = {
            "id": self.id,
            "host": os.environ.get("TREESHIP_A2A_HOST") or socket.gethostname(),
            "pid": os.getpid(),
            "running": running,
            "callers": [
                {"actor": actor, "trust": trust, "last_seen": format_time(at, "seconds")}
                for trust, kept in self._callers.items()
                for actor, at in kept.items()
            ],
            **state,
            **key_state,
        }
        try:
            writer.chain.ledger.report_gate(self.id, encode_report(report, key))
        except TreeshipError as error:
            if not self._is_failing:
                logger.warning("`status` and `halt` cannot see this gate: %s", printable(error))
            self._is_failing = True
        else:
            self._is_failing = False


def _describe_key(writer: Writer) -> tuple[SigningKey | None, dict[str, Any]]:
    try:
        key, enrolled = writer.own_key()
    except TreeshipError as error:
        return None, {"key_id": None, "can_lift": False, "receipts_failing": str(error)}
    state: dict[str, Any] = {"key_id": key.id, "can_lift": writer.workspace_can_lift(enrolled)}
    try:
        writer.signing_key("refuse")
    except TreeshipError as error:
        state["receipts_failing"] = str(error)
    return key, state
