"""Following the asyncio tasks that a task creates, and cancelling them."""

import asyncio
import gc
import sys
from collections.abc import Coroutine
from contextvars import Context
from time import monotonic
from typing import Any, TypeVar

from treeship_a2a.containment import origins
from treeship_a2a.containment.fence import Stopped, is_stop, pass_fence
from treeship_a2a.containment.owner import ASYNCIO_TASK, Hold, current_hold, holding
from treeship_a2a.patching import patch

#: Seconds between cancellations of a task that swallows them.
_AGAIN_AFTER = 0.2
_STARTING = object()

T = TypeVar("T")


def loop_classes() -> list[type]:
    uvloop = getattr(sys.modules.get("uvloop"), "Loop", None)
    return [asyncio.BaseEventLoop, uvloop] if uvloop else [asyncio.BaseEventLoop]


def install() -> None:
    # On the class, which leaves the task factory to the app.
    for loop in loop_classes():
        patch(loop, "create_task", _following)


def start_for(hold: Hold, coroutine: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
    """Run `coroutine` in an asyncio task that is `hold`'s. Drop the hold when that has ended."""
    hold.owner.holds.add(hold)
    token, hold.unit = holding.set(hold), _STARTING
    try:
        task = hold.unit = asyncio.create_task(coroutine)
    finally:
        holding.reset(token)
    return task


def _following(create_task: Any) -> Any:
    def following(loop: Any, coro: Any, **keywords: Any) -> Any:
        held = holding.get()
        is_held_already = held is not None and held.unit is _STARTING
        if held is None or is_held_already or (hold := _hold_for(coro)) is None:
            if held and is_held_already:
                held.unit = None
            return create_task(loop, coro, **keywords)
        given: Context | None = keywords.get("context")
        parent = None if given is None else given.get(holding)
        token = holding.set(hold)
        try:
            task = hold.unit = create_task(loop, coro, **keywords)
        finally:
            holding.reset(token)

        def drop(_: object) -> None:
            hold.drop()
            if parent:
                parent.stand_ins.pop(task, None)

        if parent:
            parent.stand_ins[task] = hold
        hold.owner.holds.add(hold)
        task.add_done_callback(drop)
        return task

    return following


def _hold_for(coroutine: Any) -> Hold | None:
    try:
        owner = pass_fence()
    except Stopped:  # it is cancelled like the rest, which asyncio's callers are ready for
        owner = starter.owner if (starter := current_hold()) else None
    if owner is None:
        return None
    is_apps = origins.is_app_code(coroutine) or origins.is_started_by_app()
    hold = Hold(owner, ASYNCIO_TASK, origins.name_of(coroutine), is_library=not is_apps)
    hold.note_entry(coroutine)
    return hold


def cancel_if_due(hold: Hold) -> None:
    """Cancel the task, unless it is cleaning up after the stop. Call this on its loop."""
    task, owner, now = hold.unit, hold.owner, monotonic()
    if task is None or not hold.is_working() or not owner.may_cancel(hold):
        return
    if hold.told_at is None and task.cancelling():  # by whatever awaited it
        hold.told_at = now
    if now < owner.cleanup_ends and _is_handling_the_stop(task):
        return
    if hold.told_at is None or not task.cancelling() or now >= hold.told_at + _AGAIN_AFTER:
        hold.told_at = now
        task.cancel()


def _is_handling_the_stop(task: "asyncio.Task[Any]") -> bool:
    if getattr(task, "_must_cancel", False):  # it has yet to hear of it
        return True
    # A suspended coroutine refers to the exception that it is handling, and shows it no other way.
    held = gc.get_referents(*origins.awaiting(task))
    return any(isinstance(each, BaseException) and is_stop(each) for each in held)
