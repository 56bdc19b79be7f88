"""The gate: asks whether work may go on, and signs a refusal when it may not."""

import logging
import os
import sys
import time
import weakref
from collections.abc import Awaitable, Iterable
from time import monotonic
from typing import Any

from treeship_a2a.core.actors import Actors, uris_of
from treeship_a2a.core.errors import Halted, InvalidInput, Unavailable
from treeship_a2a.core.halts import LEDGER, WORK_KINDS, Halt
from treeship_a2a.core.refusals import Refusal, Verdict
from treeship_a2a.core.text import printable
from treeship_a2a.gate.freshness import Freshness
from treeship_a2a.gate.metrics import register_metrics
from treeship_a2a.gate.view import View, is_strict
from treeship_a2a.gate.watch import Watch, live_watches
from treeship_a2a.store.location import Location, PathArgument, locate

logger = logging.getLogger("treeship_a2a")

DEFAULT_STALENESS = 5.0


class Gate:
    """Enforces a workspace's halts in this process. Make one and keep it.

    Args:
        workspace: Its directory; else `$TREESHIP_A2A_HOME`, else `~/.treeship-a2a`.
            Created if there is none.
        agent: This service's own actor; else `$TREESHIP_ACTOR`.
        strict: Whether to refuse when the check cannot run; true unless `TREESHIP_STRICT=0`.
        work: `task`, `batch` or `loop`, which decides the scopes that apply.
        stages: What `status` shows as this gate's coverage.
    """

    def __init__(
        self,
        workspace: PathArgument | Location | None = None,
        *,
        agent: str | None = None,
        strict: bool | None = None,
        work: str = "task",
        stages: Iterable[str] = ("check",),
    ) -> None:
        if work not in WORK_KINDS:
            raise InvalidInput(f"work is one of {', '.join(WORK_KINDS)}, not {work!r}")
        self.location = locate(workspace)
        self.service = uris_of(agent or os.environ.get("TREESHIP_ACTOR"))
        self.strict = is_strict(strict)
        self.work = work
        #: Gates with equal `rules` give the same verdicts.
        self.rules = (self.location, self.service, work)
        self._view = View(self.location, work)
        self._outage_told = False
        self._warned: set[str] = set()
        settings = {"agent": next(iter(self.service), None), "work": work, "strict": self.strict}
        self.freshness = Freshness(self._view, _staleness_bound(), strict=self.strict)
        self.watch = Watch(self._view, self.freshness, dict(settings))
        self._halts, self._presence = self._view.halts, self.watch.presence
        self._presence.coverage.update(stages)
        weakref.finalize(self, self.watch.dismiss_threads).atexit = False
        register_metrics()
        self.watch.refresh()

    def check(self, actor: str | None = None) -> Halt | None:
        """The halt that stands against `actor` or this service, or None. Signs nothing.

        Raises Unavailable when no known halt applies and the check cannot run.
        """
        freshness = self.freshness
        if freshness.looks_left or monotonic() >= freshness.until:
            self.watch.refresh()
        self._presence.seen[actor] = None
        if match := self._halts.match(self._actors(actor), self.work, time.time):
            return match[0]
        if freshness.outage or self._outage_told:
            self.on_outage(freshness.outage)
        return None

    async def admit(self, actor: str | None = None) -> None:
        """Return if `actor` may go on. Otherwise sign a refusal and raise Halted.

        Raises Unavailable when no known halt applies and the check cannot run.
        """
        await self.enforce(self._actors(actor), "check")

    def close(self) -> None:
        """Record what is pending and stop the gate's threads. Exit does this too."""
        self.watch.close()

    # What follows is for the package's own enforcement points.

    async def enforce(self, actors: Actors, stage: str, **details: Any) -> None:
        if verdict := self.judge(actors):
            raise await self.refuse(verdict, stage, **details)
        self.on_outage(self.freshness.outage)

    def judge(self, actors: Actors, *, just_admitted: bool = False) -> Verdict | None:
        """The verdict by the halts that are known; `freshness.outage` says if that is all."""
        # No halt file could undo a refusal by the ledger, so a flood need not look for one.
        if monotonic() < self.freshness.until and self._presence.seen.get(actors, 0) is None:
            verdict = self._view.verdict(actors)
            if verdict and verdict.halt.source == LEDGER:
                return verdict
        if not just_admitted or monotonic() >= self.freshness.until:
            self.watch.refresh()
        seen, version = self._presence.seen, self._halts.version
        if seen.get(actors) == version:
            return None
        verdict = self._view.verdict(actors)
        seen[actors] = None if verdict else version
        return verdict

    def on_outage(self, cause: str | None) -> None:
        """Raise Unavailable for work about to be admitted unchecked, unless not strict."""
        if cause and self.strict:
            raise Unavailable(cause)
        if cause and not self._outage_told:
            sys.stderr.write(
                f"treeship-a2a: admitting work unchecked, as strict is off: {printable(cause)}\n"
            )
        self._outage_told = cause is not None

    def refuse(self, verdict: Verdict, stage: str, **details: Any) -> Awaitable[Halted]:
        return self.watch.recorder.record(Refusal(verdict, stage, details))

    def warn_once(self, message: str, *arguments: object) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning(message, *arguments)

    def _actors(self, actor: str | None) -> Actors:
        # Half the time of calling the class, which shows in `check`.
        return tuple.__new__(Actors, (uris_of(actor) or self.service, (), self.service))


def ready() -> bool:
    """Whether this process has a gate and every one can run its check, for a readiness probe.

    A halt does not make it false: a halted service must stay reachable to say so.
    """
    watches = [watch for watch in list(live_watches) if watch.is_wanted]
    for watch in watches:
        watch.refresh()
    return bool(watches) and not any(watch.freshness.outage for watch in watches)


def _staleness_bound() -> float:
    text = os.environ.get("TREESHIP_A2A_STALENESS", "").strip()
    try:
        seconds = float(text or DEFAULT_STALENESS)
    except ValueError:
        seconds = 0.0
    if not 1 <= seconds <= 3600:
        raise InvalidInput(f"$TREESHIP_A2A_STALENESS is 1 to 3600 seconds, not {text!r}")
    return seconds
