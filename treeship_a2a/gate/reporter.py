"""Telling operators and logs that this process has a gate, what it covers and whom it has seen."""

import json
import logging
import os
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf
from typing import Any
from weakref import WeakValueDictionary

from treeship_a2a.containment.processes import family_of
from treeship_a2a.core.actors import MAX_ID_LENGTH, Actors, acted_for
from treeship_a2a.core.ed25519 import SigningKey
from treeship_a2a.core.halts import principal
from treeship_a2a.core.receipts import GUARD_STAGES
from treeship_a2a.core.reports import (
    GONE_AFTER,
    HEARTBEAT,
    PRESUMED_WORKING_FOR,
    UNDERSTOOD,
    encode_report,
)
from treeship_a2a.core.text import clip, format_time, printable
from treeship_a2a.errors import TreeshipError
from treeship_a2a.gate.budget import REPORTS, Allowance
from treeship_a2a.gate.tasks import Unguarded
from treeship_a2a.ledger.writer import Writer, new_id
from treeship_a2a.settings import process_space

logger = logging.getLogger("treeship_a2a")

#: A number for each caller, which is its actor and how that is known.
Tally = Counter[tuple[str, str]]
#: Callers kept of each kind of trust, so that claims cannot push out authenticated ones.
CALLERS_KEPT = 50
#: For how many seconds, and the room for their names in a report.
_CALLERS_KEPT_FOR, _CALLER_BYTES = 3600, 4096
_POINTS_REPORTED = 100
_UNGUARDED_CALLERS = 1000
#: Seconds that an open request may take to reach a guard before it counts against coverage.
_TIME_TO_GUARD = 0.5
#: Seconds between reports that only new callers prompt.
_CALLERS_DELAY = 0.5
#: Seconds that a process has to exit after signing off. If it is still there, it reports again.
_TIME_TO_EXIT = 0.5
#: The same for one that still had work, and so goes on reporting.
_TIME_TO_LEAVE = 5.0


@dataclass(eq=False)
class Point:
    """One enforcement point, as its process reports it."""

    agent: str | None
    work: str
    strict: bool
    stages: set[str]
    identifies_callers: bool = False
    #: Whether it learns of callers only from the SDK, which is too late to exempt them.
    names_late: bool = False
    #: Who has asked since the reporter last took them in.
    seen: deque[Actors] = field(default_factory=lambda: deque(maxlen=512))
    #: How many requests started work that reached no guard, and for each open one a test,
    #: with the time at which it came.
    unguarded: int = 0
    open_requests: dict[Callable[[], Unguarded | None], float] = field(default_factory=dict)
    #: For each caller, the last such work that may go on, and when it was answered.
    left_going: dict[Actors | None, tuple[Unguarded, float]] = field(default_factory=dict)

    def note_unguarded(self, left_going: Unguarded | None) -> None:
        self.unguarded += 1
        if left_going:
            if len(self.left_going) >= _UNGUARDED_CALLERS:
                left_going = left_going._replace(actors=None)
            self.left_going[left_going.actors] = left_going, time.monotonic()

    def unguarded_work(self) -> list[Unguarded]:
        since = time.monotonic() - PRESUMED_WORKING_FOR
        earlier = [work for work, at in self.left_going.copy().values() if at > since]
        return earlier + [work for test in self.open_requests.copy() if (work := test())]

    def describe(self) -> dict[str, Any]:
        since, requests = time.monotonic() - _TIME_TO_GUARD, self.open_requests.copy()
        unguarded = self.unguarded + sum(
            bool(test()) for test in requests if requests[test] < since
        )
        return {
            "agent": self.agent,
            "work": self.work,
            "strict": self.strict,
            "coverage": sorted(self.stages - GUARD_STAGES if unguarded else self.stages),
            "identity": "authenticated" if self.identifies_callers else "claimed",
            "names_late": self.names_late,
            "unguarded": min(unguarded, 1),
        }


class Reporter:
    def __init__(self, host: str, writer: Callable[[], Writer]) -> None:
        #: Not a WeakSet, which cannot be listed while another thread adds to it.
        self.points: WeakValueDictionary[int, Point] = WeakValueDictionary()
        self.id, self._host, self._writer = new_id("gate"), host, writer
        #: When each was last seen, by its trust and its actor.
        self._callers: dict[str, dict[str, float]] = {}
        self._outage: str | None = None
        self._has_new_caller = self._is_failing = self._has_told_unchecked = False
        self._reported: dict[str, Any] | None = None
        self._reported_at = self._away_until = self._leaving_until = 0.0
        self._signed_off = threading.Event()
        #: From when operators take this process to have exited, unless it reports again.
        self.presumed_gone_at = inf
        self._written, self._key_state = b"", dict[str, Any]()
        self._allowance = Allowance(REPORTS, time.monotonic())

    def enlist(self, point: Point) -> None:
        self.points[id(point)] = point
        self._away_until = self._leaving_until = 0.0
        self.presumed_gone_at = inf

    def listed_points(self) -> list[Point]:
        return [point for reference in self.points.valuerefs() if (point := reference())]

    def note_outage(self, outage: str | None) -> None:
        if outage and not self._outage and any(point.strict for point in self.listed_points()):
            logger.error("refusing work, as the halt check cannot run: %s", printable(outage))
        elif self._outage and not outage:
            logger.warning("the halt check runs again")
            self._has_told_unchecked = False
        self._outage = outage

    def note_unchecked(self, cause: str) -> None:
        if not self._has_told_unchecked:
            self._has_told_unchecked = True
            sys.stderr.write(
                f"treeship-a2a: admitting work unchecked, as strict is off: {printable(cause)}\n"
            )

    def take_in_callers(self) -> None:
        for point in self.listed_points():
            if point.seen:
                seen = [point.seen.popleft() for _ in range(len(point.seen))]
                latest = list(dict.fromkeys(seen))[-2 * CALLERS_KEPT :]
                point.identifies_callers |= any(actors.caller for actors in latest)
                self._remember(latest)

    def _remember(self, latest: list[Actors]) -> None:
        # Built aside, as another thread may be reporting the old one.
        callers, now = {trust: dict(kept) for trust, kept in self._callers.items()}, time.time()
        for actors in latest:
            claims = ((claim, "claimed") for claim in acted_for(actors)[:CALLERS_KEPT])
            for actor, trust in (principal(actors), *claims):
                name, kept = clip(actor, MAX_ID_LENGTH), callers.setdefault(trust, {})
                self._has_new_caller |= kept.pop(name, None) is None
                kept[name] = now
                if len(kept) > CALLERS_KEPT:
                    del kept[next(iter(kept))]
        self._callers = callers

    def ask_to_sign_off(self) -> threading.Event:
        """The event is set once the next `publish` has withdrawn the report, or said `leaving`."""
        self._signed_off, self._away_until = threading.Event(), time.monotonic() + 2 * _TIME_TO_EXIT
        self._leaving_until = time.monotonic() + _TIME_TO_LEAVE
        return self._signed_off

    def sign_off(self) -> None:
        if self._reported is not None:
            self._reported, self.presumed_gone_at = None, inf
            with suppress(TreeshipError):
                self._writer().reader.ledger.remove_gate(self.id)
            self._away_until = min(self._away_until, time.monotonic() + _TIME_TO_EXIT)
        self._signed_off.set()

    def publish(
        self, running: Tally, starts: Callable[[], Tally], *, has_work: bool, **state: Any
    ) -> None:
        """Report if `state` has changed or a heartbeat is due. `running` changes too often."""
        if time.monotonic() < self._away_until and not has_work:
            self.sign_off()
            return
        # With work in hand it cannot sign off, but says that its silence will mean its exit.
        signed_off, is_leaving = self._signed_off, time.monotonic() < self._leaving_until
        state |= {"outage": self._outage, "leaving": is_leaving, **_summed_up(self.listed_points())}
        rest = 0 if is_leaving else _CALLERS_DELAY if self._has_new_caller else HEARTBEAT
        due = self._reported_at + rest
        if state == self._reported and time.monotonic() < due:
            return
        is_news = state != self._reported
        self._reported, self._reported_at, self._has_new_caller = state, time.monotonic(), False
        key, key_state = describe_key(self._writer())
        report = {
            "id": self.id,
            "host": self._host,
            "pid": os.getpid(),
            "process_space": process_space(),
            "family": family_of(os.getpid()),
            "understands": UNDERSTOOD,
            "running": running.total(),
            "callers": [*self._busiest_callers(running, starts())],
            **state,
            **key_state,
        }
        try:
            self._write(encode_report(report, key), is_news=is_news or key_state != self._key_state)
            self._key_state = key_state
            self.presumed_gone_at = self._reported_at + GONE_AFTER if is_leaving else inf
        except TreeshipError as error:
            if not self._is_failing:
                logger.warning("`status` and `halt` cannot see this gate: %s", printable(error))
            self._is_failing = True
        else:
            self._is_failing = False
        if is_leaving:
            signed_off.set()

    def _write(self, report: bytes, *, is_news: bool) -> None:
        """What only callers have changed is written within a budget. Past it, the last stands."""
        ledger = self._writer().reader.ledger
        is_due = report != self._written and self._allowance.has_room(time.monotonic())
        if is_news or is_due or self._is_failing or not ledger.touch_gate(self.id):
            ledger.report_gate(self.id, report)
            self._written = report
            self._allowance.spend(0 if is_news else len(report))

    def _busiest_callers(self, running: Tally, starts: Tally) -> Iterator[dict[str, Any]]:
        now, room, listed = time.time(), Counter[str](), Counter[str]()
        seen = dict.fromkeys((*running, *starts), now)
        for trust, kept in self._callers.items():
            seen |= {
                (actor, trust): at for actor, at in kept.items() if at > now - _CALLERS_KEPT_FOR
            }
        for caller in sorted(seen, key=lambda each: (-running[each], -starts[each], -seen[each])):
            actor, trust = clip(caller[0], MAX_ID_LENGTH), caller[1]
            room[trust] += len(json.dumps(actor))
            listed[trust] += 1
            if room[trust] <= _CALLER_BYTES and listed[trust] <= CALLERS_KEPT:
                last_seen = format_time(seen[caller], "seconds")
                counts = {"running": running[caller], "last_minute": starts[caller]}
                yield {"actor": actor, "trust": trust, "last_seen": last_seen, **counts}


def _summed_up(points: list[Point]) -> dict[str, Any]:
    """The distinct points, those that admit requests first, and the process as a whole."""
    distinct = {repr(each): each for each in map(Point.describe, points)}.values()
    listed = sorted(distinct, key=lambda each: ("admission" not in each["coverage"], repr(each)))
    first = listed[0] if listed else Point(None, "task", True, set()).describe()
    coverage = {stage for each in listed for stage in each["coverage"]}
    is_partial = any(each["unguarded"] for each in listed)
    return {
        "agent": first["agent"],
        "work": first["work"],
        "identity": first["identity"],
        "strict": all(each["strict"] for each in listed),
        "coverage": sorted(coverage - GUARD_STAGES if is_partial else coverage),
        "points": listed[:_POINTS_REPORTED],
    }


def describe_key(writer: Writer) -> tuple[SigningKey | None, dict[str, Any]]:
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
