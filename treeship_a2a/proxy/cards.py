"""Agent cards, which must send clients to the proxy and nowhere past it."""

import json
import logging
from functools import partial
from typing import Any

import aiohttp
from yarl import URL

from treeship_a2a.integrations.protocol import unpacked
from treeship_a2a.proxy.exchange import HELD_BYTES, Exchange
from treeship_a2a.proxy.upstream import without

logger = logging.getLogger("treeship_a2a")

_PATHS = (
    *("/.well-known/agent-card.json", "/.well-known/agent.json"),
    *("/extendedagentcard", "/authenticatedextendedcard", "/v1/card"),
)
_METHODS = (b"GetExtendedAgentCard", b"getAuthenticatedExtendedCard")
_LISTS = (
    "supportedInterfaces",
    "supported_interfaces",
    "additionalInterfaces",
    "additional_interfaces",
)
_BINDINGS = ("protocolBinding", "protocol_binding", "transport", "preferredTransport")


class _Unusable(Exception):
    pass


def asks_for_a_card(exchange: Exchange) -> bool:
    if exchange.scope["method"] == "GET":
        return bool(exchange.scope["path"].lower().rstrip("/").endswith(_PATHS))
    return any(method in exchange.head for method in _METHODS)


async def relay_card(exchange: Exchange) -> None:
    exchange.headers = without(exchange.headers, "accept-encoding", "if-", "range")
    await exchange.relay(partial(_pass_on, exchange))


async def _pass_on(exchange: Exchange, response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        await exchange.pass_on(response)
        return
    data, headers = b"", exchange.headers_of(response)
    try:
        while chunk := await response.content.readany():
            if len(data := data + chunk) > HELD_BYTES:
                raise _Unusable("it is larger than 1 MiB")
        document = json.loads(unpacked(data))
        if _point_at_proxy(document.get("result", document), exchange):
            data, headers = (
                json.dumps(document).encode(),
                [h for h in headers if h[0] not in (b"etag", b"content-encoding")],
            )
    except (_Unusable, ValueError, TypeError, AttributeError, RecursionError) as error:
        cause = error if isinstance(error, _Unusable) else "it is not an agent card in JSON"
        logger.error("the agent's card cannot be served: %s", cause)
        await exchange.fail(502, f"the agent's card cannot be served: {cause}")
    else:
        await exchange.answer(200, data, headers)


def _point_at_proxy(card: dict[str, Any], exchange: Exchange) -> bool:
    """Change the card in place, and say if that was needed. In 0.3 it is an interface itself."""
    before = json.dumps(card)
    listed = [each for name in _LISTS for each in card.get(name) or ()]
    interfaces = ([card] if card.get("url") else []) + listed
    if not interfaces:
        return False
    kept = _served_by_upstream(interfaces, exchange)
    if not kept:
        raise _Unusable("it lists no JSON-RPC or REST interface")
    for interface in kept:
        interface["url"] = _public(interface["url"], exchange)
    for name in card.keys() & _LISTS:
        card[name] = [each for each in card[name] or () if each in kept]
    if card.get("url") and kept[0] is not card:
        card |= {"url": kept[0]["url"], "preferredTransport": _binding_of(kept[0])}
    is_changed = json.dumps(card) != before
    if is_changed and card.get("signatures"):
        raise _Unusable(
            "it is signed, and names addresses that go past the proxy. Have the agent list only "
            f"JSON-RPC and REST interfaces under {exchange.public}, and sign that"
        )
    return is_changed


def _served_by_upstream(
    interfaces: list[dict[str, Any]], exchange: Exchange
) -> list[dict[str, Any]]:
    """An agent knows itself by many names, so go by the port, and else by its first address."""
    usable = [each for each in interfaces if _binding_of(each).upper() in ("JSONRPC", "HTTP+JSON")]
    ports = {exchange.upstream.url.port, exchange.public.port}
    if on_our_ports := [each for each in usable if URL(each["url"]).port in ports]:
        return on_our_ports
    return [each for each in usable if URL(each["url"]).port == URL(usable[0]["url"]).port]


def _binding_of(interface: dict[str, Any]) -> str:
    return str(next(filter(None, map(interface.get, _BINDINGS)), "JSONRPC"))


def _public(address: str, exchange: Exchange) -> str:
    if f"{address}/".startswith(str(exchange.public).rstrip("/") + "/"):
        return address
    return exchange.public_address(
        URL(address if "://" in address or address[:1] == "/" else f"//{address}")
    )
