"""Every reach into the insides of a2a-sdk's server, in its 1.x and 0.3."""

import asyncio
import logging
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing, suppress
from functools import cache, partial
from typing import Any
from uuid import uuid4

lazy from a2a import types
lazy from a2a.server.agent_execution import RequestContext
lazy from a2a.types import TaskState
lazy from google.protobuf.json_format import ParseDict

from treeship_a2a.core.text import format_time
from treeship_a2a.patching import for_each_subclass, patch

logger = logging.getLogger("treeship_a2a")

#: Takes a handler, the call's context, and whether the call starts a task.
#: Returns the context to go on with.
OnCall = Callable[[Any, Any, bool], Awaitable[Any]]

_SEND, _STREAM = "on_message_send", "on_message_send_stream"
#: What the SDK's own handlers call from both, even if the app took hold of those before we came.
_SET_UPS = ("_setup_active_task", "_setup_message_execution")
_PUSH_CONFIGS = ("on_create_task_push_notification_config", "on_set_task_push_notification_config")
_GRPC_METADATA = "treeship_a2a.grpc"
#: How the SDK's endpoints lead to their handler.
_TOWARDS_HANDLER = ("__self__", "request_handler", "handler", "__wrapped__")


@cache
def wrap_handlers(on_call: OnCall) -> None:
    """Have every request handler, of any class present or to come, call `on_call` first."""
    try:
        from a2a.server.request_handlers import RequestHandler
    except ImportError as error:
        logger.error("running tasks cannot be stopped with this a2a-sdk: %s", error)
        return
    for_each_subclass(RequestHandler, partial(_wrap_handler_class, on_call))
    grpc = sys.modules.get("a2a.server.request_handlers.grpc_handler")
    for name in ("GrpcServerCallContextBuilder", "CallContextBuilder"):
        if builder := getattr(grpc, name, None):
            for_each_subclass(builder, lambda cls: patch(cls, "build", _noting_grpc))


def _noting_grpc(build: Any) -> Any:
    def noting(builder: Any, context: Any) -> Any:
        """An app's own builder may leave no sign that the call came over gRPC."""
        call = build(builder, context)
        if "grpc_context" not in call.state:
            call.state[_GRPC_METADATA] = _our_metadata(context)
        return call

    return noting


def _our_metadata(context: Any) -> list[tuple[str, str]]:
    sent = context.invocation_metadata() or ()
    return [(name, str(text)) for name, text in sent if name.startswith("treeship-")]


def _wrap_handler_class(on_call: OnCall, cls: type) -> None:
    has_set_up = any(hasattr(cls, name) for name in _SET_UPS)
    for name in (*_SET_UPS, _SEND, _STREAM, *_PUSH_CONFIGS):
        method: Any = getattr(cls, name, None)
        is_own = has_set_up and name in (_SEND, _STREAM) and method.__module__.startswith("a2a.")
        if not is_own and not hasattr(method, "__isabstractmethod__"):
            patch(cls, name, partial(_calling_first, on_call, name))


def _calling_first(on_call: OnCall, name: str, method: Any) -> Callable[..., Any]:
    async def call_method(handler: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        given = arguments[1] if len(arguments) > 1 else keywords.get("context")
        call = await on_call(handler, given, name not in _PUSH_CONFIGS)
        if len(arguments) > 1:
            arguments[1] = call
        elif call is not given:
            keywords["context"] = call
        return method(handler, *arguments, **keywords)

    async def calling(handler: Any, *arguments: Any, **keywords: Any) -> Any:
        return await (await call_method(handler, [*arguments], keywords))

    async def streaming(handler: Any, *arguments: Any, **keywords: Any) -> AsyncIterator[Any]:
        async with aclosing(await call_method(handler, [*arguments], keywords)) as events:
            async for event in events:
                yield event

    return streaming if name == _STREAM else calling


def handlers_behind(endpoint: Any, depth: int = 5) -> Iterator[Any]:
    """The request handlers that an endpoint is seen to serve."""
    if endpoint is None or not depth:
        return
    if hasattr(endpoint, "agent_executor") and hasattr(endpoint, _SEND):
        yield endpoint
    elif isinstance(endpoint, partial):
        yield from handlers_behind(endpoint.func, depth - 1)
    else:
        for name in _TOWARDS_HANDLER:
            yield from handlers_behind(getattr(endpoint, name, None), depth - 1)


def executors_of(handler: Any) -> list[Any]:
    """The one that a handler names and, if that was reassigned, the one that 1.x still runs."""
    named = getattr(handler, "agent_executor", None)
    kept = getattr(getattr(handler, "_active_task_registry", None), "_agent_executor", named)
    if type(kept).__name__ == "PluginAgentExecutor":
        kept = getattr(kept, "inner", kept)
    return [each for each in ((named,) if kept is named else (named, kept)) if each is not None]


def is_over_grpc(call: Any) -> bool:
    return call is not None and ("grpc_context" in call.state or _GRPC_METADATA in call.state)


def headers_of(call: Any) -> list[tuple[bytes, bytes]]:
    sent = call.state.get("headers", {})
    headers = [(name, value.encode("latin-1", "replace")) for name, value in sent.items()]
    grpc = call.state.get("grpc_context")
    metadata = _our_metadata(grpc) if grpc else call.state.get(_GRPC_METADATA, ())
    headers += [(name, text.encode()) for name, text in metadata]
    return [(name.lower().encode(), value) for name, value in headers]


def user_name_of(call: Any) -> str | None:
    try:
        return str(call.user.user_name) if call.user.is_authenticated else None
    except AttributeError, NotImplementedError:  # the SDK wraps whatever scope["user"] holds
        return None


def state_name(state: Any) -> str:
    if isinstance(state, str):
        return str(getattr(state, "value", state))
    return str(TaskState.Name(state)).removeprefix("TASK_STATE_").lower()


async def cancel_context(context: Any, store: Any) -> Any:
    """What the SDK would hand to the executor's `cancel` for this task."""
    ids = {"task_id": context.task_id, "context_id": context.context_id}
    task = None
    with suppress(Exception):  # a store's trouble must not keep us from asking
        async with asyncio.timeout(1):
            task = store and await store.get(context.task_id, context.call_context)
    task = task or context.current_task or final_event(context, "working", "", {}, has_task=False)
    if hasattr(types.Task, "DESCRIPTOR"):
        request = types.CancelTaskRequest(id=context.task_id)
        return RequestContext(context.call_context, request, task=task, **ids)
    return RequestContext(task=task, call_context=context.call_context, **ids)


def final_event(
    context: Any, state: str, text: str, metadata: dict[str, str], *, has_task: bool
) -> Any:
    """A status with a message; a whole Task if none exists yet."""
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
            "parts": [{"text": text}],
            "metadata": metadata,
        },
    }
    if has_task:
        fields = {**ids, "status": status}
    else:
        fields = {"id": context.task_id, "contextId": context.context_id, "status": status}
    if not is_protobuf:
        return kind.model_validate({**fields, "final": True} if has_task else fields)
    return ParseDict(fields, kind())
