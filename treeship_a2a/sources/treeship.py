"""The halts of real Treeship workspaces, read in place and never written."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from treeship_a2a.core.errors import InvalidRecord, WorkspaceError
from treeship_a2a.core.halts import Halt, HaltSet, text_or_none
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
from treeship_a2a.store.files import WatchedPath, stamp_of

TREESHIP = "treeship"


class TreeshipSource:
    name = TREESHIP

    def __init__(self, workspace: Path) -> None:
        self._workspace = workspace
        self._candidates = [[str(path) for path in group] for group in config_candidates()]
        self._layouts: dict[str, tuple[Layout, list[WatchedPath]]] = {}
        #: By storage directory. A workspace once found is followed from then on.
        self._ships: dict[Path, _Ship] = {}
        self._configs = [config for group in self._candidates for config in group]
        self._telltales: list[str] = []

    @property
    def is_present(self) -> bool:
        return bool(self._ships)

    def glance(self) -> object:
        """A value that changes when a workspace appears or gets a record. Safe from any thread."""
        try:
            found = [os.access(config, os.F_OK) for config in self._configs]
            return found, [stamp_of(path) for path in self._telltales]
        except OSError:
            return None

    def refresh(self, halts: HaltSet) -> None:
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
                ship.refresh(halts)
            except (OSError, WorkspaceError) as error:
                errors.append(error)
        self._telltales = [str(path) for ship in self._ships.values() for path in ship.telltales()]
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
            self._ships[layout.storage] = _Ship(Store(layout.storage, self._workspace))
        self._ships[layout.storage].follow(layout)


class _Ship:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._marker_directories: dict[Path, WatchedPath] = {}
        self._manifests: dict[Path, WatchedPath] = {}
        self._keys: dict[str, bytes] = {}
        self._hints_followed: set[str] = set()
        self._verified: set[str] = set()
        self._judged = 0
        self._halts: dict[str, Halt] = {}
        self._lifted: set[str] = set()

    def telltales(self) -> list[Path]:
        """The paths of which one changes when an order is given."""
        return [self._store.directory, *self._store.half_written(), *self._marker_directories]

    def follow(self, layout: Layout) -> None:
        for config in layout.configs:
            directory = config.parent / "halts"
            self._marker_directories.setdefault(directory, WatchedPath(directory))
        self._manifests.setdefault(layout.keys, WatchedPath(layout.keys / "manifest.json"))

    def refresh(self, halts: HaltSet) -> None:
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
            self._judge(halts)
        try:
            self._store.refresh(urgent=bool(markers_changed))
        finally:
            self._judge(halts)
        self._store.save()

    def _judge(self, halts: HaltSet) -> None:
        candidates = self._store.candidates
        if len(self._verified) == len(candidates):
            return
        if self._refresh_keys() or self._judged < len(candidates):
            for name in candidates.keys() - self._verified:
                with suppress(InvalidRecord):
                    self._take(candidates[name])
                    self._verified.add(name)
            self._judged = len(candidates)
            standing = [halt for halt in self._halts.values() if halt.id not in self._lifted]
            halts.replace(f"{TREESHIP} {self._store.directory}", standing)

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
            self._lifted.add(str(order.get("halt")))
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
