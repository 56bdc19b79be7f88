"""Judging a request at the last router on its way, once the app's own middleware has run."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from starlette.routing import Match, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from treeship_a2a.server.routing import mounted_router, routers_under

#: Judges a request, and passes it on to the app unless it answers with a refusal.
Judge = Callable[[ASGIApp, Scope, Receive, Send], Awaitable[None]]
#: In the scope: the judges that have seen the request go by and are yet to judge it.
PENDING = "treeship_a2a.pending"


class Junction:
    """Stands directly before a router's routing."""

    def __init__(self, app: ASGIApp, router: Router) -> None:
        self.app = app
        self._router = router
        #: For a request whose scope some middleware rebuilt without our key.
        self.fallback: tuple[Judge, ...] = ()
        #: The ids of the routes behind which more middleware runs, and then a junction.
        self.deferring: set[int] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope.get("method") == "POST" and not (self.deferring and self._goes_deeper(scope)):
            for judge in scope.get(PENDING, self.fallback):
                app = partial(judge, app)
            scope[PENDING] = ()
        await app(scope, receive, send)

    def _goes_deeper(self, scope: Scope) -> bool:
        for route in self._router.routes:
            if route.matches(scope)[0] is Match.FULL:
                return id(route) in self.deferring
        return False


def install_junctions(root: Router, judge: Judge) -> None:
    """Put a junction in `root`, and in each router below it that may authenticate for itself."""
    _install(root, judge, set())


def _install(router: Router, judge: Judge, above: set[int]) -> None:
    junction = _junction_of(router)
    junction.fallback = (judge,)
    for route in router.routes:
        inner = mounted_router(route)
        if inner is None or id(inner) in above or not _adds_middleware(route, inner):
            continue
        _install(inner, judge, above | {id(router)})
        junction.deferring.add(id(route))


def _adds_middleware(route: Any, inner: Router) -> bool:
    # Only a mount is sure to reach its router's stack; FastAPI routes an included one itself.
    if hasattr(route, "endpoint") or not hasattr(route, "app"):
        return False
    return route.app is not inner or _has_middleware(inner) or len(routers_under(inner)) > 1


def _has_middleware(router: Router) -> bool:
    return getattr(router.middleware_stack, "__self__", None) is not router


def _junction_of(router: Router) -> Junction:
    """Find or make the router's junction, inside any middleware that the router itself has."""
    holder: Any = router
    name = "middleware_stack"
    while not isinstance(layer := getattr(holder, name), Junction):
        if not hasattr(layer, "app"):
            setattr(holder, name, layer := Junction(layer, router))
            break
        holder, name = layer, "app"
    return layer
