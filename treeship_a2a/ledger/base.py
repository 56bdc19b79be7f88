"""The ledger protocol. A database supplies connections and a write lock; the queries are shared."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache, lru_cache
from itertools import count, islice
from typing import Any, NamedTuple

from treeship_a2a.core.actors import canonical
from treeship_a2a.core.follower import Entry
from treeship_a2a.core.receipts import refused_in

#: Runs one statement and returns its rows.
Query = Callable[[str, Sequence[Any]], list[Any]]

WRITE_PATIENCE = 5.0
#: Spelt as in the indexes that serve it. Version 0.1.0's has only the first half.
IS_ORDER = "kind <> 'blocked.v1' AND kind <> 'activity.v1'"
_PAGE_ROWS, _ACTIVITY_PAGE_ROWS = 2000, 200
_ROWS_PER_INSERT = 100
_COLUMNS = "seq, id, kind, time, actor, halt, stage, refusals, record"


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
    skips_activity: bool = False
    stage: str | None = None
    halt: str | None = None
    #: Beside `actor`: the halts under which any refusal matches too, as those that name it do.
    or_halts: Sequence[str] = ()


class GateRow(NamedTuple):
    id: str
    report: bytes
    #: Seconds since it was written, by the ledger's clock.
    age: float


def searchable_columns(record_id: str, fields: dict[str, Any]) -> tuple[Any, ...]:
    """All of a record's row but the record itself."""
    payload, meta = fields["payload"], fields["meta"]
    actor, stage = refused_in(payload, meta)[0], meta.get("stage")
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


class Ledger(ABC):
    """An append-only table of records. Every failure is a WorkspaceError."""

    #: Where it is, without credentials.
    name: str
    #: Whether reading it crosses a network, so that no request may wait for it.
    remote: bool
    table: str
    #: What comes before a parameter's number in a statement.
    mark: str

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
    def transaction(
        self, *, announce: bool = False, patience: float = WRITE_PATIENCE
    ) -> AbstractContextManager[Query]:
        """Hold the write lock. What is inserted is synced before it is released.

        `announce` is for orders: they go before refusals, and waiting gates wake on commit.
        Raises LedgerBusy, naming the holder, if the lock is not had in `patience` seconds.
        """

    @abstractmethod
    def revision(self) -> object:
        """A value that differs from the last one whenever the records may have changed."""

    def wait_for_order(self, timeout: float) -> bool:
        """On a remote ledger, wait up to `timeout` seconds and say if an order was announced."""
        return False

    def post_halt(self, halt_id: str, record: bytes) -> None:
        """Put an unchained halt where remote gates look. Local ones have its marker."""
        return

    def posted_halts(self, known: Collection[str]) -> dict[str, bytes]:
        return {}

    def upgrade(self) -> None:
        """Bring the schema up to date. Safe to repeat, and while gates run."""
        return

    def shortcomings(self) -> list[str]:
        """What is wrong with the database, in words for an operator."""
        return []

    @abstractmethod
    def report_gate(self, gate_id: str, report: bytes) -> None: ...

    @abstractmethod
    def touch_gate(self, gate_id: str) -> bool:
        """Renew a report without writing it again. False if there is none."""

    @abstractmethod
    def remove_gate(self, gate_id: str) -> None: ...

    @abstractmethod
    def gate_reports(self, max_age: float, prefix: str = "") -> list[GateRow]:
        """The rows whose ids begin so. Operators' questions and their answers are among them."""

    def announce(self) -> None:
        """Wake the gates that wait for an order."""
        return

    def is_log_pinned(self) -> bool:
        """Whether each commit now takes more of the disk, whatever it holds."""
        return False

    @abstractmethod
    def close(self) -> None:
        """Release the connections. Using the ledger again opens new ones."""

    def insert(self, query: Query, rows: Iterable[Row]) -> None:
        # Few statements, because each one gives up the GIL and has to win it back.
        remaining = iter(rows)
        while chunk := list(islice(remaining, _ROWS_PER_INSERT)):
            statement = _insertion(self.table, self.mark, len(chunk))
            query(statement, [value for row in chunk for value in row])

    def changes(self, tip: int, query: Query | None = None) -> list[Entry]:
        """The row at `tip`, the orders after it and the last row, as of one moment."""
        select = f"SELECT seq, kind, record FROM {self.table}"
        sql = f"""{select} WHERE {IS_ORDER} AND seq > {self.mark}1
            UNION ALL {select} WHERE seq = {self.mark}1
            UNION ALL SELECT * FROM ({select} ORDER BY seq DESC LIMIT 1) last"""
        rows = (query or self.watch)(sql, (tip,))
        entries = {seq: Entry(seq, kind, _as_bytes(data)) for seq, kind, data in rows}
        return sorted(entries.values())

    def page(self, search: Search, limit: int = _PAGE_ROWS) -> list[Row]:
        direction = "DESC" if search.newest_first else "ASC"
        rows = self._select(_COLUMNS, search, f"ORDER BY seq {direction} LIMIT {limit:d}")
        return [Row._make((*row[:-1], _as_bytes(row[-1]))) for row in rows]

    def rows(self, search: Search) -> Iterator[Row]:
        """Every match, oldest first, a page at a time."""
        limit = _ACTIVITY_PAGE_ROWS
        while page := self.page(search, limit):
            # A batch of activity can be a hundred times the size of a refusal.
            is_bulky = sum(len(row.record) for row in page) > 8192 * len(page)
            limit = _ACTIVITY_PAGE_ROWS if is_bulky else min(2 * limit, _PAGE_ROWS)
            yield from page
            search = search._replace(after_seq=page[-1].seq)

    def drop_all_but_orders(self, positions: range) -> None:
        sql = f"DELETE FROM {self.table} WHERE seq >= {self.mark}1 AND seq < {self.mark}2"
        with self.transaction(patience=30) as query:
            query(f"{sql} AND NOT ({IS_ORDER})", (positions.start, positions.stop))

    def reclaim(self) -> None:
        """Make the room of dropped rows free for new ones."""
        return

    def refusals_by_time(self, search: Search) -> dict[str, int]:
        """How many refusals match in each ten seconds, by the time at which those begin."""
        totals = self._select("substr(time, 1, 18), sum(refusals)", search, "GROUP BY 1")
        return {f"{start}0Z": int(total) for start, total in totals if total}

    def cited_halts(self, search: Search, query: Query | None = None) -> set[str]:
        rows = self._select("DISTINCT halt", search, "AND halt IS NOT NULL", query)
        return {halt for (halt,) in rows}

    def _select(self, what: str, search: Search, rest: str, query: Query | None = None) -> Any:
        parameters: list[Any] = []

        def given(value: object) -> str:
            parameters.append(value)
            return f"{self.mark}{len(parameters)}"

        tests = {
            "seq >": search.after_seq,
            "seq <": search.before_seq,
            "id =": search.id,
            "stage =": search.stage,
            "halt =": search.halt,
            "time >=": search.since,
            "time <=": search.until,
        }
        clauses = [f"{test} {given(value)}" for test, value in tests.items() if value is not None]
        if search.actor:
            actor = _searchable(search.actor)
            is_prefix = actor.endswith("/*")
            column = f"substr(actor, 1, {len(actor) - 1})" if is_prefix else "actor"
            named = f"{column} = {given(actor[:-1] if is_prefix else actor)}"
            cited = (
                f" OR halt IN ({','.join(map(given, search.or_halts))})" if search.or_halts else ""
            )
            clauses.append(f"({named}{cited})")
        if search.kinds:
            clauses.append(f"kind IN ({','.join(map(given, search.kinds))})")
            if "blocked.v1" not in search.kinds:
                clauses.append("kind <> 'blocked.v1'")  # lets the index of orders serve
        if search.skips_activity or (search.kinds and "activity.v1" not in search.kinds):
            clauses.append("kind <> 'activity.v1'")
        sql = f"SELECT {what} FROM {self.table} WHERE {' AND '.join(clauses)} {rest}"
        return (query or self.browse)(sql, parameters)


@cache
def _insertion(table: str, mark: str, rows: int) -> str:
    numbers = count(1)
    values = (",".join(f"{mark}{next(numbers)}" for _ in Row._fields) for _ in range(rows))
    return f"INSERT INTO {table} ({_COLUMNS}) VALUES ({'),('.join(values)})"


@lru_cache(maxsize=256)
def _searchable(actor: str) -> str:
    # PostgreSQL's text cannot hold the NUL that a caller may put in its name.
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in canonical(actor))


def _as_bytes(value: object) -> bytes:
    """SQLite lets any type into a column; such a row is damaged, and must read as that."""
    return value if isinstance(value, bytes) else b""
