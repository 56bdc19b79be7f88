"""What has been seen, and what each receiver has yet to get. It outlasts a restart."""

import json
import sqlite3
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Lock

from filelock import FileLock, Timeout

from treeship_a2a.errors import InvalidInput
from treeship_a2a.watch.events import Event, event

_SCHEMA = """
    CREATE TABLE IF NOT EXISTS seen (id TEXT PRIMARY KEY, is_condition INTEGER);
    CREATE TABLE IF NOT EXISTS waiting (receiver TEXT, added_at REAL, is_tried INTEGER, event TEXT);
"""
_BEGUN = "begun"
#: More events than this at once are one message, which holds at most so many.
_FLOOD, _MOST_IN_A_MESSAGE, _LINES_SHOWN = 3, 1000, 20
#: Seconds without a new event after which a burst is over, and for which one is held at most.
_QUIET, _LONGEST_HOLD = 0.7, 3.0


class Outbox:
    def __init__(self, file: Path, receivers: Collection[str]) -> None:
        self._receivers, self._lock = receivers, Lock()
        try:
            self._only_one = FileLock(f"{file}.lock")
            self._only_one.acquire(timeout=0)
            file.touch(0o600)
            self._db = sqlite3.connect(file, check_same_thread=False)
            self._db.executescript(_SCHEMA)
        except Timeout:
            raise InvalidInput(f"another `watch` uses {file}: give this one a --state") from None
        except (OSError, sqlite3.Error) as error:
            raise InvalidInput(
                f"{file} cannot hold the watch's position ({error}): see --state"
            ) from None
        self._seen = dict(self._db.execute("SELECT * FROM seen").fetchall())
        #: Whether no watch has kept its position here before.
        self.is_new = _BEGUN not in self._seen

    def has_seen(self, told: Event) -> bool:
        return told["id"] in self._seen

    def pass_over(self, history: Iterable[Event]) -> None:
        with self._transaction() as db:
            self._note(db, [*(each["id"] for each in history), _BEGUN], is_condition=False)
        self.is_new = False

    @contextmanager
    def adding(
        self, events: Iterable[Event], *, are_conditions: bool = False
    ) -> Iterator[list[Event]]:
        """Yield those that are new. They count as seen only if the block ends well."""
        new = {each["id"]: each for each in events if each["id"] not in self._seen}
        told = [*new.values()]
        if are_conditions:  # each time that it comes about is another event
            told = [each | {"id": event(each["id"], each["timestamp"], "")["id"]} for each in told]
        yield told
        if new:
            with self._transaction() as db:
                self._note(db, new, is_condition=are_conditions)
                rows = (
                    (name, time.time(), json.dumps(each))
                    for name in self._receivers
                    for each in told
                )
                db.executemany("INSERT INTO waiting VALUES (?, ?, 0, ?)", rows)

    def forget_conditions_but(self, lasting: Collection[str]) -> None:
        conditions = (name for name, is_condition in self._seen.items() if is_condition)
        if over := [name for name in conditions if name not in lasting]:
            with self._transaction() as db:
                db.executemany("DELETE FROM seen WHERE id = ?", ([name] for name in over))
            for name in over:
                del self._seen[name]

    def next_for(self, receiver: str) -> tuple[int, Event] | None:
        """Its next message, which stays the same, with the same id, until it is `done`."""
        with self._transaction() as db:
            sql = """SELECT rowid, added_at, is_tried, event FROM waiting WHERE receiver = ?
                ORDER BY rowid LIMIT ?"""
            rows, now = db.execute(sql, (receiver, _MOST_IN_A_MESSAGE)).fetchall(), time.time()
            if not rows:
                return None
            first, added_at, is_tried, text = rows[0]
            if not is_tried and 0 <= now - rows[-1][1] < _QUIET and now - added_at < _LONGEST_HOLD:
                return None
            if not is_tried and len(rows) > _FLOOD:
                text = json.dumps(_digest([json.loads(row[3]) for row in rows]))
                db.executemany("DELETE FROM waiting WHERE rowid = ?", (row[:1] for row in rows[1:]))
            db.execute("UPDATE waiting SET is_tried = 1, event = ? WHERE rowid = ?", (text, first))
            return first, json.loads(text)

    def done(self, row: int) -> None:
        with self._transaction() as db:
            db.execute("DELETE FROM waiting WHERE rowid = ?", (row,))

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._db:
            yield self._db

    def _note(self, db: sqlite3.Connection, ids: Collection[str], *, is_condition: bool) -> None:
        db.executemany(
            "INSERT OR IGNORE INTO seen VALUES (?, ?)", ((each, is_condition) for each in ids)
        )
        self._seen |= dict.fromkeys(ids, is_condition)


def _digest(events: list[Event]) -> Event:
    # A halt of everyone must not be lost among hundreds of others.
    shown = sorted(events, key=lambda each: each.get("actor") != "*")[:_LINES_SHOWN]
    lines = [f"{len(events):,} events:", *(each["text"] for each in shown)]
    if more := len(events) - len(shown):
        lines.append(f"and {more:,} more")
    return event("batch", " ".join(each["id"] for each in events), "\n".join(lines), events=events)
