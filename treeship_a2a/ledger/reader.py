"""Reading both copies of the orders, the ledger and the markers, into one verified book."""

import json
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from treeship_a2a.core.follower import START, Follower
from treeship_a2a.core.halts import Halt
from treeship_a2a.core.keys import Keyring
from treeship_a2a.core.records import MAX_RECORD_BYTES, decode_record, decode_text
from treeship_a2a.core.state import OrderBook
from treeship_a2a.core.text import text_or_none, to_base64url
from treeship_a2a.errors import InvalidRecord, LedgerBusy, WorkspaceError
from treeship_a2a.files import WatchedPath, ensure_directory, read_limited, write_atomically
from treeship_a2a.ledger import machines
from treeship_a2a.ledger.base import Ledger, Query
from treeship_a2a.ledger.sqlite import ledger_at
from treeship_a2a.ledger.workspace import Config, read_config
from treeship_a2a.settings import Location

#: Seconds for which a gate may reuse what it read from a local ledger. Orders wait this long
#: before they return, so no gate admits a later request on an earlier reading.
REUSE_WINDOW = 0.001
_SHOWN_FIELDS = ("actor", "halt", "issued_at", "reason")


class Marker(NamedTuple):
    file: Path
    #: The id of the verified halt that it holds, or else the `problem` with it.
    halt: str | None
    problem: str | None
    #: What the file says of itself, which nobody signed.
    claims: dict[str, str | None]


class Markers:
    """The second copy of each standing halt, as `halts/<halt id>.json`."""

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
            if not isinstance(text := fields.get("record"), str):
                raise InvalidRecord("it holds no signed record")
            halt_id = self._book.accept_halt(decode_text(text))
        except FileNotFoundError:
            return None
        except InvalidRecord as error:
            prefix = "not signed by this workspace"
            problem = str(error) if str(error).startswith(prefix) else f"{prefix}: {error}"
        except (OSError, ValueError, RecursionError) as error:
            problem = f"unreadable: {error}"
        claims = {field: text_or_none(fields.get(field)) for field in _SHOWN_FIELDS}
        return Marker(file, halt_id, problem, claims)


def open_ledger(location: Location, config: Config) -> Ledger:
    if not config.ledger_url:
        machines.claim(location.path)
        return ledger_at(location.ledger_file)
    try:
        from treeship_a2a.ledger.postgres import PostgresLedger
    except ImportError as error:
        raise WorkspaceError(
            f"a PostgreSQL ledger needs the `postgres` extra of treeship-a2a: {error}"
        ) from None
    return PostgresLedger(config.ledger_url)


class Reader:
    def __init__(
        self,
        location: Location,
        config: Config | None = None,
        concerns: Callable[[Halt], bool] | None = None,
    ) -> None:
        """`concerns` is for a process that wants one verdict: see `Follower`."""
        self.location = location
        self.config = config or read_config(location)
        self.ledger = open_ledger(location, self.config)
        self.keyring = Keyring(self.config.root, self.config.workspace_id)
        self.book = OrderBook(self.keyring)
        self.follower = Follower(self.book, concerns)
        self.markers = Markers(location.markers, self.book)
        #: For the book and the follower. A writer takes it while it has the connection, so nobody
        #: should hold it while waiting for that.
        self.lock = threading.RLock()
        self._revision: object = None
        #: The rows of unchained halts that have been read, whatever they held.
        self.posted: set[str] = set()
        #: Why those rows cannot be read, other than by a lock. A halt may be among them.
        self.posting_problem: str | None = None

    def require_key(self) -> None:
        location = self.location
        if location.key_text and "PRIVATE KEY" not in location.key_text:
            raise WorkspaceError(
                "$TREESHIP_A2A_KEY holds no PEM private key: a path goes in $TREESHIP_A2A_KEY_FILE"
            )
        if not location.key_text and not location.key_file.exists():
            raise WorkspaceError(
                f"the private key {location.key_file} is missing and will not be recreated: "
                "restore it, or name an enrolled one in $TREESHIP_A2A_KEY_FILE"
            )

    def refresh(self) -> None:
        """Read what is new in both copies. The markers are read even when the ledger fails."""
        try:
            revision = self.ledger.revision()
            if revision != self._revision:
                self.read_ledger()
                self._revision = revision
            self.read_posted_halts()
        except LedgerBusy:
            self.read_posted_halts()
            raise
        except WorkspaceError:
            self._follow_move()
            raise
        finally:
            with self.lock:
                self.markers.refresh()

    def read_posted_halts(self) -> None:
        posted, problem = {}, None
        try:
            posted = self.ledger.posted_halts(self.posted)
        except LedgerBusy:  # then none can be posted either, and halts come as notifications
            pass
        except WorkspaceError as error:
            problem = str(error)
        self.posting_problem = problem
        for row, data in posted.items():
            with self.lock, suppress(InvalidRecord):
                if self.follower.tip is not START:  # until then its key may only be unknown to us
                    self.posted.add(row)
                self.book.accept_halt(decode_record(data))

    def _follow_move(self) -> None:
        """Use the shared ledger from now on, if `init` has moved this one there."""
        if not self.ledger.remote:
            with self.lock, suppress(WorkspaceError):
                config = read_config(self.location)
                if config.ledger_url and config.root == self.config.root:
                    self.config, self.ledger = config, open_ledger(self.location, config)

    def require_whole(self) -> None:
        for fault in self.follower.faults.copy().values():
            raise WorkspaceError(
                f"in the ledger {self.ledger.name}, {fault}. Restore a backup, or review "
                "`halt list` and run `session close --accept-loss`"
            )

    def read_ledger(self, query: Query | None = None) -> None:
        """Take in the new rows. A writer passes its `query`, and so learns the exact head."""
        follower = self.follower
        while True:
            tip, restarts = follower.tip, follower.restarts
            entries = self.ledger.changes(tip.seq, query)
            with self.lock:
                if follower.tip is tip and not follower.continues(entries):
                    is_whole = tip is START
                    follower.restart(entries if is_whole else self.ledger.changes(START.seq, query))
                    return
                # Another thread may have moved on meanwhile. What lies further on is still news.
                is_same_chain = restarts == follower.restarts and tip.is_first_of(entries)
                if follower.tip is tip or (is_same_chain and query is None):
                    follower.advance(entries)
                    return
