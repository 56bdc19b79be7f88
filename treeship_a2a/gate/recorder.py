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
from treeship_a2a.core.text import printable
from treeship_a2a.errors import Halted
from treeship_a2a.gate.budget import SUMMARIES, Allowance, Budget
from treeship_a2a.ledger.writer import Writer

logger = logging.getLogger("treeship_a2a")

#: Seconds without a commit after which callers are answered without a receipt.
_PATIENCE = 2.0
#: The same once writes are known to fail, so that refusals stay prompt in an outage.
_PATIENCE_WHEN_FAILING = 0.25
_LONGEST_TURN = 0.05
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
    def __init__(self, writer: Callable[[], Writer]) -> None:
        self._writer = writer
        now = time.monotonic()
        #: Why receipts cannot be written, while they cannot.
        self.failure: str | None = None
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._queue: list[_Waiter] = []
        #: False while an event loop is still adding to the queue in its current turn.
        self._queue_is_ready = False
        self._being_written: list[_Waiter] = []
        self._counted: dict[tuple[str, ...], tuple[Refusal, int]] = {}
        self._summary_due = self._last_commit = now
        self._budget = Budget(now)
        self._summaries = Allowance(SUMMARIES, now)
        self._thread: threading.Thread | None = None
        self._closing = False

    def record(self, refusal: Refusal) -> asyncio.Future[Halted]:
        """The error to answer with. It has a receipt only once that is synced to the ledger."""
        now = time.monotonic()
        answer: asyncio.Future[Halted] = asyncio.get_running_loop().create_future()
        with self._lock:
            totals[refusal.stage] += 1
            if not self._budget.spend(refusal.verdict, now):
                self._count(refusal)
                answer.set_result(Halted(refusal.verdict.halt.id))
                return answer
            self._queue.append(_Waiter(refusal, answer, now))
            if len(self._queue) == 1:
                # After this turn of the loop, so that its other refusals share the commit.
                self._queue_is_ready = False
                answer.get_loop().call_soon(self._wake)
        return answer

    def release_overdue(self) -> None:
        """Answer the callers of a writer that is stuck. The monitor calls this each tick."""
        if not self._queue and not self._being_written:
            return
        patience = _PATIENCE_WHEN_FAILING if self.failure else _PATIENCE
        with self._lock:
            waiting = self._being_written + self._queue
            waited = time.monotonic() - max(waiting[0].since, self._last_commit) if waiting else 0
            if waited < patience:
                if waited > _LONGEST_TURN:  # the loop that was to wake the writer is held up
                    self._start_or_notify()
                return
            # The writer will store or count its own batch when it gets through.
            for waiter in self._queue:
                self._count(waiter.refusal)
            self._being_written, self._queue = [], []
        self._note_failure("the ledger does not answer")
        _answer(waiting, [])

    def flush(self, timeout: float = _PATIENCE) -> None:
        """Sign what is queued or counted now, as a process must before it ends."""
        with self._lock:
            self._closing, thread = True, self._thread
            self._changed.notify()
        if thread:
            thread.join(timeout)
        self._closing = False

    def _wake(self) -> None:
        with self._lock:
            self._queue_is_ready = True
            self._start_or_notify()

    def _start_or_notify(self) -> None:
        if self._thread:
            self._changed.notify()
        else:
            thread = threading.Thread(target=self._run, name="treeship-recorder", daemon=True)
            thread.start()
            self._thread = thread

    def _count(self, refusal: Refusal, number: int = 0) -> None:
        """Keep a refusal for a summary; or, with `number`, put back a summary not yet written."""
        verdict = refusal.verdict
        key = (verdict.halt.id, refusal.stage, verdict.actor, verdict.trust)
        if key not in self._counted and len(self._counted) >= _ACTORS_PER_SUMMARY_ROUND:
            verdict = verdict._replace(actor=verdict.halt.actor, trust="various", actors=Actors())
            key = (verdict.halt.id, refusal.stage, verdict.actor, verdict.trust)
        if not self._counted:
            self._summary_due = time.monotonic() + _SUMMARY_DELAY
            self._start_or_notify()
        before = self._counted[key][1] if key in self._counted else 0
        self._counted[key] = Refusal(verdict, refusal.stage, {}), before + (number or 1)
        totals[WITHOUT_RECEIPT] += not number

    def _run(self) -> None:
        while True:
            with self._lock:
                if not (self._queue and self._queue_is_ready) and not self._closing:
                    self._changed.wait(_SUMMARY_DELAY)
                if not self._queue and not self._counted:
                    self._thread = None
                    return
                is_last = self._closing and not self._queue
                batch, self._queue = self._queue[:MAX_COMMIT], self._queue[MAX_COMMIT:]
                self._being_written = batch
                summaries = self._due_summaries()
            if (batch or summaries) and not self._write(batch, summaries) and is_last:
                self._thread = None
                return

    def _due_summaries(self) -> list[Refusal]:
        now = time.monotonic()
        due = self._counted and now >= self._summary_due and self._summaries.has_room(now)
        if not due and not self._closing:
            return []
        counted, self._counted = self._counted.values(), {}
        return [refusal._replace(details={"count": number}) for refusal, number in counted]

    def _write(self, batch: list[_Waiter], summaries: list[Refusal]) -> bool:
        signed: list[Halted] = []
        try:
            signed = self._writer().sign_refusals([w.refusal for w in batch] + summaries)
        except Exception as error:  # whatever went wrong, the callers still get their refusal
            self._note_failure(str(error))
        with self._lock:
            rest = batch[len(signed) :]
            written = max(0, len(signed) - len(batch))
            if signed:
                self._last_commit, self.failure = time.monotonic(), None
            if signed and self._being_written is batch:
                self._queue[:0], batch = rest, batch[: len(signed)]
                self._queue_is_ready |= bool(rest)
            else:
                for waiter in rest:
                    self._count(waiter.refusal)
            self._being_written = []
            self._summaries.spend(written)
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
