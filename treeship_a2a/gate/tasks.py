"""Running tasks, as a gate knows them."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple, Protocol

from treeship_a2a.containment import reaper
from treeship_a2a.containment.fence import put_up
from treeship_a2a.containment.owner import THREAD, Owner, current_hold, detached
from treeship_a2a.core.actors import Actors, Ids
from treeship_a2a.core.receipts import Verdict
from treeship_a2a.errors import Halted
from treeship_a2a.gate.activity import ActivityLog, Admission, Line
from treeship_a2a.gate.snapshot import Decision

#: Where an executor's context keeps its run, for threads that inherit no context variables.
RUN_ATTRIBUTE = "_treeship_a2a_run"


class Judge(Protocol):
    """What a run needs of a gate."""

    work: str

    def decide(self, actors: Actors, doubt: str | None, ids: Ids) -> Decision: ...

    def refuse(self, verdict: Verdict, stage: str, **details: Any) -> Awaitable[Halted]: ...


class Listing(Protocol):
    runs: set[Run]


class Duty(NamedTuple):
    """One gate's hold on a run. Several gates may guard a task, each knowing other actors."""

    gate: Judge
    actors: Actors
    roster: Listing
    #: The serial of the snapshot on which it began.
    since: int


class Unguarded(NamedTuple):
    """Work that was admitted, reached no guard, and may be going on."""

    #: None for the work of more callers than are told apart.
    actors: Actors | None
    work: str
    task_id: str | None
    what: str


class Run(Owner):
    """One call of an executor, and all that it starts. Once stopped, a lift does not revive it."""

    duties: tuple[Duty, ...] = ()
    #: The halt that stopped it. There is none if the agent that delegated it did.
    stopped_by: tuple[Duty, Verdict] | None = None
    #: Called on its event loop once it is stopped, and dropped once its caller has been told.
    on_stop: Callable[[], None] | None = None
    #: Its executor may return and leave the task open, to work that it has started.
    has_begun = has_returned = False
    #: From then on: whether its task is still being worked on, and whether it can be cancelled.
    progress: Callable[[], tuple[bool, bool]] | None = None
    #: Whether its stop has been seen through, so that all that remains is a survivor.
    is_settled = False

    def __init__(self, task_id: str | None, conversation: object, *, contains: bool) -> None:
        super().__init__(conversation, contains=contains)
        self.task_id = task_id
        self.started_at = time.time()
        self.loop = asyncio.get_running_loop()
        self.ids: Ids = task_id, conversation if isinstance(conversation, str) else None
        #: How it was admitted, for the log of each workspace whose gates guard it.
        self.admissions: dict[ActivityLog, Admission] = {}
        self._line: Line | None = None

    def begin(self) -> None:
        self.has_begun, self._line = True, [*self.ids, time.time(), None, None]
        for log, admission in self.admissions.items():
            log.add(admission, self._line)

    def learn_ids(self, ids: Ids) -> None:
        """For work whose ids come with its first answer. A halt may already name them."""
        self.task_id, self.ids = ids[0], ids
        if not _stop_if_halted(self) and self._line:
            self._line[:2] = ids

    def end(self, outcome: str) -> None:
        if self._line and not self._line[-1]:
            self._line[-2:] = time.time(), outcome

    def unlist(self) -> None:
        self.on_stop = self.progress = None
        for duty in self.duties:
            duty.roster.runs.discard(self)

    def review(self) -> None:
        """After its executor has returned, unlist it unless something of it lives."""
        is_working, can_be_cancelled = self.progress() if self.progress else (False, False)
        self.is_finished = not is_working
        if self.may_have_processes():
            reaper.watch([self])
        elif not (is_working and can_be_cancelled) and not (
            (self.holds or self.timers or self.stop_file) and self.has_anything()
        ):
            self.unlist()


def current_run() -> Run | None:
    """The task that the calling code works for."""
    hold = current_hold()
    if hold is None or hold.is_shared or (hold.kind == THREAD and not hold.is_owned()):
        return None
    owner = hold.owner.cleans_up_for or hold.owner
    return owner if isinstance(owner, Run) else None


def checkpoint(context: Any = None) -> None:
    """Raise Halted if a halt covers the task that this code is working on.

    Call it between the steps of long work that never waits, writes or sends. In a worker that
    several tasks share, pass the executor's `context`.
    """
    run: Run | None = getattr(context, RUN_ATTRIBUTE, None) or current_run()
    if run is None:
        # Returning would look like permission.
        raise RuntimeError(
            "checkpoint() found no guarded task: pass the executor's context, and check that "
            "HaltMiddleware or guard_executor guards the executor"
        )
    _stop_if_halted(run)
    if run.stopped_at:
        halted = Halted(run.stopped_by[1].halt.id if run.stopped_by else None)
        # Only the first passes for the stop, or a loop that catches each would be cleanup.
        if (hold := current_hold()) and hold.told_at is None:
            hold.told_at, vars(halted)["is_stop"] = time.monotonic(), True
        raise halted


def _stop_if_halted(run: Run) -> bool:
    for duty in () if run.stopped_by else run.duties:
        decision = duty.gate.decide(duty.actors, None, run.ids)
        if isinstance(decision, Verdict) and decision.halt.stops_running:
            stop_runs([(run, (duty, decision))])
    return run.stopped_by is not None


def stop_runs(covered: Iterable[tuple[Run, tuple[Duty, Verdict] | None]]) -> None:
    """Fence the runs at once, and have the rest done. Safe from any thread."""
    by_loop: dict[asyncio.AbstractEventLoop, list[Run]] = {}
    with detached():
        for run, cause in covered:
            run.stopped_by = run.stopped_by or cause
            if not run.stopped_at:
                put_up(run)
                by_loop.setdefault(run.loop, []).append(run)
        for loop, runs in by_loop.items():
            reaper.watch(runs)
            try:
                loop.call_soon_threadsafe(_tell_supervisors, runs)
            except RuntimeError:  # the loop has closed
                _tell_supervisors(runs)


def _tell_supervisors(runs: list[Run]) -> None:
    for run in runs:
        if run.on_stop and not run.loop.is_closed():
            run.on_stop()
        else:
            run.asking_ends, run.is_settled, run.on_stop = 0.0, True, None
