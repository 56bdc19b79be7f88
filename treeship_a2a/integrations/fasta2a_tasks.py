"""Supervising the tasks of fasta2a, which has a broker and workers of its own."""

import sys
from functools import cache, partial
from typing import Any
from uuid import uuid4

from treeship_a2a.integrations.admission import Ticket, current_admissions
from treeship_a2a.integrations.executor import subjects_for, take_over
from treeship_a2a.integrations.supervisor import Ending, ScopedJob, supervise
from treeship_a2a.patching import for_each_subclass, patch

#: By task id, from its admission until a worker takes it.
_queued: dict[str, list[Ticket]] = {}


def install() -> None:
    if "fasta2a" in sys.modules:
        _wrap_classes()


@cache
def _wrap_classes() -> None:
    from fasta2a.broker import InMemoryBroker
    from fasta2a.worker import Worker

    # Another broker's workers may be other processes, so its tasks are counted as unguarded.
    patch(InMemoryBroker, "run_task", _noting_callers)
    for_each_subclass(Worker, partial(patch, name="run_task", wrap=_supervising))


class _Task(ScopedJob):
    def __init__(self, run_task: Any, worker: Any, params: Any) -> None:
        super().__init__(run_task, worker, params)
        self._worker, self._params = worker, params
        self.name, self.task_id = type(worker).__name__, params["id"]
        self.conversation = params["context_id"]

    @property
    def details(self) -> dict[str, Any]:
        return {"task_id": self.task_id, "message_id": self._params["message"].get("message_id")}

    async def ask_to_cancel(self) -> None:
        await self._worker.cancel_task({"id": self.task_id})

    async def end(self, ending: Ending) -> None:
        state, text, metadata, _ = ending
        message = {
            "role": "agent",
            "message_id": str(uuid4()),
            "parts": [{"text": text}],
            "metadata": metadata,
        }
        task = await self._worker.storage.update_task(self.task_id, state, new_messages=[message])
        task["status"]["message"] = message
        await self._worker.publish_status(self.task_id, self.conversation, state, message)


def _noting_callers(run_task: Any) -> Any:
    async def noting(broker: Any, params: Any) -> None:
        if admissions := current_admissions.get():
            _queued[params["id"]] = await take_over(admissions)
        try:
            await run_task(broker, params)
        except Exception:
            _queued.pop(params["id"], None)
            raise

    return noting


def _supervising(run_task: Any) -> Any:
    async def supervising(worker: Any, params: Any) -> None:
        if tickets := _queued.pop(params["id"], None):
            await supervise(subjects_for(tickets, None), _Task(run_task, worker, params))
        else:
            await run_task(worker, params)

    return supervising
