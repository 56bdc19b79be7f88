"""Following a task into threads and pools. A job in a pool is the task's, and the worker never."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextvars import Context
from functools import partial
from multiprocessing import pool
from types import MethodType
from typing import Any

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
    holding,
)
from treeship_a2a.patching import patch

_HOLD = "_treeship_a2a_hold"


def install() -> None:
    patch(threading.Thread, "start", _following_thread)
    if "start" in vars(threading.Timer):  # OpenTelemetry's, which goes past ours
        patch(threading.Timer, "start", _following_thread)
    patch(threading.Thread, "join", _claiming)
    for executor in (ThreadPoolExecutor, ProcessPoolExecutor):
        patch(executor, "submit", _following_future)
    for name in ("apply_async", "_map_async", "imap", "imap_unordered"):
        patch(pool.Pool, name, _following_result)
    patch(anyio_backend.AsyncIOBackend, "run_sync_in_worker_thread", _following_anyio)


def _following_thread(start: Any) -> Any:
    def following(thread: Any) -> Any:
        if holding.get() is None or hasattr(thread, _HOLD) or (owner := pass_fence()) is None:
            return start(thread)
        hold = Hold(owner, THREAD, thread.name, is_library=not origins.runs_app_code(thread))
        hold.unit = thread
        hold.note_entry(getattr(thread, "_target", None))
        setattr(thread, _HOLD, hold)
        thread.run = MethodType(partial(_run_thread, hold, thread.run), thread)  # as Sentry expects
        owner.holds.add(hold)
        try:
            return start(thread)
        except RuntimeError:  # there are too many, or it has been started
            owner.holds.discard(hold)
            raise

    return following


def _run_thread(hold: Hold, run: Callable[[], None], thread: threading.Thread) -> None:
    holding.set(hold)
    try:
        run()
    except asyncio.CancelledError:
        if hold.owner.stopped_at is None:
            raise
    finally:
        vars(thread).pop("run", None)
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
        self._function = function
        self._submitter = holding.get()

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        # It may enter a copy of its submitter's context, as `asyncio.to_thread` has it do.
        stand_ins, thread = (
            self._submitter.stand_ins if self._submitter else {},
            threading.get_ident(),
        )
        token, stand_ins[thread] = holding.set(self.hold), self.hold
        try:
            if self.hold.owner.is_fenced:
                raise Stopped
            return self._function(*arguments, **keywords)
        finally:
            stand_ins.pop(thread, None)
            holding.reset(token)


def _name_of_job(function: Any) -> str:
    runs_context = isinstance(getattr(getattr(function, "func", None), "__self__", None), Context)
    return origins.name_of(function.args[0] if runs_context and function.args else function)


def _following_future(submit: Any) -> Any:
    def following(executor: Any, fn: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if holding.get() is None or (owner := pass_fence()) is None:
            return submit(executor, fn, *arguments, **keywords)
        job = _Job(owner, fn)
        is_local = isinstance(executor, ThreadPoolExecutor)
        with detached():
            sent = job if is_local else pool_workers.Job(owner, fn)
            future = job.hold.unit = submit(executor, sent, *arguments, **keywords)
        owner.holds.add(job.hold)
        future.add_done_callback(job.hold.drop)
        return future

    return following


def _following_result(submit: Any) -> Any:
    def following(workers: Any, func: Any, *arguments: Any, **keywords: Any) -> Any:
        if holding.get() is None or (owner := pass_fence()) is None:
            return submit(workers, func, *arguments, **keywords)
        job = _Job(owner, func)
        sent = job if isinstance(workers, pool.ThreadPool) else pool_workers.Job(owner, func)
        before = set(workers._cache)
        result = submit(workers, partial(pool_workers.as_failure, sent), *arguments, **keywords)
        for number in workers._cache.keys() - before:  # chunked results hide theirs in a generator
            job.hold.unit = workers._cache.get(number)
        ended = [each for each in owner.holds.copy() if not each.is_alive()]
        owner.holds.difference_update(ended)
        if job.hold.unit is not None:
            owner.holds.add(job.hold)
        return result

    return following


def _following_anyio(run_sync: Any) -> Any:
    async def following(backend: Any, func: Any, *arguments: Any, **keywords: Any) -> Any:
        if holding.get() is None or (owner := pass_fence()) is None:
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
