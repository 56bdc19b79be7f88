"""Bytes in, bytes out: which requests start work, and the responses that refuse them.

The shapes are those that every A2A client keeps. See docs/refusals.md.
"""

import json
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from typing import Any, NamedTuple

from treeship_a2a.errors import Halted, Refused
from treeship_a2a.integrations.identity import Rejected

MAX_BODY_BYTES = 16 << 20
MAX_ECHOED_ID_LENGTH = 4096

#: A task's states, as `state_name` spells them. In the others it waits for its caller.
WORKING = frozenset({"submitted", "working"})
FINAL = frozenset({"completed", "canceled", "failed", "rejected"})
PAUSED = frozenset({"input-required", "auth-required"})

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
_TASK_METHOD = re.compile(
    rb'"method"\s*:\s*"(Send(Streaming)?Message|message\\?/(send|stream)|tools\\?/call)"'
)
_STATE = re.compile(rb'"state"\s*:\s*"(?:TASK_STATE_)?([\w-]+)"')
_TASK_ID = re.compile(rb'"(?:task_?[iI]d"|task"\s*:\s*\{\s*"id")\s*:\s*"([\w-]+)"')
_GZIP_OR_DEFLATE = zlib.MAX_WBITS | 32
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


class Work(NamedTuple):
    """A request that a halt refuses, and how to answer it."""

    #: `rest` or `jsonrpc`; or, for protocol 0.3, `jsonrpc-0.3`, `stream-0.3` or `rest-stream-0.3`.
    binding: str
    request_id: str | int | None = None
    stage: str = "admission"
    details: tuple[tuple[str, str], ...] = ()
    #: Whether it is known to be a task or a tool call, and is not only refused in case.
    is_task: bool = False
    #: Whether its body could not be read, so that it may be anything.
    is_unread: bool = False


class Response(NamedTuple):
    status: int
    body: bytes
    headers: list[tuple[bytes, bytes]]


def is_rest_work(path: str) -> bool:
    # Starlette's routes also match a path that ends in a newline.
    return path.rstrip("/\n").endswith(_REST_WORK)


def classify(path: str, data: bytes | None, *, is_compressed: bool = False) -> Work | None:
    """The work that a POST would start, read as the SDK will read it; None if harmless.

    `data` is None for a body that was too large to keep.
    """
    is_rest, path = is_rest_work(path), path.rstrip("/\n")
    unread = Work("rest" if is_rest else "jsonrpc", is_unread=not is_rest)
    if data is None:
        return unread
    try:
        document = json.loads(unpacked(data) if is_compressed else data)
    except json.JSONDecodeError, UnicodeDecodeError:
        document = None
    except ValueError, RecursionError:  # the app might get further than we did
        return unread._replace(details=_details(data, None))
    if is_rest:
        task_id = path.split("/")[-2] if path.endswith(_REST_WORK[-1]) else None
        binding = "rest-stream-0.3" if path.endswith("/v1/message:stream") else "rest"
        return Work(binding, details=_details(data, document, task_id), is_task=task_id is None)
    for call in document if isinstance(document, list) else (document,):
        if isinstance(call, dict) and _starts_work(call):
            return _jsonrpc_work(call, data)
    return None


def unpacked(data: bytes) -> bytes:
    """A body that is JSON under gzip or deflate, or that middleware has already unpacked."""
    with suppress(zlib.error):
        unpacker = zlib.decompressobj(_GZIP_OR_DEFLATE)
        plain = unpacker.decompress(data, MAX_BODY_BYTES)
        data = plain if unpacker.eof and not unpacker.unused_data else data
    try:
        json.loads(data)
    except ValueError:
        raise ValueError("it may be packed in some other way") from None
    return data


def looks_like_a_task(path: str, start: bytes) -> bool:
    """By the start of its body, and cheaply. This decides what is reported, not what is refused."""
    is_rest = is_rest_work(path) and _REST_WORK[-1] not in path
    return is_rest or _TASK_METHOD.search(_start_of(start)) is not None


def is_error_response(start: bytes) -> bool:
    """Whether an answer of HTTP 200 is a JSON-RPC error. One that is long is none."""
    with suppress(ValueError, RecursionError):
        event = _start_of(start).partition(b"\n\n")[0].partition(b"\r\n\r\n")[0]
        document = json.loads(event[event.find(b"{") :])
        return bool(document.get("error")) and "result" not in document
    return False


def leaves_work_going(start: bytes, end: bytes) -> bool:
    """Whether an answer, of which we have both ends, fails to show that the work is over."""
    ends = _start_of(start) + end
    states = [state.decode().lower().replace("_", "-") for state in _STATE.findall(ends)]
    if states := [state for state in states if state in WORKING | FINAL | PAUSED]:
        # A stream ends on its last state. In one document, any other may be a message's data.
        is_document = ends.lstrip().startswith(b"{")
        return not WORKING.isdisjoint(states if is_document else states[-1:])
    return b'"parts"' not in ends and b'"content"' not in ends  # a message, or a tool's result


def may_hide_a_task(status: int, headers: Mapping[str, str]) -> bool:
    """Whether this HTTP error may be a timeout's or a gateway's, with the task going on."""
    return (status == 408 or status >= 500) and status != 501 and "treeship-refusal" not in headers


def task_id_in(start: bytes) -> str | None:
    found = _TASK_ID.search(_start_of(start))
    return found[1].decode() if found else None


def is_harmless(method: str) -> bool:
    return method in _HARMLESS


def _start_of(data: bytes) -> bytes:
    with suppress(zlib.error):
        return zlib.decompressobj(_GZIP_OR_DEFLATE).decompress(data, 1 << 20)
    return data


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
        details += (("tool", tool),) if tool else ()
        return Work("jsonrpc", request_id, "tool", details, is_task="id" in call)
    is_task = method in _A2A_WORK and "NotificationConfig" not in method
    return Work(_A2A_WORK.get(method, "jsonrpc"), request_id, details=details, is_task=is_task)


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


#: UnsupportedOperation. Clients drop the data of a code that they do not know.
JSONRPC_CODE = -32004
#: Proxies commonly turn a response with 4 KiB of headers into an error of their own.
_MAX_HEADER_LENGTH = 3000
_JSON = (b"content-type", b"application/json")


def error_info(metadata: dict[str, str]) -> dict[str, Any]:
    return {
        "@type": "type.googleapis.com/google.rpc.ErrorInfo",
        "reason": "UNSUPPORTED_OPERATION",
        "domain": "a2a-protocol.org",
        "metadata": metadata,
    }


def response_for(work: Work, refused: Refused) -> Response:
    if isinstance(refused, Rejected):
        name = "UNAUTHENTICATED" if refused.status == 401 else "INVALID_ARGUMENT"
        problem = {"code": refused.status, "status": name, "message": str(refused)}
        challenge = [(b"www-authenticate", b"Bearer")] if refused.status == 401 else []
        return _response(refused.status, json.dumps({"error": problem}).encode(), _JSON, *challenge)
    info = error_info(refused.metadata())
    document: dict[str, object]
    if work.binding.startswith("rest"):
        status, name = (503, "UNAVAILABLE") if refused.retryable else (403, "PERMISSION_DENIED")
        error = {"code": status, "status": name, "message": str(refused), "details": [info]}
        document = {"error": error}
    else:
        status = 503 if refused.retryable else 200
        message = str(refused)
        if work.binding.endswith("0.3") and isinstance(refused, Halted) and refused.receipt:
            # The 1.x Python client drops an error's data when it speaks 0.3.
            message += f" treeship_receipt={refused.receipt}"
        error = {"code": JSONRPC_CODE, "message": message, "data": [info]}
        document = {"jsonrpc": "2.0", "id": work.request_id, "error": error}
    body, media = json.dumps(document).encode(), _JSON
    if work.binding == "stream-0.3" and not refused.retryable:
        body, media = b"data: %b\n\n" % body, (b"content-type", b"text/event-stream")
    return _response(status, body, media, *_headers(work, refused))


def _headers(work: Work, refused: Refused) -> list[tuple[bytes, bytes]]:
    """The 0.3 Python client never reads the body of a stream that failed, only its headers."""
    if refused.retryable:
        keys = {**refused.metadata(), "retry-after": "1"}
    else:
        keys = refused.metadata() if work.binding == "rest-stream-0.3" else {}
    fitting = ((name, value) for name, value in keys.items() if len(value) <= _MAX_HEADER_LENGTH)
    return [(name.replace("_", "-").encode(), value.encode()) for name, value in fitting]


def _response(status: int, body: bytes, *headers: tuple[bytes, bytes]) -> Response:
    fixed = [(b"content-length", b"%d" % len(body)), (b"cache-control", b"no-store")]
    return Response(status, body, [*headers, *fixed])
