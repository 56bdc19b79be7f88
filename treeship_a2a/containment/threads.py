"""Following a task into threads and pools. A job in a pool is the task's, and the worker never."""

import _thread
import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import (
    CancelledError,
    Executor,
    Future,
    InterpreterPoolExecutor,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
)
from contextlib import suppress
from contextvars import Context
from functools import cache, partial
from multiprocessing import pool
from types import MethodType
from typing import Any

from anyio import to_process
from anyio._backends import _asyncio as anyio_backend

from treeship_a2a.containment import origins, pool_workers
from treeship_a2a.containment.fence import Stopped, pass_fence
from treeship_a2a.containment.owner import (
    POOL_WORK,
    THREAD,
    Hold,
    Owner,
    current_hold,
    detached,
    hold_under_service,
    inherited_hold,
    thread_working_for,
    working_for,
)
from treeship_a2a.patching import for_each_subclass, patch, patch_everywhere

_HOLD = "_treeship_a2a_hold"


def install() -> None:
    patch(threading.Thread, "start", _following_thread)
    if "start" in vars(threading.Timer):  # OpenTelemetry's, which goes past ours
        patch(threading.Timer, "start", _following_thread)
    patch(_thread, "start_new_thread", _following_bare_thread)
    patch(threading.Thread, "join", _claiming)
    for executor in (ThreadPoolExecutor, ProcessPoolExecutor):
        patch(executor, "submit", _following_future)
    _follow_other_executors()
    patch(Future, "add_done_callback", _following_callback)
    for name in ("apply_async", "_map_async", "imap", "imap_unordered"):
        patch(pool.Pool, name, _following_result)
    patch(anyio_backend.AsyncIOBackend, "run_sync_in_worker_thread", _following_anyio)
    patch_everywhere(to_process, "run_sync", _following_anyio_process)


@cache
def _follow_other_executors() -> None:
    def follow(kind: type) -> None:
        if "submit" in vars(kind) and not issubclass(
            kind, ThreadPoolExecutor | ProcessPoolExecutor
        ):
            # Of any other we do not know where its jobs run, so they are only accounted for.
            has_processes = kind.__name__ == ProcessPoolExecutor.__name__
            patch(kind, "submit", _following_future if has_processes else _accounting_for_future)

    for_each_subclass(Executor, follow)


def _accounting_for_future(submit: Any) -> Any:
    def accounting(executor: Any, /, *arguments: Any, **keywords: Any) -> Any:
        owner = pass_fence()
        future = submit(executor, *arguments, **keywords)
        if owner and isinstance(future, Future):
            fn = next(filter(callable, (*arguments, *keywords.values())), None)
            _hold_future(Hold(owner, POOL_WORK, _name_of_job(fn)), future)
        return future

    return accounting


def _hold_future(hold: Hold, future: Future[Any]) -> None:
    hold.unit = future
    hold.owner.holds.add(hold)
    future.add_done_callback(hold.drop)


def _following_thread(start: Any) -> Any:
    def following(thread: Any) -> Any:
        if inherited_hold() is None or hasattr(thread, _HOLD) or (owner := pass_fence()) is None:
            return start(thread)
        hold = Hold(owner, THREAD, thread.name, is_library=not origins.runs_app_code(thread))
        hold.unit = thread
        hold.note_entry(getattr(thread, "_target", None))
        setattr(thread, _HOLD, hold)
        thread.run = MethodType(partial(_run_thread, hold, thread.run), thread)  # as Sentry expects
        return _start_held(hold, partial(start, thread))

    return following


def _following_bare_thread(start: Any) -> Any:
    def following(function: Any, *arguments: Any) -> Any:
        if (owner := pass_fence()) is None or not origins.is_app_code(function):
            return start(function, *arguments)
        hold = Hold(owner, THREAD, origins.name_of(function))
        return _start_held(hold, partial(start, partial(_run_held, hold, function), *arguments))

    return following


def _start_held(hold: Hold, start: Callable[[], Any]) -> Any:
    hold.owner.holds.add(hold)
    try:
        return start()
    except RuntimeError, TypeError:  # there are too many threads, or the call is wrong
        hold.owner.holds.discard(hold)
        raise


def _run_thread(hold: Hold, run: Callable[[], None], thread: threading.Thread) -> None:
    try:
        _run_held(hold, run)
    finally:
        vars(thread).pop("run", None)


def _run_held(hold: Hold, function: Any, /, *arguments: Any, **keywords: Any) -> None:
    try:
        with thread_working_for(hold):
            function(*arguments, **keywords)
    except asyncio.CancelledError, CancelledError:  # the second from a future that a stop ended
        if hold.owner.stopped_at is None:
            raise
    finally:
        hold.drop()


def _claiming(join: Any) -> Any:
    def claiming(thread: Any, *arguments: Any, **keywords: Any) -> Any:
        waiter, awaited = current_hold(), getattr(thread, _HOLD, None)
        if waiter and awaited and awaited.owner is waiter.owner and waiter.is_owned():
            awaited.is_claimed = True
        return join(thread, *arguments, **keywords)

    return claiming


class _Job:
    """A function that a pool's thread runs for a task."""

    def __init__(self, owner: Owner, function: Any) -> None:
        self.hold = Hold(owner, POOL_WORK, _name_of_job(function))
        receiver = getattr(_work_of(function), "__self__", None)
        if receiver is not None and origins.is_started_by_app():
            self.hold.receiver = id(receiver)
        self._function = function
        self._submitter = inherited_hold()

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        # It may enter a copy of its submitter's context, as `asyncio.to_thread` has it do.
        stand_ins = self._submitter.stand_ins if self._submitter else {}
        stand_ins[threading.get_ident()] = self.hold
        try:
            if self.hold.owner.is_fenced and self.hold.is_owned():
                raise Stopped
            with thread_working_for(self.hold):
                return self._function(*arguments, **keywords)
        finally:
            stand_ins.pop(threading.get_ident(), None)


def _work_of(function: Any) -> Any:
    """Without the context in which `asyncio.to_thread` has it run."""
    runs_context = isinstance(getattr(getattr(function, "func", None), "__self__", None), Context)
    return function.args[0] if runs_context and function.args else function


def _name_of_job(function: Any) -> str:
    return origins.name_of(_work_of(function))


def _owner_of_app_job(function: Any, arguments: tuple[Any, ...]) -> Owner | None:
    """A service that a task has started, as a scheduler, may give a pool the app's own function."""
    runs = [function, *arguments, *(getattr(each, "func", None) for each in arguments)]
    hold = any(map(origins.is_app_code, runs)) and hold_under_service(POOL_WORK, "")
    return hold.owner if hold else None


def _following_future(submit: Any) -> Any:
    accounting = _accounting_for_future(submit)

    def following(executor: Any, /, *given: Any, **keywords: Any) -> Any:
        if isinstance(executor, InterpreterPoolExecutor):  # nothing of ours runs in its workers
            return accounting(executor, *given, **keywords)
        if not given and "fn" not in keywords:
            return submit(executor, **keywords)
        fn, arguments = (given[0], given[1:]) if given else (keywords.pop("fn"), ())
        if (
            inherited_hold() is None
            or (owner := pass_fence() or _owner_of_app_job(fn, arguments)) is None
        ):
            return submit(executor, fn, *arguments, **keywords)
        job = _Job(owner, fn)
        is_local = isinstance(executor, ThreadPoolExecutor)
        with detached():
            sent = job if is_local else pool_workers.Job(owner, fn)
            future = submit(executor, sent, *arguments, **keywords)
        _hold_future(job.hold, future)
        return future

    return following


def _following_callback(add: Any) -> Any:
    def following(future: Any, fn: Any) -> Any:
        return add(future, _as_callback(fn))

    return following


def _as_callback(function: Any) -> Any:
    """A pool calls it in a thread of its own, which a stop must not end."""
    hold = current_hold()
    if not (hold and hold.is_owned() and origins.is_app_code(function)):
        return function

    def callback(result: Any) -> None:
        own = Hold(hold.owner, POOL_WORK, origins.name_of(function))
        hold.owner.holds.add(own)
        try:
            with working_for(own), suppress(Stopped):
                function(result)
        finally:
            own.drop()

    return callback


def _following_result(submit: Any) -> Any:
    def following(workers: Any, func: Any, *arguments: Any, **keywords: Any) -> Any:
        if inherited_hold() is None or (owner := pass_fence()) is None:
            return submit(workers, func, *arguments, **keywords)
        job = _Job(owner, func)
        sent = job if isinstance(workers, pool.ThreadPool) else pool_workers.Job(owner, func)
        for name in keywords.keys() & {"callback", "error_callback"}:
            keywords[name] = _as_callback(keywords[name])
        # The results of a chunked `imap` come in a generator, which hides their job.
        before = set(workers._cache) if submit.__name__.startswith("imap") else None
        result = submit(workers, partial(pool_workers.as_failure, sent), *arguments, **keywords)
        for number in [result._job] if before is None else workers._cache.keys() - before:
            job.hold.unit = workers._cache.get(number)
        if len(owner.holds).bit_count() == 1:  # each time that there are twice as many
            owner.holds -= {each for each in owner.holds.copy() if not each.is_alive()}
        if job.hold.unit is not None:
            owner.holds.add(job.hold)
        return result

    return following


def _following_anyio(run_sync: Any) -> Any:
    async def following(backend: Any, func: Any, *arguments: Any, **keywords: Any) -> Any:
        if inherited_hold() is None or (owner := pass_fence()) is None:
            return await run_sync(backend, func, *arguments, **keywords)
        job = _Job(owner, func)

        def run(*given: Any) -> Any:
            owner.holds.add(job.hold)
            try:
                return job(*given)
            finally:
                job.hold.drop()

        with detached():
            return await run_sync(backend, run, *arguments, **keywords)

    return following


def _following_anyio_process(run_sync: Any) -> Any:
    async def following(func: Any, *arguments: Any, **keywords: Any) -> Any:
        if (owner := pass_fence()) is None:
            return await run_sync(func, *arguments, **keywords)
        with detached():  # when the wait is cancelled, anyio ends the worker that has this job
            return await run_sync(pool_workers.Job(owner, func), *arguments, **keywords)

    return following
