"""The workspace's own halts, from its ledger and its markers."""

import time
from collections.abc import Callable
from contextlib import suppress
from math import inf

from treeship_a2a.core.halts import LEDGER, Halt
from treeship_a2a.core.records import Record
from treeship_a2a.core.state import is_lift
from treeship_a2a.core.text import parse_time
from treeship_a2a.errors import InvalidInput, WorkspaceError
from treeship_a2a.ledger.reader import Reader
from treeship_a2a.settings import Location
from treeship_a2a.sources.base import Reading, Sighting


class LedgerSource:
    name = LEDGER

    def __init__(self, location: Location, concerns: Callable[[Halt], bool] | None = None) -> None:
        self.reading = Reading()
        self.reader: Reader | None = None
        self._location = location
        self._concerns = concerns
        self._version = (0, -1)
        self._met: set[str] = set()
        #: When the last good poll began, by the wall clock.
        self._polled_at = -inf
        self._is_failing = True

    @property
    def is_remote(self) -> bool:
        return self.reader is not None and self.reader.ledger.remote

    def open(self) -> Reader:
        """Find the ledger, without touching it yet."""
        if self.reader is None:
            self.reader = Reader(self._location, concerns=self._concerns)
        return self.reader

    def poll(self) -> None:
        reader, began = self.open(), time.time()
        was_failing, self._is_failing = self._is_failing, True
        try:
            reader.refresh()
        finally:
            with reader.lock:
                if (version := (reader.book.version, reader.follower.applied)) != self._version:
                    self._version, self.reading = version, self._read(reader)
        reader.require_whole()
        if problem := reader.posting_problem:
            raise WorkspaceError(problem)
        if was_failing:
            reader.require_key()
        self._polled_at, self._is_failing = began, False

    def _read(self, reader: Reader) -> Reading:
        book, follower = reader.book, reader.follower
        new = book.issued.keys() - self._met
        self._met |= new
        missed = (
            self._sighting(reader, book.issued[halt_id], book.lifts[halt_id])
            for halt_id in new & book.lifts.keys()
        )
        last = follower.last_order.id if follower.last_order else None
        halts = tuple(book.unlifted())
        loose = tuple(halt.id for halt in halts if book.orders[halt.id].digest in book.loose)
        set_aside = frozenset(book.lifts.keys() - book.issued.keys())
        vouched = None if any(map(is_lift, book.loose.values())) else last
        sightings = (*self.reading.missed, *missed)
        return Reading(halts, sightings, follower.applied, last, loose, set_aside, vouched)

    def _sighting(self, reader: Reader, halt: Halt, lift: Record) -> Sighting:
        position, until = reader.follower.held.get(lift.digest, lift.seq), time.time()
        with suppress(InvalidInput):
            until = parse_time(lift.timestamp)
        if position == lift.seq:  # not an old one put back, so later than our last poll
            until = max(until, self._polled_at)
        return Sighting(halt, min(until, halt.expires_at or inf), position - 1)
