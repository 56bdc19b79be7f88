"""Equipping an a2a-sdk client: the check before it sends work, and the actors that it passes on."""

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from functools import lru_cache, wraps
from itertools import chain
from string import punctuation
from typing import Any
from urllib.parse import quote

lazy from a2a.types import AgentExtension

from treeship_a2a.core.actors import Actors, uris_of
from treeship_a2a.core.ed25519 import parse_public_key
from treeship_a2a.core.halts import id_keys
from treeship_a2a.errors import Refused
from treeship_a2a.gate.gate import Gate, root_key
from treeship_a2a.gate.tasks import current_run
from treeship_a2a.integrations.refusals import refusal_from
from treeship_a2a.integrations.sdk_client_internals import add_grpc_metadata, card_of, with_headers
from treeship_a2a.settings import Location, PathArgument, is_strict, locate, own_actor

EXTENSION_URI = "urn:treeship-a2a:halt:v1"
_STREAMS = ("send_message", "subscribe", "resubscribe")
_CALLS = ("get_task", "create_task_push_notification_config", "set_task_callback")
_EQUIPMENT = "_treeship_a2a_equipment"
#: Spaces and commas separate actors in a header, and halts match them percent-encoded too.
_UNESCAPED = punctuation.replace(",", "")


class Dispatcher:
    def __init__(
        self,
        stage: str,
        *,
        actor: str | None,
        key: str | None,
        workspace: PathArgument | None,
        strict: bool | None,
    ) -> None:
        if key is not None:
            parse_public_key(key)
        self.stage = stage
        self.key = key
        self._own = uris_of(own_actor(actor))
        self._gate = _shared_gate(locate(workspace), is_strict(strict), stage)

    async def check(self, target: str | None, **details: Any) -> None:
        """Raise if our workspace halts us, the target, or anyone whose task this work is for."""
        served = _served()
        own = self._own or served.service
        # An exempt target waives nothing: its name may come from its own card.
        claimed = (*served.claimed, *served.service, *uris_of(target))
        actors = Actors(served.caller or own, claimed, own)
        await self._gate.enforce(actors, self.stage, **details)

    def headers(self) -> dict[str, str]:
        served = _served()
        own = self._own or served.service
        via = dict.fromkeys((*own[1:], *served.caller, *served.claimed, *served.service))
        headers = {
            "Treeship-Actor": _as_header(own[:1]),
            "Treeship-Via": _as_header([actor for actor in via if actor not in own[:1]]),
        }
        return {name: value for name, value in headers.items() if value}

    def raise_any_refusal(self, outcome: object, **request_ids: str | None) -> None:
        if isinstance(outcome, Refused):
            return
        if refused := refusal_from(outcome, key=self.key, **request_ids):
            raise refused from (outcome if isinstance(outcome, BaseException) else None)


def _served() -> Actors:
    """The actors of the task that this code is working on, as all of its gates know them."""
    run = current_run()
    known = [duty.actors for duty in run.duties] if run else []
    if run and known:
        known.append(Actors(claimed=tuple(id_keys(known[0], run.ids))))
    return Actors(*(tuple(dict.fromkeys(chain(*group))) for group in zip(*known, strict=True)))


def _as_header(actors: Any) -> str:
    return " ".join(quote(actor, safe=_UNESCAPED, errors="replace") for actor in actors)


# Orchestrators make a client for each call, and the monitor must not start and stop with each.
@lru_cache(maxsize=16)
def _shared_gate(location: Location, strict: bool, stage: str) -> Gate:
    return Gate(location, strict=strict, stages=[stage])


def guard_client[T](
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
    add_grpc_metadata(client, dispatcher.headers)
    for names, wrap in () if is_equipped else ((_STREAMS, _wrap_stream), (_CALLS, _wrap_call)):
        for name in names:
            if method := getattr(client, name, None):
                setattr(client, name, wraps(method)(wrap(client, method, name)))


def _wrap_stream(client: Any, method: Callable[..., Any], name: str) -> Callable[..., Any]:
    async def stream(request: Any, *, context: Any = None, **keywords: Any) -> AsyncIterator[Any]:
        dispatcher, target = getattr(client, _EQUIPMENT)
        ids = _ids_of(request)
        if name == "send_message":
            await dispatcher.check(target, **ids)
        events = method(request, context=with_headers(context, dispatcher.headers()), **keywords)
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
            result = await method(
                request, context=with_headers(context, dispatcher.headers()), **keywords
            )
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


def card_extension(workspace: PathArgument | None = None, *, agent: str | None = None) -> Any:
    """An optional `AgentExtension` with the root public key, for `capabilities.extensions`.

    Add it before the card is signed. Its `agent` lets an orchestrator's own halt name this one.
    """
    params = {"public_key": root_key(workspace)}
    if service := uris_of(own_actor(agent)):
        params["agent"] = service[0]
    description = "Obeys signed halts, and refuses with blocked.v1 receipts under this key."
    return AgentExtension(uri=EXTENSION_URI, description=description, required=False, params=params)


def agent_named_by(card: Any) -> str | None:
    extensions = getattr(getattr(card, "capabilities", None), "extensions", None) or ()
    for extension in extensions:
        if extension.uri == EXTENSION_URI and "agent" in (extension.params or ()):
            return str(extension.params["agent"])
    return None
