"""Reading and writing A2A's JSON in its four forms: JSON-RPC and REST, in protocol 1.0 and 0.3."""

import json
import time
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode
from uuid import uuid4

from treeship_a2a.core.text import format_time, parse_time, text_or_none
from treeship_a2a.errors import InvalidInput
from treeship_a2a.integrations.protocol import Work
from treeship_a2a.integrations.supervisor import Ending

_OLD_RPC_NAMES = {"CancelTask": "tasks/cancel", "GetTask": "tasks/get"}
_CARRIERS = ("task", "statusUpdate", "status_update", "artifactUpdate", "artifact_update")


class Progress(NamedTuple):
    task_id: str | None = None
    context_id: str | None = None
    state: str | None = None
    #: When the agent says that the task took that state.
    since: float | None = None


class Call(NamedTuple):
    """A request that may start work."""

    #: Where its binding is served.
    base: str
    query: str
    is_rest: bool
    is_old: bool
    is_stream: bool
    is_returned_at_once: bool
    request_id: str | int | None
    tenant: str | None
    message_id: str | None
    task_id: str | None
    context_id: str | None

    def as_work(self) -> Work:
        name = "rest" if self.is_rest else "jsonrpc"
        if self.is_old and self.is_stream:
            name = "rest-stream" if self.is_rest else "stream"
        return Work(f"{name}-0.3" if self.is_old and name != "rest" else name, self.request_id)

    def request(self, method: str, **terms: Any) -> tuple[str, str, bytes | None]:
        """The HTTP method, target and body of CancelTask, GetTask or ListTasks."""
        terms = {name: value for name, value in terms.items() if value is not None}
        if not self.is_rest:
            name = _OLD_RPC_NAMES[method] if self.is_old else method
            params = {**terms, "tenant": self.tenant} if self.tenant else terms
            body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": name, "params": params})
            return "POST", self._target(""), body.encode()
        path = "/tasks" + (f"/{quote(terms.pop('id'), safe='')}" if "id" in terms else "")
        if method == "CancelTask":
            return "POST", self._target(f"{path}:cancel"), b"{}"
        return "GET", self._target(path, urlencode(terms)), None

    def _target(self, path: str, terms: str = "") -> str:
        """With the caller's own query, which may hold its key."""
        query = "&".join(filter(None, (self.query, terms)))
        return self.base + path + (f"?{query}" if query else "")

    def final_answer(self, progress: Progress, ending: Ending, *, is_update: bool) -> bytes:
        ids = {"taskId": progress.task_id, "contextId": progress.context_id or ""}
        message: dict[str, Any] = {
            **ids,
            "messageId": str(uuid4()),
            "role": "ROLE_AGENT",
            "metadata": ending.metadata,
        }
        status = {
            "state": "TASK_STATE_CANCELED",
            "timestamp": format_time(time.time()),
            "message": message,
        }
        carrier: dict[str, Any] = (
            {**ids} if is_update else {"id": ids["taskId"], "contextId": ids["contextId"]}
        )
        carrier |= (
            {"status": status, "final": True} if is_update and self.is_old else {"status": status}
        )
        result: dict[str, Any] = {"statusUpdate" if is_update else "task": carrier}
        message["content" if self.is_old and self.is_rest else "parts"] = [{"text": ending.text}]
        if self.is_old and self.is_rest:
            status["state"] = "TASK_STATE_CANCELLED"
        elif self.is_old:
            message |= {
                "kind": "message",
                "role": "agent",
                "parts": [{"kind": "text", "text": ending.text}],
            }
            status["state"], result = (
                "canceled",
                {"kind": "status-update" if is_update else "task", **carrier},
            )
        whole = (
            result if self.is_rest else {"jsonrpc": "2.0", "id": self.request_id, "result": result}
        )
        return json.dumps(whole).encode()


def progress_in(document: Any) -> Progress:
    """What a result, a task or an event says. An error or a message means that no task goes on."""
    result = table(table(document).get("result", document))
    carrier = table(next(filter(None, map(result.get, _CARRIERS)), result))
    status = table(carrier.get("status"))
    if not status and "artifact" not in carrier:
        is_reply = not result.keys().isdisjoint(("message", "msg", "parts", "content"))
        return Progress(state="failed" if "error" in result else "completed" if is_reply else None)
    task_id = carrier.get("taskId") or carrier.get("task_id") or carrier.get("id")
    context_id = carrier.get("contextId") or carrier.get("context_id")
    state = str(status.get("state", "")).lower().removeprefix("task_state_").replace("_", "-")
    since = None
    with suppress(InvalidInput):
        since = parse_time(str(status["timestamp"])) if "timestamp" in status else None
    return Progress(
        text_or_none(task_id),
        text_or_none(context_id),
        state.replace("cancelled", "canceled") or None,
        since,
    )


def table(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
