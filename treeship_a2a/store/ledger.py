"""The ledger protocol. A database supplies connections and a write lock; the queries are shared."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from treeship_a2a.core.actors import canonical
from treeship_a2a.core.follower import Entry
from treeship_a2a.core.text import printable

#: Runs one statement, written with `?` and the table name `records`, and returns its rows.
Query = Callable[[str, Sequence[Any]], list[Any]]

_PAGE_ROWS = 2000
_ROWS_PER_INSERT = 100
_COLUMNS = "seq, id, kind, time, actor, halt, stage, refusals, record"
_CHANGES = """
    SELECT seq, kind, record FROM records WHERE kind <> 'blocked.v1' AND seq > ?
    UNION ALL SELECT seq, kind, record FROM records WHERE seq = ?
    UNION ALL SELECT * FROM (SELECT seq, kind, record FROM records ORDER BY seq DESC LIMIT 1) last
"""


class Row(NamedTuple):
    """A record, and the unsigned copies of its fields that searches use."""

    seq: int
    id: str
    kind: str
    time: str
    actor: str | None
    halt: str | None
    stage: str | None
    refusals: int
    record: bytes


class Search(NamedTuple):
    after_seq: int = -1
    before_seq: int | None = None
    kinds: Sequence[str] = ()
    actor: str | None = None
    id: str | None = None
    since: str | None = None
    until: str | None = None
    newest_first: bool = False


class GateRow(NamedTuple):
    report: bytes
    #: Seconds since it was written, by the ledger's clock.
    age: float


def searchable_columns(record_id: str, fields: dict[str, Any]) -> tuple[Any, ...]:
    """All of a record's row but the record itself."""
    payload, meta = fields["payload"], fields["meta"]
    actor, stage = payload.get("actor"), meta.get("stage")
    return (
        fields["seq"],
        record_id,
        fields["kind"],
        fields["timestamp"],
        _searchable(actor) if isinstance(actor, str) else None,
        payload.get("evidence_digest"),
        stage,
        meta.get("count", 1) if stage else 0,
    )


class Transaction:
    """Holds the ledger's write lock. What it inserts is synced before the lock is released."""

    def __init__(self, query: Query) -> None:
        self.query = query

    def insert(self, rows: Iterable[Row]) -> None:
        # Few statements, because each one gives up the GIL and has to win it back.
        remaining = iter(rows)
        while chunk := list(islice(remaining, _ROWS_PER_INSERT)):
            values = ",".join(["(?,?,?,?,?,?,?,?,?)"] * len(chunk))
            flat = [value for row in chunk for value in row]
            self.query(f"INSERT INTO records ({_COLUMNS}) VALUES {values}", flat)


class Ledger(ABC):
    """An append-only table of records. Every failure is a WorkspaceError."""

    #: Where it is, without credentials.
    name: str
    #: Whether reading it crosses a network, so that no request may wait for it.
    remote: bool

    @abstractmethod
    def create(self, rows: Iterable[Row]) -> None:
        """Make the tables and fill them, or fail if a ledger is already there."""

    @abstractmethod
    def watch(self, sql: str, parameters: Sequence[Any]) -> list[Any]:
        """Run a quick query on a connection that searches and writes never hold up."""

    @abstractmethod
    def browse(self, sql: str, parameters: Sequence[Any]) -> list[Any]:
        """Run a query that may take a while."""

    @abstractmethod
    def transaction(self, *, announce: bool = False) -> AbstractContextManager[Transaction]:
        """Take the write lock. With `announce`, gates that are waiting wake on commit."""

    @abstractmethod
    def revision(self) -> object:
        """A value that differs from the last one whenever the records may have changed."""

    def wait_for_order(self, timeout: float) -> bool:
        """On a remote ledger, wait up to `timeout` seconds and say if an order was announced."""
        return False

    @abstractmethod
    def report_gate(self, gate_id: str, report: bytes) -> None: ...

    @abstractmethod
    def remove_gate(self, gate_id: str) -> None: ...

    @abstractmethod
    def gate_reports(self, max_age: float) -> list[GateRow]: ...

    @abstractmethod
    def close(self) -> None:
        """Release the connections. Using the ledger again opens new ones."""

    def changes(self, tip: int, query: Query | None = None) -> list[Entry]:
        """The row at `tip`, the orders after it and the last row, as of one moment."""
        rows = (query or self.watch)(_CHANGES, (tip, tip))
        entries = {seq: Entry(seq, kind, _as_bytes(data)) for seq, kind, data in rows}
        return sorted(entries.values())

    def page(self, search: Search, limit: int = _PAGE_ROWS) -> list[Row]:
        where, parameters = _conditions(search)
        direction = "DESC" if search.newest_first else "ASC"
        sql = f"SELECT {_COLUMNS} FROM records WHERE {where} ORDER BY seq {direction} LIMIT ?"
        rows = self.browse(sql, [*parameters, limit])
        return [Row._make((*row[:-1], _as_bytes(row[-1]))) for row in rows]

    def rows(self, search: Search) -> Iterator[Row]:
        """Every match, oldest first, a page at a time."""
        while page := self.page(search):
            yield from page
            search = search._replace(after_seq=page[-1].seq)

    def refusals_by_time(self, search: Search) -> dict[str, int]:
        """How many refusals match in each ten seconds, by the time at which those begin."""
        where, parameters = _conditions(search)
        sql = f"SELECT substr(time, 1, 18), sum(refusals) FROM records WHERE {where} GROUP BY 1"
        return {f"{start}0Z": int(total) for start, total in self.browse(sql, parameters) if total}

    def cited_halts(self, after_seq: int, query: Query | None = None) -> set[str]:
        sql = "SELECT DISTINCT halt FROM records WHERE seq > ? AND halt IS NOT NULL"
        return {halt for (halt,) in (query or self.browse)(sql, (after_seq,))}


def _conditions(search: Search) -> tuple[str, list[Any]]:
    tests = {
        "seq > ?": search.after_seq,
        "seq < ?": search.before_seq,
        "id = ?": search.id,
        "time >= ?": search.since,
        "time <= ?": search.until,
    }
    clauses = [test for test, value in tests.items() if value is not None]
    parameters: list[Any] = [value for value in tests.values() if value is not None]
    if search.actor:
        actor = _searchable(search.actor)
        prefix = actor.removesuffix("*") if actor.endswith("/*") else None
        clauses.append(f"substr(actor, 1, {len(prefix)}) = ?" if prefix else "actor = ?")
        parameters.append(prefix or actor)
    if search.kinds:
        clauses.append(f"kind IN ({','.join('?' * len(search.kinds))})")
        parameters += search.kinds
        if "blocked.v1" not in search.kinds:
            clauses.append("kind <> 'blocked.v1'")  # lets the index of orders serve
    return " AND ".join(clauses), parameters


@lru_cache(maxsize=256)
def _searchable(actor: str) -> str:
    # PostgreSQL's text cannot hold the NUL that a caller may put in its name.
    return printable(canonical(actor))


def _as_bytes(value: object) -> bytes:
    """SQLite lets any type into a column; such a row is damaged, and must read as that."""
    return value if isinstance(value, bytes) else b""
