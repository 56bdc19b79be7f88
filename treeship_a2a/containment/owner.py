"""What a task owns: its threads, asyncio tasks, pool jobs and processes."""

import asyncio
import os
import socket
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from time import monotonic
from typing import Any, NamedTuple, Self

import psutil

from treeship_a2a.containment import origins

EXECUTOR, ASYNCIO_TASK, THREAD = "executor", "asyncio task", "thread"
POOL_WORK, PROCESS, DELEGATION = "pool job", "process", "delegated task"
QUEUED_JOB, SCHEDULED_JOB, REMOTE_TASK = "queued job", "scheduled job", "agent's task"

#: The modules whose callbacks on an asyncio task mean that something waits for it.
_AWAITERS = ("asyncio.", "anyio.")
_TIMERS_KEPT = 16
#: For how many seconds, and among how many latest, a finished task's dispatches are followed.
_FOLLOWED_FOR, _FOLLOWED = 3600, 1000


class Remain(NamedTuple):
    """Something of a task's that has not ended."""

    kind: str
    what: str


class InContext:
    """A value of one of our context variables. Apps that copy all of theirs get the same one."""

    def __deepcopy__(self, _memo: object) -> Self:
        return self


class Hold(InContext):
    """One thread, asyncio task or pool job that was started for a task.

    What a library starts to run its own code is the process's, unless the task turns out to wait
    for it, or it is a single errand. What such a service starts in turn is the task's once it runs
    the app's code.
    """

    #: The asyncio task, the thread or the pool's future.
    unit: Any = None
    #: Whether it was started with arguments, unlike most of a library's services.
    is_given_work = False
    #: Whether it was, and is not a loop either.
    is_errand = False
    #: Whether a service started it.
    is_services = False
    #: Whether another conversation has used it, which makes it the process's for good.
    is_shared = _had_other_waiters = False
    #: Whether it waits for an answer that its stop needs, and should not be cancelled just yet.
    is_listening = False
    #: For a pool job that the app gave as a bound method, the id of that object.
    receiver: int | None = None
    #: Whether its asyncio task is being made, in which an eager one takes its first step.
    is_being_made = False
    #: When the stop was last raised in it.
    told_at: float | None = None
    #: How often it has met the fence, on an event loop since that last had a turn.
    attempts = 0

    def __init__(self, owner: Owner, kind: str, name: str, *, is_library: bool = False) -> None:
        self.owner, self.kind, self.name, self.is_library = owner, kind, name, is_library
        self.is_claimed = not is_library
        self.starter = current_hold() if is_library or kind == POOL_WORK else None
        #: Work that runs in a copy of this one's context, by its asyncio task or thread id.
        self.stand_ins: dict[object, Hold] = {}

    def drop(self, _: object = None) -> None:
        self.owner.holds.discard(self)
        self.unit = self.starter = None

    def is_alive(self) -> bool:
        """Most are dropped as they end, but not a closed loop's, nor multiprocessing's jobs."""
        unit = self.unit
        if isinstance(unit, asyncio.Task):
            return not (unit.done() or unit.get_loop().is_closed())
        return _is_pending(unit) if hasattr(unit, "_job") else self in self.owner.holds

    def note_entry(self, work: Any) -> None:
        if self.is_library and (code := origins.code_of(work)):
            self.is_given_work = origins.takes_arguments(code)
            self.is_errand = origins.is_errand(code)

    def is_owned(self) -> bool:
        if self.owner.stopped_at:
            self.is_shared |= self._has_other_waiters()
        if not self.is_library:
            return not self.is_shared
        if self.owner.is_finished:  # unless what the task left behind still waits for it
            starter = self.starter
            if not (starter and starter.is_alive() and starter.is_owned()):
                return False
        if self.is_being_made:  # nothing can await it yet, but it runs on its maker's stack
            return origins.is_called_by_app() or bool(self.starter and self.starter.is_owned())
        if self.is_services:
            self.is_claimed = self.is_claimed or origins.is_running_app_code(self.unit)
        elif not self.is_claimed and isinstance(unit := self.unit, asyncio.Task):
            self.is_claimed = is_awaited(unit)
            if self.owner.stopped_at and origins.is_idle(unit):  # it keeps a session open
                self.is_errand = False
            return (self.is_claimed or self.is_errand) and not self.is_shared
        elif not self.is_claimed and self.is_errand and (thread := self.unit):
            self.is_claimed = not thread.daemon or origins.is_in_app_code(thread)
        return self.is_claimed and not self.is_shared

    def _has_other_waiters(self) -> bool:
        """Whether another conversation has awaited it, or the asyncio task that gave this job."""
        if self.kind == POOL_WORK:
            awaited = _wrappers_of(self.unit)
            self._had_other_waiters |= bool(self.starter and self.starter._has_other_waiters())
        else:
            awaited = [self.unit] if self.kind == ASYNCIO_TASK and self.unit else []
        self._had_other_waiters |= any(_is_awaited_by_another(each, self.owner) for each in awaited)
        return self._had_other_waiters

    def is_working(self) -> bool:
        """What a finished task left to wait for others, as in keeping a session open, is not."""
        is_owned = self.is_alive() and self.is_owned()
        if (
            is_owned
            and self.owner.is_fenced
            and self.kind == THREAD
            and origins.is_parked(self.unit)
        ):
            return False
        return is_owned and not (self.owner.is_finished and origins.is_idle(self.unit))


class Dispatch(Hold):
    """Work that was given to another program, whose end may never be seen."""

    _latest = 0
    is_in_flight = False

    def __init__(self, owner: Owner, name: str) -> None:
        super().__init__(owner, DELEGATION, name)
        self._began, self._number = monotonic(), Dispatch._latest
        Dispatch._latest += 1
        owner.holds.add(self)

    def is_alive(self) -> bool:
        is_old = monotonic() > self._began + _FOLLOWED_FOR
        is_outnumbered = self._latest > self._number + _FOLLOWED
        is_left = self.owner.is_finished and not self.owner.stopped_at and not self.is_in_flight
        return super().is_alive() and not (is_left and (is_old or is_outnumbered))


class Owner:
    #: Its processes carry this number, once it has any.
    mark: int | None = None
    #: How many scans in a row have found none of them.
    empty_scans = 0
    #: The file whose existence tells its jobs in other processes of the stop.
    stop_file: str | None = None
    #: Whether it has given its answer, so that all it owns was left behind.
    is_finished = False
    stopped_at: float | None = None
    is_fenced = False
    #: The loop's timers that will call its own code, each with the time by which it has.
    timers: tuple[tuple[Any, float], ...] = ()
    #: Until then, a stop cancels nothing that its executor waits for.
    asking_ends = cleanup_ends = 0.0
    #: From the stop on: owns what its cleanup starts, and is stopped when the time is up.
    cleanup: Owner | None = None
    cleans_up_for: Owner | None = None
    #: What it had when it was stopped, by kind.
    found: Counter[str]

    def __init__(self, conversation: object, *, contains: bool = True) -> None:
        self.conversation = conversation
        #: If false, what it owns is only accounted for.
        self.contains = contains
        self.holds: set[Hold] = set()
        #: The socket that each of its threads is blocked on.
        self.waits: dict[int, socket.socket] = {}
        #: Those found alive, as psutil's, with their names.
        self.processes: dict[Any, str] = {}

    def may_cancel(self, hold: Hold) -> bool:
        if monotonic() >= self.asking_ends:
            return self.contains or hold.kind == EXECUTOR
        is_in_the_way = hold.kind == EXECUTOR or hold.is_listening or is_awaited(hold.unit)
        return self.contains and not is_in_the_way

    def remains(self) -> list[Remain]:
        # The holds first: one that ends meanwhile has noted its last process by then.
        remains = [Remain(hold.kind, hold.name) for hold in self.holds.copy() if hold.is_working()]
        remains += [Remain(PROCESS, name) for name in self.processes.copy().values()]
        remains += [Remain(THREAD, f"one in a pool's worker, pid {n}") for n in self._workers()]
        if not remains and self.may_have_processes():
            remains.append(Remain(PROCESS, "any that it left, which are being looked for"))
        return remains + self.cleanup.remains() if self.cleanup else remains

    @property
    def leftovers_directory(self) -> str:
        """Where each pool worker in which its jobs have left threads has a file, named by pid."""
        return f"{self.stop_file}.left"

    def _workers(self) -> list[int]:
        if self.stop_file:
            with suppress(OSError):
                return [*filter(psutil.pid_exists, map(int, os.listdir(self.leftovers_directory)))]
        return []

    def has_anything(self) -> bool:
        """Whether anything of it lives, even if that is idle."""
        has_holds = any(hold.is_alive() and hold.is_owned() for hold in self.holds.copy())
        return has_holds or bool(self.remains() or (not self.stopped_at and self._set_timers()))

    def note_timer(self, timer: Any, delay: float) -> None:
        self.timers = (*self._set_timers()[-_TIMERS_KEPT:], (timer, monotonic() + delay + 1))

    def _set_timers(self) -> list[tuple[Any, float]]:
        return [
            (each, due) for each, due in self.timers if monotonic() < due and not each.cancelled()
        ]

    def ended_processes(self) -> list[Any]:
        """No scan looks after those of a task that is still running."""
        return [each for each in self.processes.copy() if not each.is_running()]

    def may_have_processes(self) -> bool:
        # One scan can miss a process that forks and exits while it goes on.
        return self.mark is not None and self.empty_scans < 2


holding: ContextVar[Hold | None] = ContextVar("treeship_a2a.hold", default=None)
#: By a thread's id, or by an asyncio task that was given a context without its hold.
by_runner: dict[object, Hold] = {}
_UNSET = sentinel("_UNSET")


class working_for:  # noqa: N801
    """The code in this block runs under `hold`."""

    __slots__ = ("_hold", "_token")

    def __init__(self, hold: Hold | None) -> None:
        self._hold = hold

    def __enter__(self) -> None:
        self._token = holding.set(self._hold)

    def __exit__(self, *_: object) -> None:
        holding.reset(self._token)


class detached(working_for):  # noqa: N801
    """What is started in this block belongs to the process, and no halt fences or ends it.

    Use it for what one task starts for all, such as a server or a worker thread made on first use.
    """

    __slots__ = ()

    def __init__(self) -> None:
        self._hold = None


@contextmanager
def thread_working_for(hold: Hold) -> Iterator[None]:
    """This thread runs under `hold`, whichever context it enters."""
    by_runner[threading.get_ident()] = hold
    try:
        with working_for(hold):
            yield
    finally:
        by_runner.pop(threading.get_ident(), None)


def running_task() -> asyncio.Task[Any] | None:
    loop = asyncio._get_running_loop()
    return asyncio.current_task(loop) if loop else None


def inherited_hold() -> Hold | None:
    """The context's hold. Code may enter a context that was saved before its task began, and then
    its asyncio task or thread still knows. An empty one is how libraries start a service.
    """
    if (found := holding.get(_UNSET)) is not _UNSET:
        return found
    if task := running_task():
        hold = task.get_context().get(holding) or by_runner.get(task)
    else:
        hold = by_runner.get(threading.get_ident())
    return hold if hold and copy_context() else None


def current_hold() -> Hold | None:
    hold = inherited_hold()
    if hold and hold.stand_ins:
        return hold.stand_ins.get(running_task()) or hold.stand_ins.get(threading.get_ident(), hold)
    return hold


def is_used_by_app(channel: object) -> bool:
    """Whether the app's own code is calling this queue or pipe, itself or by a pool or a task."""
    hold = current_hold()
    return hold is not None and (
        hold.receiver == id(channel)
        or origins.is_started_by_app(channel)
        or (running_task() is not None and origins.does_nothing_but_call(channel))
    )


def hold_in(task: asyncio.Task[Any]) -> Hold | None:
    hold = task.get_context().get(holding) or by_runner.get(task)
    return hold and hold.stand_ins.get(task, hold)


def hold_under_service(kind: str, name: str) -> Hold | None:
    """For what is being started by a library's service that a running task has started."""
    service = current_hold()
    if service is None or service.is_shared or service.owner.is_finished:
        return None
    hold = Hold(service.owner, kind, name, is_library=True)
    hold.is_services, hold.starter = True, None
    return hold


def _is_pending(result: Any) -> bool:
    """Of a job in one of multiprocessing's pools, which forget none when they are terminated."""
    pool = result._pool
    is_ended = pool and pool._state == "TERMINATE" and not any(w.is_alive() for w in pool._pool)
    return result._job in result._cache and not is_ended


def _wrappers_of(future: object) -> list[asyncio.Future[Any]]:
    """The asyncio futures that stand for a pool's. Only its callbacks know them."""
    return [
        cell.cell_contents
        for callback in getattr(future, "_done_callbacks", ())
        if getattr(callback, "__module__", None) == "asyncio.futures"
        for cell in callback.__closure__ or ()
        if asyncio.isfuture(cell.cell_contents)
    ]


def _is_awaited_by_another(task: asyncio.Future[Any], owner: Owner) -> bool:
    waiters = (context.get(holding) for _, context in task._callbacks or ())
    others = (waiter.owner for waiter in waiters if waiter and not waiter.owner.cleans_up_for)
    return any(
        other.conversation != owner.conversation and not other.stopped_at for other in others
    )


def is_awaited(task: asyncio.Task[Any]) -> bool:
    for callback, _ in task._callbacks or ():
        function = getattr(callback, "func", callback)
        if isinstance(getattr(function, "__self__", None), asyncio.Task):
            return True
        if (getattr(function, "__module__", None) or "").startswith(_AWAITERS):
            return True
    return False
