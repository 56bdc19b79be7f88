"""Telling which requests may start work, as leniently as any server might read them.

Express ignores the case of a path, and Go that of a key. Others take comments or single quotes.
"""

import json
import re
from contextlib import suppress
from typing import Any

from treeship_a2a.core.text import text_or_none
from treeship_a2a.integrations.protocol import MAX_ECHOED_ID_LENGTH, unpacked
from treeship_a2a.proxy.dialects import Call, table
from treeship_a2a.proxy.exchange import Exchange

_REST_SEND = re.compile(r"/message:(send|stream)(;[^/]*)?[/\s]*$", re.IGNORECASE)
_LAST_SEGMENT = re.compile(r"/[^/]+/*$")
_SENDS = {"sendmessage", "sendstreamingmessage", "message/send", "message/stream", "tools/call"}
#: For a body that cannot be parsed, or not whole.
_SEND = re.compile("|".join(_SENDS).replace("/", r"\\?/").encode(), re.IGNORECASE)
_VALUE = rb'\s*:\s*("(?:[^"\\]|\\.){,4096}"|\d{1,20})'
_MESSAGE_FIELD = re.compile(rb'"((?:message|task|context)_?[iI]d)"' + _VALUE)
_LEADING_ID = re.compile(rb'\s*\{(?:\s*"(?:jsonrpc|method)"\s*:\s*"[^"]*"\s*,)*\s*"id"' + _VALUE)
_TRAILING_ID = re.compile(
    rb'"id"' + _VALUE + rb'(?:\s*,\s*"(?:jsonrpc|method)"\s*:\s*"[^"]*")*\s*\}\s*$'
)
_EDGE = 1 << 16


def call_in(exchange: Exchange) -> Call | None:
    body, headers = exchange.head, dict(exchange.headers)
    if not body and exchange.scope["method"] != "POST":
        return None
    rest, is_packed = _REST_SEND.search(exchange.scope["path"]), "content-encoding" in headers
    document = _parsed(body, is_packed=is_packed) if exchange.is_whole else None
    if document is None:
        could_be = is_packed or (not exchange.is_whole and body.lstrip()[:1] in b"{[")
        if not (rest or could_be or (b"method" in body.lower() and _SEND.search(body))):
            return None
        document = _guessed(body[:_EDGE], _LEADING_ID.match(body))
    elif not rest and not _starts_work(document):
        return None
    method, params = str(document.get("method", "")), table(document.get("params") or document)
    message, terms = (
        table(params.get("message") or params.get("request")),
        table(params.get("configuration")),
    )
    base = _LAST_SEGMENT.sub("", exchange.path) if rest else exchange.path
    is_old = "/" in method if method else not headers.get("a2a-version", "").startswith("1")
    return Call(
        base,
        exchange.query,
        bool(rest),
        is_old and (not rest or base.endswith("/v1")),
        "stream" in (rest[1] if rest else method or headers.get("accept", "")).lower(),
        bool(terms.get("returnimmediately")) or terms.get("blocking") is False,
        _echoable(document.get("id")),
        text_or_none(params.get("tenant")),
        *_ids_in(message),
    )


def completed_by(call: Call, tail: bytes) -> Call:
    """With what the end of a large body adds."""
    found = _guessed(tail, _TRAILING_ID.search(tail))
    later = (_echoable(found["id"]), *_ids_in(found["message"]))
    names = ("request_id", "message_id", "task_id", "context_id")
    added: dict[str, Any] = {
        name: value for name, value in zip(names, later, strict=True) if getattr(call, name) is None
    }
    return call._replace(**added)


def _ids_in(message: dict[str, Any]) -> tuple[str | None, str | None, str | None]:
    own, task, context = (
        text_or_none(message.get(f"{name}id")) or None for name in ("message", "task", "context")
    )
    return own, task, context


def _echoable(request_id: Any) -> Any:
    return (
        request_id
        if type(request_id) in (str, int) and len(str(request_id)) <= MAX_ECHOED_ID_LENGTH
        else None
    )


def _guessed(piece: bytes, request_id: re.Match[bytes] | None) -> dict[str, Any]:
    document: dict[str, Any] = {"id": None, "message": {}}
    with suppress(ValueError):
        for name, value in reversed(_MESSAGE_FIELD.findall(piece)):
            document["message"][_folded(name.decode())] = json.loads(value)
        document["id"] = request_id and json.loads(request_id[1])
    return document


def _parsed(data: bytes, *, is_packed: bool) -> dict[str, Any] | None:
    def folding(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        # Of repeated methods, servers differ in which they take.
        pairs.sort(key=lambda pair: isinstance(pair[1], str) and pair[1].casefold() in _SENDS)
        return {_folded(name): value for name, value in pairs}

    try:
        data = unpacked(data) if is_packed else data
        text = data.decode(json.detect_encoding(data), errors="replace").lstrip()
        document, _ = json.JSONDecoder(object_pairs_hook=folding, strict=False).raw_decode(text)
    except ValueError, RecursionError:
        return None
    calls = map(table, document if isinstance(document, list) else [document])
    return max(calls, key=_starts_work, default={})


def _folded(name: str) -> str:
    return name.casefold().replace("_", "")


def _starts_work(call: dict[str, Any]) -> bool:
    return str(call.get("method")).casefold() in _SENDS
