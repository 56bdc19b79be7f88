"""The ledger in PostgreSQL, for a fleet. Works behind a transaction-mode pooler.

A gate has one connection, and never waits for a lock on it. Only the holder of the write lock can
get stuck, and it then reads on a spare one.
"""

import random
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

import psycopg

from treeship_a2a.core.text import from_base64url, to_base64url
from treeship_a2a.errors import LedgerBusy, OutcomeUnknown, WorkspaceError
from treeship_a2a.ledger import postgres_schema as schema
from treeship_a2a.ledger.base import WRITE_PATIENCE, GateRow, Ledger, Query, Row
from treeship_a2a.ledger.postgres_connections import Lane, Target

_CHANNEL = "treeship_a2a"
#: Any constant would do. Locking the last row does not serialise appends; this does.
_WRITE_LOCK = 0x7472_6565_7368_6970
# A writer that freezes must lose the lock, and no server setting may skip the sync.
_BEGIN = """
    BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL lock_timeout = $1;
    SET LOCAL idle_in_transaction_session_timeout = '3s';
    SELECT set_config('synchronous_commit', 'on', true)
        WHERE current_setting('synchronous_commit') = 'off';
"""
_TAKE_LOCK = f"SELECT true FROM pg_advisory_xact_lock({_WRITE_LOCK})"
_TRY_LOCK = f"SELECT pg_try_advisory_xact_lock({_WRITE_LOCK})"
_NOTICE_BYTES = 5900
_UNSYNCED = "SET LOCAL synchronous_commit = off;"
#: Seconds for a quick query, and after which it stops waiting for the main connection.
_QUICK, _STUCK_AFTER = 3.0, 0.5


class PostgresLedger(Ledger):
    remote, table, mark = True, "treeship_records", "$"

    def __init__(self, url: str) -> None:
        target = self._target = Target(url)
        self.name = target.name
        self._main, self._spare = Lane(target), Lane(target)
        self._browse = Lane(target, is_binary=True)
        self._listening_on: object = None
        self._pruned_at = -3600.0

    def create(self, rows: Iterable[Row]) -> None:
        self._browse.take()
        # Moving a large ledger takes as long as it takes.
        with closing(self._browse), self._browse.connected(86400.0) as query:
            if (encoding := query("SHOW server_encoding", ())[0][0]) != "UTF8":
                raise WorkspaceError(
                    f"{self.name} has the encoding {encoding}, which cannot hold every actor's "
                    "name: create the database with ENCODING 'UTF8'"
                )
            query(f"BEGIN; {_TAKE_LOCK}", ())
            if query("SELECT to_regclass('treeship_records')", ())[0][0]:
                raise WorkspaceError(
                    f"{self.name} holds a ledger already: to join it, give `init` that "
                    "workspace's root public key with --root"
                )
            for statement in schema.TABLES:
                query(statement, ())
            query(schema.ORDERS_INDEX[-1].replace("CONCURRENTLY", ""), ())
            self.insert(query, rows)
            query(f"{schema.NO_JUMPS}; {schema.UPGRADE}; ANALYZE treeship_records; COMMIT", ())

    def upgrade(self) -> None:
        if not schema.is_upgraded(self.watch):
            self.watch(schema.UPGRADE, ())
        for statement in () if schema.has_index(self.watch) else schema.ORDERS_INDEX:
            self.browse(statement, ())

    def reclaim(self) -> None:
        self.browse("VACUUM (TRUNCATE false) treeship_records", ())  # truncating locks out gates

    def shortcomings(self) -> list[str]:
        return schema.shortcomings(self.watch)

    def watch(self, sql: str, parameters: Sequence[Any]) -> list[Any]:
        """Waits for a lock here and not in the server, where a fleet would fill a pooler's pool."""
        for _ in range(3):
            if (rows := self._try_to_watch(sql, parameters)) is not None:
                return rows
            time.sleep(0.1)
        raise self._busy()

    def _try_to_watch(self, sql: str, parameters: Sequence[Any]) -> list[Any] | None:
        lane, rows = self._main, None
        while not lane.take(0.05):
            if self._main.busy_for() > _STUCK_AFTER:
                lane = self._spare
        with lane.connected(_QUICK) as query, suppress(psycopg.errors.LockNotAvailable):
            try:
                rows = query(f"SET LOCAL lock_timeout = '5ms'; {sql}", parameters)
            except psycopg.errors.UndefinedTable:
                raise WorkspaceError(f"{self.name} {schema.why_no_ledger(query)}") from None
        if lane is self._main and self._spare.connection and not self._spare.busy_for():
            self._spare.close()
        return rows

    def browse(self, sql: str, parameters: Sequence[Any]) -> list[Any]:
        self._browse.take()
        with self._browse.connected(300.0) as query:
            return query(sql, parameters)

    @contextmanager
    def transaction(
        self, *, announce: bool = False, patience: float = WRITE_PATIENCE
    ) -> Iterator[Query]:
        deadline, pause = time.monotonic() + patience, 0.001
        with suppress(LedgerBusy):  # a lock on the table stops the statements themselves
            while (left := deadline - time.monotonic()) > 0 and self._main.take(left):
                with self._main.connected(patience + 0.5) as query:
                    if self._begin(query, left, queues=announce):
                        yield query
                        self._commit(query, announce=announce)
                        return
                pause = min(1.5 * pause, 0.25)
                time.sleep(random.uniform(0, pause))  # noqa: S311
        raise self._busy()

    def _begin(self, query: Query, patience: float, *, queues: bool) -> bool:
        """Refusals do not queue for the lock: each would hold one of a pooler's connections."""
        with suppress(psycopg.errors.LockNotAvailable):
            statement = _BEGIN + (_TAKE_LOCK if queues else _TRY_LOCK)
            if query(statement, [f"{patience * 1000 + 1:.0f}ms"])[0][0]:
                return True
        query("ROLLBACK", ())
        return False

    def _commit(self, query: Query, *, announce: bool) -> None:
        try:
            query(f"NOTIFY {_CHANNEL}; COMMIT" if announce else "COMMIT", ())
        except psycopg.OperationalError:
            raise OutcomeUnknown(
                f"it is not known whether this was recorded, as {self.name} did not answer the "
                "commit. It may be waiting for a synchronous standby, and take effect later"
            ) from None

    def _busy(self) -> LedgerBusy:
        holders = schema.lock_holders(lambda *given: self._try_to_watch(*given) or [], _WRITE_LOCK)
        return LedgerBusy(f"the ledger {self.name} is locked by {holders}")

    def revision(self) -> object:
        return object()

    def wait_for_order(self, timeout: float) -> bool:
        connection = self._main.connection
        try:
            if connection not in (None, self._listening_on) and self._main.take(0):
                self._listening_on = connection
                with self._main.connected(_QUICK) as query:
                    query(f"LISTEN {_CHANNEL}", ())
                return True  # an order may have come before we listened
            return self._main.wait_for_notice(timeout)
        except WorkspaceError:
            return True

    def post_halt(self, halt_id: str, record: bytes) -> None:
        # Among the gates' reports, which every role may write under no lock. Dated ahead, so that
        # it is never pruned, and synced here alone, as the trouble may be a standby.
        try:
            self.watch(
                """SET LOCAL synchronous_commit = local;
                INSERT INTO treeship_gates VALUES ($1, now() + interval '100 years', $2)
                ON CONFLICT DO NOTHING""",
                (halt_id, record),
            )
        except LedgerBusy:  # a notification needs no table, but reaches only those who listen now
            if len(record) > _NOTICE_BYTES:
                raise
            sql = f"{_UNSYNCED} SELECT pg_notify('{_CHANNEL}', $1)"
            self.watch(sql, [f"{halt_id} {to_base64url(record)}"])
        except WorkspaceError as error:
            raise OutcomeUnknown(f"it is not known whether this was recorded: {error}") from None

    def posted_halts(self, known: Collection[str]) -> dict[str, bytes]:
        sql = """SELECT id, report FROM treeship_gates
            WHERE id >= 'art' AND id < 'aru' AND id <> ALL($1) AND length(report) < 4194304"""
        posted = {}
        while self._main.notices:
            with suppress(ValueError, IndexError):  # another thread may take the last
                halt_id, _, text = self._main.notices.popleft().partition(" ")
                posted[halt_id] = from_base64url(text)
        return posted or dict(self.watch(sql, [[*known]]))

    def report_gate(self, gate_id: str, report: bytes) -> None:
        # A gate that was killed leaves its row, and every start makes a new one.
        if time.monotonic() > self._pruned_at + 3600:
            self._pruned_at = time.monotonic()
            old = "seen_at < now() - interval '7 days'"
            self.watch(f"{_UNSYNCED} DELETE FROM treeship_gates WHERE {old}", ())
        self.watch(
            f"""{_UNSYNCED} INSERT INTO treeship_gates VALUES ($1, now(), $2)
            ON CONFLICT (id) DO UPDATE SET seen_at = now(), report = excluded.report""",
            (gate_id, report),
        )

    def touch_gate(self, gate_id: str) -> bool:
        sql = f"{_UNSYNCED} UPDATE treeship_gates SET seen_at = now() WHERE id = $1 RETURNING 1"
        return bool(self.watch(sql, (gate_id,)))

    def remove_gate(self, gate_id: str) -> None:
        self.watch(f"{_UNSYNCED} DELETE FROM treeship_gates WHERE id = $1", (gate_id,))

    def gate_reports(self, max_age: float, prefix: str = "") -> list[GateRow]:
        rows = self.watch(
            """SELECT id, report, extract(epoch FROM now() - seen_at)::float8 FROM treeship_gates
            WHERE seen_at > now() - make_interval(secs => $1) AND length(report) < 1048576"""
            + (" AND id >= $2 AND id < $2 || 'z'" if prefix else ""),
            (max_age, prefix),
        )
        return [GateRow(*row) for row in rows]

    def announce(self) -> None:
        self.watch(f"{_UNSYNCED} NOTIFY {_CHANNEL}", ())

    def close(self) -> None:
        for lane in (self._main, self._spare, self._browse):
            lane.close()
