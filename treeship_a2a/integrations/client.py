"""Equipping an a2a-sdk client, of 1.x or 0.3, or the factory that makes them."""

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from functools import partial, wraps
from typing import Any, TypeVar

from treeship_a2a.integrations.card import agent_named_by
from treeship_a2a.integrations.dispatch import Dispatcher
from treeship_a2a.integrations.sdk_internals import add_grpc_metadata, card_of
from treeship_a2a.settings import PathArgument

T = TypeVar("T")

_STREAMS = ("send_message", "subscribe", "resubscribe")
_CALLS = ("get_task", "create_task_push_notification_config", "set_task_callback")
_EQUIPMENT = "_treeship_a2a_equipment"


def guard_client(
    client: T,
    *,
    actor: str | None = None,
    key: str | None = None,
    target: str | None = None,
    workspace: PathArgument | None = None,
    strict: bool | None = None,
) -> T:
    """Equip an a2a-sdk `Client`, or a `ClientFactory`'s clients, in place, and return it.

    Its calls then name their actors, are not sent under a halt in this workspace, and raise
    Halted or Unavailable for a refusal or a stopped task. They raise InvalidRecord for a receipt
    that fails `key` or answers another request.

    Args:
        actor: Who is calling; else `$TREESHIP_ACTOR`, else the service whose task is running.
        key: The root public key of the called agent's workspace.
        target: The called agent's actor; else the one in its card's extension.
        workspace, strict: As for `Gate`.
    """
    dispatcher = Dispatcher("dispatch", actor=actor, key=key, workspace=workspace, strict=strict)
    if hasattr(client, "send_message"):
        _equip(client, dispatcher, target or agent_named_by(card_of(client)))
    elif hasattr(client, "create"):
        _equip_factory(client, dispatcher, target)
    else:
        raise TypeError(f"a {type(client).__name__} is not an a2a-sdk Client or ClientFactory")
    return client


def _equip_factory(factory: Any, dispatcher: Dispatcher, target: str | None) -> None:
    original = type(factory)

    def create(self: Any, card: Any, *arguments: Any, **keywords: Any) -> Any:
        client = original.create(self, card, *arguments, **keywords)
        _equip(client, dispatcher, target or agent_named_by(card))
        return client

    # On a subclass, because ADK copies a factory and the copy must use its own settings.
    factory.__class__ = type(original.__name__, (original,), {"create": create})


def _equip(client: Any, dispatcher: Dispatcher, target: str | None) -> None:
    is_equipped = hasattr(client, _EQUIPMENT)
    setattr(client, _EQUIPMENT, (dispatcher, target))
    if is_equipped:
        return
    add_grpc_metadata(client, partial(_headers_of, client))
    for names, wrap in ((_STREAMS, _wrap_stream), (_CALLS, _wrap_call)):
        for name in names:
            if method := getattr(client, name, None):
                setattr(client, name, wraps(method)(wrap(client, method, name)))


def _headers_of(client: Any) -> dict[str, str]:
    dispatcher: Dispatcher = getattr(client, _EQUIPMENT)[0]
    return dispatcher.headers()


def _wrap_stream(client: Any, method: Callable[..., Any], name: str) -> Callable[..., Any]:
    async def stream(request: Any, *, context: Any = None, **keywords: Any) -> AsyncIterator[Any]:
        dispatcher, target = getattr(client, _EQUIPMENT)
        ids = _ids_of(request)
        if name == "send_message":
            await dispatcher.check(target, **ids)
        events = method(request, context=_with_actors(context, dispatcher), **keywords)
        async with aclosing(events):
            while True:
                try:
                    event = await anext(events)
                except StopAsyncIteration:
                    return
                except Exception as error:
                    dispatcher.raise_any_refusal(error, **ids)
                    raise
                dispatcher.raise_any_refusal(event, **ids)
                yield event

    return stream


def _wrap_call(client: Any, method: Callable[..., Any], name: str) -> Callable[..., Any]:
    async def call(request: Any, *, context: Any = None, **keywords: Any) -> Any:
        dispatcher, _ = getattr(client, _EQUIPMENT)
        try:
            result = await method(request, context=_with_actors(context, dispatcher), **keywords)
        except Exception as error:
            dispatcher.raise_any_refusal(error, **_ids_of(request))
            raise
        if name == "get_task":
            dispatcher.raise_any_refusal(result, **_ids_of(request))
        return result

    return call


def _ids_of(request: Any) -> dict[str, str | None]:
    subject = getattr(request, "message", request)
    task_id = getattr(subject, "task_id", None) or getattr(subject, "id", None)
    return {"message_id": getattr(subject, "message_id", None) or None, "task_id": task_id or None}


def _with_actors(context: Any, dispatcher: Dispatcher) -> Any:
    """A copy of the call's context that also sends our headers."""
    from a2a.client import ClientCallContext

    context = context or ClientCallContext()
    if hasattr(context, "service_parameters"):
        headers = _merge(context.service_parameters or {}, dispatcher.headers())
        return context.model_copy(update={"service_parameters": headers})
    options = context.state.get("http_kwargs") or {}
    options = {**options, "headers": _merge(options.get("headers") or {}, dispatcher.headers())}
    return context.model_copy(update={"state": {**context.state, "http_kwargs": options}})


def _merge(given: dict[str, str], ours: dict[str, str]) -> dict[str, str]:
    """Keep the actors that the caller named too: each one can only get the request refused."""
    merged = dict(given)
    for name, value in ours.items():
        earlier = [merged.pop(each) for each in given if each.lower() == name.lower()]
        merged[name] = ", ".join([value, *earlier])
    return merged
