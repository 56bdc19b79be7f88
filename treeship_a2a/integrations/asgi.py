"""The one line: `app.add_middleware(HaltMiddleware)`."""

import asyncio
import sys
from functools import partial
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from treeship_a2a.containment.asyncio_tasks import follow_timers
from treeship_a2a.gate.gate import Gate
from treeship_a2a.integrations import fasta2a_tasks, mcp_calls, sdk_internals, starlette_internals
from treeship_a2a.integrations.admission import (
    ADMISSION_KEY,
    Admission,
    Ahead,
    Entrance,
    current_admissions,
    current_lifespan,
    entrances,
)
from treeship_a2a.integrations.executor import at_handler, attach_guard
from treeship_a2a.integrations.identity import ActorCallable
from treeship_a2a.patching import patch
from treeship_a2a.settings import PathArgument

#: The loop that serves each gate that hears of no lifespan, so that it can still sign off.
_loops: WeakKeyDictionary[Gate, object] = WeakKeyDictionary()


class HaltMiddleware:
    """Refuses a halted actor's tasks with a signed receipt, and stops its running ones.

    Args:
        actor: Takes the request, once the app has authenticated it, and returns the
            caller's name or URI, or None. Without it, `scope["user"]` is used.
        contain: False keeps a halt from fencing and ending a task's threads, subprocesses and
            requests. They are then only named as survivors.
        workspace, agent, strict, work: As for `Gate`.
    """

    def __init__(
        self,
        app: ASGIApp,
        *,
        workspace: PathArgument | None = None,
        agent: str | None = None,
        actor: ActorCallable | None = None,
        strict: bool | None = None,
        work: str = "task",
        contain: bool = True,
    ) -> None:
        if actor is not None and not callable(actor):
            raise TypeError("actor= is a callable that names the caller; agent= names this service")
        self.app = app
        self.gate = Gate(workspace, agent=agent, strict=strict, work=work, stages=["admission"])
        self.gate.contains = contain
        self.gate.point.identifies_callers = actor is not None
        self._router = starlette_internals.router_behind(app)
        self._entrance = Entrance(self.gate, actor, starlette_internals.wrap_routing())
        self._has_searched = False
        entrances[id(self._entrance)] = self._entrance
        sdk_internals.wrap_handlers(at_handler)
        patch(getattr(sys.modules.get("uvicorn"), "Server", None), "shutdown", _signing_off)
        _loops[self.gate] = asyncio._get_running_loop()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            _loops.pop(self.gate, None)
            follow_timers()
            lifespan = current_lifespan.set(self._entrance)
            try:
                await self.app(scope, receive, partial(self._follow_lifespan, scope, send))
            finally:
                current_lifespan.reset(lifespan)
            return
        if not self._has_searched:
            _loops[self.gate] = asyncio.get_running_loop()
            self._search_for_handlers(scope)
        admission = Admission(self._entrance, scope, receive, send)
        scope[ADMISSION_KEY] = (*scope.get(ADMISSION_KEY, ()), admission)
        token = current_admissions.set(scope[ADMISSION_KEY])
        try:
            if scope.get("method") != "POST":  # no A2A work, unless it reaches a handler
                await self.app(scope, receive, send)
                return
            await self.gate.started()
            self.gate.point.open_requests[admission.unguarded_work] = monotonic()
            onward = (self.app, scope, admission.receive, admission.send)
            if self._router:
                admission.is_routed = partial(starlette_internals.has_route, self._router)
                await admission.carry(*onward)
            else:
                await admission.at_endpoint(Ahead.MIDDLEWARE, *onward)
        finally:
            current_admissions.reset(token)
            admission.finish()

    async def _follow_lifespan(self, scope: Scope, send: Send, message: Message) -> None:
        if message["type"] == "lifespan.startup.complete":
            self._entrance.is_serving = True
            self._search_for_handlers(scope)  # ADK adds its routes on start-up
            await asyncio.to_thread(self.gate.catch_up)
        elif message["type"] == "lifespan.shutdown.complete":
            self._entrance.is_serving = False
            # Uvicorn ends by re-raising its signal, so exit handlers do not run.
            await asyncio.to_thread(self.gate.close)
        await send(message)

    def _search_for_handlers(self, scope: Scope) -> None:
        """Guard those in plain sight before any request reaches them, for their other callers."""
        self._has_searched = True
        mcp_calls.install()
        fasta2a_tasks.install()
        self._router = self._router or starlette_internals.router_of_own_app(self, scope)
        for endpoint in starlette_internals.endpoints_under(self._router) if self._router else ():
            for handler in sdk_internals.handlers_behind(endpoint):
                attach_guard(handler, self.gate)


def _signing_off(shutdown: Any) -> Any:
    async def signing_off(*arguments: Any, **keywords: Any) -> None:
        await shutdown(*arguments, **keywords)
        for gate, loop in list(_loops.items()):
            if loop is asyncio.get_running_loop():
                await asyncio.to_thread(gate.close)

    return signing_off


# Not when the middleware is made, as that is what this brings about. A gRPC server that shares the
# mounted app's handler may get its tasks first.
starlette_internals.start_mounted_apps_with(HaltMiddleware)
