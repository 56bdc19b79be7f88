"""Finding the few halts and lifts among a Treeship store's many records, reading each once."""

import json
import os
import time
from contextlib import suppress
from hashlib import sha256
from itertools import filterfalse
from pathlib import Path
from typing import Any

from treeship_a2a.errors import InvalidRecord, WorkspaceError
from treeship_a2a.files import COARSEST_TICK, Stamp, WatchedPath, stamp_of, write_atomically
from treeship_a2a.sources.treeship_formats import parse_envelope, read_record

#: A store that changes all the time is listed for at most this share of the time.
_LISTING_SHARE = 0.02
#: Names are read this many at a time before the index is saved, so that a slow first scan
#: survives the hook's deadline.
_SAVE_EVERY = 20_000


class Store:
    """One `storage_dir`. An index in our workspace spares the next process the reading."""

    def __init__(self, directory: Path, workspace: Path) -> None:
        self.directory = directory
        #: Envelopes that claim to be orders, by a digest of each. None is ever dropped.
        self.candidates: dict[str, dict[str, Any]] = {}
        self._watched = WatchedPath(directory)
        self._index = workspace / f"treeship-{sha256(os.fsencode(directory)).hexdigest()[:16]}"
        self._read_names: set[str] | None = None
        #: Files that could not be parsed, as a record being rewritten cannot.
        self._unparsed: dict[str, WatchedPath] = {}
        #: The stamp to save with the index, once a listing has left it out of date.
        self._unsaved: Stamp | tuple[()] | None = None
        self._listing_owed = False
        self._failure: str | None = None
        self._next_listing = 0.0
        self._load_index()

    def has_changed(self) -> bool:
        changed = self._watched.needs_reading()
        self._listing_owed |= changed
        return changed

    def refresh(self, *, urgent: bool) -> None:
        """Read the records that `has_changed` told of. `urgent` lists even a large store now."""
        for name, watched in list(self._unparsed.items()):
            if watched.needs_reading():
                self.read(name)
        if self._listing_owed and (urgent or time.monotonic() >= self._next_listing):
            try:
                self._list()
                self._listing_owed, self._failure = False, None
            except OSError as error:
                self._failure = str(error)
        if self._failure:  # also between listings, or the outage would come and go
            raise WorkspaceError(self._failure)

    def read(self, name: str) -> bool:
        """Take in a record, and say whether it was there and whole."""
        try:
            fields = read_record(f"{self.directory}/{name}")
            if parse_envelope(fields).order():
                self.candidates[sha256(json.dumps(fields).encode()).hexdigest()] = fields
        except FileNotFoundError:
            self._unparsed.pop(name, None)
            return False
        except PermissionError:
            raise
        except (OSError, InvalidRecord):
            self._unparsed.setdefault(name, WatchedPath(self.directory / name))
            return False
        self._unparsed.pop(name, None)
        return True

    def _list(self) -> None:
        started = time.thread_time()
        stamp = stamp_of(str(self.directory))
        listed = os.listdir(self.directory) if stamp else []
        known = self._known_names()
        fresh = list(filter(_is_record, filterfalse(known.__contains__, listed)))
        self._next_listing = time.monotonic() + (time.thread_time() - started) / _LISTING_SHARE
        found = len(self.candidates)
        for number, name in enumerate(fresh, 1):
            self.read(name)
            known.add(name)
            if number % _SAVE_EVERY == 0:
                self._save_index(())
        settled = stamp is not None and time.time() - stamp[2] / 1e9 > COARSEST_TICK
        if settled or len(self.candidates) > found or len(fresh) > 100:
            self._unsaved = stamp if stamp and settled else ()

    def save(self) -> None:
        """Update the index after a listing. Apart from it, so that orders take effect first."""
        if self._unsaved is not None:
            self._save_index(self._unsaved)
            self._unsaved = None

    def _known_names(self) -> set[str]:
        if self._read_names is None:
            self._read_names = set()
            with suppress(OSError, ValueError), self._index.open(encoding="utf-8") as file:
                # Names count only together with the orders that were found under them.
                self._merge(json.loads(file.readline()))
                self._read_names = set(file.read().split("\n"))
        return self._read_names

    def _load_index(self) -> None:
        with suppress(OSError, ValueError), self._index.open(encoding="utf-8") as file:
            stamp = self._merge(json.loads(file.readline()))
            if stamp and stamp == stamp_of(str(self.directory)):
                self._watched.assume_read(stamp)

    def _merge(self, header: Any) -> Any:
        match header:
            case {"orders": dict(orders), "unparsed": list(unparsed), "stamp": list(stamp)}:
                self.candidates.update(orders)
                for name in map(str, unparsed):
                    self._unparsed.setdefault(name, WatchedPath(self.directory / name))
                return tuple(stamp)
        raise ValueError("not an index")

    def _save_index(self, stamp: tuple[int, ...]) -> None:
        header = {"stamp": stamp, "orders": self.candidates, "unparsed": [*self._unparsed]}
        text = "\n".join([json.dumps(header), *self._known_names()])
        with suppress(OSError):
            write_atomically(self._index, text.encode(), durable=False)


def _is_record(name: str) -> bool:
    return name.startswith("art_") and name.endswith(".json") and name.isprintable()
