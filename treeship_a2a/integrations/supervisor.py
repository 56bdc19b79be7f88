"""One call of an executor: checked on receipt, and cancelled when a halt covers it."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, NamedTuple

from treeship_a2a.core.actors import Actors
from treeship_a2a.core.receipts import Verdict
from treeship_a2a.errors import Refused, Unavailable
from treeship_a2a.gate.gate import Gate
from treeship_a2a.gate.tasks import RUN_ATTRIBUTE, Duty, Run, current_run
from treeship_a2a.integrations.identity import TooManyClaims
from treeship_a2a.integrations.sdk_internals import final_event, state_name

logger = logging.getLogger("treeship_a2a")

#: Seconds that a cancelled executor has to clean up before it is cancelled again. After the
#: second such wait it is reported as having ignored the cancellation.
GRACE = 0.4
#: Seconds that an executor's own `cancel` may take.
_CLEANUP_LIMIT = 10.0

_TERMINAL = ("completed", "canceled", "failed", "rejected")

Execute = Callable[[Any, Any], Coroutine[Any, Any, None]]

_unawaited: set[asyncio.Task[None]] = set()


class Subject(NamedTuple):
    """A task as one gate knows it."""

    gate: Gate
    actors: Actors
    doubt: str | None = None
    has_too_many_claims: bool = False


class FencedQueue:
    """The executor's event queue, which drops what it publishes once its task is halted."""

    __slots__ = ("_last_status", "_run", "has_replied", "has_task", "inner")

    def __init__(self, queue: Any, run: Run) -> None:
        self.inner = queue
        self._run = run
        self._last_status: Any = None
        self.has_task = self.has_replied = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    async def enqueue_event(self, event: Any) -> None:
        if self._run.stopped_by:
            # Between blocking steps this may be its only await, so the cancellation lands here.
            if not self._run.interrupted:
                self._run.note_raising()
                raise asyncio.CancelledError
            await asyncio.sleep(0)
            return
        await self.inner.enqueue_event(event)
        if type(event).__name__ == "Message":
            self.has_replied = True
        else:
            self.has_task = True
            self._last_status = getattr(event, "status", self._last_status)

    async def close(self, *arguments: Any, **keywords: Any) -> None:
        # An executor that closes its queue while it is cancelled would lock out the receipt.
        if not self._run.stopped_by:
            await self.inner.close(*arguments, **keywords)

    def has_final_answer(self) -> bool:
        status = self._last_status
        return self.has_replied or (status is not None and state_name(status.state) in _TERMINAL)


async def supervise(
    subjects: list[Subject], executor: Any, execute: Execute, context: Any, queue: Any
) -> None:
    # One guarded executor may call another, which must not sign two receipts.
    outer: Run | None = getattr(context, RUN_ATTRIBUTE, None)
    if outer and outer.is_listed:
        if await _admits(outer, subjects, context, queue):
            await execute(context, queue)
        return
    run = Run()
    try:
        if await _admits(run, subjects, context, queue):
            await _run(run, executor, execute, context, FencedQueue(queue, run))
    finally:
        run.unlist()
        run.task = None  # the SDK keeps the context, and so the run, until it is collected


async def _admits(run: Run, subjects: list[Subject], context: Any, queue: Any) -> bool:
    """List the run with each gate. If one objects, end the task with its refusal."""
    refused: Refused | None = None
    for gate, actors, doubt, has_too_many_claims in subjects:
        await gate.started()
        decision = gate.take_on(run, actors, doubt)
        if isinstance(decision, Verdict):
            if not isinstance(queue, FencedQueue):
                run.unlist()
            refused = await gate.refuse(decision, "receipt", **_ids_of(context))
            break
        if has_too_many_claims or (decision and not refused):
            refused = TooManyClaims() if has_too_many_claims else Unavailable()
    if refused:
        has_task = context.current_task is not None or getattr(queue, "has_task", False)
        # A task that has ended could not take the retry that `unavailable` asks for.
        state = "input-required" if refused.retryable and has_task else "rejected"
        await queue.enqueue_event(final_event(context, state, refused, has_task=has_task))
    return refused is None


async def _run(
    run: Run, executor: Any, execute: Execute, context: Any, fenced: FencedQueue
) -> None:
    setattr(context, RUN_ATTRIBUTE, run)
    # A task of its own, so that an executor that will not end can be left behind. It takes the
    # variable from our context, as an app's task factory may accept no `context`.
    token = current_run.set(run)
    task = run.task = asyncio.create_task(execute(context, fenced))
    current_run.reset(token)
    task.add_done_callback(run.rouse)
    cancellation = None
    try:
        await run.wake
    except asyncio.CancelledError as error:
        cancellation = error
        await _pass_on_cancellation(run, task)
    had_finished = task.done() and not run.interrupted
    if run.stopped_by and not (had_finished and fenced.has_final_answer()):
        run.cancel_once()
        stopping = _stop(run, *run.stopped_by, _keep(task), executor, context, fenced, had_finished)
        stop = _keep(asyncio.create_task(stopping))
        # A halted caller may still cancel its task, which must not call off the stop.
        while not stop.done():
            try:
                await asyncio.shield(stop)
            except asyncio.CancelledError as error:
                cancellation = error
    else:
        task.result()
    if cancellation:
        raise cancellation


async def _pass_on_cancellation(run: Run, task: asyncio.Task[None]) -> None:
    """The SDK cancelled us. An executor that shrugs must stay within reach."""
    while not run.stopped_by and not task.done():
        task.cancel()
        run.wake = task.get_loop().create_future()
        with suppress(asyncio.CancelledError):
            if not run.stopped_by:
                await run.wake


async def _stop(
    run: Run,
    duty: Duty,
    verdict: Verdict,
    task: asyncio.Task[None],
    executor: Any,
    context: Any,
    fenced: FencedQueue,
    had_finished: bool,
) -> None:
    # Its own cancel() is where an executor ends its threads and subprocesses.
    _keep(asyncio.create_task(_ask_to_cancel(executor, context, fenced)))
    outcome = "finished_first" if had_finished else "ended"
    if not await _ends(task):
        _cancel_until_done(task)
        logger.error("the executor of the halted task %r ignores cancellation", context.task_id)
        outcome = "ignored_cancellation"
    run.unlist(ended=outcome == "ended")
    halted = await duty.gate.refuse(verdict, "running", executor=outcome, **_ids_of(context))
    if not fenced.has_final_answer():
        has_task = fenced.has_task or context.current_task is not None
        event = final_event(context, "canceled", halted, has_task=has_task)
        await fenced.inner.enqueue_event(event)


async def _ends(task: asyncio.Task[None]) -> bool:
    """Give a cancelled executor its grace, twice, and say whether it ended."""
    for _ in range(2):
        if not task.done():
            await asyncio.wait([task], timeout=GRACE)
            task.cancel()
    return task.done()


async def _ask_to_cancel(executor: Any, context: Any, fenced: FencedQueue) -> None:
    with suppress(Exception):  # many executors' cancel() only raises
        async with asyncio.timeout(_CLEANUP_LIMIT):
            await executor.cancel(context, fenced)


def _ids_of(context: Any) -> dict[str, str | None]:
    message = context.message
    return {"task_id": context.task_id, "message_id": message.message_id if message else None}


def _keep(task: asyncio.Task[None]) -> asyncio.Task[None]:
    """Hold a task that nobody awaits until it ends; how it ends no longer matters."""
    _unawaited.add(task)
    task.add_done_callback(_forget)
    return task


def _forget(task: asyncio.Task[None]) -> None:
    _unawaited.discard(task)
    if not task.cancelled():
        task.exception()


def _cancel_until_done(task: asyncio.Task[None]) -> None:
    if task.cancel():
        task.get_loop().call_later(GRACE, _cancel_until_done, task)
