"""Following a task into anyio's groups, which are cancelled whole with any one of their tasks.

The group may be the app's, or that of a client which all tasks share.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

from anyio._backends import _asyncio as anyio_backend

from treeship_a2a.containment import origins
from treeship_a2a.containment.asyncio_tasks import owner_of_new_task
from treeship_a2a.containment.owner import (
    ASYNCIO_TASK,
    Hold,
    current_hold,
    hold_in,
    hold_under_service,
)
from treeship_a2a.patching import patch


def install() -> None:
    patch(anyio_backend.TaskGroup, "start_soon", _following_start_soon)
    patch(anyio_backend.TaskGroup, "start", _following_start)
    patch(anyio_backend.TaskGroup, "create_task", _following_coroutine)


def _following_start_soon(start_soon: Any) -> Any:
    def following(group: Any, func: Any, *arguments: Any, **keywords: Any) -> Any:
        if (hold := _hold_for(group, func)) is None:
            return start_soon(group, func, *arguments, **keywords)
        with _starting(hold):
            return start_soon(group, _quiet(hold, func), *arguments, **keywords)

    return following


def _following_start(start: Any) -> Any:
    async def following(group: Any, func: Any, *arguments: Any, **keywords: Any) -> Any:
        if (hold := _hold_for(group, func)) is None:
            return await start(group, func, *arguments, **keywords)
        with _starting(hold):
            return await start(group, _quiet(hold, func), *arguments, **keywords)

    return following


def _following_coroutine(create_task: Any) -> Any:
    def following(group: Any, coro: Any, **keywords: Any) -> Any:
        if (hold := _hold_for(group, coro)) is None:
            return create_task(group, coro, **keywords)
        with _starting(hold):
            return create_task(group, _ending_quietly(hold, coro), **keywords)

    return following


def _hold_for(group: Any, work: Any) -> Hold | None:
    """None where the usual rule serves: for a library's code in a group of the task's own."""
    starter = current_hold()
    if starter is None or starter.next_task:
        return None
    if origins.is_started_by_app() and (owner := owner_of_new_task()):
        return Hold(owner, ASYNCIO_TASK, origins.name_of(work))
    host_task = group.cancel_scope._host_task
    host = hold_in(host_task) if host_task else None
    if host and host.owner is starter.owner and host.is_owned():
        return None
    return hold_under_service(ASYNCIO_TASK, origins.name_of(work))


@contextmanager
def _starting(hold: Hold) -> Iterator[None]:
    starter = current_hold() or hold
    starter.next_task = hold
    try:
        yield
    finally:
        starter.next_task = None


def _quiet(hold: Hold, function: Any) -> Any:
    @wraps(function)
    async def run(*arguments: Any, **keywords: Any) -> Any:
        return await _ending_quietly(hold, function(*arguments, **keywords))

    return run


async def _ending_quietly(hold: Hold, coroutine: Any) -> Any:
    try:
        return await coroutine
    except asyncio.CancelledError:
        if not (hold.owner.stopped_at and hold.is_owned()):
            raise
