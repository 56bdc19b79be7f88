"""The halts of real Treeship workspaces, read in place and never written."""

import json
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from itertools import filterfalse
from pathlib import Path
from typing import Any

from treeship_a2a.core.halts import Halt
from treeship_a2a.core.text import parse_time, printable, text_or_none
from treeship_a2a.errors import InvalidInput, InvalidRecord, NoWorkspace, WorkspaceError
from treeship_a2a.files import COARSEST_TICK, Stamp, WatchedPath, stamp_of, write_atomically
from treeship_a2a.settings import Surroundings
from treeship_a2a.sources import treeship_formats as formats
from treeship_a2a.sources.base import Reading, Sighting

TREESHIP = "treeship"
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
            fields = formats.read_record(f"{self.directory}/{name}")
            if formats.parse_envelope(fields).order():
                self.candidates[sha256(json.dumps(fields).encode()).hexdigest()] = fields
        except FileNotFoundError:
            self._unparsed.pop(name, None)
            return False
        except PermissionError:
            raise
        except OSError, InvalidRecord:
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


class TreeshipSource:
    name = TREESHIP

    def __init__(self, workspace: Path, surroundings: Surroundings) -> None:
        self.reading = Reading()
        self._workspace = workspace
        self._candidates = [
            list(map(str, group)) for group in formats.config_candidates(surroundings)
        ]
        self._layouts: dict[str, tuple[formats.Layout, list[WatchedPath]]] = {}
        #: By storage directory. A workspace once found is followed from then on.
        self._ships: dict[Path, _Ship] = {}
        self._told: set[str] = set()

    @property
    def is_present(self) -> bool:
        return bool(self._ships)

    def poll(self) -> None:
        """Read every workspace that can be read, then raise for the first that cannot."""
        errors: list[Exception] = []
        for group in self._candidates:
            try:
                if config := next(filter(_is_there, group), None):
                    self._discover(config)
            except NoWorkspace as error:  # as when a repository is copied into an image
                if str(error) not in self._told:
                    self._told.add(str(error))
                    _warn(f"{error}, so it is taken for no workspace")
            except (OSError, WorkspaceError) as error:
                errors.append(error)
        for ship in self._ships.values():
            try:
                ship.refresh()
            except (OSError, WorkspaceError) as error:
                errors.append(error)
        if errors:
            raise WorkspaceError(f"a Treeship workspace cannot be checked: {errors[0]}")

    def _discover(self, config: str) -> None:
        known = self._layouts.get(config)
        if known and not [watched for watched in known[1] if watched.needs_reading()]:
            return
        try:
            layout = formats.read_layout(Path(config))
        except WorkspaceError:
            self._layouts.pop(config, None)
            raise
        if not known or known[0] != layout:
            self._layouts[config] = layout, [WatchedPath(path) for path in layout.configs]
        if layout.storage not in self._ships:
            self._ships[layout.storage] = _Ship(
                Store(layout.storage, self._workspace), self._gather
            )
        self._ships[layout.storage].follow(layout)

    def _gather(self, missed: list[Sighting]) -> None:
        halts = [halt for ship in self._ships.values() for halt in ship.unlifted()]
        self.reading = Reading(tuple(halts), (*self.reading.missed, *missed))


class _Ship:
    def __init__(self, store: Store, on_orders: Callable[[list[Sighting]], None]) -> None:
        """`on_orders` is called in the middle of a refresh, as the rest can take seconds."""
        self._store = store
        self._on_orders = on_orders
        self._marker_directories: dict[Path, WatchedPath] = {}
        self._manifests: dict[Path, WatchedPath] = {}
        self._keys: dict[str, bytes] = {}
        self._hints_followed: set[str] = set()
        self._verified: set[str] = set()
        self._judged = 0
        self._halts: dict[str, Halt] = {}
        #: When each lifted halt had ended at the latest.
        self._lifted: dict[str, float] = {}

    def unlifted(self) -> list[Halt]:
        return [halt for halt in self._halts.values() if halt.id not in self._lifted]

    def follow(self, layout: formats.Layout) -> None:
        for config in layout.configs:
            directory = config.parent / "halts"
            self._marker_directories.setdefault(directory, WatchedPath(directory))
        self._manifests.setdefault(layout.keys, WatchedPath(layout.keys / "manifest.json"))

    def refresh(self) -> None:
        markers_changed = [w for w in self._marker_directories.values() if w.needs_reading()]
        if self._store.has_changed() or markers_changed:
            # Unsigned hints say which records to read first, as listing a large store is slow.
            hinted = formats.latest_record_ids(self._store.directory)
            hinted.update(*map(formats.marked_halt_ids, self._marker_directories))
            for record_id in hinted - self._hints_followed:
                with suppress(PermissionError):  # the listing reports it, after the others count
                    if self._store.read(record_id + ".json"):
                        self._hints_followed.add(record_id)
            self._hints_followed &= hinted
            self._judge()
        try:
            self._store.refresh(urgent=bool(markers_changed))
        finally:
            self._judge()
        self._store.save()

    def _judge(self) -> None:
        candidates = self._store.candidates
        if len(self._verified) == len(candidates):
            return
        if self._refresh_keys() or self._judged < len(candidates):
            met = set(self._halts)
            for name in candidates.keys() - self._verified:
                with suppress(InvalidRecord):
                    self._take(candidates[name])
                    self._verified.add(name)
            self._judged = len(candidates)
            missed = (self._halts.keys() - met) & self._lifted.keys()
            self._on_orders([Sighting(self._halts[each], self._lifted[each]) for each in missed])

    def _refresh_keys(self) -> bool:
        changed = False
        for directory, manifest in self._manifests.items():
            if manifest.needs_reading():
                try:
                    self._keys.update(formats.read_trusted_keys(directory))
                except WorkspaceError:
                    manifest.forget()
                    raise
                changed = True
        return changed

    def _take(self, fields: dict[str, Any]) -> None:
        envelope = formats.parse_envelope(fields)
        statement, key_id = envelope.order(), envelope.signer_among(self._keys)
        if not statement or not key_id:
            raise InvalidRecord("not signed by this Treeship workspace")
        order = statement["payload"]
        if order["action"] == "lift":
            until = time.time()
            with suppress(InvalidInput):  # its times have whole seconds
                until = min(until, parse_time(str(order.get("issued_at"))) + 1)
            self._lifted[str(order.get("halt"))] = until
            return
        self._halts[envelope.id] = Halt(
            id=envelope.id,
            actor=order["actor"],
            issued_at=text_or_none(order.get("issued_at")),
            reason=text_or_none(order.get("reason")),
            halted_by=text_or_none(statement.get("system")),
            source=TREESHIP,
            key_id=key_id,
            path=str(self._store.directory),
        )


def _is_there(config: str) -> bool:
    """Raises for a `.treeship` that exists and cannot be entered, as it may hold a halt."""
    return os.access(os.path.dirname(config), os.F_OK) and stamp_of(config) is not None


def _warn(message: str) -> None:
    # The hook does not load logging, and must print nothing when it lets a call through.
    if logging := sys.modules.get("logging"):
        logging.getLogger("treeship_a2a").warning("%s", printable(message))
