"""A process's connections to one SQLite file.

They are kept together because POSIX locks belong to the process: all of them must close before a
fork, and before a file that replaced the old one is opened. Only SQLite may open the file itself.
"""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from treeship_a2a.errors import WorkspaceError
from treeship_a2a.files import give_to_directory_owner
from treeship_a2a.ledger.base import Query

SCHEMA_VERSION = 1
#: Seconds to wait for a lock. Requests wait on `watch`, so its limit is short.
_PATIENCE = {"write": 5.0, "browse": 5.0, "watch": 1.0}
_LOCK_RETRY = 0.0005
# A row takes about 1 KB, which would leave a quarter of a smaller page empty.
_NEW_FILE = f"PRAGMA page_size=8192; PRAGMA journal_mode=WAL; PRAGMA user_version={SCHEMA_VERSION}"
# Old pages are seldom read twice, so SQLite's usual 2 MB of cache for each connection is wasted.
_SETTINGS = "PRAGMA synchronous=FULL; PRAGMA fullfsync=ON; PRAGMA cache_size=-256"

_databases: WeakValueDictionary[str, "Database"] = WeakValueDictionary()
_registry_lock = threading.Lock()


def database_at(file: Path) -> "Database":
    name = os.path.realpath(file)
    with _registry_lock:
        return _databases.setdefault(name, Database(name))


def create_database(file: Path, schema: str) -> None:
    """Make a new file. The caller excludes others, as switching to WAL cannot wait for them."""
    try:
        with closing(sqlite3.connect(file)) as connection:
            connection.executescript(f"{_NEW_FILE}; {schema}")
    except sqlite3.Error as error:
        raise WorkspaceError(f"the ledger {file} cannot be created: {error}") from None
    give_to_directory_owner(file)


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


class Database:
    def __init__(self, name: str) -> None:
        self._name = name
        self._lanes = {lane: _Lane(patience) for lane, patience in _PATIENCE.items()}
        self._inode: int | None = None
        #: Grows with each new connection, whose `data_version` starts afresh.
        self.generation = 0

    def query(self, lane_name: str, sql: str, parameters: Sequence[Any]) -> list[Any]:
        lane = self._lanes[lane_name]
        modified = self._look_at_file()
        with lane.lock:
            try:
                return self._connection(lane, modified).execute(sql, parameters).fetchall()
            except sqlite3.Error as error:
                lane.close()
                raise WorkspaceError(f"the ledger {self._name} cannot be read: {error}") from None

    @contextmanager
    def writing(self) -> Iterator[Query]:
        lane = self._lanes["write"]
        modified = self._look_at_file()
        with lane.lock:
            try:
                connection = self._connection(lane, modified)
                with connection:
                    _begin(connection, lane.patience)
                    yield lambda sql, parameters: connection.execute(sql, parameters).fetchall()
            except sqlite3.Error as error:
                lane.close()
                raise WorkspaceError(
                    f"the ledger {self._name} cannot be written: {error}"
                ) from None
        # A commit to a file that was just deleted or replaced has stored nothing.
        inode = self._inode
        self._look_at_file()
        if self._inode != inode:
            raise WorkspaceError(f"the ledger {self._name} was replaced during a write")

    def close(self) -> None:
        with self.closed():
            pass

    @contextmanager
    def closed(self, patience: float = -1) -> Iterator[None]:
        """Close every connection, and keep them closed for the block."""
        with ExitStack() as locks:
            for lane in self._lanes.values():
                if not lane.lock.acquire(timeout=patience):
                    raise WorkspaceError(f"the ledger {self._name} is being replaced")
                locks.callback(lane.lock.release)
                lane.close()
            yield

    def _look_at_file(self) -> int:
        try:
            status = os.stat(self._name)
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
            raise WorkspaceError(f"the ledger {self._name} is an empty file")
        return status.st_mtime_ns

    def _connection(self, lane: _Lane, modified: int) -> sqlite3.Connection:
        # SQLite does not see a file overwritten in place; a new connection has no stale pages.
        if lane.connection is None or lane.modified != modified:
            fresh = self._connect(lane.patience)
            lane.close()
            lane.connection, lane.modified = fresh, modified
            self.generation += 1
        return lane.connection

    def _connect(self, patience: float) -> sqlite3.Connection:
        connection = sqlite3.connect(
            Path(self._name).as_uri() + "?mode=rw",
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


def _begin(connection: sqlite3.Connection, patience: float) -> None:
    """Take the write lock. SQLite's own waiting backs off, which starves a lift in a flood."""
    deadline = time.monotonic() + patience
    connection.execute("PRAGMA busy_timeout=0")
    while True:
        try:
            connection.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError as error:
            if "BUSY" not in error.sqlite_errorname or time.monotonic() > deadline:
                raise
            time.sleep(_LOCK_RETRY)
        else:
            return


_held_across_fork: list[ExitStack] = []


def _close_before_fork() -> None:
    held = ExitStack()
    held.enter_context(_registry_lock)
    for database in list(_databases.values()):
        held.enter_context(database.closed())
    _held_across_fork.append(held)


def _release_after_fork() -> None:
    _held_across_fork.pop().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_close_before_fork,
        after_in_parent=_release_after_fork,
        after_in_child=_release_after_fork,
    )
