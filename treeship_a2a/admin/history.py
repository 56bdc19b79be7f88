"""Reading records back from the ledger."""

import re
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from math import inf
from typing import Any

from treeship_a2a.admin.activity import batches_since
from treeship_a2a.admin.workspace import Workspace
from treeship_a2a.core.actors import EVERYONE, uris_of
from treeship_a2a.core.halts import Halt, HaltSet
from treeship_a2a.core.listing import time_or_none
from treeship_a2a.core.receipts import STAGE_NAMES, refused_in
from treeship_a2a.core.records import BLOCKED, ORDER_KINDS, Record, decode_record, with_credentials
from treeship_a2a.core.text import (
    format_time,
    is_duration,
    parse_duration,
    parse_time,
    to_base64url,
    to_json,
)
from treeship_a2a.errors import InvalidInput, InvalidRecord, WorkspaceError
from treeship_a2a.ledger.base import Row, Search
from treeship_a2a.ledger.reader import Reader

_FOLLOW_POLL = 0.1
_RECENT_RECORDS, _HALTS_SEARCHED = 50_000, 500
#: The plot counts this many records at most when a page opens, so that a huge ledger is no slower.
_MAX_COUNTED = 100_000


def _describe(reader: Reader, row: Row) -> dict[str, Any]:
    """A record as JSON. Its `record` verifies against the root key alone."""
    try:
        record = decode_record(row.record)
    except InvalidRecord as error:
        return {"id": row.id, "seq": row.seq, "kind": row.kind, "damaged": str(error)}
    keyring = reader.keyring
    credentials = keyring.credentials(record.kid) if record.kid in keyring.keys else []
    return {
        "id": record.id,
        "seq": record.seq,
        "kind": record.kind,
        "timestamp": record.timestamp,
        "session": record.session,
        "kid": record.kid,
        "key_name": keyring.keys[record.kid].name if record.kid in keyring.keys else None,
        **(_in_words(reader, record) if record.kind == BLOCKED else {}),
        "payload": to_json(record.payload),
        "meta": to_json(record.meta),
        "record": to_base64url(with_credentials(row.record, credentials)),
    }


def _in_words(reader: Reader, receipt: Record) -> dict[str, Any]:
    refused, trust = refused_in(receipt.payload, receipt.meta)
    halt = reader.book.issued.get(str(receipt.payload.get("evidence_digest")))
    stage = STAGE_NAMES.get(str(receipt.meta.get("stage")))
    return {
        "refused": to_json(refused),
        "trust": to_json(trust),
        "at": stage,
        "halt": halt and halt.to_json(),
    }


def _search_for(reader: Reader, **filters: Any) -> Search:
    """A service's or a task's refusals are filed under their callers, and found by its halts."""
    reader.read_ledger()
    named = HaltSet(reader.book.issued.copy().values()).naming(filters.get("actor") or "", -inf)
    return Search(**filters, or_halts=[halt.id for halt in named[-_HALTS_SEARCHED:]])


def inspect_record(workspace: Workspace, name: str) -> dict[str, Any]:
    """The record with this id or position as JSON, and whether it verifies."""
    reader, problem = workspace.reader, None
    reader.read_ledger()
    row = _find_row(reader, name)
    try:
        reader.keyring.signer_of(decode_record(row.record), position=row.seq)
    except InvalidRecord as error:
        problem = str(error)
    return {**_describe(reader, row), "verifies": problem is None, "problem": problem}


def _find_row(reader: Reader, name: str) -> Row:
    name = name.strip().lower()
    if re.fullmatch("[0-9]{1,18}", name):
        searches = [Search(after_seq=int(name) - 1, before_seq=int(name) + 1)]
    elif not re.fullmatch("art_[0-9a-f]{32}", name):
        raise InvalidInput(f"{name!r:.60} is not a record's id (art_ and 32 hex digits) or number")
    elif name in reader.book.orders:
        searches = [Search(id=name, kinds=list(ORDER_KINDS))]
    else:
        # Most are recent. Past those, a disk reads forwards several times as fast as backwards.
        recent = reader.follower.tip.seq - _RECENT_RECORDS
        searches = [Search(recent, id=name, newest_first=True), Search(-1, recent + 1, id=name)]
    for search in searches:
        for row in reader.ledger.page(search, 1):
            return row
    raise InvalidInput(f"the ledger has no record {name}")


def read_log(
    workspace: Workspace, *, following: bool, tail: int | None = None, **filters: Any
) -> Iterator[dict[str, Any] | None]:
    """Every match, oldest first, and None each time that the end is reached."""
    reader, search = workspace.reader, _search_for(workspace.reader, **filters)
    if tail is not None:
        last = reader.ledger.page(search._replace(newest_first=True), tail + 1)[tail:]
        search = search._replace(after_seq=last[0].seq) if last else search
    while True:
        reader.read_ledger()
        tip = reader.follower.tip.seq
        for row in reader.ledger.rows(search._replace(before_seq=tip + 1)):
            yield _describe(reader, row)
        yield None
        if not following:
            return
        search = search._replace(after_seq=max(tip, search.after_seq))
        time.sleep(_FOLLOW_POLL)


def latest_refusals(workspace: Workspace, limit: int, **filters: Any) -> list[dict[str, Any]]:
    search = _search_for(workspace.reader, kinds=[BLOCKED], newest_first=True, **filters)
    return [_describe(workspace.reader, row) for row in workspace.reader.ledger.page(search, limit)]


def orders_about(workspace: Workspace, actor: str | None, limit: int) -> list[dict[str, Any]]:
    """The latest halts that cover the actor, or all, and their lifts. Newest first."""
    workspace.reader.read_ledger()
    book = workspace.reader.book
    halts = HaltSet(book.issued.copy().values())
    spellings = (actor, *uris_of(actor.removeprefix("agent://"))) if actor else ()
    found = {
        h.id for name in spellings for h in (*halts.naming(name, -inf), *halts.covering(name, -inf))
    }
    rows = []
    for halt in (halt for halt in halts.all if not actor or halt.id in found):
        for order in (book.orders[halt.id], *book.lifts_given.get(halt.id, ())):
            is_approval = order.id != halt.id and book.lifts.get(halt.id) is not order
            what = "halt" if order.id == halt.id else "approval" if is_approval else "lift"
            said = {
                "id": order.id,
                "event": what,
                "timestamp": order.timestamp,
                "actor": halt.actor,
            }
            rows.append(
                {
                    **said,
                    "halt": halt.id,
                    "by": order.meta.get("by"),
                    "reason": order.payload.get("reason"),
                }
            )
    return sorted(map(to_json, rows), key=lambda row: row["timestamp"], reverse=True)[:limit]


def work_over_time(workspace: Workspace, actor: str | None, seconds: float) -> dict[str, Any]:
    """Admitted and refused work in each ten seconds. A flood is counted only so far back."""
    reader, since = workspace.reader, time.time() - seconds
    search = _search_for(reader, kinds=[BLOCKED], actor=actor, since=format_time(since))
    oldest = max(reader.follower.tip.seq - _MAX_COUNTED, -1)
    skipped = reader.ledger.page(Search(-1, oldest + 1, newest_first=True), 1)
    covered, admitted = HaltSet([Halt("", actor or EVERYONE)]), Counter[int]()
    for batch in batches_since(reader, since, []):
        for group in batch.groups:
            if not group.is_update and covered.match(group.actors, group.work, 0):
                with suppress(InvalidRecord):
                    admitted.update(entry.started_at // 10_000 for entry in group.entries())
    return {
        "admitted": {str(time_or_none(10 * start)): number for start, number in admitted.items()},
        "refused": reader.ledger.refusals_by_time(search._replace(after_seq=oldest)),
        "counted_from": next((row.time for row in skipped if row.time >= format_time(since)), None),
    }


class RefusalFeed:
    """Each `read` gives the refusals since the one before, for a list and a plot."""

    def __init__(self, workspace: Workspace, length: int, seconds: float) -> None:
        self._reader, self._length, self._seconds = workspace.reader, length, seconds
        self._after_seq: int | None = None

    def read(self) -> dict[str, Any] | None:
        reader, since = self._reader, format_time(time.time() - self._seconds)
        tip, is_first = reader.follower.tip.seq, self._after_seq is None
        if tip == self._after_seq:
            return None
        if self._after_seq is None or tip < self._after_seq:
            self._after_seq, is_first = None, True
        new = Search(-1 if self._after_seq is None else self._after_seq, tip + 1, [BLOCKED])
        counted = new._replace(after_seq=max(new.after_seq, tip - _MAX_COUNTED), since=since)
        try:
            latest = reader.ledger.page(new._replace(newest_first=True), self._length)
            counts = reader.ledger.refusals_by_time(counted)
            skipped = reader.ledger.page(
                Search(new.after_seq, counted.after_seq + 1, newest_first=True), 1
            )
        except WorkspaceError:  # the status tells of it
            return None
        self._after_seq = tip
        return {
            "reset": is_first,
            "latest": [_describe(reader, row) for row in latest],
            "counts": counts,
            "counted_from": skipped[0].time if skipped and skipped[0].time >= since else None,
        }


def time_bound(text: str | datetime | None) -> str | None:
    """A time, or a duration that means so long ago, as the ledger spells times."""
    if text is None:
        return None
    if isinstance(text, datetime):
        return format_time(max(parse_time(text), 0))
    seconds = time.time() - parse_duration(text) if is_duration(text) else parse_time(text)
    return format_time(max(seconds, 0))
