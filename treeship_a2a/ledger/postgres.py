"""The ledger in PostgreSQL, for a fleet. Works behind a transaction-mode pooler."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

from treeship_a2a.errors import WorkspaceError
from treeship_a2a.ledger.base import GateRow, Ledger, Query, Row
from treeship_a2a.ledger.postgres_connections import Lane, Target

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
            self.watch("DELETE FROM treeship_gates WHERE seen_at < now() - interval '1 hour'", ())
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
            """SELECT report, extract(epoch FROM now() - seen_at)::float8 FROM treeship_gates
            WHERE seen_at > now() - make_interval(secs => $1) AND length(report) < 1048576""",
            (max_age,),
        )
        return [GateRow(*row) for row in rows]

    def close(self) -> None:
        for lane in (self._watch, self._browse, self._write):
            lane.close()
