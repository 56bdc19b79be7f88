"""Following a task into anyio's groups, which are cancelled whole with any one of their tasks.

The group may be the app's, or that of a client which all tasks share.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

from anyio._backends import _asyncio as anyio_backend
from anyio.from_thread import BlockingPortal

from treeship_a2a.containment import origins
from treeship_a2a.containment.asyncio_tasks import owner_of_new_task
from treeship_a2a.containment.owner import (
    ASYNCIO_TASK,
    Hold,
    current_hold,
    detached,
    hold_in,
    hold_under_service,
    holding,
    is_used_by_app,
    working_for,
)
from treeship_a2a.patching import patch


class _SentByApp(partial[Any]):
    """A function that the app has given to a portal, whose group cannot see the caller."""


def install() -> None:
    patch(anyio_backend.TaskGroup, "start_soon", _following_start_soon)
    patch(anyio_backend.TaskGroup, "start", _following_start)
    patch(anyio_backend.TaskGroup, "create_task", _following_coroutine)
    patch(BlockingPortal, "start_task_soon", _following_portal)  # `call` goes through it
    patch(BlockingPortal, "start_task", _following_portal)


def _following_portal(start: Any) -> Any:
    def following(portal: Any, func: Any, *arguments: Any, **keywords: Any) -> Any:
        is_apps = callable(func) and is_used_by_app(portal)
        return start(portal, _SentByApp(func) if is_apps else func, *arguments, **keywords)

    return following


def _following_start_soon(start_soon: Any) -> Any:
    def following(group: Any, func: Any, *arguments: Any, **keywords: Any) -> Any:
        if (hold := _hold_for(group, func, *arguments)) is None:
            return start_soon(group, func, *arguments, **keywords)
        with _starting(hold):
            return start_soon(group, _held(hold, func), *arguments, **keywords)

    return following


def _following_start(start: Any) -> Any:
    async def following(group: Any, func: Any, *arguments: Any, **keywords: Any) -> Any:
        if (hold := _hold_for(group, func, *arguments)) is None:
            return await start(group, func, *arguments, **keywords)
        with _starting(hold):
            return await start(group, _held(hold, func), *arguments, **keywords)

    return following


def _following_coroutine(create_task: Any) -> Any:
    def following(group: Any, coro: Any, **keywords: Any) -> Any:
        if not asyncio.iscoroutine(coro) or (hold := _hold_for(group, coro)) is None:
            return create_task(group, coro, **keywords)
        with _starting(hold):
            return create_task(group, _run(hold, coro), **keywords)

    return following


def _hold_for(group: Any, work: Any, *arguments: Any) -> Hold | None:
    """None where the usual rule serves: for a library's code in a group of the task's own."""
    if (starter := current_hold()) is None:
        return None
    name = origins.name_of(work)
    is_apps = origins.is_started_by_app() or _SentByApp in map(type, arguments)
    if not is_apps:
        host_task = group.cancel_scope._host_task
        host = hold_in(host_task) if host_task else None
        if host and host.owner is starter.owner and host.is_owned():
            return None
        is_apps = any(map(origins.is_app_code, (work, *arguments)))
    if is_apps and (owner := owner_of_new_task()):
        return Hold(owner, ASYNCIO_TASK, name)
    return hold_under_service(ASYNCIO_TASK, name)


@contextmanager
def _starting(hold: Hold) -> Iterator[None]:
    """The new task takes up `hold` itself, as anyio may make it without the loop's help."""
    hold.owner.holds.add(hold)
    try:
        with detached():
            yield
    except BaseException:
        if hold.unit is None:
            hold.drop()
        raise


def _held(hold: Hold, function: Any) -> Any:
    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        with working_for(hold):
            coroutine = function(*arguments, **keywords)
        return _run(hold, coroutine) if asyncio.iscoroutine(coroutine) else coroutine

    return call


async def _run(hold: Hold, coroutine: Any) -> Any:
    """A stop ends it quietly, which spares the group."""
    hold.unit = asyncio.current_task()
    holding.set(hold)
    try:
        return await coroutine
    except asyncio.CancelledError:
        if not (hold.owner.stopped_at and hold.is_owned()):
            raise
    finally:
        hold.drop()
