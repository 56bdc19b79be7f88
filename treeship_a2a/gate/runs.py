"""Running tasks, and stopping those that a new halt covers."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from treeship_a2a.core.actors import Actors
from treeship_a2a.core.errors import Halted
from treeship_a2a.core.refusals import Verdict

if TYPE_CHECKING:
    from treeship_a2a.gate.gate import Gate

#: Where an executor's context keeps its run, for threads that inherit no context variables.
RUN_ATTRIBUTE = "_treeship_a2a_run"
_HALTS_REPORTED = 32

current_run: ContextVar[Run | None] = ContextVar("treeship_a2a.run", default=None)


class Run:
    """One call of an executor. Once stopped it stays stopped, even if the halt is lifted."""

    __slots__ = ("actors", "gate", "interrupted", "outer", "task", "verdict", "wake")

    def __init__(self, gate: Gate, actors: Actors, outer: Run | None) -> None:
        self.gate = gate
        self.actors = actors
        #: The same task under another gate, when several guard it.
        self.outer = outer
        self.verdict: Verdict | None = None
        #: The executor's own task, until the halt has been raised in it.
        self.task: asyncio.Task[None] | None = None
        #: Whether the executor has been told of the halt.
        self.interrupted = False
        #: Resolved when the executor ends or a halt stops it.
        self.wake: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def and_outer(self) -> Iterator[Run]:
        run: Run | None = self
        while run:
            yield run
            run = run.outer

    def rouse(self, _: object = None) -> None:
        if not self.wake.done():
            self.wake.set_result(None)

    def cancel_once(self) -> None:
        """Cancel the executor, unless the halt has reached it and it is cleaning up."""
        task, self.task = self.task, None
        if task and task.cancel():
            self.interrupted = True

    def note_raising(self) -> None:
        """The halt is about to be raised in the calling code, which may be a helper or a thread."""
        self.interrupted = True
        with suppress(RuntimeError):  # a thread has no task
            if (innermost := current_run.get()) and innermost.task is asyncio.current_task():
                innermost.task = None


class Runs:
    def __init__(self) -> None:
        self.after_fork()

    def after_fork(self) -> None:
        self.active: set[Run] = set()
        self._lock = threading.Lock()
        self._outcomes: dict[str, dict[str, int]] = {}

    def stop_covered(self, judge: Callable[[Actors], Verdict | None]) -> None:
        """Stop each run that a halt now covers. Safe from any thread."""
        running = (run for run in self.active.copy() if not run.verdict)
        self.stop([(run, verdict) for run in running if (verdict := judge(run.actors))])

    def stop(self, covered: list[tuple[Run, Verdict]]) -> None:
        by_loop: dict[asyncio.AbstractEventLoop, list[Run]] = {}
        with self._lock:
            for run, verdict in covered:
                run.verdict = run.verdict or verdict
                by_loop.setdefault(run.wake.get_loop(), []).append(run)
        for loop, runs in by_loop.items():
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(_interrupt_all, runs)

    def settle(self, run: Run, halt_id: str, *, ended: bool) -> None:
        """Count a stopped run, and whether its executor really ended."""
        with self._lock:
            self.active.discard(run)
            counts = self._outcomes.setdefault(halt_id, {"stopped": 0, "ignored": 0})
            counts["stopped" if ended else "ignored"] += 1
            if len(self._outcomes) > _HALTS_REPORTED:
                del self._outcomes[next(iter(self._outcomes))]

    def outcomes(self) -> dict[str, dict[str, int]]:
        """For each recent halt: tasks still stopping, stopped, and ignoring the cancellation."""
        none = {"stopping": 0, "stopped": 0, "ignored": 0}
        with self._lock:
            outcomes = {halt_id: none | counts for halt_id, counts in self._outcomes.items()}
            for run in self.active.copy():
                if run.verdict:
                    outcomes.setdefault(run.verdict.halt.id, dict(none))["stopping"] += 1
        return outcomes


def checkpoint(context: Any = None) -> None:
    """Raise Halted if a halt covers the task that this code is working on.

    Call it between the steps of code that a cancellation cannot reach. Coroutines and
    `asyncio.to_thread` know their task; from any other thread, pass the executor's `context`.
    """
    run: Run | None = getattr(context, RUN_ATTRIBUTE, None) or current_run.get()
    if run is None:
        # Returning would look like permission.
        raise RuntimeError(
            "checkpoint() found no guarded task: pass the executor's context, and check that "
            "HaltMiddleware or guard_executor guards the executor"
        )
    for each in run.and_outer():
        if not each.verdict and (verdict := each.gate.judge(each.actors)):
            each.gate.watch.runs.stop([(each, verdict)])
        if each.verdict:
            each.note_raising()
            raise Halted(each.verdict.halt.id)


def _interrupt_all(runs: list[Run]) -> None:
    for run in runs:
        run.cancel_once()  # here and not by its supervisor, so that it takes no further step
        run.rouse()
