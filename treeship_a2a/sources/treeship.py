"""The halts of real Treeship workspaces, read in place and never written."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from treeship_a2a.core.halts import Halt, text_or_none
from treeship_a2a.core.times import parse_time
from treeship_a2a.errors import InvalidInput, InvalidRecord, WorkspaceError
from treeship_a2a.files import WatchedPath, stamp_of
from treeship_a2a.settings import Surroundings
from treeship_a2a.sources.base import Reading, Sighting
from treeship_a2a.sources.treeship_formats import (
    Layout,
    config_candidates,
    latest_record_ids,
    marked_halt_ids,
    parse_envelope,
    read_layout,
    read_trusted_keys,
)
from treeship_a2a.sources.treeship_store import Store

TREESHIP = "treeship"


class TreeshipSource:
    name = TREESHIP

    def __init__(self, workspace: Path, surroundings: Surroundings) -> None:
        self.reading = Reading()
        self._workspace = workspace
        self._candidates = [list(map(str, group)) for group in config_candidates(surroundings)]
        self._layouts: dict[str, tuple[Layout, list[WatchedPath]]] = {}
        #: By storage directory. A workspace once found is followed from then on.
        self._ships: dict[Path, _Ship] = {}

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
            layout = read_layout(Path(config))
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

    def follow(self, layout: Layout) -> None:
        for config in layout.configs:
            directory = config.parent / "halts"
            self._marker_directories.setdefault(directory, WatchedPath(directory))
        self._manifests.setdefault(layout.keys, WatchedPath(layout.keys / "manifest.json"))

    def refresh(self) -> None:
        markers_changed = [w for w in self._marker_directories.values() if w.needs_reading()]
        if self._store.has_changed() or markers_changed:
            # Unsigned hints say which records to read first, as listing a large store is slow.
            hinted = latest_record_ids(self._store.directory)
            hinted.update(*map(marked_halt_ids, self._marker_directories))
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
                    self._keys.update(read_trusted_keys(directory))
                except WorkspaceError:
                    manifest.forget()
                    raise
                changed = True
        return changed

    def _take(self, fields: dict[str, Any]) -> None:
        envelope = parse_envelope(fields)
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
