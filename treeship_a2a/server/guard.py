"""Putting the guard around an executor, with as little of the SDK's internals as will do."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from treeship_a2a.gate.gate import Gate
from treeship_a2a.gate.watch import live_watches
from treeship_a2a.server.identity import (
    ADMISSION_KEY,
    Admission,
    actors_on_receipt,
    admissions_of,
    current_admissions,
    warn_if_credentials_went_unused,
)
from treeship_a2a.server.supervisor import Execute, supervise
from treeship_a2a.store.location import PathArgument

T = TypeVar("T")
GUARD_STAGES = ("receipt", "running")


def guard_executor(
    target: T,
    *,
    workspace: PathArgument | None = None,
    agent: str | None = None,
    strict: bool | None = None,
    work: str = "task",
) -> T:
    """Guard an SDK request handler's executor, or an executor, in place, and return `target`.

    HaltMiddleware does this by itself. Call it for gRPC-only servers and hand-written endpoints.
    The keywords are those of `Gate`. Guarding twice is harmless.
    """
    executor = getattr(target, "agent_executor", target)
    if not callable(getattr(executor, "execute", None)):
        raise TypeError(f"a {type(target).__name__} is not an A2A request handler or executor")
    gate = Gate(workspace, agent=agent, strict=strict, work=work, stages=GUARD_STAGES)
    _guard_of(executor).explicit.setdefault(gate.rules, gate)
    if executor is not target:
        _stamp_admissions(target)
    return target


def attach_guard(handler: Any, gate: Gate) -> bool:
    """Guard a handler that the middleware found, and say whether that was possible."""
    try:
        guard = _guard_of(handler.agent_executor)
        _stamp_admissions(handler)
    except (AttributeError, TypeError):  # an object with __slots__
        return False
    guard.attached[id(gate)] = guard.latest = gate
    return True


def is_guarded_by_hand(gate: Gate) -> bool:
    """Whether `guard_executor` was called in this process, for the same workspace."""
    return any(
        watch.is_wanted
        and watch.view.location == gate.location
        and watch.presence.coverage == set(GUARD_STAGES)
        for watch in list(live_watches)
    )


class Guard:
    """Takes the place of one executor's `execute`."""

    def __init__(self, executor: Any) -> None:
        self._executor = executor
        self._execute: Execute = executor.execute
        self.explicit: dict[object, Gate] = {}
        #: Apps can share an executor: a task obeys the gates that admitted it, and one that came
        #: another way, as over gRPC, obeys the latest.
        self.attached: WeakValueDictionary[int, Gate] = WeakValueDictionary()
        self.latest: Gate | None = None

    async def execute(self, context: Any, event_queue: Any) -> None:
        call, execute = context.call_context, self._execute
        admissions = admissions_of(call)
        innermost = admissions[-1] if admissions else None
        duties: list[tuple[Gate, Admission | None]] = []
        for each in admissions:
            if gate := self.attached.get(each.gate_id):
                duties.append((gate, each))
        if not duties and self.latest:
            duties.append((self.latest, innermost))
        if self.explicit:
            duties[:0] = [(gate, innermost) for gate in self.explicit.values()]
        for gate, admission in duties:
            actors = actors_on_receipt(call, admission)
            if admission is innermost and innermost and innermost.has_credentials:
                warn_if_credentials_went_unused(gate, innermost, actors)
            execute = partial(supervise, gate, actors, self._executor, execute)
        await execute(context, event_queue)


def _guard_of(executor: Any) -> Guard:
    guard = getattr(executor.execute, "__self__", None)
    if not isinstance(guard, Guard):
        guard = Guard(executor)
        # On the object itself, which the SDK also holds privately. It may be a frozen dataclass.
        object.__setattr__(executor, "execute", guard.execute)
    return guard


def _stamp_admissions(handler: Any) -> None:
    """Keep each admission in its call context: a follow-up can see older context variables."""
    for name in ("on_message_send", "on_message_send_stream"):
        method = getattr(handler, name)
        if not hasattr(method, "stamps_admission"):
            object.__setattr__(handler, name, _stamping(method))


def _stamping(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def stamped(*arguments: Any, **keywords: Any) -> Any:
        call = arguments[1] if len(arguments) > 1 else keywords.get("context")
        if call is not None:
            call.state[ADMISSION_KEY] = current_admissions.get()
        return method(*arguments, **keywords)

    vars(stamped)["stamps_admission"] = True
    return stamped
