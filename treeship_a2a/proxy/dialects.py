"""Reading and writing A2A's JSON in its four forms: JSON-RPC and REST, in protocol 1.0 and 0.3."""

import json
import re
import time
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode
from uuid import uuid4

from treeship_a2a.core.text import format_time, text_or_none
from treeship_a2a.integrations.protocol import MAX_ECHOED_ID_LENGTH, Work, unpacked
from treeship_a2a.integrations.supervisor import Ending
from treeship_a2a.proxy.exchange import Exchange

_REST_SEND = re.compile(r"/message:(send|stream)(;[^/]*)?[/\s]*$", re.IGNORECASE)
_RAW_REST_SEND = re.compile(r"/[^/]+/*$")
_SENDS = {"sendmessage", "sendstreamingmessage", "message/send", "message/stream", "tools/call"}
_OLD_RPC_NAMES = {"CancelTask": "tasks/cancel", "GetTask": "tasks/get"}
_CARRIERS = ("task", "statusUpdate", "status_update", "artifactUpdate", "artifact_update")
_LEADING_ID = re.compile(
    rb'\s*\{(?:\s*"(?:jsonrpc|method)"\s*:\s*"[^"]*"\s*,)*\s*"id"\s*:\s*("[^"\\]*"|\d+)'
)


class Progress(NamedTuple):
    task_id: str | None = None
    context_id: str | None = None
    state: str | None = None


class Call(NamedTuple):
    """A request that may start work."""

    #: Where its binding is served.
    base: str
    is_rest: bool
    is_old: bool
    is_stream: bool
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
            return (
                "POST",
                self.base,
                json.dumps({"jsonrpc": "2.0", "id": 1, "method": name, "params": params}).encode(),
            )
        path = f"{self.base}/tasks" + (
            f"/{quote(terms.pop('id'), safe='')}" if "id" in terms else ""
        )
        if method == "CancelTask":
            return "POST", f"{path}:cancel", b"{}"
        return "GET", f"{path}?{urlencode(terms)}", None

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


def call_in(exchange: Exchange) -> Call | None:
    """Read as leniently as any server might: Express ignores a path's case, and Go a key's."""
    if exchange.scope["method"] != "POST":
        return None
    rest, headers = _REST_SEND.search(exchange.scope["path"]), dict(exchange.headers)
    document = (
        _leniently(exchange.head, is_packed="content-encoding" in headers)
        if exchange.is_whole
        else None
    )
    if document is None:  # too large or too tightly packed to read
        if (
            not rest
            and not exchange.head.lstrip().startswith((b"{", b"["))
            and "content-encoding" not in headers
        ):
            return None
        found = _LEADING_ID.match(exchange.head)
        document = {"id": found and json.loads(found[1].decode(errors="replace"), strict=False)}
    elif not rest and not _starts_work(document):
        return None
    method, request_id = str(document.get("method", "")), document.get("id")
    params = _table(document if rest else document.get("params"))
    message = _table(params.get("message") or params.get("request"))
    base = _RAW_REST_SEND.sub("", exchange.path) if rest else exchange.path
    is_old = "/" in method if method else not headers.get("a2a-version", "").startswith("1")
    is_echoed = type(request_id) in (str, int) and len(str(request_id)) <= MAX_ECHOED_ID_LENGTH
    return Call(
        base,
        bool(rest),
        is_old and (not rest or base.endswith("/v1")),
        "stream" in (rest[1] if rest else method or headers.get("accept", "")).lower(),
        request_id if is_echoed else None,
        text_or_none(params.get("tenant")),
        *(
            text_or_none(message.get(f"{name}id")) or None
            for name in ("message", "task", "context")
        ),
    )


def progress_in(document: Any) -> Progress:
    """What a result, a task or an event says. An error or a message means that no task goes on."""
    result = _table(_table(document).get("result", document))
    carrier = _table(next(filter(None, map(result.get, _CARRIERS)), result))
    status = _table(carrier.get("status"))
    if not status and "artifact" not in carrier:
        return Progress(state="failed" if "error" in result else "completed")
    task_id = carrier.get("taskId") or carrier.get("task_id") or carrier.get("id")
    context_id = carrier.get("contextId") or carrier.get("context_id")
    state = str(status.get("state", "")).lower().removeprefix("task_state_").replace("_", "-")
    return Progress(
        text_or_none(task_id),
        text_or_none(context_id),
        state.replace("cancelled", "canceled") or None,
    )


def task_with(listing: Any, message_id: str) -> Any:
    """The one task in a ListTasks answer that began with this message."""
    with suppress(ValueError, TypeError, LookupError, AttributeError):
        tasks = listing.get("result", listing)["tasks"]
        (task,) = (
            t for t in tasks if any(m.get("messageId") == message_id for m in t.get("history", ()))
        )
        return task
    return None


def _leniently(data: bytes, *, is_packed: bool) -> dict[str, Any] | None:
    def table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        # Of repeated methods, servers differ in which they take.
        pairs.sort(key=lambda pair: isinstance(pair[1], str) and pair[1].casefold() in _SENDS)
        return {name.casefold().replace("_", ""): value for name, value in pairs}

    try:
        data = unpacked(data) if is_packed else data
    except (ValueError, RecursionError):
        return None
    try:
        text = data.decode(json.detect_encoding(data), errors="replace").lstrip()
        document, _ = json.JSONDecoder(object_pairs_hook=table, strict=False).raw_decode(text)
    except json.JSONDecodeError:
        return {}
    except (ValueError, RecursionError):
        return None
    calls = map(_table, document if isinstance(document, list) else [document])
    return max(calls, key=_starts_work, default={})


def _starts_work(call: dict[str, Any]) -> bool:
    return str(call.get("method")).casefold() in _SENDS


def _table(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
