"""One call of an executor: checked on receipt, and cancelled when a halt covers it."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import copy_context
from typing import Any

from treeship_a2a.core.actors import Actors
from treeship_a2a.core.errors import Refused, Unavailable
from treeship_a2a.core.refusals import Verdict
from treeship_a2a.gate.gate import Gate
from treeship_a2a.gate.runs import RUN_ATTRIBUTE, Run, current_run
from treeship_a2a.server.events import FencedQueue, final_event

logger = logging.getLogger("treeship_a2a")

#: Seconds that a cancelled executor has to clean up before it is cancelled again. After the
#: second such wait it is reported as having ignored the cancellation.
GRACE = 0.4
#: Seconds that an executor's own `cancel` may take.
_CLEANUP_LIMIT = 10.0

Execute = Callable[[Any, Any], Coroutine[Any, Any, None]]

_unawaited: set[asyncio.Task[None]] = set()


async def supervise(
    gate: Gate, actors: Actors, executor: Any, execute: Execute, context: Any, queue: Any
) -> None:
    if actors.service != gate.service:
        actors = actors._replace(service=gate.service)
    outer: Run | None = getattr(context, RUN_ATTRIBUTE, None)
    if outer and (gate.rules, actors) in ((r.gate.rules, r.actors) for r in outer.and_outer()):
        if outer in outer.gate.watch.runs.active:
            await execute(context, queue)  # guarded twice, which must not sign two receipts
            return
        outer = None
    run, active = Run(gate, actors, outer), gate.watch.runs.active
    # Listed before the check, so that a new halt is seen by the one or the other.
    gate.watch.rounds.follow(run)
    try:
        verdict = gate.judge(actors, just_admitted=True)
        if (verdict or gate.freshness.outage) and await _reject(run, verdict, context, queue):
            return
        fenced = FencedQueue(queue, run)
        setattr(context, RUN_ATTRIBUTE, run)
        variables = copy_context()
        variables.run(current_run.set, run)
        # A task of its own, so that an executor that will not end can be left behind.
        task = run.wake.get_loop().create_task(execute(context, fenced), context=variables)
        task.add_done_callback(run.rouse)
        run.task = task
        cancellation = None
        try:
            await run.wake
        except asyncio.CancelledError as error:
            cancellation = error
            await _pass_on_cancellation(run, task)
        had_finished = task.done() and not run.interrupted
        if run.verdict and not (had_finished and fenced.has_final_answer()):
            run.cancel_once()
            stopping = _stop(run, run.verdict, _keep(task), executor, context, fenced, had_finished)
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
    finally:
        active.discard(run)
        run.task = None  # the SDK keeps the context, and so the run, until it is collected


async def _reject(run: Run, verdict: Verdict | None, context: Any, queue: Any) -> bool:
    gate = run.gate
    refused: Refused
    if verdict:
        gate.watch.runs.active.discard(run)
        refused = await gate.refuse(verdict, "receipt", **_ids_of(context))
    elif gate.strict:
        refused = Unavailable()
    else:
        gate.on_outage(gate.freshness.outage)
        return False
    has_task = context.current_task is not None
    # A task that has ended could not take the retry that `unavailable` asks for.
    state = "input-required" if refused.retryable and has_task else "rejected"
    await queue.enqueue_event(final_event(context, state, refused, has_task=has_task))
    return True


async def _pass_on_cancellation(run: Run, task: asyncio.Task[None]) -> None:
    """The SDK or an outer gate cancelled us. An executor that shrugs must stay within reach."""
    is_halt = any(each.verdict for each in run.and_outer())
    while not run.verdict and not task.done():
        if is_halt:
            run.cancel_once()
        else:
            task.cancel()
        is_halt = False
        run.wake = task.get_loop().create_future()
        with suppress(asyncio.CancelledError):
            if not run.verdict:
                await run.wake


async def _stop(
    run: Run,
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
    run.gate.watch.runs.settle(run, verdict.halt.id, ended=outcome == "ended")
    halted = await run.gate.refuse(verdict, "running", executor=outcome, **_ids_of(context))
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
