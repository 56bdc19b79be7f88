"""One request's way past one gate.

It is judged at its endpoint, when its body's last byte arrives, after FastAPI's dependencies, and
at the SDK's handler. Every way to work passes one of these. An objection that a caller's name
could still waive waits for a later one, but only where that one is sure to come.
"""

import asyncio
import logging
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum, auto
from time import monotonic
from typing import NamedTuple
from weakref import WeakValueDictionary

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from treeship_a2a.core.actors import ANONYMOUS, EVERYONE, Actors, uris_of
from treeship_a2a.core.receipts import Verdict
from treeship_a2a.errors import Refused, Unavailable
from treeship_a2a.gate.gate import Gate
from treeship_a2a.integrations import identity
from treeship_a2a.integrations.bodies import Body
from treeship_a2a.integrations.protocol import Response, Work, response_for

logger = logging.getLogger("treeship_a2a")

#: Where a request's scope keeps its admissions, and its task's call context their tickets.
ADMISSION_KEY = "treeship_a2a.admission"
#: Seconds that a request may take from its last byte to a guard before it counts as unguarded.
_TIME_TO_GUARD = 0.1


class Ahead(Enum):
    """What may yet authenticate a request."""

    NOTHING = auto()
    #: Code that does so before it reads the body, if at all.
    MIDDLEWARE = auto()
    #: These two end in a check of their own, which may come after the body.
    ROUTING = auto()
    DEPENDENCIES = auto()


@dataclass(eq=False)
class Entrance:
    """What the requests through one middleware share."""

    gate: Gate
    name_caller: identity.ActorCallable | None
    #: Whether the app's router has a route for a request.
    is_routed: Callable[[Scope], bool]
    #: False once a request has missed a check that was to come.
    may_wait: bool = True
    is_serving: bool = True


class Ticket(NamedTuple):
    """What the executor's guard needs of an admission: the SDK itself drops repeated headers.

    Plain data, as apps copy and log the call context that holds it.
    """

    entrance: int
    actors: Actors
    has_credentials: bool
    doubt: str | None
    has_too_many_claims: bool


class _Abort(BaseException):
    """Unwinds an app that has begun on a refused request. It passes `except Exception`."""


class Admission:
    def __init__(self, entrance: Entrance, scope: Scope, receive: Receive, send: Send) -> None:
        self.entrance = entrance
        #: The innermost that we have seen, as middleware may copy it.
        self.scope = scope
        self.is_guarded = False
        self._receive, self._send = receive, send
        self._ahead = Ahead.ROUTING
        self._body = Body()
        self._ticket: Ticket | None = None
        self._evidence: object = None
        self._last_byte_at = self._status = 0.0
        self._is_screening = self._has_succeeded = self._has_failed = False
        self._refusal: Response | None = None

    async def carry(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        """Call the app, and answer in its place if the request is refused on the way."""
        try:
            await app(scope, receive, send)
        except* _Abort:
            if self._refusal is None:  # another gate's
                raise
        if self._refusal:
            await self._answer(send)

    async def at_endpoint(
        self, ahead: Ahead, app: ASGIApp, scope: Scope, receive: Receive, send: Send
    ) -> None:
        self.scope, self._ahead, self._ticket = scope, ahead, None
        if scope.get("method") == "POST":
            # An endpoint may itself set what `actor=` reads.
            is_early = ahead is not Ahead.NOTHING or self.entrance.name_caller is not None
            may_wait = ahead is Ahead.DEPENDENCIES or (is_early and not self._body.is_complete)
            if self._objection(await self.ticket(), may_wait=may_wait):
                body, self._is_screening = Body(), True
                receive = await body.read(receive)
                self._is_screening = False
                if await self._refuses(body.work(scope)):
                    await self._answer(send)
                    return
        await self.carry(app, scope, receive, send)

    async def receive(self) -> Message:
        message = await self._receive()
        if not self._body.is_complete:
            self._body.add(message)
            if self._body.is_complete:
                self._last_byte_at = monotonic()
                if not self._is_screening:
                    await self._intercept()
        return message

    async def at_work(self, scope: Scope | None = None) -> None:
        """The app has done all its authenticating, and is about to begin."""
        self.scope, self._ahead = scope or self.scope, Ahead.NOTHING
        # Too late to answer, a task is left to the executor's guard.
        if not self._status and not self.is_guarded and self.scope.get("method") == "POST":
            await self._intercept()

    async def send(self, message: Message) -> None:
        if self._refusal:
            return
        if not self._status:
            if message.get("status") == 404 and self._ticket is None:  # it has met no endpoint
                await self._refuse_unrouted()
            self._status = message.get("status", 0)
            self._has_failed |= self._status >= 300
        elif not self._has_succeeded and not self._has_failed and not self.is_guarded:
            start = message.get("body", b"")[:4096]
            self._has_failed = b'"error"' in start and b'"result"' not in start
            self._has_succeeded = not self._has_failed
        await self._send(message)

    async def ticket(self) -> Ticket:
        """Who the request is from, as far as the app has found out by now."""
        scope, entrance = self.scope, self.entrance
        evidence = scope.get("user"), [*map(id, scope.get("state", {}).values())]
        if self._ticket and evidence == self._evidence:
            return self._ticket
        name, doubt, self._evidence = identity.name_of(evidence[0]), None, evidence
        if entrance.name_caller:
            given = None
            try:
                given = await identity.ask_for_name(entrance.name_caller, scope)
            except Exception as error:
                doubt = f"actor= raised {error!r}"
            # One that has no name yet is asked again at each step.
            name, self._evidence = given or name, given and evidence
        claimed, has_too_many = identity.read_claims(scope["headers"])
        has_credentials = not name and b"authorization" in dict(scope["headers"])
        actors = Actors(uris_of(name), claimed, entrance.gate.service)
        self._ticket = Ticket(id(entrance), actors, has_credentials, doubt, has_too_many)
        return self._ticket

    def is_unguarded_work(self) -> bool:
        """Whether work was admitted and has reached no guard. Safe from any thread."""
        is_due = self._has_succeeded or 0 < self._last_byte_at < monotonic() - _TIME_TO_GUARD
        is_open = not (self.is_guarded or self._has_failed)
        return is_open and is_due and self._body.is_task(self.scope)

    def finish(self) -> None:
        if self._has_succeeded and self.is_unguarded_work():
            if self.entrance.may_wait and self._awaits_a_check():
                self.entrance.may_wait = False
                logger.error(
                    "work began without passing the app's route or dependencies, so from now on "
                    "only a caller that is known when the body is read can be exempt"
                )
            # An endpoint may answer just before the executor that it started begins.
            asyncio.get_running_loop().call_later(_TIME_TO_GUARD, self._count_if_unguarded)
        else:
            self._forget()

    def _count_if_unguarded(self) -> None:
        gate = self.entrance.gate
        if not self.is_guarded:
            gate.point.unguarded += 1
            gate.warn_once(
                "work was admitted and reached no guard, so a halt cannot stop it once it runs: "
                "if it is an A2A task, call treeship_a2a.guard_executor(executor)"
            )
            if self._ticket:
                warn_if_credentials_went_unused(gate, self._ticket, self._ticket.actors)
        self._forget()

    def _forget(self) -> None:
        self.entrance.gate.point.open_requests.discard(self.is_unguarded_work)
        self._body.messages.clear()  # a task's context keeps us for as long as it runs

    def _awaits_a_check(self) -> bool:
        if self._ahead is Ahead.ROUTING:
            return self.entrance.is_routed(self.scope)
        return self._ahead is Ahead.DEPENDENCIES

    def _objection(self, ticket: Ticket, *, may_wait: bool = False) -> Verdict | Refused | None:
        decision = self.entrance.gate.decide(ticket.actors, ticket.doubt)
        if decision is None and not ticket.has_too_many_claims:
            return None
        self._body.keep_all()
        if may_wait and self.entrance.may_wait and _could_be_waived(decision, ticket):
            return None
        is_halted = isinstance(decision, Verdict)
        return (
            identity.TooManyClaims() if ticket.has_too_many_claims and not is_halted else decision
        )

    async def _intercept(self) -> None:
        ticket = await self.ticket()
        if self._objection(ticket) and self._body.is_complete:
            is_final = not self._awaits_a_check() or self._objection(ticket, may_wait=True)
            if is_final and await self._refuses(self._body.work(self.scope)):
                raise _Abort

    async def _refuse_unrouted(self) -> None:
        if self._objection(await self.ticket()):
            await self._body.read(self._receive)
            if await self._refuses(self._body.work(self.scope)):
                raise _Abort

    async def _refuses(self, work: Work | None) -> bool:
        """Prepare the refusal of `work`. Judged anew, as a body can take any time to arrive."""
        ticket, gate = self._ticket or await self.ticket(), self.entrance.gate
        if work is None or (objection := self._objection(ticket)) is None:
            return False
        if isinstance(objection, Verdict):
            objection = await gate.refuse(objection, work.stage, **dict(work.details))
        elif isinstance(objection, Unavailable):
            if ticket.doubt:
                gate.warn_once("refusing tasks whose caller cannot be named: %s", ticket.doubt)
            objection = Unavailable()  # the cause names paths and hosts, and stays in the log
        self._refusal, self._has_failed = response_for(work, objection), True
        return True

    async def _answer(self, send: Send) -> None:
        refusal, self._refusal = self._refusal, None
        if refusal and not self._status:
            status, body, headers = refusal
            await send({"type": "http.response.start", "status": status, "headers": headers})
            await send({"type": "http.response.body", "body": body})


#: By id, as tickets name them.
entrances: WeakValueDictionary[int, Entrance] = WeakValueDictionary()
#: One for each middleware that the request has passed, outermost first.
current_admissions: ContextVar[tuple[Admission, ...]] = ContextVar(ADMISSION_KEY, default=())


def warn_if_credentials_went_unused(gate: Gate, ticket: Ticket, actors: Actors) -> None:
    if ticket.has_credentials and not actors.caller:
        gate.warn_once(
            "a request has an Authorization header but no authenticated caller, so a halt "
            "of that caller cannot bind it: pass actor= to HaltMiddleware"
        )


def _could_be_waived(decision: Verdict | Unavailable | None, ticket: Ticket) -> bool:
    if isinstance(decision, Verdict):
        is_for_anonymity = decision.actor == ANONYMOUS and decision.halt.actor != EVERYONE
        return bool(decision.halt.exempt) or is_for_anonymity
    return ticket.doubt is not None
