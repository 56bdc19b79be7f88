"""Asking the upstream about a task, with the credentials of the request that began it."""

import asyncio
import json
from contextlib import suppress
from typing import Any

from treeship_a2a.integrations.protocol import MAX_BODY_BYTES
from treeship_a2a.proxy.dialects import Call, table
from treeship_a2a.proxy.upstream import FAILURES, Headers, Upstream

_PATIENCE, _PAGES = 3.0, 20
_NOT_FOUND = -32001

#: One halt may look for hundreds of one caller's tasks, and they share a listing.
_listings: dict[object, asyncio.Task[list[Any]]] = {}


async def ask(
    upstream: Upstream, call: Call, headers: Headers, method: str, **terms: Any
) -> dict[str, Any]:
    """Empty if there was no usable answer."""
    verb, target, body = call.request(method, **terms)
    headers = headers + ([("content-type", "application/json")] if body else [])
    with suppress(*FAILURES, ValueError, RecursionError):
        async with (
            asyncio.timeout(_PATIENCE),
            await upstream.request(verb, target, headers, body) as response,
        ):
            data = bytearray()
            while len(data) < MAX_BODY_BYTES and (chunk := await response.content.readany()):
                data += chunk
            return table(json.loads(data))
    return {}


def says_not_found(answer: dict[str, Any]) -> bool:
    error = table(answer.get("error", answer))
    words = f"{error.get('message')} {error.get('details')}".lower().replace("_", " ")
    return error.get("code") == _NOT_FOUND or "task not found" in words


async def task_begun_by(upstream: Upstream, call: Call, headers: Headers) -> Any:
    """The one task whose history has the call's message."""
    credentials = [
        each for each in headers if not each[0].startswith(("trace", "x-request", "baggage"))
    ]
    key = (call.base, call.query, call.tenant, call.context_id, *credentials)
    if key not in _listings:
        _listings[key] = asyncio.create_task(_list(upstream, call, headers))
        _listings[key].add_done_callback(lambda _: _listings.pop(key))
    tasks = await asyncio.shield(_listings[key])
    with suppress(ValueError, TypeError, AttributeError):
        (task,) = (
            t
            for t in tasks
            if any(m.get("messageId") == call.message_id for m in t.get("history", ()))
        )
        return task
    return None


async def _list(upstream: Upstream, call: Call, headers: Headers) -> list[Any]:
    tasks: list[Any] = []
    terms = {"contextId": call.context_id, "pageSize": 100, "historyLength": 100}
    for _ in range(_PAGES):
        answer = await ask(upstream, call, headers, "ListTasks", **terms)
        page = table(answer.get("result", answer))
        tasks += page["tasks"] if isinstance(page.get("tasks"), list) else ()
        if not page.get("nextPageToken"):
            break
        terms["pageToken"] = page["nextPageToken"]
    return tasks
