"""Every reach into Starlette's and FastAPI's insides.

The wrappers are on their classes, so routes that are added or remounted later have them too. They
do nothing for a request that passed no HaltMiddleware.
"""

import logging
import sys
from collections.abc import Callable, Iterator
from functools import partial
from inspect import isfunction
from typing import Any

from starlette import routing
from starlette.routing import Match, Router
from starlette.types import Message, Receive, Scope, Send

from treeship_a2a.integrations.admission import ADMISSION_KEY, Ahead
from treeship_a2a.patching import patch

logger = logging.getLogger("treeship_a2a")

_MAX_LAYERS = 64
#: In the scope: the route whose endpoint was last judged, as its class may call its base's.
_JUDGED_AT = "treeship_a2a.route"


def wrap_routing() -> bool:
    """Have requests judged at their endpoint, and say whether that is possible."""
    targets: list[tuple[Any, str, Callable[[Any], Any]]] = [
        (getattr(routing, name, None), "handle", _judging_at_endpoint)
        for name in ("Route", "Mount", "Host")
    ]
    if fastapi := sys.modules.get("fastapi.routing"):
        targets.append((getattr(fastapi, "APIRoute", None), "handle", _judging_at_endpoint))
        targets.append((fastapi, "solve_dependencies", _judging_after_dependencies))
    is_whole = True
    for owner, name, wrap in targets:
        if not patch(owner, name, wrap):
            is_whole = False
            logger.error(
                "this Starlette or FastAPI has no `%s` where we expect it, so a caller that the "
                "app authenticates late cannot be exempt: upgrade treeship-a2a",
                name,
            )
    return is_whole


def _judging_at_endpoint(handle: Any) -> Any:
    async def judging(route: Any, scope: Scope, receive: Receive, send: Send) -> None:
        app = partial(handle, route)
        admissions = scope.get(ADMISSION_KEY)
        if admissions and scope.get(_JUDGED_AT) != id(route):
            scope[_JUDGED_AT], ahead = id(route), _ahead_at(route)
            for admission in reversed(admissions):
                if isinstance(ahead, Router):
                    admission.scope, admission.is_routed = scope, partial(has_route, ahead)
                else:
                    app = partial(admission.at_endpoint, ahead, app)
        await app(scope, receive, send)

    return judging


def _judging_after_dependencies(solve: Any) -> Any:
    async def judging(*arguments: Any, **keywords: Any) -> Any:
        solved = await solve(*arguments, **keywords)
        scope = getattr(keywords.get("request"), "scope", {})
        ran_any = bool(getattr(keywords.get("dependant"), "dependencies", True))
        for admission in scope.get(ADMISSION_KEY, ()):
            await admission.after_dependencies(scope, ran_any=ran_any)
        return solved

    return judging


def _ahead_at(route: Any) -> Ahead | Router:
    """What may still authenticate a request at this route, or the router that follows."""
    if make_handler := getattr(type(route), "get_route_handler", None):
        # A route class of the app's own may never solve dependencies.
        is_standard = make_handler.__module__.startswith("fastapi.")
        solves = is_standard or getattr(route, "body_field", None)
        return Ahead.DEPENDENCIES if solves else Ahead.MIDDLEWARE
    app = getattr(route, "app", None)
    if isfunction(app) and app.__module__ == routing.__name__:  # a plain function's endpoint
        return Ahead.NOTHING
    return router_behind(app) or Ahead.MIDDLEWARE


def router_behind(app: Any) -> Router | None:
    """The router that an ASGI app or middleware leads to, if its attributes show one."""
    for _ in range(_MAX_LAYERS):
        if app is None or isinstance(app, Router):
            return app
        app = getattr(app, "router", None) or getattr(app, "app", None)
    return None


def router_of_own_app(middleware: object, scope: Scope) -> Router | None:
    """For when a plain function stands between a middleware and its router, and hides it."""
    app = scope.get("app")
    is_ours = any(layer.cls is type(middleware) for layer in getattr(app, "user_middleware", ()))
    is_past_it = scope.get("router") is router_behind(app)
    return router_behind(app) if is_ours and not is_past_it else None


def has_route(router: Router, scope: Scope) -> bool:
    return any(route.matches(dict(scope))[0] is Match.FULL for route in router.routes)


def endpoints_under(router: Router) -> Iterator[Any]:
    return (getattr(route, "endpoint", None) for route in _routes_under(router))


def start_mounted_apps_with(middleware: type) -> None:
    """A mounted app makes its middleware at its first request. Have it do so on start-up."""

    def starting(lifespan: Any) -> Any:
        async def start(router: Router, scope: Scope, receive: Receive, send: Send) -> None:
            async def watch(message: Message) -> None:
                if message["type"] == "lifespan.startup.complete":
                    _build_mounted_apps(router, middleware)
                await send(message)

            await lifespan(router, scope, receive, watch)

        return start

    patch(Router, "lifespan", starting)


def _build_mounted_apps(router: Router, middleware: type) -> None:
    for app in (getattr(route, "_base_app", None) for route in _routes_under(router)):
        is_ours = any(layer.cls is middleware for layer in getattr(app, "user_middleware", ()))
        if app and is_ours and app.middleware_stack is None:
            app.middleware_stack = app.build_middleware_stack()


def _routes_under(router: Router) -> Iterator[Any]:
    """Those of `router`, and of every router that is seen to be mounted below it."""
    met, pending = {id(router)}, [router]
    while pending:
        for route in pending.pop().routes:
            yield route
            # FastAPI keeps an included router whole; a Mount keeps its app from its middleware.
            for name in ("endpoint", "original_router", "app", "_base_app"):
                if (inner := router_behind(getattr(route, name, None))) and id(inner) not in met:
                    met.add(id(inner))
                    pending.append(inner)
