"""Connections to PostgreSQL that neither hang, nor leave the server waiting with a lock held."""

import os
import re
import selectors
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from math import inf
from typing import Any, cast
from urllib.parse import quote

import psycopg
from psycopg.abc import PQGen
from psycopg.adapt import Transformer
from psycopg.conninfo import conninfo_to_dict

from treeship_a2a.errors import LedgerBusy, WorkspaceError
from treeship_a2a.ledger.base import Query
from treeship_a2a.settings import host_name

_DEFAULTS = {
    "connect_timeout": "3",
    # A standby would show an old chain as if it were fresh.
    "target_session_attrs": "read-write",
}
#: Seconds of idleness after which a connection is tested before it is trusted with a write.
_SUSPECT_AFTER = 0.2
#: Seconds for which a server with no free connection is tried again.
_FULL_PATIENCE = 2.0
_FULL = re.compile("too many c|connection slots|max_client_conn")
_BAD_URL = (
    "the ledger's URL is not like postgresql://user:password@host/database "
    "(percent-encode any @ / : ? # in the password)"
)


class Target:
    def __init__(self, url: str) -> None:
        defaults = {**_DEFAULTS, "application_name": f"treeship-a2a {host_name()} {os.getpid()}"}
        # Never quoted, nor is the parser's message: either can hold the password.
        try:
            self.options: dict[str, Any] = {**defaults, **conninfo_to_dict(url)}
        except psycopg.Error, ValueError:
            raise WorkspaceError(_BAD_URL) from None
        self.options["client_encoding"] = "UTF8"
        host, port, database = (str(self.options.get(k, "")) for k in ("host", "port", "dbname"))
        # An unescaped password spills into these.
        if "@" in host + database or port.strip("0123456789,"):
            raise WorkspaceError(_BAD_URL)
        address = f"{host}:{port}" if port else host
        self.name = f"postgresql://{address}/{database}"

    def error(self, error: Exception) -> WorkspaceError:
        cause = " ".join(str(error).split())
        for secret in filter(None, map(self.options.get, ("password", "sslpassword"))):
            cause = cause.replace(secret, "***").replace(quote(secret), "***")
        kind = LedgerBusy if isinstance(error, psycopg.errors.LockNotAvailable) else WorkspaceError
        return kind(f"the ledger {self.name} cannot be used: {cause:.400}")


class _Connection(psycopg.Connection[Any]):
    """A frozen server still answers keepalives, and libpq has no limit on waiting for it."""

    deadline: float

    def wait[T](self, gen: PQGen[T], *arguments: Any, **keywords: Any) -> T:
        return super().wait(_within(self.deadline, gen), *arguments, **keywords)


class Lane:
    """One connection, used by one thread at a time, each in its turn."""

    def __init__(self, target: Target, *, is_binary: bool = False) -> None:
        """Binary statements are faster in bulk, and must not be sent under the write lock."""
        self._target = target
        self._execute = _execute_binary if is_binary else _execute_whole
        #: The texts of the notifications that had one.
        self.notices: deque[str] = deque(maxlen=100)
        self._start_anew()

    def _start_anew(self) -> None:
        self.connection: _Connection | None = None
        self._process, self._used_at, self._taken_at = os.getpid(), 0.0, inf
        self._turn, self._next_turn = threading.Lock(), threading.Lock()

    def __del__(self) -> None:
        if self._process == os.getpid():
            self._disconnect()

    def busy_for(self) -> float:
        """Seconds for which its present user has had it."""
        return max(time.monotonic() - self._taken_at, 0)

    def take(self, patience: float = -1) -> bool:
        """Wait for a turn, which `connected` or `close` must then use."""
        if self._process != os.getpid():  # dropped and not closed, as the parent uses the socket
            self._start_anew()
        # By two locks, so that a thread that has just had a turn cannot push in again.
        if not self._next_turn.acquire(timeout=patience):
            return False
        is_taken = self._turn.acquire(timeout=patience)
        self._next_turn.release()
        if is_taken:
            self._taken_at = time.monotonic()
        return is_taken

    @contextmanager
    def connected(self, deadline: float) -> Iterator[Query]:
        """Each statement has `deadline` seconds. A failure in the block drops any transaction."""
        with self._using():
            connection = self._live_connection()
            connection.deadline = deadline
            yield partial(self._execute, connection)
            self._used_at = time.monotonic()

    def wait_for_notice(self, timeout: float) -> bool:
        """Wait for a notification, and leave the connection to others meanwhile."""
        deadline = time.monotonic() + timeout
        while True:
            descriptor = None
            if self.take(0):
                with self._using():
                    if notices := self.connection and list(self.connection.notifies(timeout=0)):
                        self.notices.extend(each.payload for each in notices if each.payload)
                        return True
                    descriptor = self.connection and self.connection.fileno()
            if (left := deadline - time.monotonic()) <= 0:
                return False
            if not descriptor or time.monotonic() < self._used_at + 0.01:
                time.sleep(min(left, 0.01))
                continue
            with suppress(OSError), selectors.DefaultSelector() as selector:
                selector.register(descriptor, selectors.EVENT_READ)
                selector.select(left)

    def close(self) -> None:
        self.take()
        with self._using():
            self._disconnect()

    @contextmanager
    def _using(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._disconnect()
            if isinstance(error, psycopg.Error):
                raise self._target.error(error) from None
            raise
        finally:
            self._taken_at = inf
            self._turn.release()

    def _disconnect(self) -> None:
        connection, self.connection = self.connection, None
        if connection:
            connection.close()

    def _live_connection(self) -> _Connection:
        if self.connection and time.monotonic() - self._used_at > _SUSPECT_AFTER:
            # A server that has restarted has closed the socket, which reading shows for free.
            try:
                self.connection.pgconn.consume_input()
                self.connection.pgconn.consume_input()
            except psycopg.Error:
                self._disconnect()
        deadline = time.monotonic() + _FULL_PATIENCE
        while self.connection is None:
            try:
                # Prepared statements do not survive a pooler.
                self.connection = _Connection.connect(
                    autocommit=True,
                    prepare_threshold=None,
                    cursor_factory=psycopg.RawCursor,
                    **self._target.options,
                )
            except psycopg.OperationalError as error:
                if time.monotonic() > deadline or not _FULL.search(str(error)):
                    raise
                time.sleep(0.2)
        return self.connection


def _execute_whole(connection: _Connection, sql: str, parameters: Sequence[Any]) -> list[Any]:
    """As one message. Between the several of a statement with parameters, no timeout runs on the
    server, so a client that is cut off there would keep its locks for ever.
    """
    statement = sql.encode()
    if parameters:
        literals = [*map(Transformer(connection).as_literal, _storable(connection, parameters))]
        statement = re.sub(rb"\$(\d+)", lambda number: literals[int(number[1]) - 1], statement)
    cursor = connection.execute(statement)
    while cursor.nextset():
        pass
    return cursor.fetchall() if cursor.description else []


def _execute_binary(connection: _Connection, sql: str, parameters: Sequence[Any]) -> list[Any]:
    values = _storable(connection, parameters) or None
    cursor = connection.execute(sql.encode(), values, binary=bool(parameters))
    return cursor.fetchall() if cursor.description else []


def _storable(connection: _Connection, values: Sequence[Any]) -> Sequence[Any]:
    """Text is kept only to search by, so a database in another encoding may have it escaped."""
    if connection.info.parameter_status("server_encoding") == "UTF8":
        return values
    return [v.encode("ascii", "backslashreplace").decode() if type(v) is str else v for v in values]


def _within[T](seconds: float, steps: PQGen[T]) -> PQGen[T]:
    """psycopg resumes these ten times a second, even when nothing has arrived."""
    deadline = time.monotonic() + seconds
    try:
        wanted = next(steps)
        while time.monotonic() < deadline:
            wanted = steps.send((yield wanted))
    except StopIteration as done:
        return cast(T, done.value)
    raise psycopg.OperationalError(f"it has not answered for {seconds:g} s")
