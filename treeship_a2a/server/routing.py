"""Finding an app's routers and A2A handlers, through mounts and middleware."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from starlette.routing import Router

_MAX_LAYERS = 64
#: How the SDK's endpoints lead to their handler, in 1.x and 0.3.
_TOWARDS_HANDLER = ("__self__", "request_handler", "handler", "__wrapped__")


def router_behind(app: Any) -> Router | None:
    """The router that an ASGI app or middleware leads to, if its attributes show one."""
    for _ in range(_MAX_LAYERS):
        if app is None or isinstance(app, Router):
            return app
        app = getattr(app, "router", None) or getattr(app, "app", None)
    return None


def mounted_router(route: Any) -> Router | None:
    if hasattr(route, "endpoint"):
        return router_behind(route.endpoint)
    # FastAPI keeps an included router whole; a Mount keeps its app apart from its middleware.
    for name in ("original_router", "app", "_base_app"):
        if router := router_behind(getattr(route, name, None)):
            return router
    return None


def routers_under(router: Router) -> list[Router]:
    """`router` and every router mounted below it, each once."""
    found = {id(router): router}
    pending = [router]
    while pending:
        for route in pending.pop().routes:
            if (inner := mounted_router(route)) and id(inner) not in found:
                found[id(inner)] = inner
                pending.append(inner)
    return list(found.values())


def handlers_under(routers: list[Router]) -> list[Any]:
    """The SDK request handlers that the routes of `routers` serve."""
    endpoints = (getattr(route, "endpoint", None) for router in routers for route in router.routes)
    found = {id(handler): handler for each in endpoints for handler in _handlers_behind(each, 5)}
    return list(found.values())


def _handlers_behind(value: Any, depth: int) -> Iterator[Any]:
    if value is None or not depth:
        return
    if hasattr(value, "agent_executor") and hasattr(value, "on_message_send"):
        yield value
    elif isinstance(value, partial):
        yield from _handlers_behind(value.func, depth - 1)
    else:
        for name in _TOWARDS_HANDLER:
            yield from _handlers_behind(getattr(value, name, None), depth - 1)
