"""One process's activity log. A request only adds a line, and a thread signs them in batches."""

import logging
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from threading import Event
from time import monotonic
from typing import Any

from treeship_a2a.core.activity import Batch, Group, encode_entries
from treeship_a2a.core.actors import (
    MAX_RECORDED_LENGTH,
    Actors,
    short_id,
    split_claims,
)
from treeship_a2a.core.halts import principal
from treeship_a2a.core.text import clip, printable
from treeship_a2a.gate import budget
from treeship_a2a.gate.budget import Allowance
from treeship_a2a.ledger.writer import Writer

logger = logging.getLogger("treeship_a2a")

#: A task's actors and kind of work, and the last order that its gate had applied.
Admission = tuple[Actors, str, str | None]
#: Its id, its context's id, its start, and once it has ended, when and how.
Line = list[Any]

#: Seconds between batches, and between those that only count.
INTERVAL, _COUNTS_INTERVAL = 2.0, 60.0
#: How many lines, and how many bytes of batches, wait for a ledger that cannot be written.
_LINES_KEPT, _BYTES_KEPT = 100_000, 16 << 20
#: Gates read the ledger's last row at each poll, so none may be large.
_GROUP_LINES, _BATCH_BYTES = 500, 100_000
_BATCHES_PER_COMMIT = 10
_NO_BUDGET, _NO_ROOM = "lack of budget", "lack of room while it could not write"


class ActivityLog:
    def __init__(self, gate: str, host: str, writer: Callable[[], Writer]) -> None:
        self._gate, self._host, self._writer = gate, host, writer
        #: Why it cannot be written, while it cannot.
        self.failure: str | None = None
        #: Set when there is something for the writing thread to do.
        self.wake = Event()
        self._new: deque[tuple[Admission, Line]] = deque()
        #: Tasks whose start has been told, and whose end has not.
        self._open: list[tuple[Admission, Line]] = []
        self._unwritten: deque[Group] = deque()
        self._applied_at: dict[str, int] = {}
        self._unlogged: Counter[str] = Counter()
        self._overflow = self._overflow_told = self._failures = self._number = 0
        self._is_in_use = self._has_signed_off = False
        self._due = self._counts_due = now = monotonic()
        sizes = {True: budget.ACTIVITY, False: budget.ANONYMOUS_ACTIVITY}
        self._allowances = {is_known: Allowance(size, now) for is_known, size in sizes.items()}
        #: How many tasks each caller started in each interval of the last minute.
        self._starts: deque[tuple[float, Counter[tuple[str, str]]]] = deque(maxlen=64)

    def add(self, admission: Admission, line: Line) -> None:
        if len(self._new) < _LINES_KEPT:
            self._new.append((admission, line))
        else:
            self._overflow += 1
        # At once, so that a process that is killed has a log to lack an end.
        if not self._is_in_use:
            self._is_in_use = True
            self.wake.set()

    def note_applied(self, halt_ids: Iterable[str], at: float) -> None:
        if self._is_in_use and len(self._applied_at) < _GROUP_LINES:
            self._applied_at = dict.fromkeys(halt_ids, int(at * 1000)) | self._applied_at

    def owes_a_batch(self) -> bool:
        return self._is_in_use and bool(self._new or self._open or not self._has_signed_off)

    def starts_in_last_minute(self) -> Counter[tuple[str, str]]:
        starts = Counter(principal(admission[0]) for admission, _ in self._new.copy())
        for at, counts in self._starts.copy():
            starts.update(counts if at > monotonic() - 60 else ())
        return starts

    def write_due(self, *, is_last: bool) -> None:
        """`is_last` signs off. Should the process work on, so does its log."""
        if not self._is_in_use or (monotonic() < self._due and not is_last):
            return
        self._due = monotonic() + INTERVAL
        self._gather()
        is_last = is_last and self.owes_a_batch()
        has_counts = self._unlogged and monotonic() >= self._counts_due
        is_due = bool(self._applied_at or has_counts or is_last)
        while (is_due or self._unwritten) and self._write(is_last=is_last):
            is_due = False

    def _gather(self) -> None:
        new = [self._new.popleft() for _ in range(len(self._new))]
        overflow, earlier, self._open = self._overflow, self._open, []
        self._unlogged += Counter({_NO_ROOM: overflow - self._overflow_told})
        self._overflow_told = overflow
        alike: dict[tuple[Admission, bool], list[tuple[Line, Line]]] = defaultdict(list)
        for is_update, lines in ((False, new), (True, earlier)):
            for admission, line in lines:
                told = line.copy()  # its task may end meanwhile
                if is_update and not told[-1]:
                    self._open.append((admission, line))
                else:
                    alike[admission, is_update].append((told, line))
        self._has_signed_off &= not alike
        starts: Counter[tuple[str, str]] = Counter()
        room = _BYTES_KEPT - sum(map(_size_of, self._unwritten))
        for (admission, is_update), pairs in alike.items():
            starts[principal(admission[0])] += len(pairs) * (not is_update)
            for at in range(0, len(pairs), _GROUP_LINES):
                room -= self._keep(
                    admission, pairs[at : at + _GROUP_LINES], room, is_update=is_update
                )
        self._starts.append((monotonic(), Counter(dict(starts.most_common(100)))))

    def _keep(
        self, admission: Admission, pairs: list[tuple[Line, Line]], room: int, *, is_update: bool
    ) -> int:
        """Queue a group if there is budget and `room` for it, and return its size."""
        allowance = self._allowances[bool(admission[0].caller)]
        # An end is always told, or its task would seem to run for ever.
        if not is_update and (room <= 0 or not allowance.has_room(monotonic())):
            self._unlogged[_NO_ROOM if room <= 0 else _NO_BUDGET] += len(pairs)
            return 0
        groups = [*_groups(admission, [told for told, _ in pairs], is_update=is_update)]
        size = sum(map(_size_of, groups))
        allowance.spend(size + budget.RECEIPT * (not self._unwritten))  # for the batch itself
        self._unwritten += groups
        self._open += [(admission, line) for told, line in pairs if not told[-1]]
        return size

    def _write(self, *, is_last: bool) -> bool:
        parts: list[list[Group]] = [[]]
        size = 0
        for group in self._unwritten:
            if size >= _BATCH_BYTES:
                if len(parts) == _BATCHES_PER_COMMIT:
                    break
                size, parts = 0, [*parts, []]
            parts[-1].append(group)
            size += _size_of(group)
        taken, applied_at = sum(map(len, parts)), self._applied_at
        is_last = is_last and taken == len(self._unwritten)
        blank = Batch(self._gate, self._host, 0, False, [], {}, {}, 0)
        batches = [
            blank._replace(number=n, groups=part) for n, part in enumerate(parts, self._number)
        ]
        batches[-1] = batches[-1]._replace(
            is_last=is_last,
            applied_at=applied_at,
            unlogged={**self._unlogged},
            failures=self._failures,
        )
        try:
            writer = self._writer()
            if not self._number and not writer.reader.ledger.remote:
                writer.reader.ledger.upgrade()
            writer.sign_activity([batch.payload() for batch in batches])
        except Exception as error:  # whatever went wrong, tasks go on
            if self.failure is None:
                logger.error("the activity log cannot be written for now: %s", printable(error))
            self.failure, self._failures = str(error), self._failures + 1
            return False
        for _ in range(taken):
            self._unwritten.popleft()
        self._applied_at = {k: v for k, v in self._applied_at.items() if k not in applied_at}
        self.failure, self._failures, self._unlogged = None, 0, Counter()
        self._number, self._has_signed_off = self._number + len(batches), is_last
        self._counts_due = monotonic() + _COUNTS_INTERVAL
        return True


def _groups(admission: Admission, lines: list[Line], *, is_update: bool) -> Iterator[Group]:
    actors, keys = split_claims(admission[0])
    actors = Actors(*(tuple(clip(name, MAX_RECORDED_LENGTH) for name in each) for each in actors))
    parents = [clip(key, MAX_RECORDED_LENGTH) for key in keys]
    step = max(_BATCH_BYTES // (sum(map(len, parents)) + 200), 1)
    for at in range(0, len(lines), step):
        rows = [
            (
                task and short_id(task),
                context and short_id(context),
                parents,
                int(began * 1000),
                ended and int(ended * 1000),
                outcome,
            )
            for task, context, began, ended, outcome in lines[at : at + step]
        ]
        yield Group(actors, *admission[1:], is_update, len(rows), encode_entries(rows))


def _size_of(group: Group) -> int:
    return len(group.tasks) + len("".join(chain(*group.actors)).encode()) + 80
