"""The operator's handle on a workspace: giving halts and lifts."""

import logging
import re
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from treeship_a2a.admin import demerzel as mirror
from treeship_a2a.admin.advice import how_to_end, nothing_to_lift, terms_of
from treeship_a2a.admin.approvals import liftable, obstacle_to
from treeship_a2a.admin.confirmation import BRIEF_WAIT, await_gates
from treeship_a2a.admin.tasks import owner_of
from treeship_a2a.admin.terms import (
    MAX_TEXT_LENGTH,
    checked_text,
    operator_name,
    wanted_halt,
)
from treeship_a2a.core.actors import EVERYONE, parse_target
from treeship_a2a.core.approvals import approvers_now
from treeship_a2a.core.ed25519 import format_public_key
from treeship_a2a.core.halts import Halt, HaltSet, halt_from_record
from treeship_a2a.core.records import HALT, Record
from treeship_a2a.core.state import UNCHAINED, is_unchained
from treeship_a2a.core.text import (
    clip,
    format_expiry,
    format_time,
    without_empty,
)
from treeship_a2a.errors import (
    LedgerBusy,
    NoRight,
    OrderRejected,
    OutcomeUnknown,
    WorkspaceError,
)
from treeship_a2a.files import SETTLING_DELAYS
from treeship_a2a.gate.snapshot import Snapshot, Sources
from treeship_a2a.ledger.creation import ensure_workspace
from treeship_a2a.ledger.writer import Writer
from treeship_a2a.settings import Location, PathArgument, locate, surroundings
from treeship_a2a.sources import demerzel as demerzel_marker

logger = logging.getLogger("treeship_a2a")

_HALT_ID = re.compile("art_[0-9a-f]{32}|sha256:[0-9a-f]+")
#: Seconds that a halt waits for the write lock before it goes round it, and if the last one has
#: only just done so.
_HALT_PATIENCE, _BRIEF_PATIENCE = 1.0, 0.01


class Lifted(NamedTuple):
    actor: str
    #: One signed lift for each halt that ended, oldest halt first.
    lifts: list[Record]
    #: The halts that still stop some of this actor's work.
    still_halted_by: list[Halt]
    #: Where Demerzel's marker went, when lifting `*` archived one.
    archived: Path | None
    #: The halts that this lift approved, and that wait for other keys.
    pending: list[Halt]


class Workspace:
    """A ledger of signed orders, and the key that this process signs with.

    Args:
        path: Its directory; else `$TREESHIP_A2A_HOME`, else `~/.treeship-a2a`.
        key_file: A private key to use instead of the workspace's own.
        passphrase: Of that key; else `$TREESHIP_A2A_PASSPHRASE`.
        create: Whether to create the workspace if there is none, and check it at once.

    Raises WorkspaceError if it is missing, or has lost its key or its ledger.
    """

    def __init__(
        self,
        path: PathArgument | Location | None = None,
        *,
        key_file: PathArgument | None = None,
        passphrase: str | None = None,
        create: bool = True,
    ) -> None:
        self.location = locate(path, key_file)
        self.path = self.location.path
        if create:
            ensure_workspace(self.location, passphrase)
        # These three are for the `admin` package alone.
        self.sources = Sources(self.location, surroundings())
        self.sources.serve("loop")
        self.reader = self.sources.ledger.open()
        self.writer = Writer(self.reader, passphrase)
        self._polling = threading.Lock()
        self._is_locked_until = 0.0
        #: The pinned root public key, which verifies this workspace's receipts and packages.
        self.root_key = format_public_key(self.reader.config.root)
        if create:
            self.reader.require_key()
            self.reader.refresh()

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Workspace({str(self.path)!r})"

    def halt(
        self,
        actor: str,
        reason: str | None = None,
        *,
        expires_at: str | datetime | None = None,
        duration: str | float | timedelta | None = None,
        exempt_agents: Iterable[str] = (),
        scope: str = "global",
        halted_by: str | None = None,
        issue_ref: str | None = None,
        incident_url: str | None = None,
        demerzel: bool = False,
        caller: str | None = None,
        approvals: int = 1,
        replaces: str | None = None,
        timeout: float = BRIEF_WAIT,
    ) -> Halt:
        """Halt an actor URI, a prefix like `agent://acme/*`, `*`, `task://ID` or `context://ID`.

        On PostgreSQL it waits up to `timeout` seconds for the gates to confirm.
        Raises InvalidInput for bad terms, and OrderRejected if the key may not halt or a halt
        of that actor already reaches as far.
        """
        wanted = wanted_halt(
            actor,
            reason,
            expires_at=expires_at,
            duration=duration,
            exempt_agents=exempt_agents,
            scope=scope,
            halted_by=halted_by,
            caller=caller,
            approvals=approvals,
        )
        if obstacle := obstacle_to(self.reader, approvals):
            logger.warning("any one key can lift this halt, as %s", obstacle)
            wanted = wanted._replace(approvals=1)
        if wanted.names_an_id:
            wanted = wanted._replace(caller=owner_of(self.reader, wanted))
        links = {
            "issue_ref": checked_text("issue reference", issue_ref),
            "incident_url": checked_text("incident URL", incident_url),
        }
        if replaces is None:
            return self.give(wanted, links, demerzel=demerzel, timeout=timeout)
        old = self._halt_with_id(replaces)
        liftable(self.reader.book, self.writer.signing_key("lift").id, [old], override=False)
        earlier = self.reader.book.orders.get(old.id)
        links = {name: links[name] or (earlier and earlier.meta.get(name)) for name in links}
        # In this order, so that there is no moment with neither.
        halt = self.give(wanted, links, demerzel=demerzel, may_repeat=True)
        self.lift(old.id, f"replaced by {halt.id}", lifted_by=halted_by, timeout=timeout)
        return halt

    def give(
        self,
        wanted: Halt,
        links: dict[str, str | None],
        *,
        demerzel: bool = False,
        may_repeat: bool = False,
        timeout: float = 0,
    ) -> Halt:
        """Sign terms that have been checked. It is not for users of the library."""
        needs_marker = demerzel and mirror.falls_short_of(self.sources, wanted)
        record = self._sign_halt(wanted, links, repeat_allowed=needs_marker or may_repeat)
        try:
            self.reader.markers.write(record.id)
        except OSError as error:
            if is_unchained(record) and not self.reader.ledger.remote:
                raise WorkspaceError(f"{record.meta[UNCHAINED]}, and no marker: {error}") from None
            logger.warning("the halt stands in the ledger, but has no marker: %s", error)
        if is_unchained(record):
            time.sleep(SETTLING_DELAYS[0] + 0.005)  # after which no gate can have missed the marker
        if needs_marker:
            mirror.write(self.sources, wanted, record.id, links)
        self._await_remote_gates(record, timeout)
        return halt_from_record(record)

    def lift(
        self,
        actor: str,
        reason: str | None = None,
        *,
        lifted_by: str | None = None,
        override: bool = False,
        timeout: float = BRIEF_WAIT,
    ) -> Lifted:
        """End every halt that names exactly `actor`, or the one that has this id.

        Only by its id is one of Treeship's set aside. Of a halt that takes several keys, this is
        one approval, unless it is the root's `override`.

        Raises OrderRejected if there is none, or the key may not lift.
        """
        chosen = self._halt_with_id(actor.strip()) if _HALT_ID.fullmatch(actor.strip()) else None
        target, reason = (
            chosen.actor if chosen else parse_target(actor),
            checked_text("reason", reason),
        )
        meta, book = {"by": operator_name(lifted_by)}, self.reader.book
        with self.writer.appending("lift") as pen:
            now = time.time()
            order = {"schema": HALT, "action": "lift", "issued_at": format_time(now, "seconds")}
            order |= without_empty({"reason": reason})
            named = [chosen] if chosen else self._own_halts().naming(target, now)
            lifts = [
                pen.add(HALT, {**order, "actor": halt.actor, "halt": halt.id}, meta | terms)
                for halt, terms in liftable(book, pen.key.id, named, override=override)
            ]
        pending = [halt for halt in named if halt.approvals > 1 and halt.id not in book.lifts]
        for halt in (halt for halt in named if halt.id in book.lifts):
            self.reader.markers.remove(halt.id)
        is_resumed = target == EVERYONE and not chosen and not pending
        archived = demerzel_marker.archive_marker() if is_resumed else None
        halts = self.snapshot().halts
        remaining = list(dict.fromkeys(pending + halts.covering(target, time.time())))
        if not lifts and not archived:
            standing = len(halts.standing(time.time()))
            raise OrderRejected(nothing_to_lift(target, remaining, standing))
        if lifts:
            self._await_remote_gates(lifts[-1], timeout)
        return Lifted(target, lifts, remaining, archived, pending)

    def halts(self) -> list[Halt]:
        """The halts that stand, from every source, oldest first.

        Raises WorkspaceError when a source cannot be read, since the list might be short.
        """
        snapshot = self.snapshot()
        if snapshot.outage:
            raise WorkspaceError(snapshot.outage)
        return snapshot.halts.standing(time.time())

    def close(self) -> None:
        self.reader.ledger.close()

    def snapshot(self) -> Snapshot:
        """What a gate on this host would know now."""
        with self._polling:
            for source in self.sources.quickest_first():
                self.sources.poll(source)
            return self.sources.snapshot()

    def prepare_to_sign(self, ask_for_passphrase: Callable[[], str] | None) -> None:
        self.reader.require_key()
        key_file = self.writer.key_file
        if ask_for_passphrase and key_file.has_passphrase() and not key_file.passphrase:
            key_file.passphrase = ask_for_passphrase()

    def _halt_with_id(self, halt_id: str) -> Halt:
        for halt in self.snapshot().halts.standing(time.time()):
            if halt.id == halt_id and halt.key_id is None:
                raise OrderRejected(f"no lift ends {halt_id}: {how_to_end(halt)}")
            if halt.id == halt_id:
                return halt
        raise OrderRejected(f"no halt with the id {halt_id} stands: see `halt list`")

    def _own_halts(self) -> HaltSet:
        with self.reader.lock:
            return HaltSet(self.reader.book.unlifted())

    def _sign_halt(
        self, wanted: Halt, links: dict[str, str | None], *, repeat_allowed: bool
    ) -> Record:
        payload = {
            "schema": HALT,
            "action": "halt",
            "actor": wanted.actor,
            "issued_at": wanted.issued_at,
            "reason": wanted.reason,
        }
        meta: dict[str, object] = {
            "scope": wanted.scope,
            "expires_at": format_expiry(wanted.expires_at),
            "exempt": sorted(wanted.exempt),
            "by": wanted.halted_by,
            "caller": wanted.caller,
            **links,
        }
        if wanted.approvals > 1:
            meta |= {"approvals": wanted.approvals, "approvers": approvers_now(self.reader.keyring)}
        terms = without_empty(payload), without_empty(meta)
        patience = _BRIEF_PATIENCE if time.monotonic() < self._is_locked_until else _HALT_PATIENCE
        try:
            with self.writer.appending("halt", patience) as pen:
                if not repeat_allowed:
                    self._refuse_repeat(wanted)
                return pen.add(HALT, *terms)
        except WorkspaceError as error:
            is_reachable = self.reader.ledger.remote and self.reader.follower.tip.seq >= 0
            if not is_reachable and not isinstance(error, LedgerBusy):
                raise
            obstacle = error
        if isinstance(obstacle, LedgerBusy):
            self._is_locked_until = time.monotonic() + _HALT_PATIENCE
        is_unknown = isinstance(obstacle, OutcomeUnknown)
        why = "the commit of a first attempt was not answered" if is_unknown else str(obstacle)
        try:
            with suppress(LedgerBusy):
                self.reader.refresh()
            # Even a repeat, as whoever has the lock may be about to commit a lift.
            return self.writer.post_unchained(*terms, clip(why, MAX_TEXT_LENGTH))
        except (WorkspaceError, NoRight) as error:
            # Unread, the ledger cannot say that a key is enrolled.
            is_sure = isinstance(error, NoRight) and self.reader.follower.tip.seq >= 0
            raise (error if is_sure or isinstance(error, OutcomeUnknown) else obstacle) from None

    def _refuse_repeat(self, wanted: Halt) -> None:
        book = self.reader.book
        for halt in self._own_halts().naming(wanted.actor, time.time()):
            # One that a rollback took from the ledger may be unknown to a replica.
            order = book.orders[halt.id]
            is_known = order.digest not in book.loose or is_unchained(order)
            if is_known and halt.reaches_as_far_as(wanted):
                raise OrderRejected(
                    f"{wanted.actor} is already halted by {halt.id}: {terms_of(halt)}"
                )

    def _await_remote_gates(self, order: Record, timeout: float) -> None:
        if self.reader.ledger.remote and timeout:
            await_gates(self.reader, order, timeout)
