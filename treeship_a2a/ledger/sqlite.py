"""The ledger in a SQLite file, for the processes of one host."""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from treeship_a2a.errors import WorkspaceError
from treeship_a2a.files import ensure_directory, read_limited, write_atomically
from treeship_a2a.ledger.base import GateRow, Ledger, Query, Row, Search
from treeship_a2a.ledger.sqlite_connections import create_database, database_at

_MAX_REPORT_BYTES = 1 << 20
_SCHEMA = """
    CREATE TABLE records (
        seq INTEGER PRIMARY KEY, id TEXT NOT NULL, kind TEXT NOT NULL, time TEXT NOT NULL,
        actor TEXT, halt TEXT, stage TEXT, refusals INTEGER NOT NULL, record BLOB NOT NULL
    );
    CREATE INDEX orders ON records (seq) WHERE kind <> 'blocked.v1';
"""


class SqliteLedger(Ledger):
    remote, table, mark = False, "records", "?"

    def __init__(self, file: Path) -> None:
        self.name = str(file)
        self._database = database_at(file)
        # Files rather than a table: a gate has to be able to say that the ledger is dead.
        self._gates = file.with_name("gates")

    def create(self, rows: Iterable[Row]) -> None:
        create_database(Path(self.name), _SCHEMA)
        with self.transaction() as query:
            self.insert(query, rows)

    def watch(self, sql: str, parameters: Sequence[Any]) -> list[Any]:
        return self._database.query("watch", sql, parameters)

    def browse(self, sql: str, parameters: Sequence[Any]) -> list[Any]:
        return self._database.query("browse", sql, parameters)

    def transaction(self, *, announce: bool = False) -> AbstractContextManager[Query]:
        return self._database.writing()

    @contextmanager
    def handing_over(self) -> Iterator[Iterator[Row]]:
        """Yield every row under the write lock, and retire this file if the block succeeds."""
        with self.transaction() as query:
            yield self.rows(Search())
            # A gate that still reads this file must fail, not miss the orders given elsewhere.
            query("ALTER TABLE records RENAME TO records_before_move", ())

    def revision(self) -> object:
        return self._database.query("watch", "PRAGMA data_version", ()), self._database.generation

    def report_gate(self, gate_id: str, report: bytes) -> None:
        try:
            ensure_directory(self._gates)
            write_atomically(self._gates / gate_id, report, durable=False)
        except OSError as error:
            raise WorkspaceError(f"the gate cannot report itself: {error}") from None

    def remove_gate(self, gate_id: str) -> None:
        with suppress(OSError):
            (self._gates / gate_id).unlink()

    def gate_reports(self, max_age: float) -> list[GateRow]:
        reports = []
        for name in os.listdir(self._gates) if self._gates.is_dir() else ():
            file = self._gates / name
            with suppress(OSError):  # it may have left since the listing
                age = time.time() - file.stat().st_mtime
                if age > max_age:
                    file.unlink()
                elif not name.startswith("."):
                    reports.append(GateRow(read_limited(file, _MAX_REPORT_BYTES), age))
        return reports

    def close(self) -> None:
        self._database.close()
