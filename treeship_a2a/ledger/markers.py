"""Markers: the second copy of each standing halt, as `halts/<halt id>.json`."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from treeship_a2a.core.halts import text_or_none
from treeship_a2a.core.records import HALT, MAX_RECORD_BYTES, decode_text
from treeship_a2a.core.state import OrderBook, is_lift
from treeship_a2a.core.text import to_base64url
from treeship_a2a.errors import InvalidRecord, WorkspaceError
from treeship_a2a.files import WatchedPath, ensure_directory, read_limited, write_atomically

_SHOWN_FIELDS = ("actor", "halt", "issued_at", "reason")


class Marker(NamedTuple):
    file: Path
    #: The id of the verified halt that it holds, or else the `problem` with it.
    halt: str | None
    problem: str | None
    #: What the file says of itself, which nobody signed.
    claims: dict[str, str | None]


class Markers:
    def __init__(self, directory: Path, book: OrderBook) -> None:
        self._directory = directory
        self._watched = WatchedPath(directory)
        self._book = book

    def refresh(self) -> None:
        """Show the book each marker that it has not seen."""
        try:
            if self._watched.needs_reading():
                known = self._book.orders
                for name in self._names():
                    if name.removesuffix(".json") not in known:
                        self._read(name)
        except OSError as error:
            self._watched.forget()
            raise WorkspaceError(f"the markers cannot be read: {error}") from None

    def read_all(self) -> list[Marker]:
        return [marker for name in sorted(self._names()) if (marker := self._read(name))]

    def write(self, halt_id: str) -> None:
        halt, record = self._book.issued[halt_id], self._book.orders[halt_id]
        fields = {
            "actor": halt.actor,
            "halt": halt.id,
            "issued_at": halt.issued_at,
            "reason": halt.reason,
            "key_id": halt.key_id,
            "record": to_base64url(record.encode(self._book.keyring.credentials(record.kid))),
        }
        ensure_directory(self._directory)
        write_atomically(self._file(halt_id), json.dumps(fields, indent=2).encode() + b"\n")

    def remove(self, halt_id: str) -> None:
        # The lift is what counts: a marker left behind re-arms nothing.
        with suppress(OSError):
            self._file(halt_id).unlink()

    def _file(self, halt_id: str) -> Path:
        return self._directory / f"{halt_id}.json"

    def _names(self) -> list[str]:
        try:
            names = os.listdir(self._directory)
        except FileNotFoundError:
            return []
        return [name for name in names if name.endswith(".json") and not name.startswith(".")]

    def _read(self, name: str) -> Marker | None:
        file = self._directory / name
        fields: dict[str, Any] = {}
        halt_id = problem = None
        try:
            parsed = json.loads(read_limited(file, 2 * MAX_RECORD_BYTES))
            fields = parsed if isinstance(parsed, dict) else {}
            halt_id = self._verify(fields.get("record"))
        except FileNotFoundError:
            return None
        except InvalidRecord as error:
            prefix = "not signed by this workspace"
            problem = str(error) if str(error).startswith(prefix) else f"{prefix}: {error}"
        except (OSError, ValueError, RecursionError) as error:
            problem = f"unreadable: {error}"
        claims = {field: text_or_none(fields.get(field)) for field in _SHOWN_FIELDS}
        return Marker(file, halt_id, problem, claims)

    def _verify(self, text: object) -> str:
        if not isinstance(text, str):
            raise InvalidRecord("it holds no signed record")
        record = decode_text(text)
        if record.kind != HALT or is_lift(record):
            raise InvalidRecord("its record is not a halt")
        known = self._book.orders.get(record.id)
        if known is None or known.signature != record.signature:
            self._book.accept_credentials(record)
            self._book.accept(record)
        return record.id
