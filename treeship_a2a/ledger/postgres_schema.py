"""The ledger's tables in PostgreSQL, their upgrades, and what can be wrong with them."""

from treeship_a2a.ledger.base import IS_ORDER, Query

TABLES = (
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
NO_JUMPS = """
    CREATE FUNCTION treeship_no_jumps() RETURNS trigger LANGUAGE plpgsql
    SET enable_seqscan = off AS $$ BEGIN
        IF (SELECT count(*) - 1 <> max(seq) - min(seq) OR min(seq) <> 0 AND NOT EXISTS (
            SELECT FROM treeship_records WHERE seq = (SELECT min(seq) - 1 FROM added)
        ) FROM added) THEN RAISE 'a record must directly follow another'; END IF;
        RETURN NULL;
    END $$;
    CREATE TRIGGER treeship_no_jumps AFTER INSERT ON treeship_records REFERENCING NEW TABLE AS added
    FOR EACH STATEMENT EXECUTE FUNCTION treeship_no_jumps()
"""
# Unless it is named last, a caller's own temporary table would stand in for the ledger.
UPGRADE = """
    DO $$ BEGIN EXECUTE format(
        'ALTER FUNCTION treeship_no_jumps() SET search_path = %s, pg_temp',
        (SELECT relnamespace::regnamespace FROM pg_class WHERE oid = 'treeship_records'::regclass)
    ); END $$
"""
#: Made without a lock, so one that was cut short is left invalid.
ORDERS_INDEX = (
    "DROP INDEX CONCURRENTLY IF EXISTS treeship_orders_alone",
    f"CREATE INDEX CONCURRENTLY treeship_orders_alone ON treeship_records (seq) WHERE {IS_ORDER}",
)
_HAS_INDEX = """
    SELECT 1 FROM pg_index WHERE indexrelid = to_regclass('treeship_orders_alone') AND indisvalid
"""
_IS_UPGRADED = """
    SELECT 1 FROM pg_trigger JOIN pg_proc ON pg_proc.oid = tgfoid
    WHERE tgrelid = 'treeship_records'::regclass AND proconfig::text LIKE '%, pg_temp%'
"""
_JUMP = """
    SELECT seq FROM (SELECT max(seq) AS seq FROM treeship_records) last
    WHERE seq > 0 AND NOT EXISTS (SELECT FROM treeship_records WHERE seq = last.seq - 1)
"""
_SCHEMAS = """
    SELECT relnamespace::regnamespace::text, has_schema_privilege(relnamespace, 'USAGE')
    FROM pg_class WHERE relname = 'treeship_records' AND relpersistence <> 't'
"""
#: Those with the write lock or an insert under way, after those that have locked a whole table.
_HOLDERS = """
    SELECT bool_or(locktype = 'relation' AND mode <> 'RowExclusiveLock'),
        pid, usename, application_name, host(client_addr), wait_event
    FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE granted AND pid <> pg_backend_pid() AND datname = current_database()
        AND mode NOT IN ('AccessShareLock', 'RowShareLock') AND (
            locktype = 'advisory' AND (classid::bigint << 32 | objid::bigint) = $1
            OR relation = to_regclass('treeship_records')
            OR relation = to_regclass('treeship_gates') AND mode <> 'RowExclusiveLock'
        )
    GROUP BY 2, 3, 4, 5, 6 ORDER BY 1 DESC, pid LIMIT 3
"""


def is_upgraded(query: Query) -> bool:
    return bool(query(_IS_UPGRADED, ()))


def has_index(query: Query) -> bool:
    return bool(query(_HAS_INDEX, ()))


def shortcomings(query: Query) -> list[str]:
    found = [
        f"a row at position {seq} follows no record, and may block every write: as the table's "
        f"owner, run DELETE FROM treeship_records WHERE seq = {seq}"
        for (seq,) in query(_JUMP, ())
    ]
    lacks = {
        "keeps the gates' role from blocking the chain": not is_upgraded(query),
        "keeps a long activity log from slowing each gate's start": not has_index(query),
    }
    if what := " and ".join(purpose for purpose in lacks if lacks[purpose]):
        found.append(
            f"the database lacks an upgrade that {what}: "
            "run `treeship-a2a init` as the role that owns its tables"
        )
    return found


def why_no_ledger(query: Query) -> str:
    for schema, is_usable in query(_SCHEMAS, ()):
        if not is_usable:
            return f"has its ledger in the schema {schema}, on which this role lacks USAGE"
        return f"has its ledger in the schema {schema}, which is not on this role's search_path"
    return "holds no ledger: `treeship-a2a init` makes one"


def lock_holders(query: Query, lock: int) -> str:
    holders, rows = [], query(_HOLDERS, (lock,))
    for _, pid, role, application, address, waits_for in (r for r in rows if r[0] == rows[0][0]):
        state = waits_for == "SyncRep" and "waiting for a synchronous standby"
        facts = filter(None, (f"role {role}", application, address and f"from {address}", state))
        holders.append(f"the session with pid {pid} ({', '.join(facts)})")
    return " and ".join(holders) or "other writers"
