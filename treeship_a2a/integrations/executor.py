"""Guarding the executor of whichever request handler a request reaches."""

import asyncio
import sys
from collections.abc import Iterable
from typing import Any

from treeship_a2a.containment.owner import current_hold
from treeship_a2a.core.actors import Actors, uris_of
from treeship_a2a.core.receipts import GUARD_STAGES, Verdict
from treeship_a2a.gate.gate import Gate, runs_of
from treeship_a2a.gate.tasks import RUN_ATTRIBUTE, Run, stop_runs
from treeship_a2a.integrations import sdk_internals as sdk
from treeship_a2a.integrations.admission import (
    ADMISSION_KEY,
    Admission,
    Ticket,
    current_admissions,
    current_lifespan,
    entrances,
    latest_tasks,
    warn_if_credentials_went_unused,
)
from treeship_a2a.integrations.delegation import STOP_HEADER
from treeship_a2a.integrations.executor_job import ExecutorJob, Method, MutedQueue
from treeship_a2a.integrations.identity import TOO_MANY_CLAIMS, read_claims
from treeship_a2a.integrations.protocol import WORKING
from treeship_a2a.integrations.refusals import SURVIVORS_KEY
from treeship_a2a.integrations.supervisor import Subject, admits, supervise
from treeship_a2a.settings import PathArgument


def guard_executor[T](
    target: T,
    *,
    workspace: PathArgument | None = None,
    agent: str | None = None,
    strict: bool | None = None,
    work: str = "task",
    contain: bool = True,
) -> T:
    """Guard an SDK request handler's executor, or an executor, in place, and return `target`.

    HaltMiddleware does this by itself. Call it for a gRPC-only server, or an executor that no
    handler runs. The keywords are its own. Guarding twice is harmless.
    """
    executors = sdk.executors_of(target) or [target]
    if not all(callable(getattr(each, "execute", None)) for each in executors):
        raise TypeError(f"a {type(target).__name__} is not an A2A request handler or executor")
    gate = Gate(workspace, agent=agent, strict=strict, work=work, stages=GUARD_STAGES)
    gate.contains = contain
    for executor in executors:
        _guard(executor).explicit[gate.location, gate.service, gate.strict, work] = gate
    sdk.wrap_handlers(at_handler)
    return target


def attach_guard(handler: Any, gate: Gate) -> bool:
    """Guard a handler for a middleware's gate. True if its guard is known to be reached."""
    try:
        guards = [_guard(executor) for executor in sdk.executors_of(handler)]
    except AttributeError, TypeError:  # an object with __slots__
        return False
    for guard in guards:
        guard.latest, guard.store = gate, getattr(handler, "task_store", None)
        gate.point.stages |= GUARD_STAGES
    return any(guard.has_run for guard in guards)


async def at_handler(handler: Any, call: Any, starts_task: bool) -> Any:
    admissions = current_admissions.get()
    for admission in admissions if starts_task else ():
        admission.is_guarded |= attach_guard(handler, admission.entrance.gate)
    guards = [] if admissions else [*filter(None, map(_guard_on, sdk.executors_of(handler)))]
    if not admissions and not guards:
        # A gRPC server or a worker beside an app may be the first to call a handler.
        serving = [
            each for each in entrances.values() if each.is_serving and sdk.is_over_grpc(call)
        ]
        if entrance := current_lifespan.get() or next(reversed(serving), None):
            attach_guard(handler, entrance.gate)
        return call
    for guard in guards:
        guard.store = getattr(handler, "task_store", None)
    tickets = await tickets_for(admissions, sdk.user_name_of(call))
    if not starts_task:
        await _refuse_push_config(subjects_for(tickets, call, *guards[:1]))
    # Kept in the call's context, as a follow-up can see an older request's context variables.
    if call is None or call.state.setdefault(ADMISSION_KEY, tickets) == tickets:
        return call
    return call.model_copy(update={"state": {**call.state, ADMISSION_KEY: tickets}})  # it is reused


async def tickets_for(admissions: Iterable[Admission], user: str | None) -> list[Ticket]:
    """A worker that one request started keeps its admission while it calls for other people."""
    tickets = []
    for admission in admissions:
        ticket = await admission.ticket(anew=not admission.is_finished)
        if admission.first_user not in (None, (user,)):
            ticket = ticket._replace(actors=Actors(), doubt=None)
        elif admission.first_user and admission.is_finished and not user:
            ticket = ticket._replace(
                actors=Actors((), ticket.actors.caller + ticket.actors.claimed)
            )
        admission.first_user = admission.first_user or (user,)
        tickets.append(ticket)
    return tickets


async def take_over(admissions: Iterable[Admission]) -> list[Ticket]:
    """For a guard that is no SDK executor's: from here on, it answers for the admitted work."""
    tickets = []
    for admission in admissions:
        tickets.append(await admission.ticket(anew=True))
        admission.is_guarded = True
        admission.entrance.gate.point.stages |= GUARD_STAGES
    return tickets


def subjects_for(tickets: list[Ticket], call: Any, guard: Guard | None = None) -> list[Subject]:
    """The work as each of its gates knows it: those that admitted it, and the guard's own."""
    subjects = []
    for ticket in tickets:
        if entrance := entrances.get(ticket.entrance):
            subjects.append(subject := _subject(entrance.gate, call, ticket))
            warn_if_credentials_went_unused(entrance.gate, ticket, subject.actors)
            # An exemption is weighed before the SDK has named its user.
            entrance.gate.point.names_late |= (
                bool(subject.actors.caller) and not ticket.actors.caller
            )
    if guard:
        own = [*guard.explicit.values(), *([guard.latest] if guard.latest and not subjects else [])]
        subjects += [_subject(gate, call, tickets[-1] if tickets else None) for gate in own]
    return subjects


async def _refuse_push_config(subjects: list[Subject]) -> None:
    for gate, actors, *_ in subjects:
        await gate.started()
        if isinstance(decision := gate.decide(actors), Verdict):
            raise await gate.refuse(decision, "admission")


class Guard:
    """Takes the place of one executor's `execute` and `cancel`."""

    def __init__(self, executor: Any) -> None:
        self._name = type(executor).__name__
        self._execute: Method = executor.execute
        self._cancel: Any = getattr(executor, "cancel", None)
        #: The task store of the handler that last called it.
        self.store: Any = None
        self.explicit: dict[object, Gate] = {}
        #: Apps can share an executor: a task obeys the gates that admitted it, and one that came
        #: another way, as over gRPC, obeys the latest.
        self.latest: Gate | None = None
        self.has_run = False

    async def execute(self, context: Any, event_queue: Any, *more: Any, **keywords: Any) -> None:
        call, admissions, self.has_run = context.call_context, current_admissions.get(), True
        for admission in admissions:
            admission.is_guarded = True
        tickets: list[Ticket] | None = call.state.get(ADMISSION_KEY) if call else None
        if tickets is None:
            tickets = [await admission.ticket() for admission in admissions]

        def execute(context: Any, queue: Any) -> Any:
            return self._execute(context, queue, *more, **keywords)

        subjects = subjects_for(tickets, call, self)
        if not admissions or admissions[-1].is_finished:
            latest_tasks.extend((context.task_id, subject.actors) for subject in subjects)
        job = ExecutorJob(self._name, execute, self._cancel, self.store, context, event_queue)
        # One guarded executor may call another, which must not sign two receipts.
        outer: Run | None = getattr(context, RUN_ATTRIBUTE, None)
        if outer is None or outer.has_returned:
            await supervise(subjects, job)
        elif await admits(outer, subjects, job):
            await execute(context, event_queue)

    async def cancel(self, context: Any, event_queue: Any, *more: Any, **keywords: Any) -> None:
        """The SDK has found that the caller may cancel this task, so it may also stop it."""
        is_stop = _asks_for_stop(context.call_context)
        runs = runs_of(context.task_id) if is_stop else []
        stop_runs((run, None) for run in runs)
        while any(run.on_stop for run in runs):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        task = context.current_task
        if is_stop and not runs and task and sdk.state_name(task.status.state) in WORKING:
            # Workers that share a task store can each mark it cancelled, but only one runs it.
            text = "Another process has this task, so its work may go on; this is not a result."
            event = sdk.final_event(context, "canceled", text, {SURVIVORS_KEY: "1"}, has_task=True)
            await self._cancel(context, MutedQueue(event_queue), *more, **keywords)
            await event_queue.enqueue_event(event)
        elif all(run.is_finished for run in runs):
            await self._cancel(context, event_queue, *more, **keywords)


def _asks_for_stop(call: Any) -> bool:
    if current_hold():  # an outer executor's `cancel`, or the task itself
        return False
    headers = sdk.headers_of(call) if call else []
    for admission in current_admissions.get():  # 0.3 gives `cancel` no call context
        headers += admission.scope["headers"]
    return STOP_HEADER.lower().encode() in dict(headers)


def _guard_on(executor: Any) -> Guard | None:
    guard = getattr(getattr(executor, "execute", None), "__self__", None)
    return guard if isinstance(guard, Guard) else None


def _guard(executor: Any) -> Guard:
    if (guard := _guard_on(executor)) is None:
        guard = Guard(executor)
        # On the object itself, which the SDK also holds privately. It may be a frozen dataclass.
        object.__setattr__(executor, "execute", guard.execute)
        if hasattr(executor, "cancel"):
            object.__setattr__(executor, "cancel", guard.cancel)
    return guard


def _subject(gate: Gate, call: Any, ticket: Ticket | None) -> Subject:
    """The middleware's actors, with those that the SDK's call context adds."""
    if ticket:
        _, (caller, claimed, _, agents), _, doubt, rejection = ticket
    else:  # the server's own limit on headers has applied
        caller, agents, doubt = (), (), None
        claimed, has_too_many = read_claims(sdk.headers_of(call) if call else (), sys.maxsize)
        rejection = TOO_MANY_CLAIMS if has_too_many else None
    user = uris_of(sdk.user_name_of(call))
    # Beside an identity, the SDK's name is a display name, which must earn no exemption.
    if caller and user != caller:
        claimed += user
    return Subject(gate, Actors(caller or user, claimed, gate.service, agents), doubt, rejection)
