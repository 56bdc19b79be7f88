"""Learning from queues whom a thread or asyncio task works for.

A library's own that feeds the task is the task's. One of the app's that waits for what another
conversation hands it is the process's.
"""

import asyncio
import os
import queue
import sys
import threading
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakSet

from treeship_a2a.containment.fence import pass_fence
from treeship_a2a.containment.handovers import note_return
from treeship_a2a.containment.origins import is_app_file
from treeship_a2a.containment.owner import (
    ASYNCIO_TASK,
    POOL_WORK,
    THREAD,
    Hold,
    Owner,
    current_hold,
    inherited_hold,
    is_used_by_app,
)
from treeship_a2a.patching import patch

_USERS = "_treeship_a2a_users"
#: By thread: the task whose work waits at a full or an empty queue, and what it waits on.
_waits: dict[int, tuple[Owner, threading.Condition]] = {}
_locks = {os.getpid(): threading.RLock()}


class _Users:
    def __init__(self) -> None:
        self.readers: WeakSet[Hold] = WeakSet()
        #: The readers that are loops of the app's own, and the writers that are a library's.
        self.workers: WeakSet[Hold] = WeakSet()
        self.feeders: WeakSet[Hold] = WeakSet()
        #: The tasks that have taken from it in any way.
        self.borrowers: WeakSet[Owner] = WeakSet()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy of the queue starts afresh."""
        return type(self), ()


def install() -> None:
    patch(queue.Queue, "get", _noting_reader)
    patch(queue.Queue, "put", _noting_blocking_writer)
    patch(asyncio.Queue, "get", _noting_async_reader)
    patch(asyncio.Queue, "get_nowait", _noting_borrower)
    patch(asyncio.Queue, "put_nowait", _noting_writer)


def _noting_reader(get: Any) -> Any:
    def noting(source: Any, block: bool = True, timeout: float | None = None) -> Any:
        note_borrower(source)
        if block and (hold := current_hold()):
            note_reader(source)
            # A thread may be a worker that later tasks will need, and is left to wait.
            if timeout is None and hold.kind == POOL_WORK:
                attempt = partial(get, source, False)
                return _until_stopped(hold, attempt, source.not_empty, partial(_is_empty, source))
        return get(source, block, timeout)

    return noting


def _noting_blocking_writer(put: Any) -> Any:
    def noting(target: Any, item: Any, block: bool = True, timeout: float | None = None) -> Any:
        if hold := inherited_hold():
            note_writer(target)
            if block and timeout is None and target.maxsize > 0:
                attempt = partial(put, target, item, False)
                return _until_stopped(hold, attempt, target.not_full, partial(_is_full, target))
        return put(target, item, block, timeout)

    return noting


def _is_empty(source: Any) -> bool:
    return not source._qsize() and not source.is_shutdown


def _is_full(target: Any) -> bool:
    return 0 < target.maxsize <= target._qsize() and not target.is_shutdown


def _until_stopped(hold: Hold, attempt: Any, turn: threading.Condition, is_blocked: Any) -> Any:
    """The other end of the queue may have been stopped, and then only `wake` ends the wait."""
    _waits[threading.get_ident()] = hold.owner, turn
    try:
        while True:
            with suppress(queue.Empty, queue.Full):
                return attempt()
            pass_fence()
            with turn:
                if is_blocked():
                    turn.wait()
    finally:
        _waits.pop(threading.get_ident(), None)


def wake() -> None:
    for owner, turn in _waits.copy().values():
        # Not waiting for the lock, which in a forked child may never be released.
        if owner.is_fenced and turn.acquire(blocking=False):
            turn.notify_all()
            turn.release()


def _noting_async_reader(get: Any) -> Any:
    async def noting(source: Any) -> Any:
        note_return(source)
        if inherited_hold():
            note_reader(source)
        return await get(source)

    return noting


def _noting_borrower(get: Any) -> Any:
    def noting(source: Any) -> Any:
        note_borrower(source)
        return get(source)

    return noting


def note_borrower(source: Any) -> None:
    note_return(source)
    if hold := inherited_hold():
        _users_of(source).borrowers.add(hold.owner)


def _noting_writer(put: Any) -> Any:
    def noting(target: Any, *arguments: Any, **keywords: Any) -> Any:
        if inherited_hold():
            note_writer(target)
        return put(target, *arguments, **keywords)

    return noting


def note_reader(source: Any, *, is_apps: bool = False) -> None:
    reader, users = current_hold(), _users_of(source)
    if reader is None or reader in users.readers:
        return
    is_apps = is_apps or is_app_file(sys._getframe(2).f_code.co_filename)
    with _lock():
        users.readers.add(reader)
        if is_apps and reader.kind in (THREAD, ASYNCIO_TASK):
            users.workers.add(reader)
        for feeder in users.feeders:
            _claim(feeder, reader)


def note_writer(target: Any, *, is_apps: bool = False) -> None:
    writer = current_hold()
    if writer is None:
        return
    if is_feeder := writer.is_given_work and not writer.is_claimed:
        with _lock():
            (users := _users_of(target)).feeders.add(writer)
            for reader in users.readers:
                _claim(writer, reader)
    # One that reads it too is handing back what it borrowed.
    if (
        (users := vars(target).get(_USERS))
        and users.workers
        and writer.owner not in users.borrowers
        and (is_apps or not is_feeder or is_used_by_app(target))
    ):
        with _lock():
            for worker in users.workers:
                is_anothers = worker.owner.conversation != writer.owner.conversation
                is_after_the_stop = worker.owner.is_fenced and not writer.owner.stopped_at
                worker.is_shared |= is_anothers or (
                    is_after_the_stop and not writer.owner.cleans_up_for
                )


def _claim(feeder: Hold, reader: Hold) -> None:
    feeder.is_claimed |= reader.owner is feeder.owner and reader.is_owned()


def _users_of(source: Any) -> _Users:
    users: _Users = vars(source).get(_USERS) or vars(source).setdefault(_USERS, _Users())
    return users


def _lock() -> threading.RLock:
    """A forked child must not wait for its parent's threads."""
    return _locks.get(os.getpid()) or _locks.setdefault(os.getpid(), threading.RLock())
