"""The one line: `app.add_middleware(HaltMiddleware)`."""

import asyncio
from collections.abc import Awaitable, Callable
from inspect import isawaitable
from operator import attrgetter
from typing import Any

from starlette.requests import Request
from starlette.routing import Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from treeship_a2a.core.actors import Actors, uris_of
from treeship_a2a.core.errors import Unavailable
from treeship_a2a.gate.gate import Gate
from treeship_a2a.server.classify import classify, read_body
from treeship_a2a.server.guard import attach_guard, is_guarded_by_hand
from treeship_a2a.server.identity import (
    ACTOR_HEADER,
    ADMISSION_KEY,
    VIA_HEADER,
    Admission,
    current_admissions,
    name_of,
    read_claims,
    warn_if_credentials_went_unused,
)
from treeship_a2a.server.junction import PENDING, install_junctions
from treeship_a2a.server.routing import handlers_under, router_behind, routers_under
from treeship_a2a.server.wire import send_claims_too_large, send_refusal
from treeship_a2a.store.location import PathArgument

_CREDENTIALS = b"authorization"
_NOTED = frozenset({ACTOR_HEADER, VIA_HEADER, _CREDENTIALS})
_ADMISSIONS_KEPT = 128
_routes_of = attrgetter("routes")

ActorCallable = Callable[[Request], Awaitable[str | None] | str | None]


class HaltMiddleware:
    """Refuses a halted actor's tasks with a signed receipt, and stops its running ones.

    Args:
        actor: Takes the request, after the app's own middleware has run, and returns the
            authenticated caller's name or URI, or None. Without it, `scope["user"]` is used.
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
    ) -> None:
        if actor is not None and not callable(actor):
            raise TypeError("actor= is a callable that names the caller; agent= names this service")
        self.app = app
        self.gate = Gate(workspace, agent=agent, strict=strict, work=work, stages=["admission"])
        self.gate.watch.presence.identifies_callers = actor is not None
        self._name_caller = actor
        self._router = router_behind(app)
        self._routers: list[Router] = []
        self._route_count = -1
        self._admissions: dict[tuple[Any, ...], tuple[Admission, bool]] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self.app(scope, receive, self._following_lifespan(scope, send))
        elif scope.get("method") != "POST":
            await self.app(scope, receive, send)
        else:
            # Routes can be added at any time, as ADK does on start-up.
            if self._route_count != sum(map(len, map(_routes_of, self._routers))):
                self._attach(scope)
            if self._router:
                scope[PENDING] = (*scope.get(PENDING, ()), self._judge)
                await self.app(scope, receive, send)
            else:
                await self._judge(self.app, scope, receive, send)

    def _following_lifespan(self, scope: Scope, send: Send) -> Send:
        async def follow(message: Message) -> None:
            if message["type"] == "lifespan.startup.complete":
                self._attach(scope, quiet=True)
                self._route_count = -1
            elif message["type"] == "lifespan.shutdown.complete":
                # Uvicorn ends by re-raising its signal, so exit handlers do not run.
                await asyncio.to_thread(self.gate.close)
            await send(message)

        return follow

    def _attach(self, scope: Scope, *, quiet: bool = False) -> None:
        self._router = self._router or self._router_of_own_app(scope)
        self._routers = routers_under(self._router) if self._router else []
        if self._router:
            install_junctions(self._router, self._judge)
        presence = self.gate.watch.presence
        if [
            handler for handler in handlers_under(self._routers) if attach_guard(handler, self.gate)
        ]:
            presence.coverage.update(("receipt", "running"))
        elif not quiet and not is_guarded_by_hand(self.gate):
            self.gate.warn_once(
                "found no A2A request handler, so this gate covers admission only: if the app "
                "runs A2A tasks, call treeship_a2a.guard_executor(handler)"
            )
        self._route_count = sum(map(len, map(_routes_of, self._routers)))
        self.gate.watch.refresh()

    def _router_of_own_app(self, scope: Scope) -> Router | None:
        """For when a plain function stands between us and the router, and hides it."""
        app = scope.get("app")
        layers = getattr(app, "user_middleware", ())
        is_ours = any(layer.cls is type(self) for layer in layers) and scope.get(PENDING) != ()
        return router_behind(app) if is_ours else None

    async def _judge(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        gate = self.gate
        name, failure = name_of(scope["user"]) if "user" in scope else None, None
        if self._name_caller:
            try:
                name = await self._ask_for_name(self._name_caller, scope) or name
            except Exception as error:
                failure = f"actor= raised {error!r}"
        # Credentials are only noted, never kept.
        who = (
            name,
            *[
                h[0] if h[0] == _CREDENTIALS else tuple(h)
                for h in scope["headers"]
                if h[0] in _NOTED
            ],
        )
        admission, oversized = self._admissions.get(who) or self._new_admission(who)
        actors = admission.actors
        if gate.judge(actors) or gate.freshness.outage or failure or oversized:
            passed = await self._screen(scope, receive, send, actors, failure, oversized=oversized)
            if passed is None:
                return
            receive = passed
        elif not gate.strict:
            gate.on_outage(None)
        admissions = scope[ADMISSION_KEY] = (*scope.get(ADMISSION_KEY, ()), admission)
        token = current_admissions.set(admissions)
        try:
            await app(scope, receive, send)
        finally:
            current_admissions.reset(token)

    @staticmethod
    async def _ask_for_name(name_caller: ActorCallable, scope: Scope) -> str | None:
        name: Any = name_caller(Request(scope))
        if name is not None and not isinstance(name, str) and isawaitable(name):
            name = await name
        if name is None or isinstance(name, str):
            return name
        raise TypeError(f"it must return text or None, not {type(name).__name__}")

    async def _screen(
        self,
        scope: Scope,
        receive: Receive,
        send: Send,
        actors: Actors,
        failure: str | None,
        *,
        oversized: bool,
    ) -> Receive | None:
        """Answer a request that starts work; for any other, return its body to be read again."""
        gate = self.gate
        if not (gate.strict or oversized or gate.judge(actors)):
            gate.on_outage(failure or gate.freshness.outage)
            return receive
        body = await read_body(receive)
        work = None if body.disconnected else classify(scope["path"], body.data)
        if work is None:
            return body.replay(receive)
        # Judged again, as a body can take any time to arrive.
        if verdict := gate.judge(actors):
            refused = await gate.refuse(verdict, work.stage, **dict(work.details))
            await send_refusal(send, work, refused)
        elif oversized:
            await send_claims_too_large(send)
        elif gate.strict and (failure or gate.freshness.outage):
            if failure:
                self.gate.warn_once("refusing tasks whose caller cannot be named: %s", failure)
            # The cause names paths and hosts, and stays in the log.
            await send_refusal(send, work, Unavailable())
        else:
            return body.replay(receive)
        return None

    def _new_admission(self, who: tuple[Any, ...]) -> tuple[Admission, bool]:
        """The actors for a name and headers, and whether the claims passed the size limit."""
        name, *headers = who
        claimed, oversized = read_claims(each for each in headers if each != _CREDENTIALS)
        actors = Actors(uris_of(name), claimed, self.gate.service)
        admission = Admission(id(self.gate), actors, _CREDENTIALS in headers)
        # Where there is a guard it does this, as it knows a task from the app's other routes.
        if "running" not in self.gate.watch.presence.coverage:
            warn_if_credentials_went_unused(self.gate, admission, actors)
        if len(self._admissions) >= _ADMISSIONS_KEPT:
            self._admissions.clear()
        if not oversized:
            self._admissions[who] = admission, oversized
        return admission, oversized
