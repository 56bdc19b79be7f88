"""Following the asyncio tasks that a task creates, and cancelling them."""

import asyncio
import gc
import sys
from collections.abc import Coroutine, Iterable
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

from treeship_a2a.containment import origins
from treeship_a2a.containment.fence import Stopped, is_stop, pass_fence
from treeship_a2a.containment.owner import (
    ASYNCIO_TASK,
    Hold,
    Owner,
    by_runner,
    current_hold,
    detached,
    hold_in,
    hold_under_service,
    holding,
    inherited_hold,
    running_task,
    working_for,
)
from treeship_a2a.patching import patch

#: Seconds between cancellations of a task that swallows them.
_AGAIN_AFTER = 0.2
_STARTING = object()
#: For each object whose callbacks set timers: the one conversation that it serves, or None.
_timer_users: WeakKeyDictionary[object, object] = WeakKeyDictionary()


def loop_classes() -> list[type]:
    uvloop = getattr(sys.modules.get("uvloop"), "Loop", None)
    return [asyncio.BaseEventLoop, uvloop] if uvloop else [asyncio.BaseEventLoop]


def install() -> None:
    # On the class, which leaves the task factory to the app.
    for loop in loop_classes():
        patch(loop, "create_task", _following)
    follow_timers()


def follow_timers() -> None:
    """Call this before the app starts up, which may be when it sets its own."""
    # Each loop's other method for timers goes through this one.
    patch(asyncio.BaseEventLoop, "call_at", partial(_following_timers, is_absolute=True))
    for loop in loop_classes()[1:]:
        patch(loop, "call_later", partial(_following_timers, is_absolute=False))


def start_for[T](hold: Hold, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Run `coroutine` in an asyncio task that is `hold`'s. Drop the hold when that has ended."""
    hold.owner.holds.add(hold)
    hold.unit = _STARTING
    with working_for(hold):
        task = hold.unit = asyncio.create_task(coroutine)
    return task


def _following(create_task: Any) -> Any:
    def following(loop: Any, coro: Any, **keywords: Any) -> Any:
        held = holding.get()
        if held is None:
            held = current_hold() if copy_context() else _hold_behind_empty_context(coro)
            if held is None:
                return create_task(loop, coro, **keywords)
            with working_for(held):
                return following(loop, coro, **keywords)
        if held.unit is _STARTING:  # `start_for` has made its hold
            held.unit = None
            return create_task(loop, coro, **keywords)
        if (hold := _hold_for(coro)) is None:
            return create_task(loop, coro, **keywords)
        given: Context | None = keywords.get("context")
        parent = None if given is None else given.get(holding)
        if given is not None and parent is None and not hold.is_library:
            with suppress(RuntimeError):  # it is in use
                given.run(holding.set, hold)
        hold.is_being_made = True
        with working_for(hold):
            task = hold.unit = create_task(loop, coro, **keywords)
        hold.is_being_made = False

        def drop(_: object) -> None:
            hold.drop()
            if parent:
                parent.stand_ins.pop(task, None)
            by_runner.pop(task, None)

        if parent:
            parent.stand_ins[task] = hold
        elif given is not None:
            by_runner[task] = hold
        hold.owner.holds.add(hold)
        task.add_done_callback(drop)
        return task

    return following


def _hold_behind_empty_context(coroutine: Any) -> Hold | None:
    """Libraries enter an empty context to start a service. For the app, `detached` does that."""
    task = running_task() if origins.is_app_code(coroutine) else None
    return hold_in(task) if task else None


def adopt_strays(loops: Iterable[asyncio.AbstractEventLoop]) -> set[Owner]:
    """Follow the app's tasks that `asyncio.Task` made directly. Returns all their owners."""
    owners = set()
    for task in (task for loop in loops for task in asyncio.all_tasks(loop)):
        hold = hold_in(task) if origins.is_app_code(task.get_coro()) else None
        if hold and hold.is_owned():
            owners.add(hold.owner)
            if hold.unit is not task:
                own = hold.stand_ins[task] = Hold(hold.owner, ASYNCIO_TASK, task.get_name())
                own.unit = task
                hold.owner.holds.add(own)
    return owners


def _following_timers(call: Any, *, is_absolute: bool) -> Any:
    def following(loop: Any, /, *arguments: Any, **keywords: Any) -> Any:
        time: Any = arguments[0] if arguments else keywords.get("when", keywords.get("delay"))
        callback = arguments[1] if len(arguments) > 1 else keywords.get("callback")
        if not running_task() and _is_shared_chain(callback):
            with detached():
                return call(loop, *arguments, **keywords)
        timer = call(loop, *arguments, **keywords)
        if (hold := inherited_hold()) and origins.is_app_code(callback):
            hold.owner.note_timer(timer, time - loop.time() if is_absolute else time)
        return timer

    return following


def _is_shared_chain(callback: Any) -> bool:
    """A library's chain of timers, as a scheduler's, keeps the context of whoever last woke it."""
    hold = inherited_hold()
    user = hold.owner.conversation if hold else None
    with suppress(AttributeError, TypeError):  # it is no method, or its object cannot be a key
        if _timer_users.setdefault(callback.__self__, user) != user:
            _timer_users[callback.__self__] = None
        return _timer_users[callback.__self__] is None and not origins.is_called_by_app()
    return False


def owner_of_new_task() -> Owner | None:
    try:
        return pass_fence()
    except Stopped:  # it is cancelled like the rest, which asyncio's callers are ready for
        return starter.owner if (starter := current_hold()) else None


def _hold_for(coroutine: Any) -> Hold | None:
    if (owner := owner_of_new_task()) is None:
        return hold_under_service(ASYNCIO_TASK, origins.name_of(coroutine))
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


def _is_handling_the_stop(task: asyncio.Task[Any]) -> bool:
    if getattr(task, "_must_cancel", False):  # it has yet to hear of it
        return True
    if any(map(origins.is_in_finally, origins.frames_awaiting(task))):
        return True
    # A suspended coroutine refers to the exception that it is handling, and shows it no other way.
    held = gc.get_referents(*origins.awaiting(task))
    return any(isinstance(each, BaseException) and is_stop(each) for each in held)
