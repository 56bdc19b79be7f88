"""Accounting for the jobs that a task puts in the queue of a worker that is not its own.

Such a worker cannot be stopped without harm to others. So the job counts as the task's work while
it waits in the queue, and then until the worker comes back for more.
"""

import asyncio
import queue
import threading
from collections import deque
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

from treeship_a2a.containment.origins import is_called_by_app, is_running_app_code
from treeship_a2a.containment.owner import (
    QUEUED_JOB,
    Hold,
    Owner,
    current_hold,
    hold_in,
    inherited_hold,
    is_used_by_app,
    running_task,
)
from treeship_a2a.patching import patch

_JOBS = "_treeship_a2a_jobs"
#: Seconds within which a reader that was waiting has taken an item.
_TIME_TO_TAKE = 0.5


class _Jobs:
    """What is known of one queue's items."""

    def __init__(self) -> None:
        self.by_owner: WeakValueDictionary[int, _Handed] = WeakValueDictionary()
        self.by_item: dict[int, deque[_Handed]] = {}
        #: Each shared worker, as an asyncio task or a thread, and whose job it has in hand.
        self.workers: WeakKeyDictionary[Any, _Handed | None] = WeakKeyDictionary()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


class _Handed(Hold):
    """One task's items in one queue."""

    def __init__(self, owner: Owner, jobs: _Jobs) -> None:
        super().__init__(owner, QUEUED_JOB, "what it gave to a worker that tasks share")
        self.queued, self.awaited_until, self._jobs = 0, 0.0, ref(jobs)

    def is_alive(self) -> bool:
        jobs = self._jobs()
        workers = [worker for each in jobs.workers.keyrefs() if (worker := each())] if jobs else []
        in_hand = [jobs.workers.get(each) for each in workers if jobs and _lives(each)]
        return self in in_hand or bool(
            self.queued and (in_hand or monotonic() < self.awaited_until)
        )

    def withdraw(self, item: Any) -> None:
        """The item is no longer in the queue."""
        by_item = jobs.by_item if (jobs := self._jobs()) else {}
        if self in (givers := by_item.get(id(item), deque())):
            givers.remove(self)
            self.queued -= 1
            if not givers:
                del by_item[id(item)]


def install() -> None:
    for module in (queue, asyncio):
        patch(module.Queue, "task_done", _noting_return)  # `queues` tells us of `get`
        # These two run under the queue's lock, and also for a worker that was already waiting.
        for kind in (module.Queue, module.LifoQueue, module.PriorityQueue):
            patch(kind, "_put", _noting_item)
            patch(kind, "_get", _noting_taker)


def note_return(source: Any) -> None:
    if (jobs := vars(source).get(_JOBS)) and jobs.workers and (worker := _caller()) in jobs.workers:
        jobs.workers[worker] = None


def _noting_return(call: Any) -> Any:
    def noting(source: Any, *arguments: Any, **keywords: Any) -> Any:
        note_return(source)
        return call(source, *arguments, **keywords)

    return noting


def _noting_item(put: Any) -> Any:
    def noting(target: Any, item: Any) -> None:
        put(target, item)
        if inherited_hold() and is_used_by_app(target) and (handed := note_item(target, item)):
            waiters = target.not_empty._waiters if hasattr(target, "mutex") else target._getters
            if waiters:
                handed.awaited_until = monotonic() + _TIME_TO_TAKE

    return noting


def _noting_taker(take: Any) -> Any:
    def noting(source: Any) -> Any:
        item = take(source)
        note_taken(source, item)
        return item

    return noting


def note_item(target: Any, item: Any) -> _Handed | None:
    if (writer := current_hold()) is None or not writer.is_owned():
        return None
    jobs: _Jobs = vars(target).get(_JOBS) or vars(target).setdefault(_JOBS, _Jobs())
    owner = writer.owner
    if (handed := jobs.by_owner.get(id(owner))) is None:
        handed = jobs.by_owner[id(owner)] = _Handed(owner, jobs)
        owner.holds.add(handed)
    handed.queued += 1
    jobs.by_item.setdefault(id(item), deque()).append(handed)
    return handed


def note_taken(source: Any, item: Any, task: asyncio.Task[Any] | None = None) -> None:
    """By the caller, or by the waiting `task`."""
    if (jobs := vars(source).get(_JOBS)) and (givers := jobs.by_item.get(id(item))):
        taker = hold_in(task) if task else current_hold()
        is_anothers = not (taker and taker.is_owned())
        if is_anothers and (is_running_app_code(task) if task else is_called_by_app()):
            jobs.workers[task or _caller()] = givers[0]
        givers[0].withdraw(item)


def _caller() -> object:
    return running_task() or threading.current_thread()


def _lives(worker: Any) -> bool:
    return not worker.done() if isinstance(worker, asyncio.Task) else bool(worker.is_alive())
