"""PostgreSQL connections that reconnect by themselves, give up in time and leak no password."""

import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar, cast
from urllib.parse import quote

import psycopg
from psycopg.abc import PQGen
from psycopg.conninfo import conninfo_to_dict

from treeship_a2a.errors import WorkspaceError
from treeship_a2a.ledger.base import Query

T = TypeVar("T")

_DEFAULTS = {
    "connect_timeout": "3",
    "application_name": "treeship-a2a",
    # A standby would show an old chain as if it were fresh.
    "target_session_attrs": "read-write",
}
#: Seconds of idleness after which a connection is tested before it is trusted with a write.
_SUSPECT_AFTER = 0.2
_BAD_URL = (
    "the ledger's URL is not like postgresql://user:password@host/database "
    "(percent-encode any @ / : ? # in the password)"
)


class Target:
    def __init__(self, url: str) -> None:
        # Never quoted, nor is the parser's message: either can hold the password.
        try:
            self.options: dict[str, Any] = {**_DEFAULTS, **conninfo_to_dict(url)}
        except (psycopg.Error, ValueError):
            raise WorkspaceError(_BAD_URL) from None
        host, port, database = (str(self.options.get(k, "")) for k in ("host", "port", "dbname"))
        # An unescaped password spills into these.
        if "@" in host + database or port.strip("0123456789,"):
            raise WorkspaceError(_BAD_URL)
        self.name = f"postgresql://{host}{':' * bool(port)}{port}/{database}"

    def error(self, error: Exception) -> WorkspaceError:
        if isinstance(error, psycopg.errors.UndefinedTable):
            return WorkspaceError(f"{self.name} holds no ledger: `treeship-a2a init` makes one")
        cause = " ".join(str(error).split())
        for secret in filter(None, map(self.options.get, ("password", "sslpassword"))):
            cause = cause.replace(secret, "***").replace(quote(secret), "***")
        return WorkspaceError(f"the ledger {self.name} cannot be used: {cause:.400}")


class _Connection(psycopg.Connection[Any]):
    """A frozen server still answers keepalives, and libpq has no limit on waiting for it."""

    deadline: float

    def wait(self, gen: PQGen[T], *arguments: Any, **keywords: Any) -> T:
        return super().wait(_within(self.deadline, gen), *arguments, **keywords)


class Lane:
    """One connection, used by one thread at a time."""

    def __init__(self, target: Target, deadline: float) -> None:
        self._target = target
        self._deadline = deadline
        self._start_anew()

    def _start_anew(self) -> None:
        self.connection: _Connection | None = None
        self._process, self._used_at = os.getpid(), 0.0
        self._turn = threading.Lock()

    @property
    def _lock(self) -> threading.Lock:
        if self._process != os.getpid():  # dropped and not closed, as the parent uses the socket
            self._start_anew()
        return self._turn

    def __del__(self) -> None:
        if self._process == os.getpid():
            self._disconnect()

    @contextmanager
    def connected(self) -> Iterator[Query]:
        """A failure in the block, even the caller's own, drops any open transaction."""
        with self._lock:
            try:
                connection = self._live_connection()
                yield lambda sql, parameters: _execute(connection, sql, parameters)
                self._used_at = time.monotonic()
            except BaseException as error:
                self._disconnect()
                if isinstance(error, psycopg.Error):
                    raise self._target.error(error) from None
                raise

    def notified(self, timeout: float) -> bool:
        with self._lock:
            try:
                notices = self.connection and self.connection.notifies(
                    timeout=timeout, stop_after=1
                )
                return bool(list(notices or ()))
            except psycopg.Error as error:
                self._disconnect()
                raise self._target.error(error) from None

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    def _disconnect(self) -> None:
        connection, self.connection = self.connection, None
        if connection:
            connection.close()

    def _live_connection(self) -> psycopg.Connection[Any]:
        if self.connection and time.monotonic() - self._used_at > _SUSPECT_AFTER:
            # A server that has restarted has closed the socket, which reading shows for free.
            try:
                self.connection.pgconn.consume_input()
                self.connection.pgconn.consume_input()
            except psycopg.Error:
                self._disconnect()
        if self.connection is None:
            # Prepared statements do not survive a pooler.
            self.connection = _Connection.connect(
                autocommit=True,
                prepare_threshold=None,
                cursor_factory=psycopg.RawCursor,
                **self._target.options,
            )
            self.connection.deadline = self._deadline
        return self.connection


def _execute(connection: psycopg.Connection[Any], sql: str, parameters: Sequence[Any]) -> list[Any]:
    cursor = connection.execute(sql.encode(), parameters or None, binary=bool(parameters))
    return cursor.fetchall() if cursor.description else []


def _within(seconds: float, steps: PQGen[T]) -> PQGen[T]:
    """psycopg resumes these ten times a second, even when nothing has arrived."""
    deadline = time.monotonic() + seconds
    try:
        wanted = next(steps)
        while time.monotonic() < deadline:
            wanted = steps.send((yield wanted))
    except StopIteration as done:
        return cast(T, done.value)
    raise psycopg.OperationalError(f"it has not answered for {seconds:g} s")
