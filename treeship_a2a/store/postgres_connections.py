"""PostgreSQL connections that reconnect by themselves, give up in time and leak no password."""

import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import count
from typing import Any
from urllib.parse import quote

import psycopg
from psycopg.conninfo import conninfo_to_dict

from treeship_a2a.core.errors import WorkspaceError
from treeship_a2a.store.forks import reset_in_children
from treeship_a2a.store.ledger import Query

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


class Lane:
    """One connection, used by one thread at a time."""

    def __init__(self, target: Target, deadline: float) -> None:
        self._target = target
        self._deadline = deadline
        self.after_fork()
        reset_in_children(self)

    def after_fork(self) -> None:
        # Dropped and not closed, as the parent still uses the socket.
        self.connection: psycopg.Connection[Any] | None = None
        self._lock = threading.Lock()
        self._used_at = 0.0

    def __del__(self) -> None:
        self._disconnect()

    @contextmanager
    def connected(self) -> Iterator[Query]:
        """A failure in the block, even the caller's own, drops any open transaction."""
        with self._lock:
            try:
                connection = self._live_connection()
                with _cut_off_after(connection, self._deadline):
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
            self.connection = psycopg.connect(
                autocommit=True,
                prepare_threshold=None,
                cursor_factory=psycopg.RawCursor,
                **self._target.options,
            )
        return self.connection


def _execute(connection: psycopg.Connection[Any], sql: str, parameters: Sequence[Any]) -> list[Any]:
    cursor = connection.execute(_numbered(sql), parameters or None, binary=bool(parameters))
    return cursor.fetchall() if cursor.description else []


@lru_cache(maxsize=256)
def _numbered(sql: str) -> bytes:
    first, *rest = sql.split("?")
    return "".join([first, *(f"${number}{part}" for number, part in zip(count(1), rest))]).encode()


@contextmanager
def _cut_off_after(connection: psycopg.Connection[Any], seconds: float) -> Iterator[None]:
    """A frozen server still answers keepalives, and libpq has no limit on waiting for it."""
    with socket.socket(fileno=socket.dup(connection.fileno())) as duplicate:

        def cut_off() -> None:
            with suppress(OSError):
                duplicate.shutdown(socket.SHUT_RDWR)

        timer = threading.Timer(seconds, cut_off)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
