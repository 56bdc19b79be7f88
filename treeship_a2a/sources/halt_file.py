"""Unsigned files that stop work for as long as they exist."""

import os
import time
from collections.abc import Callable
from hashlib import sha256
from math import inf
from pathlib import Path

from treeship_a2a.core.actors import EVERYONE
from treeship_a2a.core.halts import Halt
from treeship_a2a.core.text import decode_saved_text, format_time
from treeship_a2a.errors import WorkspaceError
from treeship_a2a.files import WatchedPath, read_limited
from treeship_a2a.sources.base import Reading

MAX_FILE_BYTES = 1 << 20
MAX_REASON_LENGTH = 500
#: Seconds for which a file that makes no sense may be in the middle of a shell's rewrite.
_TIME_TO_REWRITE = 2.0
HALT_FILE, LOOP_FILE = "halt-file", "loop-file"

#: Completes a halt of everyone from the file's bytes, which are None if it cannot be read.
Parser = Callable[[Halt, bytes | None], Halt]


class FileSource:
    def __init__(self, source: str, path: Path, parse: Parser) -> None:
        self.name = source
        self.path = path
        self.reading = Reading()
        self._watched = WatchedPath(path, counts_dead_links=True)
        self._unreadable_since = inf
        self._parse = parse

    def poll(self) -> None:
        try:
            if self._watched.needs_reading():
                self.reading = Reading(tuple(self._read()))
        except OSError as error:
            self._watched.forget()
            raise WorkspaceError(f"cannot look for a halt file: {error}") from None
        halts = self.reading.halts
        if not halts or halts[0].stops_running:
            self._unreadable_since = inf
            return
        self._unreadable_since = min(self._unreadable_since, time.monotonic())
        if time.monotonic() >= self._unreadable_since + _TIME_TO_REWRITE:
            self.reading = Reading((halts[0]._replace(stops_running=True),))

    def _read(self) -> list[Halt]:
        path, stamp = self.path, self._watched.stamp
        if stamp is None:
            return []
        try:
            data = read_limited(path, MAX_FILE_BYTES)
        except OSError:
            if not os.path.lexists(path):
                return []
            data = None
        changed_at = stamp[2] / 1e9
        # The stamp tells one empty file from the next, and keeps callers from guessing a reason.
        seen = f"{path} {stamp} ".encode(errors="replace") + (data or b"")
        halt = Halt(
            id="sha256:" + sha256(seen).hexdigest(),
            actor=EVERYONE,
            issued_at=format_time(changed_at, "seconds"),
            source=self.name,
            path=str(path),
        )
        return [self._parse(halt, data)]


def halt_file(path: Path) -> FileSource:
    """`touch HALT`: stops everyone, and needs no key, ledger or free space."""
    return FileSource(HALT_FILE, path, _with_reason)


def loop_file(directory: Path) -> FileSource:
    """A repository's own stop for its loops."""
    return FileSource(
        LOOP_FILE,
        directory / "state" / ".loop-halted",
        lambda halt, data: _with_reason(halt, data)._replace(scope="loops-only"),
    )


def _with_reason(halt: Halt, data: bytes | None) -> Halt:
    text = decode_saved_text(data or b"").strip()
    return halt._replace(reason=text[:MAX_REASON_LENGTH] or None)
