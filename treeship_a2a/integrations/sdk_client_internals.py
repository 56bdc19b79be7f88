"""Every reach into the insides of a2a-sdk's client, in its 1.x and 0.3."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

lazy from a2a import types
lazy from a2a.client import ClientCallContext
lazy from a2a.client.transports.base import ClientTransport
lazy from a2a.types import ListTasksRequest

from treeship_a2a.integrations.sdk_internals import state_name
from treeship_a2a.patching import Wrap, for_each_subclass, patch


def wrap_transports(wraps: dict[str, Wrap]) -> None:
    """Wrap methods of every transport that itself sends, of any class present or to come."""

    def wrap_class(cls: type) -> None:
        for name, wrap in wraps.items() if "Decorator" not in cls.__name__ else ():
            if name in vars(cls):
                patch(cls, name, wrap)

    for_each_subclass(ClientTransport, wrap_class)


def card_of(client: Any) -> Any:
    return getattr(client, "_card", None)


def add_grpc_metadata(client: Any, headers: Callable[[], dict[str, str]]) -> None:
    """The gRPC transport of 0.3 ignores a call's context, and with it our headers."""
    transport: Any = getattr(client, "_transport", client)
    if hasattr(transport, "stub") and "service_parameters" not in ClientCallContext.model_fields:
        original = partial(type(transport)._get_grpc_metadata, transport)
        transport._get_grpc_metadata = lambda *arguments, **keywords: [
            *(original(*arguments, **keywords) or ()),
            *((name.lower(), value) for name, value in headers().items()),
        ]


def with_headers(context: Any, headers: dict[str, str]) -> Any:
    """A copy of a call's context that also sends these."""
    context = context or ClientCallContext()
    if hasattr(context, "service_parameters"):
        merged = _merge(context.service_parameters or {}, headers)
        return context.model_copy(update={"service_parameters": merged})
    options = context.state.get("http_kwargs") or {}
    options = {**options, "headers": _merge(options.get("headers") or {}, headers)}
    return context.model_copy(update={"state": {**context.state, "http_kwargs": options}})


def _merge(given: dict[str, str], ours: dict[str, str]) -> dict[str, str]:
    """Keep the actors that the caller named too: each one can only get the request refused."""
    merged = dict(given)
    for name, value in ours.items():
        earlier = [merged.pop(each) for each in given if each.lower() == name.lower()]
        merged[name] = ", ".join([value, *earlier])
    return merged


def reopened(transport: Any, headers: dict[str, str]) -> Any:
    """A copy that also sends `headers`, and works although a task has closed the original."""
    transport = copy.copy(transport)
    if client := copy.copy(getattr(transport, "httpx_client", None)):
        client._state = type(client._state).OPENED
        # Nobody would close a connection that was kept.
        client.headers = [*client.headers.multi_items(), *headers.items(), ("Connection", "close")]
        transport.httpx_client = client
    add_grpc_metadata(transport, lambda: headers)
    return transport


def request_about(task_id: str, kind: str, tenant: str) -> Any:
    """A request of the `kind` Cancel or Get."""
    if hasattr(types.Task, "DESCRIPTOR"):
        return getattr(types, f"{kind}TaskRequest")(id=task_id, tenant=tenant)
    return getattr(types, "TaskIdParams" if kind == "Cancel" else "TaskQueryParams")(id=task_id)


async def tasks_with(transport: Any, request: Any, context: Any) -> list[Any]:
    """The latest tasks whose history holds this request's message. Protocol 0.3 cannot list."""
    sent = request.message
    query = ListTasksRequest(tenant=request.tenant, context_id=sent.context_id, page_size=100)
    return [
        task
        for task in (await transport.list_tasks(query, context=context)).tasks
        if any((m.message_id, m.parts) == (sent.message_id, sent.parts) for m in task.history)
    ]


def carrier_of(event: Any) -> Any:
    """The Task, Message or update in a 1.x response, a 0.3 (task, update) pair, or itself."""
    if isinstance(event, tuple):
        return event[0]
    if type(event).__name__ in ("StreamResponse", "SendMessageResponse"):
        return next((value for _, value in event.ListFields()), None)
    return event


def progress_in(carrier: Any) -> tuple[str | None, str | None]:
    """The id and the state of the task that it tells of, as far as it does."""
    if type(carrier).__name__ == "Message":
        return None, "completed"
    task_id = getattr(carrier, "task_id", None) or getattr(carrier, "id", None)
    status = getattr(carrier, "status", None)
    return task_id, state_name(status.state) if status else None
