"""Records refusals off the event loop, many to a commit, and counts those it cannot record."""

import asyncio
import logging
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from treeship_a2a.core.actors import Actors
from treeship_a2a.core.receipts import MAX_COMMIT, Refusal
from treeship_a2a.core.state import tells_of_loss
from treeship_a2a.core.text import printable
from treeship_a2a.errors import Halted, NoRight, TreeshipError
from treeship_a2a.gate import budget
from treeship_a2a.gate.activity import ActivityLog
from treeship_a2a.gate.budget import Allowance, Budget, cost_of
from treeship_a2a.ledger.writer import Writer

logger = logging.getLogger("treeship_a2a")

#: Seconds without a commit after which callers are answered without a receipt.
_PATIENCE = 2.0
#: The same once writes are known to fail, so that refusals stay prompt in an outage.
_PATIENCE_WHEN_FAILING = 0.25
_SUMMARY_DELAY = 1.0
_ACTORS_PER_SUMMARY_ROUND = 32

WITHOUT_RECEIPT = "without receipt"
#: This process's refusals by stage, and those without a receipt. Metrics must outlive a gate.
totals: Counter[str] = Counter()


class _Waiter(NamedTuple):
    refusal: Refusal
    answer: asyncio.Future[Halted]
    since: float


class Recorder:
    def __init__(self, writer: Callable[[], Writer], activity: ActivityLog) -> None:
        self._writer, self._activity = writer, activity
        now = time.monotonic()
        #: Why receipts cannot be written, while they cannot.
        self.failure: str | None = None
        #: Set when there is something for `write_due` to write.
        self.wake = activity.wake
        self._lock = threading.Lock()
        self._queue: list[_Waiter] = []
        self._being_written: list[_Waiter] = []
        self._counted: dict[tuple[str, ...], tuple[Refusal, int]] = {}
        self._summary_due = self._last_commit = self._recovery_due = now
        self._budget = Budget(now)
        self._summaries = Allowance(budget.SUMMARIES, now)
        self._flushed: threading.Event | None = None
        self._is_closed = self._signs_off = False

    def record(self, refusal: Refusal) -> asyncio.Future[Halted]:
        """The error to answer with. It has a receipt only once that is synced to the ledger."""
        now = time.monotonic()
        answer: asyncio.Future[Halted] = asyncio.get_running_loop().create_future()
        with self._lock:
            totals[refusal.stage] += 1
            if self._is_closed or not self._budget.spend(refusal, now):
                self._count(refusal)
                answer.set_result(Halted(refusal.verdict.halt.id))
            else:
                self._queue.append(_Waiter(refusal, answer, now))
                if len(self._queue) == 1:  # after this turn, so that its others share the commit
                    answer.get_loop().call_soon(self.wake.set)
        return answer

    def release_overdue(self) -> None:
        """Answer the callers of a writer that is stuck."""
        patience = _PATIENCE_WHEN_FAILING if self.failure else _PATIENCE
        with self._lock:
            waiting = self._being_written + self._queue
            if (
                not waiting
                or time.monotonic() < max(waiting[0].since, self._last_commit) + patience
            ):
                return
            self._being_written = []  # the writer stores or counts those when it gets through
        self._note_failure("the ledger does not answer")
        self._drop_queue(waiting)

    def flush(self, *, signs_off: bool = True) -> None:
        """Sign what is queued or counted now, as a process must before it ends."""
        is_pending = self._queue or self._being_written or self._counted
        if not self._is_closed and (is_pending or (signs_off and self._activity.owes_a_batch())):
            self._signs_off |= signs_off
            flushed = self._flushed = threading.Event()
            self.wake.set()
            flushed.wait(_PATIENCE)

    def write_due(self, *, is_last: bool) -> float:
        """Make one commit, if one is due, and return how long the caller's thread may rest."""
        with self._lock:
            self._is_closed = is_last
            batch, self._queue = self._queue[:MAX_COMMIT], self._queue[MAX_COMMIT:]
            self._being_written, flushed, now = batch, self._flushed, time.monotonic()
            is_due = now >= self._summary_due and self._summaries.has_room(now)
            counted = [*self._counted.values()] if is_due or flushed or is_last else []
            if counted:
                self._counted = {}
        summaries = [refusal._replace(details={"count": number}) for refusal, number in counted]
        has_more = (batch or summaries) and self._write(batch, summaries) and self._queue
        if is_last:
            self._drop_queue([])
        self._activity.write_due(is_last=is_last or bool(flushed and self._signs_off))
        if flushed and not has_more:
            self._signs_off = False
            self._flushed = None
            flushed.set()
        return 0 if self._queue else _SUMMARY_DELAY

    def complete_the_chain(self) -> None:
        """Any write first adds the orders that the chain lacks. This is one with nothing else."""
        if time.monotonic() < self._recovery_due:
            return
        with suppress(TreeshipError):
            try:
                with self._writer().appending(None, patience=0.2) as pen:
                    if pen.orders and tells_of_loss(pen.orders[0]):
                        logger.error(
                            "the ledger lost records, as in a rollback: see %s", pen.rows[0].id
                        )
            except NoRight:
                self._writer().post_lost_halts()
        self._recovery_due = time.monotonic() + 1.0

    def _drop_queue(self, also: list[_Waiter]) -> None:
        with self._lock:
            dropped, self._queue = self._queue, []
            for waiter in dropped:
                self._count(waiter.refusal)
        _answer(also + dropped, [])

    def _count(self, refusal: Refusal, number: int = 0) -> None:
        """Keep a refusal for a summary; or, with `number`, put back a summary not yet written."""
        verdict = refusal.verdict
        key = (verdict.halt.id, refusal.stage, verdict.actor, verdict.trust)
        if key not in self._counted and len(self._counted) >= _ACTORS_PER_SUMMARY_ROUND:
            verdict = verdict._replace(actor=verdict.halt.actor, trust="various", actors=Actors())
            key = (verdict.halt.id, refusal.stage, verdict.actor, verdict.trust)
        if not self._counted:
            self._summary_due = time.monotonic() + _SUMMARY_DELAY
        before = self._counted[key][1] if key in self._counted else 0
        self._counted[key] = Refusal(verdict, refusal.stage, {}), before + (number or 1)
        totals[WITHOUT_RECEIPT] += not number

    def _write(self, batch: list[_Waiter], summaries: list[Refusal]) -> bool:
        signed: list[Halted] = []
        try:
            signed = self._writer().sign_refusals([w.refusal for w in batch] + summaries)
            if self._writer().reader.ledger.is_log_pinned():
                self._summaries.spend(budget.PINNED_COMMIT * (not batch))
                for waiter in batch[:1]:
                    self._budget.spend_on_commit(waiter.refusal)
        except Exception as error:  # whatever went wrong, the callers still get their refusal
            self._note_failure(str(error))
        with self._lock:
            rest = batch[len(signed) :]
            written = max(0, len(signed) - len(batch))
            if signed:
                self._last_commit, self.failure = time.monotonic(), None
            if signed and self._being_written is batch:
                self._queue[:0], batch = rest, batch[: len(signed)]
            else:
                for waiter in rest:
                    self._count(waiter.refusal)
            self._being_written = []
            self._summaries.spend(sum(map(cost_of, summaries[:written])))
            for summary in summaries[written:]:
                self._count(summary, summary.details["count"])
        _answer(batch, signed)
        if logger.isEnabledFor(logging.DEBUG):
            for (refusal, _, _), halted in zip(batch, signed, strict=False):
                logger.debug("refused %r at %s: %s", refusal.verdict.actor, refusal.stage, halted)
        return bool(signed)

    def _note_failure(self, cause: str) -> None:
        if self.failure is None:
            logger.error("refusing without receipts, to be counted later: %s", printable(cause))
        self.failure = cause


def _answer(waiters: list[_Waiter], signed: list[Halted]) -> None:
    """Hand each waiter its receipt, or a refusal without one past the end of `signed`."""
    by_loop = defaultdict(list)
    for index, (refusal, answer, _) in enumerate(waiters):
        halted = signed[index] if index < len(signed) else Halted(refusal.verdict.halt.id)
        by_loop[answer.get_loop()].append((answer, halted))
    for loop, answers in by_loop.items():
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(_resolve, answers)


def _resolve(answers: list[tuple[asyncio.Future[Halted], Halted]]) -> None:
    for answer, halted in answers:
        if not answer.done():
            answer.set_result(halted)
