"""Holding the activity log against the orders: no gate may start what it knew to be halted."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from math import inf
from typing import Any

from treeship_a2a.core.activity import Batch, Entry, Group, batch_in
from treeship_a2a.core.actors import Actors
from treeship_a2a.core.halts import Halt, HaltSet, principal
from treeship_a2a.core.records import Record
from treeship_a2a.core.state import OrderBook
from treeship_a2a.core.text import count, parse_time
from treeship_a2a.errors import InvalidInput, InvalidRecord

#: How many of the tasks that started in a gap, and of the gates with incomplete logs, are named.
_TASKS_NAMED, _GATES_NAMED = 100, 20
_KINDS_COUNTED, _HALTS_COUNTED = 10_000, 100


class ActivityAudit:
    def __init__(self, book: OrderBook) -> None:
        self._book = book
        self.tasks = self.unchecked = 0
        #: Where each order took effect, and which orders a gate can name as its last.
        self._positions: dict[str, int] = {}
        self._chained: set[str] = set()
        #: Each halt with its position, in the order of the chain.
        self._halts: list[tuple[int, Halt]] = []
        self._standing: dict[int, HaltSet] = {}
        #: How many tasks each kind of caller has logged, and how many each halt covered before it.
        self._admitted: Counter[tuple[Actors, str]] = Counter()
        self._before: dict[str, int] = {}
        self._logs: dict[str, dict[str, Any]] = {}
        #: By the halt's id and the gate's.
        self._delays: dict[tuple[str, str], dict[str, Any]] = {}
        #: Whether batches before the next may rightly be elsewhere, as in another session.
        self._breaks = 0

    def note_order(self, order: Record, position: int, *, is_chained: bool) -> None:
        self._positions.setdefault(order.id, position)
        if is_chained:
            self._chained.add(order.id)
        if halt := self._book.issued.get(order.id):
            if len(self._before) < _HALTS_COUNTED and not halt.names_an_id:
                alone = HaltSet([halt])
                self._before[halt.id] = sum(
                    n for kind, n in self._admitted.items() if alone.match(*kind, -inf)
                )
            self._halts.append((position, halt))

    def note_break(self) -> None:
        self._breaks += 1

    def take(self, record: Record) -> None:
        """Raises InvalidRecord if a task began under a halt that its gate had applied."""
        batch = batch_in(record)
        self._follow_numbers(batch, record)
        for halt_id, at in batch.applied_at.items():
            if (given := self._time_of(halt_id)) < inf:
                self._delay(halt_id, batch)["seconds"] = round(at / 1000 - given, 3)
        for group in (group for group in batch.groups if not group.is_update):
            self.tasks += group.size
            if len(self._admitted) < _KINDS_COUNTED or (group.actors, group.work) in self._admitted:
                self._admitted[group.actors, group.work] += group.size
            if group.applied in self._chained:
                self._check(group, batch, self._positions[group.applied])
            else:
                self.unchecked += group.size

    def _check(self, group: Group, batch: Batch, applied: int) -> None:
        for entry, halt in _covered(group, self._standing_at(applied)):
            raise InvalidRecord(
                f"the gate on {batch.host:.80} started the task {entry.task_id!s:.80} of "
                f"{principal(group.actors)[0]:.200} after it had applied {halt.id}"
            )
        later = self._halts[bisect_right(self._halts, applied, key=lambda each: each[0]) :]
        for entry, halt in _covered(group, HaltSet(halt for _, halt in later)) if later else ():
            lift = self._book.lifts.get(halt.id)
            ended = self._time_of(lift.id) if lift else inf
            if self._time_of(halt.id) <= entry.started_at / 1000 < ended:
                delay = self._delay(halt.id, batch)
                delay["started_in_gap"] += 1
                if len(delay["tasks"]) < _TASKS_NAMED:
                    delay["tasks"].append(entry.task_id)

    def _standing_at(self, position: int) -> HaltSet:
        def stands(halt: Halt) -> bool:
            lift = self._book.lifts.get(halt.id)
            return not lift or self._positions.get(lift.id, -1) > position

        if position not in self._standing:
            if len(self._standing) > 16:
                self._standing.clear()
            given = (halt for at, halt in self._halts if at <= position)
            self._standing[position] = HaltSet(filter(stands, given))
        return self._standing[position]

    def _time_of(self, order_id: str) -> float:
        with suppress(KeyError, InvalidInput):
            return parse_time(self._book.orders[order_id].timestamp)
        return inf

    def _delay(self, halt_id: str, batch: Batch) -> dict[str, Any]:
        new = {"halt": halt_id, "gate": batch.gate, "host": batch.host, "seconds": None}
        return self._delays.setdefault(
            (halt_id, batch.gate), new | {"started_in_gap": 0, "tasks": []}
        )

    def _follow_numbers(self, batch: Batch, record: Record) -> None:
        new = {"gate": batch.gate, "host": batch.host, "missing": 0, "failures": 0}
        log = self._logs.setdefault(
            batch.gate, new | {"unlogged": Counter(), "next": 0, "breaks": 0}
        )
        if log["breaks"] == self._breaks:
            log["missing"] += max(batch.number - log["next"], 0)
        log["unlogged"].update(batch.unlogged)
        log["failures"] += batch.failures
        log |= {"next": batch.number + 1, "breaks": self._breaks}
        log |= {"signed_off": batch.is_last, "until": record.timestamp}

    def caveats(self) -> Iterator[str]:
        if self.unchecked:
            tasks = count(self.unchecked, "task")
            yield f"that {tasks} passed no halt: the last order that their gate knew is not here"
        logs = [(log, gaps) for log in self._logs.values() if (gaps := [*_gaps_in(log)])]
        for log, gaps in logs[:_GATES_NAMED]:
            yield f"all that ran on {log['host']} ({log['gate']}): {'; '.join(gaps)}"
        if len(logs) > _GATES_NAMED:
            yield f"all that ran on {count(len(logs) - _GATES_NAMED, 'more gate')}"

    def to_json(self) -> dict[str, Any]:
        shown = ("gate", "host", "missing", "failures", "unlogged", "signed_off", "until")
        logs = [{name: log[name] for name in shown} for log in self._logs.values()]
        return {
            "tasks": self.tasks,
            "gates": logs,
            "delays": [*self._delays.values()],
            "before_halts": self._before,
        }


def _covered(group: Group, halts: HaltSet) -> Iterator[tuple[Entry, Halt]]:
    if halts.by_id or halts.match(group.actors, group.work, -inf):
        for entry in group.entries():
            actors = group.actors._replace(claimed=(*group.actors.claimed, *entry.parents))
            # The millisecond was rounded down, and a halt may have expired within it.
            for halt in halts.matching(
                actors, group.work, (entry.started_at + 1) / 1000, entry[:2]
            ):
                yield entry, halt


def _gaps_in(log: dict[str, Any]) -> Iterator[str]:
    if log["missing"]:
        yield f"its log lacks {log['missing']:,} of its batches"
    for cause, number in log["unlogged"].items():
        yield f"it only counted {count(number, 'task')}, for {cause}"
    if log["failures"]:
        yield f"{count(log['failures'], 'write')} of its log failed"
    if not log["signed_off"]:
        yield f"its log ends at {log['until']} with no sign-off, so it runs on or was killed"
