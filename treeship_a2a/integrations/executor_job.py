"""One call of an a2a-sdk executor, as a job for the supervisor."""

import asyncio
from collections.abc import Callable, Coroutine
from time import monotonic
from typing import Any

from treeship_a2a.containment.fence import Stopped
from treeship_a2a.containment.owner import current_hold, detached
from treeship_a2a.gate.tasks import RUN_ATTRIBUTE, Run
from treeship_a2a.integrations import sdk_internals as sdk
from treeship_a2a.integrations.protocol import WORKING
from treeship_a2a.integrations.supervisor import Ending, Job

Method = Callable[[Any, Any], Coroutine[Any, Any, None]]


class FencedQueue:
    """The executor's event queue, which drops what it publishes once its task is stopped."""

    __slots__ = ("_run", "has_replied", "has_task", "inner", "status")

    def __init__(self, queue: Any, run: Run) -> None:
        self.inner = queue
        self._run = run
        self.status: Any = None
        self.has_task = self.has_replied = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    async def enqueue_event(self, event: Any) -> None:
        if self._run.stopped_at:
            # Between blocking steps this may be its only await, so the stop lands here.
            if (hold := current_hold()) and hold.owner is self._run and hold.told_at is None:
                hold.told_at = monotonic()
                raise Stopped
            await asyncio.sleep(0)
            return
        with detached():
            await self.inner.enqueue_event(event)
        if type(event).__name__ == "Message":
            self.has_replied = True
        else:
            self.has_task = True
            self.status = getattr(event, "status", self.status)

    async def close(self, *arguments: Any, **keywords: Any) -> None:
        # An executor that closes its queue while it is cancelled would lock out the receipt.
        if not self._run.stopped_at:
            await self.inner.close(*arguments, **keywords)


class MutedQueue:
    def __init__(self, queue: Any) -> None:
        self._inner = queue

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    async def enqueue_event(self, *_: Any, **__: Any) -> None:
        return None

    close = enqueue_event


class ExecutorJob(Job):
    def __init__(
        self,
        name: str,
        execute: Method,
        cancel: Method | None,
        store: Any,
        context: Any,
        queue: Any,
    ) -> None:
        self.name, self.task_id = name, context.task_id
        # For a follow-up that names only its task, 0.3 makes up a context.
        self.conversation = (context.current_task or context).context_id
        self._execute, self._cancel, self._store = execute, cancel, store
        self._context, self._queue = context, queue
        self._fenced = queue if isinstance(queue, FencedQueue) else None

    @property
    def details(self) -> dict[str, Any]:
        message = self._context.message
        return {"task_id": self.task_id, "message_id": message.message_id if message else None}

    @property
    def state(self) -> str | None:
        if self._fenced and self._fenced.has_replied:
            return "completed"
        status = self._fenced and self._fenced.status
        status = status or getattr(self._context.current_task, "status", None)
        return sdk.state_name(status.state) if status else None

    def progress(self) -> tuple[bool, bool]:
        # 0.3 closes the queue when the executor returns.
        return self.state in WORKING, not getattr(self._queue, "is_closed", lambda: True)()

    def work(self, run: Run) -> Coroutine[Any, Any, None]:
        setattr(self._context, RUN_ATTRIBUTE, run)
        self._fenced = FencedQueue(self._queue, run)
        return self._execute(self._context, self._fenced)

    async def ask_to_cancel(self) -> None:
        if self._cancel:
            await self._cancel(await sdk.cancel_context(self._context, self._store), self._fenced)

    async def end(self, ending: Ending) -> None:
        has_task = bool(self.state or (self._fenced and self._fenced.has_task))
        event = sdk.final_event(self._context, *ending[:3], has_task=has_task)
        await self._queue.enqueue_event(event)
