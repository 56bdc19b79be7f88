"""The gate: decides whether work may go on, and signs a refusal when it may not."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Iterable
from time import monotonic
from typing import Any

from treeship_a2a import settings
from treeship_a2a.core.actors import Actors, Ids, uris_of
from treeship_a2a.core.ed25519 import format_public_key
from treeship_a2a.core.halts import WORK_KINDS, Halt
from treeship_a2a.core.receipts import Refusal, Verdict
from treeship_a2a.errors import Halted, InvalidInput, Unavailable
from treeship_a2a.gate.monitor import Monitor, Setup, monitor_for, monitors
from treeship_a2a.gate.reporter import Point
from treeship_a2a.gate.snapshot import Decision
from treeship_a2a.gate.tasks import Duty, Run
from treeship_a2a.gate.telemetry import register_metrics
from treeship_a2a.ledger.creation import create_if_local
from treeship_a2a.ledger.workspace import read_config
from treeship_a2a.settings import Location, PathArgument

logger = logging.getLogger("treeship_a2a")

_START_POLL = 0.002


class Gate:
    """Enforces a workspace's halts in this process. Make one and keep it.

    Args:
        workspace: Its directory; else `$TREESHIP_A2A_HOME`, else `~/.treeship-a2a`.
            Created if there is none.
        agent: This service's own actor; else `$TREESHIP_ACTOR`.
        strict: Whether to refuse when the check cannot run; true unless `TREESHIP_STRICT=0`.
        work: `task`, `batch` or `loop`, which decides the scopes that apply.
        stages: What one of this package's enforcement points covers. On an event loop, theirs
            does not wait here for its first reading.
    """

    def __init__(
        self,
        workspace: PathArgument | Location | None = None,
        *,
        agent: str | None = None,
        strict: bool | None = None,
        work: str = "task",
        stages: Iterable[str] = (),
    ) -> None:
        if work not in WORK_KINDS:
            raise InvalidInput(f"work is one of {', '.join(WORK_KINDS)}, not {work!r}")
        self.location = settings.locate(workspace)
        self.service = uris_of(settings.own_actor(agent))
        self.strict = settings.is_strict(strict)
        self.work = work
        #: Whether a stop fences and ends what its tasks own.
        self.contains = True
        self.point = Point(
            next(iter(self.service), None), work, self.strict, {*stages} or {"check"}
        )
        self._warned: set[str] = set()
        setup = Setup(
            self.location, settings.surroundings(), settings.staleness_bound(), settings.host_name()
        )
        register_metrics()
        self._monitor = monitor_for(setup, self.point)
        self._is_closed = False
        logger.info("obeying the workspace at %s", self.location.path)
        if not stages or asyncio._get_running_loop() is None:
            self.catch_up()

    def check(self, actor: str | None = None) -> Halt | None:
        """The halt that stands against `actor` or this service, or None. Signs nothing.

        Raises Unavailable when no known halt applies and the check cannot run.
        """
        decision = self.decide(self._actors(actor))
        if decision is None:
            return None
        if isinstance(decision, Unavailable):
            raise decision
        return decision.halt

    async def admit(self, actor: str | None = None) -> None:
        """Return if `actor` may go on. Otherwise sign a refusal and raise Halted.

        Raises Unavailable when no known halt applies and the check cannot run.
        """
        await self.enforce(self._actors(actor), "check")

    def close(self) -> None:
        """Record what is pending and leave the list of gates. Exit does this too."""
        if not self._is_closed and not self._monitor.is_closed:
            self._is_closed = True
            self._monitor.release(self.point)

    # What follows is for the package's own enforcement points.

    def decide(self, actors: Actors, doubt: str | None = None, ids: Ids | None = None) -> Decision:
        """The one decision. `doubt` says why `actors` may be incomplete.

        On an event loop, await `started` first.
        """
        if monotonic() < self._monitor.fresh_until:
            snapshot = self._monitor.snapshot
        else:
            monitor = self._live_monitor()
            while monitor.is_starting():
                time.sleep(_START_POLL)
            snapshot = monitor.look()
        self.point.seen.append(actors)
        decision = snapshot.decide(actors, self.work, ids)
        return self._weigh(decision, doubt) if decision or doubt else None

    def _weigh(self, decision: Decision, doubt: str | None) -> Decision:
        if decision is None and doubt:
            decision = Unavailable(doubt)
        if not self.strict and isinstance(decision, Unavailable):
            self._monitor.reporter.note_unchecked(decision.args[0])
            return None
        return decision

    async def started(self) -> None:
        """Wait for a new monitor's first reading, and leave the event loop free meanwhile."""
        while self._live_monitor().is_starting():  # noqa: ASYNC110
            await asyncio.sleep(_START_POLL)

    def catch_up(self) -> None:
        self._live_monitor().catch_up()

    def refuse(self, verdict: Verdict, stage: str, **details: Any) -> Awaitable[Halted]:
        return self._live_monitor().recorder.record(Refusal(verdict, stage, details))

    async def enforce(self, actors: Actors, stage: str, **details: Any) -> None:
        await self.started()
        decision = self.decide(actors)
        if isinstance(decision, Verdict):
            raise await self.refuse(decision, stage, **details)
        if decision:
            raise decision

    def take_on(self, run: Run, actors: Actors, doubt: str | None) -> Decision:
        """List a run, and then decide on it, so that the one or the other meets any new halt."""
        monitor = self._live_monitor()
        snapshot = monitor.current()
        if not any(duty.gate is self and duty.actors == actors for duty in run.duties):
            run.duties += (Duty(self, actors, monitor.roster, snapshot.serial),)
        monitor.watch(run)
        snapshot = monitor.current()
        self.point.seen.append(actors)
        decision = self._weigh(snapshot.decide(actors, self.work, run.ids), doubt)
        # The log must name the very snapshot that admitted it.
        run.admissions.setdefault(monitor.activity, (actors, self.work, snapshot.vouched_order))
        return decision

    def warn_once(self, message: str, *arguments: object) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning(message, *arguments)

    def _live_monitor(self) -> Monitor:
        """After `close` or a fork, the next use starts anew."""
        monitor = self._monitor
        if self._is_closed or monitor.is_closed:
            self._monitor = monitor_for(monitor.setup, self.point, monitor.snapshot)
            self._is_closed = False
        return self._monitor

    def _actors(self, actor: str | None) -> Actors:
        # Half the time of calling the class, which shows in `check`.
        return tuple.__new__(Actors, (uris_of(actor) or self.service, (), self.service, ()))


def ready() -> bool:
    """Whether this process has a gate and every one can run its check, for a readiness probe.

    A halt does not make it false: a halted service must stay reachable to say so.
    """
    live = [monitor for monitor in list(monitors.values()) if monitor.reporter.points]
    return bool(live) and not any(monitor.look().outage for monitor in live)


def runs_of(task_id: str) -> list[Run]:
    rosters = [monitor.roster for monitor in list(monitors.values())]
    return [run for roster in rosters for run in roster.runs.copy() if run.task_id == task_id]


def root_key(workspace: PathArgument | None) -> str:
    """The root public key of the workspace that a gate would obey, and would create."""
    location = settings.locate(workspace)
    create_if_local(location)
    return format_public_key(read_config(location).root)
