"""Telling requests that start work from those that stay open under a halt.

Only a request that would be refused gets here, so admitted bodies are never read.
"""

import json
from hashlib import sha256
from typing import Any, NamedTuple

from starlette.types import Message, Receive

MAX_BODY_BYTES = 16 << 20
MAX_ECHOED_ID_LENGTH = 4096

_REST_WORK = ("/message:send", "/message:stream", "/pushNotificationConfigs")
_A2A_WORK = {
    "SendMessage": "jsonrpc",
    "SendStreamingMessage": "jsonrpc",
    "CreateTaskPushNotificationConfig": "jsonrpc",
    "message/send": "jsonrpc-0.3",
    "message/stream": "stream-0.3",
    "tasks/pushNotificationConfig/set": "jsonrpc-0.3",
}
_TOOL_CALL = "tools/call"
_HARMLESS = frozenset(
    {
        # A2A 1.0
        "GetTask",
        "ListTasks",
        "SubscribeToTask",
        "CancelTask",
        "GetTaskPushNotificationConfig",
        "ListTaskPushNotificationConfigs",
        "DeleteTaskPushNotificationConfig",
        "GetExtendedAgentCard",
        # A2A 0.3
        "tasks/get",
        "tasks/resubscribe",
        "tasks/cancel",
        "tasks/pushNotificationConfig/get",
        "tasks/pushNotificationConfig/list",
        "tasks/pushNotificationConfig/delete",
        "agent/getAuthenticatedExtendedCard",
        # MCP's handshake, listing and housekeeping
        "initialize",
        "server/discover",
        "ping",
        "logging/setLevel",
        "tools/list",
        "prompts/list",
        "resources/list",
        "resources/templates/list",
        "subscriptions/listen",
        "tasks/list",
        "tasks/result",
        "notifications/initialized",
        "notifications/cancelled",
        "notifications/progress",
        "notifications/roots/list_changed",
    }
)


class Body(NamedTuple):
    #: The ASGI messages taken so far, which the app must still get if it is called.
    messages: list[Message]
    #: None when it is past the limit.
    data: bytes | None
    disconnected: bool = False

    def replay(self, receive: Receive) -> Receive:
        pending = self.messages[::-1]

        async def replayed() -> Message:
            return pending.pop() if pending else await receive()

        return replayed


class Work(NamedTuple):
    """A request that a halt refuses, and how to answer it."""

    #: `rest` or `jsonrpc`; or, for protocol 0.3, `jsonrpc-0.3`, `stream-0.3` or `rest-stream-0.3`.
    binding: str
    request_id: str | int | None = None
    stage: str = "admission"
    details: tuple[tuple[str, str], ...] = ()


async def read_body(receive: Receive) -> Body:
    messages: list[Message] = []
    size = 0
    while True:
        message = await receive()
        messages.append(message)
        if message["type"] != "http.request":
            return Body(messages, None, disconnected=True)
        size += len(message.get("body", b""))
        if size > MAX_BODY_BYTES:
            return Body(messages, None)
        if not message.get("more_body"):
            return Body(messages, b"".join([each.get("body", b"") for each in messages]))


def classify(path: str, data: bytes | None) -> Work | None:
    """The work that a POST would start, read as the SDK will read it; None if harmless."""
    # Starlette's routes also match a path that ends in a newline.
    path = path.rstrip("/\n")
    is_rest = path.endswith(_REST_WORK)
    if data is None:
        return Work("rest" if is_rest else "jsonrpc")
    try:
        document = json.loads(data)
    except (json.JSONDecodeError, UnicodeDecodeError):
        document = None
    except (ValueError, RecursionError):  # the app's parser might get further than ours
        return Work("rest" if is_rest else "jsonrpc", details=_details(data, None))
    if is_rest:
        task_id = path.split("/")[-2] if path.endswith(_REST_WORK[-1]) else None
        binding = "rest-stream-0.3" if path.endswith("/v1/message:stream") else "rest"
        return Work(binding, details=_details(data, document, task_id))
    for call in document if isinstance(document, list) else (document,):
        if isinstance(call, dict) and _starts_work(call):
            return _jsonrpc_work(call, data)
    return None


def _starts_work(call: dict[str, Any]) -> bool:
    method = call.get("method")
    if not isinstance(method, str):
        return False
    if "jsonrpc" in call:
        return method not in _HARMLESS
    # The 0.3 SDK does not ask for `jsonrpc`, but the app's own routes may have a `method` too.
    return method in _A2A_WORK or method == _TOOL_CALL


def _jsonrpc_work(call: dict[str, Any], data: bytes) -> Work:
    method, request_id, params = call["method"], call.get("id"), call.get("params")
    if type(request_id) not in (str, int) or len(str(request_id)) > MAX_ECHOED_ID_LENGTH:
        request_id = None
    details = _details(data, params)
    if method == _TOOL_CALL:
        tool = _text_in(params, "name")
        return Work("jsonrpc", request_id, "tool", (*details, ("tool", tool)) if tool else details)
    return Work(_A2A_WORK.get(method, "jsonrpc"), request_id, details=details)


def _details(data: bytes, params: Any, task_id: str | None = None) -> tuple[tuple[str, str], ...]:
    message = (params.get("message") or params.get("request")) if type(params) is dict else None
    details = {
        "request_digest": "sha256:" + sha256(data).hexdigest(),
        "message_id": _text_in(message, "messageId", "message_id"),
        "task_id": task_id or _text_in(message or params, "taskId", "task_id"),
    }
    return tuple((name, value) for name, value in details.items() if value)


def _text_in(fields: Any, *names: str) -> str | None:
    if type(fields) is dict:
        for name in names:
            if type(value := fields.get(name)) is str:
                return value
    return None
