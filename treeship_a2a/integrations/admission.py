"""One request's way past one gate.

It is judged at its endpoint, when its body's last byte arrives, after FastAPI's dependencies, and
by the executor's guard. Every way to work passes one of these. An objection waits for a later one,
which may know the caller better, only where that one is to come.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum, auto
from itertools import chain
from typing import NamedTuple
from weakref import WeakValueDictionary

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from treeship_a2a.containment.owner import InContext
from treeship_a2a.core.actors import ANONYMOUS, EVERYONE, Actors, uris_of
from treeship_a2a.core.receipts import Verdict
from treeship_a2a.errors import Refused, Unavailable
from treeship_a2a.gate.gate import Gate
from treeship_a2a.gate.tasks import Unguarded
from treeship_a2a.integrations import identity
from treeship_a2a.integrations.bodies import Body
from treeship_a2a.integrations.protocol import (
    Response,
    Work,
    is_error_response,
    leaves_work_going,
    response_for,
    task_id_in,
)

logger = logging.getLogger("treeship_a2a")

#: Where a request's scope keeps its admissions, and its task's call context their tickets.
ADMISSION_KEY = "treeship_a2a.admission"
#: Seconds that an executor may take to begin after its request was answered.
_TIME_TO_GUARD = 0.1
_ANSWER_KEPT = 1 << 16


class Ahead(Enum):
    """What may yet authenticate a request."""

    NOTHING = auto()
    #: Code that does so before it reads the body, if at all.
    MIDDLEWARE = auto()
    #: These two end in a check of their own, which may come after the body.
    ROUTING = auto()
    DEPENDENCIES = auto()


@dataclass(eq=False)
class Entrance(InContext):
    """What the requests through one middleware share."""

    gate: Gate
    name_caller: identity.ActorCallable | None
    #: Whether the wrappers on the routes are in place.
    is_wrapped: bool
    is_serving: bool = True
    #: Whether the last task whose body middleware had read went on to a route, once that is known.
    reaches_routes: bool | None = None


class Ticket(NamedTuple):
    """What the executor's guard needs of an admission: the SDK itself drops repeated headers.

    Plain data, as apps copy and log the call context that holds it.
    """

    entrance: int
    actors: Actors
    has_credentials: bool
    doubt: str | None
    rejection: identity.Rejection | None


class _Abort(BaseException):
    """Unwinds an app that has begun on a refused request. It passes `except Exception`."""


class Admission(InContext):
    def __init__(self, entrance: Entrance, scope: Scope, receive: Receive, send: Send) -> None:
        self.entrance = entrance
        #: The innermost that we have seen, as middleware may copy it.
        self.scope = scope
        #: Whether the next router has a route for the request.
        self.is_routed: Callable[[Scope], bool] = _never
        self.is_guarded = self.is_finished = False
        #: The SDK's name for the user of the first task under this admission.
        self.first_user: tuple[str | None] | None = None
        self._receive, self._send = receive, send
        self._ahead = Ahead.ROUTING
        self._body = Body()
        self._ticket: Ticket | None = None
        self._user: object = None
        self._carrier: object = None
        self._status = 0
        self._is_screening = self._is_objected_to = False
        self._answer_start: bytes | None = None
        self._answer_end = b""
        self._refusal: Response | None = None

    async def carry(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        """Call the app, and answer in its place if the request is refused on the way."""
        self._carrier = asyncio.current_task()
        try:
            await app(scope, receive, send)
        except Exception, BaseExceptionGroup, _Abort:
            if self._refusal is None:
                raise
        if self._refusal:
            await self._answer(send)

    async def at_endpoint(
        self, ahead: Ahead, app: ASGIApp, scope: Scope, receive: Receive, send: Send
    ) -> None:
        if self._body.is_complete and self._ahead is Ahead.ROUTING:
            self.entrance.reaches_routes = True
        self.scope, self._ahead, self._ticket = scope, ahead, None
        if scope.get("method") == "POST":
            # An endpoint may itself set what `actor=` reads.
            is_early = ahead is not Ahead.NOTHING or self.entrance.name_caller is not None
            may_wait = ahead is Ahead.DEPENDENCIES or (is_early and not self._body.is_complete)
            objection = self._objection(await self.ticket())
            if objection and not (may_wait and self._could_be_waived(objection)):
                body, self._is_screening = Body(), True
                receive = await body.read(receive)
                self._is_screening = False
                if await self._refuses(body.work(scope)):
                    await self._answer(send)
                    return
        await self.carry(app, scope, receive, send)

    async def after_dependencies(self, scope: Scope, *, ran_any: bool) -> None:
        self.scope, self._ahead = scope, Ahead.NOTHING
        is_objected_to = scope.get("method") == "POST" and self._objection(
            await self.ticket(anew=ran_any)
        )
        if (
            is_objected_to
            and self._body.is_complete
            and await self._refuses(self._body.work(scope))
        ):
            raise _Abort

    async def receive(self) -> Message:
        message = await self._receive()
        if not self._body.is_complete:
            if self._body.outgrows_limit(message):
                self._objection(await self.ticket())
            self._body.add(message)
            if self._body.is_complete and not self._is_screening and await self._refuses_at_end():
                if asyncio.current_task() is self._carrier:
                    raise _Abort
                return {"type": "http.disconnect"}  # nothing would catch it in another task
        return message

    async def send(self, message: Message) -> None:
        if not self._status and message.get("status") == 404 and self._ahead is Ahead.ROUTING:
            await self._refuse_unrouted()
        if self._refusal:
            return
        if not self._status:
            self._status = message.get("status", 0)
        elif not self.is_guarded:
            start, body = self._answer_start or b"", message.get("body", b"")
            self._answer_start = start + body[: _ANSWER_KEPT - len(start)]
            self._answer_end = body[-_ANSWER_KEPT:] or self._answer_end
        await self._send(message)

    async def ticket(self, *, anew: bool = False) -> Ticket:
        """Who the request is from, as far as the app has found out. `anew` asks `actor=` again."""
        scope, entrance = self.scope, self.entrance
        if self._ticket and scope.get("user") is self._user and not (anew and entrance.name_caller):
            return self._ticket
        self._user = scope.get("user")
        found, doubt = identity.Identity(), None
        if entrance.name_caller:
            try:
                found = await identity.ask_for_name(entrance.name_caller, scope)
            except Exception as error:
                doubt = f"actor= raised {error!r}"
        if not found.name and self._user is not None:
            user = identity.identity_of(self._user)
            found = found._replace(name=user.name, agents=found.agents + user.agents)
        name = found.name
        claimed, has_too_many = identity.read_claims(scope["headers"])
        has_credentials = not name and b"authorization" in dict(scope["headers"])
        actors = Actors(uris_of(name), found.agents + claimed, entrance.gate.service, found.agents)
        rejection = found.rejection or (identity.TOO_MANY_CLAIMS if has_too_many else None)
        self._ticket = Ticket(id(entrance), actors, has_credentials, doubt, rejection)
        return self._ticket

    def unguarded_work(self) -> Unguarded | None:
        """The task, if one was admitted and has reached no guard so far. Safe from any thread."""
        if self.is_guarded or self._is_objected_to or self._status >= 300:
            return None
        start, ticket = self._answer_start or b"", self._ticket
        is_task = self._body.is_complete and self._body.is_task(self.scope)
        if not is_task or is_error_response(start):
            return None
        actors = ticket.actors if ticket else Actors(service=self.entrance.gate.service)
        what = "a task that was answered as working" if self.is_finished else "an open request"
        return Unguarded(actors, self.entrance.gate.work, task_id_in(start), what)

    def finish(self) -> None:
        self.is_finished, self._carrier = True, None
        # The SDK leaves our context to the garbage collector, which need not get the server's too.
        self._receive, self._send, self.is_routed = _disconnected, _discarded, _never
        # The scope refers to us, and a cycle would keep all that the app has put there.
        self.scope = {name: each for name, each in self.scope.items() if name != ADMISSION_KEY}
        self._is_objected_to &= self._answer_start is None  # it waited, and has got through
        if self._answer_start is not None and (work := self.unguarded_work()):
            if not leaves_work_going(self._answer_start, self._answer_end):
                self._forget()
                work = None
            if self._ahead is Ahead.ROUTING:
                self.entrance.reaches_routes = False
            # An endpoint may answer just before the executor that it started begins.
            asyncio.get_running_loop().call_later(_TIME_TO_GUARD, self._count_if_unguarded, work)
        else:
            self._forget()

    def _count_if_unguarded(self, left_going: Unguarded | None) -> None:
        gate = self.entrance.gate
        if not self.is_guarded and not (left_going and _is_guarded_elsewhere(left_going)):
            gate.point.note_unguarded(left_going)
            gate.warn_once(
                "work was admitted and reached no guard, so a halt cannot stop it once it runs: "
                "if it is an A2A task, call treeship_a2a.guard_executor(executor)"
            )
            if self._ticket:
                warn_if_credentials_went_unused(gate, self._ticket, self._ticket.actors)
        self._forget()

    def _forget(self) -> None:
        self.entrance.gate.point.open_requests.pop(self.unguarded_work, None)
        self._body.messages.clear()  # a task's context keeps us for as long as it runs

    def _objection(self, ticket: Ticket) -> Verdict | Refused | None:
        self._is_objected_to = False  # first, so that no report made meanwhile leaves it out
        objection = self.entrance.gate.decide(ticket.actors, ticket.doubt)
        if objection is None and not ticket.rejection:
            return None
        self._is_objected_to = True
        self._body.keep_all()
        # A halted caller hears of its halt, but a stranger with no token hears of nothing.
        if isinstance(objection, Verdict) and ticket.rejection is identity.TOO_MANY_CLAIMS:
            return objection
        return ticket.rejection.error() if ticket.rejection else objection

    def _could_be_waived(self, objection: Verdict | Refused) -> bool:
        """Whether the app may yet name the caller, and that could lift the objection."""
        ticket, entrance = self._ticket, self.entrance
        if ticket is None or not entrance.is_wrapped or not isinstance(objection, Verdict):
            return isinstance(objection, Unavailable) and bool(ticket and ticket.doubt)
        if ticket.actors.caller or ("user" in self.scope and not entrance.name_caller):
            return False
        is_for_anonymity = objection.actor == ANONYMOUS and objection.halt.actor != EVERYONE
        return bool(objection.halt.exempt) or is_for_anonymity

    async def _refuses_at_end(self) -> bool:
        ticket = await self.ticket(anew=self._is_objected_to or self._ahead is Ahead.MIDDLEWARE)
        if (objection := self._objection(ticket)) is None:
            return False
        may_wait = self._could_be_waived(objection)
        if self._ahead is Ahead.ROUTING:  # middleware is reading it, and may be the agent itself
            if self.entrance.reaches_routes:
                may_wait = may_wait or self.is_routed(self.scope)
            elif isinstance(objection, Verdict):
                is_untried = self.entrance.reaches_routes is None
                may_wait = may_wait and is_untried and self.is_routed(self.scope)
        if may_wait and self._ahead in (Ahead.ROUTING, Ahead.DEPENDENCIES):
            return False
        return await self._refuses(self._body.work(self.scope))

    async def _refuse_unrouted(self) -> None:
        if self._objection(await self.ticket()):
            await self._body.read(self._receive)
            await self._refuses(self._body.work(self.scope))

    async def _refuses(self, work: Work | None) -> bool:
        """Prepare the refusal of `work`. Judged anew, as a body can take any time to arrive."""
        ticket, gate = await self.ticket(), self.entrance.gate
        if work and work.is_unread:  # a fault in `actor=` must not refuse the app's uploads
            is_of_claims = ticket.rejection is identity.TOO_MANY_CLAIMS
            ticket = ticket._replace(
                doubt=None, rejection=ticket.rejection if is_of_claims else None
            )
        if work is None or (objection := self._objection(ticket)) is None:
            return False
        if isinstance(objection, Verdict):
            objection = await gate.refuse(objection, work.stage, **dict(work.details))
        elif isinstance(objection, Unavailable):
            if ticket.doubt:
                gate.warn_once("refusing tasks whose caller cannot be named: %s", ticket.doubt)
            objection = Unavailable()  # the cause names paths and hosts, and stays in the log
        self._refusal = response_for(work, objection)
        return True

    async def _answer(self, send: Send) -> None:
        refusal, self._refusal, self.is_guarded = self._refusal, None, True
        if refusal and not self._status:
            self._ahead, (status, body, headers) = Ahead.NOTHING, refusal
            await send({"type": "http.response.start", "status": status, "headers": headers})
            await send({"type": "http.response.body", "body": body})


def _never(_scope: Scope) -> bool:
    return False


async def _disconnected() -> Message:
    return {"type": "http.disconnect"}


async def _discarded(_message: Message) -> None:
    return None


#: By id, as tickets name them.
entrances: WeakValueDictionary[int, Entrance] = WeakValueDictionary()
#: The tasks that have lately been guarded, with their actors.
latest_tasks: deque[tuple[str | None, Actors]] = deque(maxlen=1000)
#: One for each middleware that the request has passed, outermost first.
current_admissions: ContextVar[tuple[Admission, ...]] = ContextVar(ADMISSION_KEY, default=())
#: In what an app's lifespan starts, such as a worker that calls a handler: that app's entrance.
current_lifespan: ContextVar[Entrance | None] = ContextVar("treeship_a2a.lifespan", default=None)


def warn_if_credentials_went_unused(gate: Gate, ticket: Ticket, actors: Actors) -> None:
    if ticket.has_credentials and not actors.caller:
        gate.warn_once(
            "a request has an Authorization header but no authenticated caller, so a halt "
            "of that caller cannot bind it: pass actor= to HaltMiddleware"
        )


def _is_guarded_elsewhere(work: Unguarded) -> bool:
    """A request may hand its task to a worker of the app's, which then calls the SDK."""
    known = [actors for task_id, actors in latest_tasks.copy() if task_id == work.task_id]
    wanted = {*chain(*work.actors or ())}
    return any(wanted.issubset(chain(*actors)) for actors in known)
