"""The ledger in PostgreSQL, for a fleet. Works behind a transaction-mode pooler."""

import os
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, TypeVar, cast
from urllib.parse import quote

import psycopg
from psycopg.abc import PQGen
from psycopg.conninfo import conninfo_to_dict

from treeship_a2a.errors import WorkspaceError
from treeship_a2a.ledger.base import GateRow, Ledger, Query, Row

_CHANNEL = "treeship_a2a"
#: Any constant would do. Locking the last row does not serialise appends; this does.
_WRITE_LOCK = 0x7472_6565_7368_6970
_SCHEMA = (
    """CREATE TABLE treeship_records (
        seq bigint PRIMARY KEY, id text NOT NULL, kind text NOT NULL,
        time text COLLATE "C" NOT NULL, actor text, halt text, stage text,
        refusals bigint NOT NULL, record bytea NOT NULL
    )""",
    "CREATE INDEX treeship_orders ON treeship_records (seq) WHERE kind <> 'blocked.v1'",
    """CREATE TABLE treeship_gates (
        id text PRIMARY KEY, seen_at timestamptz NOT NULL, report bytea NOT NULL
    )""",
)
# Or a role that may only insert could take the last position there is, and block every halt.
# Its plan is kept, and one made for a nearly empty table would go on to scan a large one.
_NO_JUMPS = """
    CREATE FUNCTION treeship_no_jumps() RETURNS trigger LANGUAGE plpgsql
    SET search_path FROM CURRENT SET enable_seqscan = off AS $$ BEGIN
        IF (SELECT count(*) - 1 <> max(seq) - min(seq) OR min(seq) <> 0 AND NOT EXISTS (
            SELECT FROM treeship_records WHERE seq = (SELECT min(seq) - 1 FROM added)
        ) FROM added) THEN RAISE 'a record must directly follow another'; END IF;
        RETURN NULL;
    END $$;
    CREATE TRIGGER treeship_no_jumps AFTER INSERT ON treeship_records REFERENCING NEW TABLE AS added
    FOR EACH STATEMENT EXECUTE FUNCTION treeship_no_jumps()
"""
# A writer that freezes must lose the lock, and no server setting may skip the sync.
_BEGIN = f"""
    BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL lock_timeout = '8s';
    SET LOCAL idle_in_transaction_session_timeout = '3s';
    SELECT set_config('synchronous_commit', 'on', true)
        WHERE current_setting('synchronous_commit') = 'off';
    SELECT pg_advisory_xact_lock({_WRITE_LOCK})
"""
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
                live = self.connection
                return bool(live and list(live.notifies(timeout=timeout, stop_after=1)))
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


class PostgresLedger(Ledger):
    remote, table, mark = True, "treeship_records", "$"

    def __init__(self, url: str) -> None:
        target = self._target = Target(url)
        self.name = target.name
        self._watch = Lane(target, deadline=3.0)
        self._browse = Lane(target, deadline=300.0)
        self._write = Lane(target, deadline=12.0)
        self._listening_on: object = None
        self._pruned_at = -3600.0

    def create(self, rows: Iterable[Row]) -> None:
        # Moving a large ledger takes as long as it takes.
        with closing(Lane(self._target, deadline=86400.0)) as lane, lane.connected() as query:
            query("BEGIN", ())
            query(f"SELECT pg_advisory_xact_lock({_WRITE_LOCK})", ())
            if query("SELECT to_regclass('treeship_records')", ())[0][0]:
                raise WorkspaceError(
                    f"{self.name} holds a ledger already: to join it, give `init` that "
                    "workspace's root public key with --root"
                )
            for statement in _SCHEMA:
                query(statement, ())
            self.insert(query, rows)
            query(_NO_JUMPS, ())
            query("ANALYZE treeship_records", ())
            query("COMMIT", ())

    def watch(self, sql: str, parameters: Sequence[Any]) -> list[Any]:
        with self._watch.connected() as query:
            return query(sql, parameters)

    def browse(self, sql: str, parameters: Sequence[Any]) -> list[Any]:
        with self._browse.connected() as query:
            return query(sql, parameters)

    @contextmanager
    def transaction(self, *, announce: bool = False) -> Iterator[Query]:
        with self._write.connected() as query:
            query(_BEGIN, ())
            yield query
            query(f"NOTIFY {_CHANNEL}; COMMIT" if announce else "COMMIT", ())

    def revision(self) -> object:
        return object()

    def wait_for_order(self, timeout: float) -> bool:
        connection = self._watch.connection
        try:
            if connection is None:
                time.sleep(timeout)  # the next poll connects
                return False
            if connection is not self._listening_on:
                self._listening_on = connection
                self.watch(f"LISTEN {_CHANNEL}", ())
                return True  # an order may have come before we listened
            return self._watch.notified(timeout)
        except WorkspaceError:
            return True

    def report_gate(self, gate_id: str, report: bytes) -> None:
        # A gate that was killed leaves its row, and every start makes a new one.
        if time.monotonic() > self._pruned_at + 3600:
            self._pruned_at = time.monotonic()
            self.watch("DELETE FROM treeship_gates WHERE seen_at < now() - interval '7 days'", ())
        self.watch(
            """WITH unsynced AS (SELECT set_config('synchronous_commit', 'off', true))
            INSERT INTO treeship_gates SELECT $1, now(), $2 FROM unsynced
            ON CONFLICT (id) DO UPDATE SET seen_at = now(), report = excluded.report""",
            (gate_id, report),
        )

    def remove_gate(self, gate_id: str) -> None:
        self.watch("DELETE FROM treeship_gates WHERE id = $1", (gate_id,))

    def gate_reports(self, max_age: float) -> list[GateRow]:
        rows = self.watch(
            """SELECT id, report, extract(epoch FROM now() - seen_at)::float8 FROM treeship_gates
            WHERE seen_at > now() - make_interval(secs => $1) AND length(report) < 1048576""",
            (max_age,),
        )
        return [GateRow(*row) for row in rows]

    def close(self) -> None:
        for lane in (self._watch, self._browse, self._write):
            lane.close()
