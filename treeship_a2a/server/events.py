"""The events by which a halted task ends, for a2a-sdk 1.x (protobuf) and 0.3 (pydantic)."""

import asyncio
import time
from typing import Any
from uuid import uuid4

from treeship_a2a.core.errors import Refused
from treeship_a2a.core.times import format_time
from treeship_a2a.gate.runs import Run

_TERMINAL = ("completed", "canceled", "failed", "rejected")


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
        self._run.gate.watch.rounds.make_if_due()  # blocking steps keep the loop's timer waiting
        if self._run.verdict:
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
        if not self._run.verdict:
            await self.inner.close(*arguments, **keywords)

    def has_final_answer(self) -> bool:
        status = self._last_status
        return self.has_replied or (status is not None and state_name(status.state) in _TERMINAL)


def state_name(state: Any) -> str:
    if isinstance(state, str):
        return str(getattr(state, "value", state))
    from a2a.types import TaskState

    return str(TaskState.Name(state)).removeprefix("TASK_STATE_").lower()


def final_event(context: Any, state: str, refused: Refused, *, has_task: bool) -> Any:
    """A status with the refusal; a whole Task if none exists yet."""
    from a2a import types

    kind: Any = types.TaskStatusUpdateEvent if has_task else types.Task
    is_protobuf = hasattr(kind, "DESCRIPTOR")
    ids = {"taskId": context.task_id, "contextId": context.context_id}
    status = {
        "state": f"TASK_STATE_{state.upper().replace('-', '_')}" if is_protobuf else state,
        "timestamp": format_time(time.time()),
        "message": {
            **ids,
            "messageId": str(uuid4()),
            "role": "ROLE_AGENT" if is_protobuf else "agent",
            "parts": [{"text": f"{refused}. The work was not done; this is not a result."}],
            "metadata": refused.metadata(),
        },
    }
    if has_task:
        fields = {**ids, "status": status}
    else:
        fields = {"id": context.task_id, "contextId": context.context_id, "status": status}
    if not is_protobuf:
        return kind.model_validate({**fields, "final": True} if has_task else fields)
    from google.protobuf.json_format import ParseDict

    return ParseDict(fields, kind())
