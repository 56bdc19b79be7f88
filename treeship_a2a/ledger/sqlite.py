"""The ledger in a SQLite file, for the processes of one host.

A process's connections are kept together because POSIX locks belong to the process: all must close
before a fork, and before a file that replaced the old one is opened. Only SQLite may open the file.
"""

import os
import re
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

lazy import psutil

from treeship_a2a import files
from treeship_a2a.errors import LedgerBusy, WorkspaceError
from treeship_a2a.ledger.base import IS_ORDER, WRITE_PATIENCE, GateRow, Ledger, Query, Row, Search

_MAX_REPORT_BYTES = 1 << 20
_SCHEMA = """
    CREATE TABLE records (
        seq INTEGER PRIMARY KEY, id TEXT NOT NULL, kind TEXT NOT NULL, time TEXT NOT NULL,
        actor TEXT, halt TEXT, stage TEXT, refusals INTEGER NOT NULL, record BLOB NOT NULL
    );
    CREATE INDEX orders ON records (seq) WHERE kind <> 'blocked.v1';
"""
_UPGRADE = f"CREATE INDEX IF NOT EXISTS orders_alone ON records (seq) WHERE {IS_ORDER}"
SCHEMA_VERSION = 1
#: Twice what the write-ahead log reaches before it starts over.
_LOG_BYTES = 16 << 20
#: Seconds to wait for a lock. Requests wait on `watch`, so its limit is short.
_PATIENCE = {"write": WRITE_PATIENCE, "browse": 5.0, "watch": 1.0}
_LOCK_RETRY = 0.0005
# A row takes about 1 KB, which would leave a quarter of a smaller page empty.
_NEW_FILE = f"PRAGMA page_size=8192; PRAGMA journal_mode=WAL; PRAGMA user_version={SCHEMA_VERSION}"
# Old pages are seldom read twice, so SQLite's usual 2 MB of cache for each connection is wasted.
_SETTINGS = f"""PRAGMA synchronous=FULL; PRAGMA fullfsync=ON; PRAGMA cache_size=-256;
    PRAGMA journal_size_limit={_LOG_BYTES}"""

_ledgers: WeakValueDictionary[str, SqliteLedger] = WeakValueDictionary()
_registry_lock = threading.Lock()
#: Not by `Path.as_uri`, whose imports would add half to the hook's time.
_URI_ESCAPES = str.maketrans({"%": "%25", "?": "%3F", "#": "%23"})


def ledger_at(file: Path) -> SqliteLedger:
    with _registry_lock:
        return _ledgers.setdefault(os.path.realpath(file), SqliteLedger(file))


class _Lane:
    def __init__(self, patience: float) -> None:
        self.patience = patience
        self.lock = threading.Lock()
        self.connection: sqlite3.Connection | None = None
        self.modified = 0

    def close(self) -> None:
        if self.connection:
            self.connection.close()
            self.connection = None

    __del__ = close


class SqliteLedger(Ledger):
    """Get one from `ledger_at`."""

    remote, table, mark = False, "records", "?"

    def __init__(self, file: Path) -> None:
        self.name = os.path.realpath(file)
        # Files rather than a table: a gate has to be able to say that the ledger is dead.
        self._gates = file.with_name("gates")
        self._lanes = {lane: _Lane(patience) for lane, patience in _PATIENCE.items()}
        self._inode: int | None = None
        #: Grows with each new connection, whose `data_version` starts afresh.
        self._generation = 0

    def create(self, rows: Iterable[Row]) -> None:
        """The caller excludes others, as switching to WAL cannot wait for them."""
        try:
            with closing(sqlite3.connect(self.name)) as connection:
                connection.executescript(f"{_NEW_FILE}; {_SCHEMA} {_UPGRADE}")
        except sqlite3.Error as error:
            raise WorkspaceError(f"the ledger {self.name} cannot be created: {error}") from None
        files.give_to_directory_owner(Path(self.name))
        with self.transaction() as query:
            self.insert(query, rows)

    def watch(self, sql: str, parameters: Sequence[Any]) -> list[Any]:
        return self._query("watch", sql, parameters)

    def browse(self, sql: str, parameters: Sequence[Any]) -> list[Any]:
        return self._query("browse", sql, parameters)

    def _query(self, lane_name: str, sql: str, parameters: Sequence[Any]) -> list[Any]:
        lane = self._lanes[lane_name]
        modified = self._look_at_file()
        with lane.lock:
            try:
                return (
                    self._connection(lane, modified, lane.patience)
                    .execute(sql, parameters)
                    .fetchall()
                )
            except sqlite3.Error as error:
                lane.close()
                raise self._error("read", error) from None

    @contextmanager
    def transaction(
        self, *, announce: bool = False, patience: float = WRITE_PATIENCE
    ) -> Iterator[Query]:
        lane, deadline = self._lanes["write"], time.monotonic() + patience
        modified = self._look_at_file()
        if not lane.lock.acquire(timeout=patience):
            raise self._busy()
        try:
            connection = self._connection(lane, modified, patience)
            with connection:
                _begin(connection, deadline, is_urgent=announce)
                yield lambda sql, parameters: connection.execute(sql, parameters).fetchall()
        except sqlite3.Error as error:
            lane.close()
            raise self._error("written", error) from None
        finally:
            lane.lock.release()
        # A commit to a file that was just deleted or replaced has stored nothing.
        inode = self._inode
        self._look_at_file()
        if self._inode != inode:
            raise WorkspaceError(f"the ledger {self.name} was replaced during a write")

    @contextmanager
    def handing_over(self) -> Iterator[Iterator[Row]]:
        """Yield every row under the write lock, and retire this file if the block succeeds."""
        with self.transaction() as query:
            yield self.rows(Search())
            # A gate that still reads this file must fail, not miss the orders given elsewhere.
            query("ALTER TABLE records RENAME TO records_before_move", ())

    def upgrade(self) -> None:
        if not self.watch("SELECT 1 FROM sqlite_master WHERE name = 'orders_alone'", ()):
            with self.transaction() as query:
                query(_UPGRADE, ())

    def revision(self) -> object:
        return self.watch("PRAGMA data_version", ()), self._generation

    def report_gate(self, gate_id: str, report: bytes) -> None:
        try:
            files.ensure_directory(self._gates)
            files.write_atomically(self._gates / gate_id, report, durable=False)
        except OSError as error:
            raise WorkspaceError(f"the gate cannot report itself: {error}") from None

    def touch_gate(self, gate_id: str) -> bool:
        with suppress(OSError):
            os.utime(self._gates / gate_id)
            return True
        return False

    def remove_gate(self, gate_id: str) -> None:
        with suppress(OSError):
            (self._gates / gate_id).unlink()

    def gate_reports(self, max_age: float, prefix: str = "") -> list[GateRow]:
        reports, names = [], os.listdir(self._gates) if self._gates.is_dir() else ()
        for name in (name for name in names if name.startswith(prefix)):
            file = self._gates / name
            with suppress(OSError):  # it may have left since the listing
                age = time.time() - file.stat().st_mtime
                if age > max_age:
                    file.unlink()
                elif not name.startswith("."):
                    reports.append(GateRow(name, files.read_limited(file, _MAX_REPORT_BYTES), age))
        return reports

    def is_log_pinned(self) -> bool:
        """While some reader keeps a transaction open, the log cannot start over."""
        stamp = files.stamp_of(f"{self.name}-wal")
        return stamp is not None and stamp[1] > _LOG_BYTES

    def close(self) -> None:
        with self.closed():
            pass

    @contextmanager
    def closed(self, patience: float = -1) -> Iterator[None]:
        """Close every connection, and keep them closed for the block."""
        with ExitStack() as locks:
            for lane in self._lanes.values():
                if not lane.lock.acquire(timeout=patience):
                    raise WorkspaceError(f"the ledger {self.name} is being replaced")
                locks.callback(lane.lock.release)
                lane.close()
            yield

    def _error(self, verb: str, error: sqlite3.Error) -> WorkspaceError:
        if "BUSY" in getattr(error, "sqlite_errorname", ""):
            return self._busy()
        return WorkspaceError(f"the ledger {self.name} cannot be {verb}: {error}")

    def _busy(self) -> LedgerBusy:
        return LedgerBusy(f"the ledger {self.name} is locked by {_lock_holders(self.name)}")

    def _look_at_file(self) -> int:
        try:
            status = os.stat(self.name)
        except OSError as error:
            raise WorkspaceError(
                f"the ledger is lost and will not be recreated: {error}. Restore a backup, or "
                "move the whole workspace aside and start anew"
            ) from None
        if status.st_ino != self._inode:
            # A writer may hold its lane while it waits for our caller, so give up in time.
            with self.closed(patience=0.2):
                self._inode = status.st_ino
        if not status.st_size:  # SQLite would take it for a new database and drop its log
            raise WorkspaceError(f"the ledger {self.name} is an empty file")
        return status.st_mtime_ns

    def _connection(self, lane: _Lane, modified: int, patience: float) -> sqlite3.Connection:
        # SQLite does not see a file overwritten in place; a new connection has no stale pages.
        if lane.connection is None or lane.modified != modified:
            fresh = self._connect(patience)
            lane.close()
            lane.connection, lane.modified = fresh, modified
            self._generation += 1
        return lane.connection

    def _connect(self, patience: float) -> sqlite3.Connection:
        connection = sqlite3.connect(
            f"file:{Path(self.name).as_posix().translate(_URI_ESCAPES)}?mode=rw",
            uri=True,
            timeout=patience,
            isolation_level=None,
            check_same_thread=False,
        )
        with ExitStack() as on_failure:
            on_failure.callback(connection.close)
            connection.executescript(_SETTINGS)
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            if version > SCHEMA_VERSION:
                raise sqlite3.DatabaseError(f"it has format {version}; upgrade treeship-a2a")
            on_failure.pop_all()
        return connection


def _begin(connection: sqlite3.Connection, deadline: float, *, is_urgent: bool) -> None:
    """Take the write lock. SQLite's own waiting backs off, which starves a lift in a flood."""
    pause = _LOCK_RETRY
    connection.execute("PRAGMA busy_timeout=0")
    while True:
        try:
            connection.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError as error:
            if "BUSY" not in error.sqlite_errorname or time.monotonic() > deadline:
                raise
            time.sleep(pause := pause if is_urgent else min(1.1 * pause, 0.05))
        else:
            return


def _lock_holders(ledger: str) -> str:
    """Linux lists the locks on files. Asking the file itself would drop this process's own."""
    holders = set()
    with suppress(OSError, psutil.Error):
        inodes = {str(stamp[0]) for end in ("", "-shm") if (stamp := files.stamp_of(ledger + end))}
        locks = Path("/proc/locks").read_text()
        for pid, inode in re.findall(r": POSIX +\w+ +WRITE +(\d+) \S+:(\d+) ", locks):
            if inode in inodes:
                process = psutil.Process(int(pid))
                holders.add(f"pid {pid} ({process.name()}, {process.status()})")
    return ", ".join(sorted(holders)) or "another process"


_held_across_fork: list[ExitStack] = []


def _close_before_fork() -> None:
    held = ExitStack()
    held.enter_context(_registry_lock)
    for ledger in list(_ledgers.values()):
        held.enter_context(ledger.closed())
    _held_across_fork.append(held)


def _release_after_fork() -> None:
    _held_across_fork.pop().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_close_before_fork,
        after_in_parent=_release_after_fork,
        after_in_child=_release_after_fork,
    )
