"""What all the sources said at one moment, and the one decision that is made from it.

The hook loads this module on every tool call, so it imports nothing that is slow to start.
"""

import time
from collections.abc import Callable, Sequence
from math import inf

from treeship_a2a.core.actors import Actors, Ids
from treeship_a2a.core.halts import Halt, HaltSet
from treeship_a2a.core.receipts import Verdict
from treeship_a2a.errors import TreeshipError, Unavailable
from treeship_a2a.settings import Location, Surroundings
from treeship_a2a.sources import demerzel
from treeship_a2a.sources.base import Reading, Sighting, Source
from treeship_a2a.sources.halt_file import LOOP_FILE, halt_file, loop_file
from treeship_a2a.sources.ledger import LedgerSource
from treeship_a2a.sources.treeship import TreeshipSource

#: Halted, unavailable, or None to admit.
Decision = Verdict | Unavailable | None


class Snapshot:
    """Never changed once it is made, so it is read without a lock."""

    def __init__(self, readings: Sequence[Reading], outage: str | None, serial: int = 0) -> None:
        """The ledger's reading comes first: a receipt cites the first match, and can prove it."""
        self.readings = readings
        every = (halt for reading in readings for halt in reading.halts)
        self.halts = HaltSet(halt for halt in every if halt.id not in readings[0].set_aside)
        self.applied, self.last_order = readings[0].applied, readings[0].last_order
        self.vouched_order = readings[0].vouched_order
        #: Why a halt may be missing from it.
        self.outage = outage
        self.serial = serial

    def decide(self, actors: Actors, work: str, ids: Ids | None = None) -> Decision:
        now = time.time()
        if match := self.halts.match(actors, work, now, ids):
            return Verdict(*match, actors, work, self.applied, now)
        return Unavailable(self.outage) if self.outage else None

    def news_since(self, earlier: Snapshot) -> Callable[[Actors, str, float, Ids], Verdict | None]:
        """The verdict on work that began at some time, by the halts that `earlier` did not know.

        A halt stops what was running while it stood, even if it has ended since.
        """
        new = set(self.halts.all).difference(earlier.halts.all)
        stopping = [halt for halt in self.halts.all if halt in new and halt.stops_running]
        sightings = [Sighting(halt, halt.expires_at) for halt in stopping]
        sightings += self._missed() - earlier._missed()
        as_they_stood = {each.halt._replace(expires_at=each.until): each for each in sightings}
        halts, now = HaltSet(as_they_stood), time.time()

        def judge(actors: Actors, work: str, began: float, ids: Ids) -> Verdict | None:
            if not (match := halts.match(actors, work, began, ids)):
                return None
            halt, until, applied = as_they_stood[match[0]]
            stood_at = min(now, (until or inf) - 0.001)
            noticed_at = now if stood_at < now else None
            as_of = applied or self.applied
            return Verdict(halt, *match[1:], actors, work, as_of, stood_at, noticed_at)

        return judge

    def _missed(self) -> set[Sighting]:
        return {each for reading in self.readings for each in reading.missed}


class Sources:
    """Every source that a workspace's gates obey, and why any of them cannot be read."""

    def __init__(
        self,
        location: Location,
        surroundings: Surroundings,
        concerns: Callable[[Halt], bool] | None = None,
    ) -> None:
        self._directory = surroundings.directory
        self.ledger = LedgerSource(location, concerns)
        self.treeship = TreeshipSource(location.path, surroundings)
        self.files = [halt_file(location.halt_file), *demerzel.sources(surroundings.home)]
        #: By the source's name.
        self.problems: dict[str, str] = {}

    def serve(self, work: str) -> None:
        """Add the source that only this kind of work obeys, if there is one."""
        if work == "loop" and self._directory and self.files[-1].name != LOOP_FILE:
            self.files.append(loop_file(self._directory))

    def quickest_first(self) -> list[Source]:
        return [*self.files, self.ledger, self.treeship]

    def poll(self, source: Source, step: Callable[[], object] | None = None) -> bool:
        """Whatever a source raises, even for a bug, is an outage and no more."""
        try:
            (step or source.poll)()
        except Exception as error:
            is_ours = isinstance(error, TreeshipError)
            self.problems[source.name] = str(error) if is_ours else repr(error)
            return False
        self.problems.pop(source.name, None)
        return True

    def readings(self) -> list[Reading]:
        return [self.ledger.reading, *[each.reading for each in self.files], self.treeship.reading]

    def outage(self) -> str | None:
        return "; ".join(self.problems.copy().values()) or None

    def snapshot(self) -> Snapshot:
        return Snapshot(self.readings(), self.outage())
