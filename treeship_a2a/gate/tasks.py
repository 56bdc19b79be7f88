"""Running tasks, and stopping those that a new halt covers."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Iterable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from treeship_a2a.core.actors import Actors
from treeship_a2a.core.receipts import Verdict
from treeship_a2a.errors import Halted
from treeship_a2a.gate.snapshot import Decision, Snapshot

#: Where an executor's context keeps its run, for threads that inherit no context variables.
RUN_ATTRIBUTE = "_treeship_a2a_run"
_HALTS_REPORTED = 32


class Judge(Protocol):
    """What a run needs of a gate."""

    work: str

    def decide(self, actors: Actors) -> Decision: ...

    def refuse(self, verdict: Verdict, stage: str, **details: Any) -> Awaitable[Halted]: ...


class Duty(NamedTuple):
    """One gate's hold on a run. Several gates may guard a task, each knowing other actors."""

    gate: Judge
    actors: Actors
    roster: "Roster"
    #: The serial of the snapshot on which it began.
    since: int


class Run:
    """One call of an executor. Once stopped it stays stopped, even if the halt is lifted."""

    __slots__ = ("duties", "interrupted", "started_at", "stopped_by", "task", "wake")

    def __init__(self) -> None:
        self.duties: tuple[Duty, ...] = ()
        self.started_at = time.time()
        self.stopped_by: tuple[Duty, Verdict] | None = None
        #: The executor's own task, until the halt has been raised in it.
        self.task: asyncio.Task[None] | None = None
        #: Whether the executor has been told of the halt.
        self.interrupted = False
        #: Resolved when the executor ends or a halt stops it.
        self.wake: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    @property
    def is_listed(self) -> bool:
        return any(self in duty.roster.runs for duty in self.duties)

    def unlist(self, *, ended: bool | None = None) -> None:
        """For a run that a halt stopped, say whether its executor really `ended`."""
        for duty in self.duties:
            duty.roster.remove(self, ended)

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
            if self.task is asyncio.current_task():
                self.task = None


current_run: ContextVar[Run | None] = ContextVar("treeship_a2a.run", default=None)


class Roster:
    """The runs that one monitor watches."""

    def __init__(self) -> None:
        self.runs: set[Run] = set()
        self._lock = threading.Lock()
        self._outcomes: dict[str, dict[str, int]] = {}

    def apply(self, earlier: Snapshot, later: Snapshot) -> None:
        """Stop the runs that began before `later`, and that one of its new halts covers."""
        if runs := [run for run in self.runs.copy() if not run.stopped_by]:
            judge = later.news_since(earlier)
            _stop(
                (run, duty, verdict)
                for run in runs
                for duty in run.duties
                if duty.roster is self and duty.since < later.serial
                if (verdict := judge(duty.actors, duty.gate.work, run.started_at))
            )

    def remove(self, run: Run, ended: bool | None) -> None:
        with self._lock:
            if run in self.runs and run.stopped_by and ended is not None:
                halt_id = run.stopped_by[1].halt.id
                counts = self._outcomes.setdefault(halt_id, {"stopped": 0, "ignored": 0})
                counts["stopped" if ended else "ignored"] += 1
                if len(self._outcomes) > _HALTS_REPORTED:
                    del self._outcomes[next(iter(self._outcomes))]
            self.runs.discard(run)

    def is_stopping(self) -> bool:
        return any(run.stopped_by for run in self.runs.copy())

    def outcomes(self) -> dict[str, dict[str, int]]:
        """For each recent halt: tasks still stopping, stopped, and ignoring the cancellation."""
        none = {"stopping": 0, "stopped": 0, "ignored": 0}
        with self._lock:
            outcomes = {halt_id: none | counts for halt_id, counts in self._outcomes.items()}
            for run in self.runs.copy():
                if run.stopped_by:
                    outcomes.setdefault(run.stopped_by[1].halt.id, dict(none))["stopping"] += 1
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
    for duty in () if run.stopped_by else run.duties:
        if isinstance(decision := duty.gate.decide(duty.actors), Verdict):
            _stop([(run, duty, decision)])
    if run.stopped_by:
        run.note_raising()
        raise Halted(run.stopped_by[1].halt.id)


def _stop(covered: Iterable[tuple[Run, Duty, Verdict]]) -> None:
    """Safe from any thread."""
    by_loop: dict[asyncio.AbstractEventLoop, list[Run]] = {}
    for run, duty, verdict in covered:
        run.stopped_by = run.stopped_by or (duty, verdict)
        by_loop.setdefault(run.wake.get_loop(), []).append(run)
    for loop, runs in by_loop.items():
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(_interrupt_all, runs)


def _interrupt_all(runs: list[Run]) -> None:
    for run in runs:
        run.cancel_once()  # here and not by its supervisor, so that it takes no further step
        run.rouse()
