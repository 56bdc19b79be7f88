"""The loop: read the ledger and the gates' reports, trip halts, and queue what is to be told."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from math import inf
from threading import Event as Flag
from threading import Thread

from treeship_a2a.admin.activity import verified_batch
from treeship_a2a.admin.fleet import Report, read_gates
from treeship_a2a.admin.tasks import running_under
from treeship_a2a.admin.terms import wanted_halt
from treeship_a2a.admin.workspace import Workspace
from treeship_a2a.core.halts import Halt, HaltSet
from treeship_a2a.core.records import ACTIVITY, HALT, Record
from treeship_a2a.core.state import is_lift
from treeship_a2a.core.text import format_time, parse_time
from treeship_a2a.errors import InvalidInput, InvalidRecord, TreeshipError, WorkspaceError
from treeship_a2a.ledger.base import Row, Search
from treeship_a2a.watch import events
from treeship_a2a.watch.events import Event, event, quoted
from treeship_a2a.watch.outbox import Outbox
from treeship_a2a.watch.receivers import Receiver
from treeship_a2a.watch.rules import AGE, STARTED, Rule
from treeship_a2a.watch.tripwire import Trip, Tripwire

_TICK = 0.25
#: Seconds of the log read at the start, to find the tasks that still run.
_LOOK_BACK = 86_400
#: Seconds for which the ledger may be unreadable, or a gate silent, before that counts.
_BLIP, _GONE_AFTER = 5.0, 30.0
#: An age is known only as of a gate's last batch, so a replay waits this long for an end.
_LOG_DELAY = 3.0


class Rules:
    """The rules, fed from one workspace's activity log."""

    def __init__(self, workspace: Workspace, rules: list[Rule]) -> None:
        self._reader, self._wires = workspace.reader, [*map(Tripwire, rules)]

    def take_order(self, order: Record) -> None:
        """After a lift, its actor is counted afresh."""
        book = self._reader.book
        if halt := book.issued.get(order.id):
            for wire in self._wires:
                wire.note_halt(halt)
        if is_lift(order) and book.lifts.get(order.lifted_halt) is order:
            with suppress(InvalidInput):
                for wire in self._wires:
                    wire.count_afresh(str(order.payload.get("actor")), parse_time(order.timestamp))

    def take_row(self, row: Row) -> None:
        if batch := verified_batch(self._reader, row):
            with suppress(InvalidRecord):
                for wire in self._wires:
                    wire.take(batch)

    def keep_only_gates(self, living: set[str]) -> None:
        for wire in self._wires:
            for gate in wire.gates() - living:
                wire.forget_gate(gate)

    def trips(self, now: float) -> list[Trip]:
        return [trip for wire in self._wires for trip in wire.trips(now)]


class Watcher:
    def __init__(
        self, workspace: Workspace, rules: list[Rule], outbox: Outbox, show: Callable[[Event], None]
    ) -> None:
        self._workspace, self._outbox, self._show = workspace, outbox, show
        self._rules = Rules(workspace, rules) if rules else None
        reach = max(
            (rule.window if rule.measure == STARTED else _LOOK_BACK for rule in rules), default=0
        )
        self._search = Search(kinds=[ACTIVITY], since=format_time(time.time() - reach - 60))
        self._orders_taken: set[str] = set()
        self._version = -1
        self._expiring = HaltSet()
        #: Trips whose halt could not be given yet.
        self._trips: list[Trip] = []
        self._read_at, self._asked_at = time.monotonic(), -inf
        self._running: Report = {}
        if outbox.is_new:
            workspace.reader.refresh()
            outbox.pass_over(self._new_orders_and_expiries())

    def run(self, receivers: list[Receiver], stopping: Flag) -> None:
        for receiver in receivers:  # a thread each, so that a dead one holds up no other
            Thread(target=receiver.deliver_from, args=(self._outbox, stopping), daemon=True).start()
        while not stopping.is_set():
            began = time.monotonic()
            self._look()
            stopping.wait(min(max(_TICK, time.monotonic() - began), 1))

    def _look(self) -> None:
        self._workspace.snapshot()
        self._tell([*self._new_orders_and_expiries()])
        lasting: list[Event] = []
        try:
            for condition in events.conditions(self._workspace):
                lasting.append(condition)
            self._outbox.forget_conditions_but({each["id"] for each in lasting})
            self._apply_rules()
            self._read_at = time.monotonic()
        except WorkspaceError as error:
            if time.monotonic() > self._read_at + _BLIP:
                lasting.append(
                    event("outage", "", f"The watch cannot read the halts: {quoted(error)}")
                )
        self._tell(lasting, are_conditions=True)

    def _tell(self, found: list[Event], *, are_conditions: bool = False) -> None:
        with self._outbox.adding(found, are_conditions=are_conditions) as new:
            for each in new:
                self._show(each)

    def _new_orders_and_expiries(self) -> Iterator[Event]:
        reader, now = self._workspace.reader, time.time()
        if reader.book.version != self._version:
            self._version = reader.book.version
            for order in [
                each for each in reader.book.orders.values() if each.id not in self._orders_taken
            ]:
                self._orders_taken.add(order.id)
                if self._rules:
                    self._rules.take_order(order)
                if told := events.of_order(reader, order):
                    yield told
            self._expiring = HaltSet(halt for halt in reader.book.unlifted() if halt.expires_at)
        if expired := [halt for halt in self._expiring.all if halt.has_expired(now)]:
            self._expiring = HaltSet(self._expiring.standing(now))
            yield from map(events.of_expiry, expired)

    def _apply_rules(self) -> None:
        if self._rules is None:
            return
        reader = self._workspace.reader
        tip = reader.follower.tip.seq
        # After a rollback, new records take the places of those that were lost.
        self._search = self._search._replace(after_seq=min(self._search.after_seq, tip))
        for row in reader.ledger.rows(self._search._replace(before_seq=tip + 1)):
            self._rules.take_row(row)
            self._search = self._search._replace(after_seq=row.seq)
        self._search = self._search._replace(after_seq=tip)
        live, vanished = read_gates(reader)
        self._rules.keep_only_gates(
            {g["id"] for g in live + vanished if not g["dead"] and g["age"] < _GONE_AFTER}
        )
        self._trips += self._rules.trips(time.time())
        while self._trips:
            self._tell([*self._act_on(self._trips[0])])
            del self._trips[0]

    def _act_on(self, trip: Trip) -> Iterator[Event]:
        """Raises WorkspaceError if its halt is to be tried again."""
        told, rule = describe(trip), trip.rule
        if self._outbox.has_seen(told) or (rule.measure == AGE and self._has_ended(trip)):
            return
        if rule.halts_for and trip.target:
            reason = f"rule {rule.name}: {trip.actor:.300} {trip.figures}"
            wanted = wanted_halt(
                trip.target, reason, duration=rule.halts_for, halted_by=rule.signature
            )
            standing = self._workspace.sources.snapshot().halts.naming(wanted.actor, time.time())
            try:
                # Another watch with the same rules may have been first.
                if not any(
                    halt.reaches_as_far_as(wanted) or halt.halted_by == rule.signature
                    for halt in standing
                ):
                    told["halt"] = self._workspace.give(wanted, {}).id
                told["text"] += ". It is halted"
            except WorkspaceError:
                raise
            except TreeshipError as error:
                told["text"] += f". It could NOT be halted: {quoted(error)}"
        yield told

    def _has_ended(self, trip: Trip) -> bool:
        """The log tells of an end only some seconds later, so ask the gates."""
        if time.monotonic() > self._asked_at + 1:
            self._running = running_under(self._workspace.reader, Halt("", "*"))
            self._asked_at = time.monotonic()
        is_whole = not self._running["cut"] and not self._running["not_known"]
        return is_whole and all(row["task_id"] != trip.cause[2] for row in self._running["tasks"])


def describe(trip: Trip, timestamp: str | None = None) -> Event:
    rule = trip.rule
    text = f"Rule {quoted(rule.name)}: {quoted(trip.actor)} {trip.figures}"
    if rule.halts_for and not trip.target:
        text += ". It is not halted, as that name is only claimed, or would mean others too"
    data = {"rule": rule.name, "actor": trip.actor, "task_id": trip.cause[2], "halt": None}
    return event("trip", repr((rule.name, trip.actor, trip.cause)), text, timestamp, **data)


def replay(workspace: Workspace, rules: list[Rule], since: str | None) -> Iterator[Event]:
    """What the rules would have done. It gives no order."""
    reader, fed = workspace.reader, Rules(workspace, rules)
    reader.refresh()
    living = {gate["id"] for gate in read_gates(reader)[0]}
    log = reader.ledger.rows(Search(kinds=[ACTIVITY], since=since))
    last_heard = {batch.gate: row.seq for row in log if (batch := verified_batch(reader, row))}
    ending = {seq: gate for gate, seq in last_heard.items() if gate not in living}
    living.update(last_heard)
    for row in reader.ledger.rows(Search(kinds=[ACTIVITY, HALT], since=since)):
        now = parse_time(row.time) - _LOG_DELAY
        trips = fed.trips(now)  # those that grew too old before this row told of their end
        if order := reader.book.orders.get(row.id):
            fed.take_order(order)
        else:
            fed.take_row(row)
        yield from (_as_replayed(trip, row.time) for trip in trips + fed.trips(now))
        if row.seq in ending:  # a gate that was killed never tells of its tasks' end
            living.remove(ending[row.seq])
            fed.keep_only_gates(living)
    yield from (_as_replayed(trip, None) for trip in fed.trips(time.time() - _LOG_DELAY))


def _as_replayed(trip: Trip, timestamp: str | None) -> Event:
    told, target = describe(trip, timestamp), trip.target if trip.rule.halts_for else None
    ending = (
        f". It would have halted {quoted(target)} for {trip.rule.halts_for:g} s" if target else ""
    )
    return told | {"text": told["text"] + ending, "would_halt": target}
