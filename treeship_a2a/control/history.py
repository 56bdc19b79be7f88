"""Reading records back from the ledger."""

import re
import time
from collections.abc import Iterator
from typing import Any

from treeship_a2a.core.errors import InvalidInput, InvalidRecord
from treeship_a2a.core.records import ORDER_KINDS, decode_record, to_json, with_credentials
from treeship_a2a.core.text import to_base64url
from treeship_a2a.core.times import format_time, parse_duration, parse_time
from treeship_a2a.store.chain import Chain
from treeship_a2a.store.ledger import Row, Search

_FOLLOW_POLL = 0.1
_RECENT_RECORDS = 50_000


def describe_row(chain: Chain, row: Row) -> dict[str, Any]:
    """A record as JSON. Its `record` verifies against the root key alone."""
    try:
        record = decode_record(row.record)
    except InvalidRecord as error:
        return {"id": row.id, "seq": row.seq, "kind": row.kind, "damaged": str(error)}
    keyring = chain.keyring
    credentials = keyring.credentials(record.kid) if record.kid in keyring.keys else []
    return {
        "id": record.id,
        "seq": record.seq,
        "kind": record.kind,
        "timestamp": record.timestamp,
        "session": record.session,
        "kid": record.kid,
        "payload": to_json(record.payload),
        "meta": to_json(record.meta),
        "record": to_base64url(with_credentials(row.record, credentials)),
    }


def inspect_row(chain: Chain, row: Row) -> dict[str, Any]:
    """`describe_row`, and whether the record verifies."""
    problem = None
    try:
        chain.keyring.signer_of(decode_record(row.record), position=row.seq)
    except InvalidRecord as error:
        problem = str(error)
    return {**describe_row(chain, row), "verifies": problem is None, "problem": problem}


def find_row(chain: Chain, name: str) -> Row:
    """The record with this id, or at this position."""
    name = name.strip().lower()
    if re.fullmatch("[0-9]{1,18}", name):
        searches = [Search(after_seq=int(name) - 1, before_seq=int(name) + 1)]
    elif not re.fullmatch("art_[0-9a-f]{32}", name):
        raise InvalidInput(f"{name!r:.60} is not a record's id (art_ and 32 hex digits) or number")
    elif name in chain.book.orders:
        searches = [Search(id=name, kinds=list(ORDER_KINDS))]
    else:
        # Most are recent. Past those, a disk reads forwards several times as fast as backwards.
        recent = chain.follower.tip.seq - _RECENT_RECORDS
        searches = [Search(recent, id=name, newest_first=True), Search(-1, recent + 1, id=name)]
    for search in searches:
        for row in chain.ledger.page(search, 1):
            return row
    raise InvalidInput(f"the ledger has no record {name}")


def follow(chain: Chain, search: Search) -> Iterator[Row | None]:
    """Every match from now on, and None each time that the end is reached."""
    while True:
        chain.refresh()
        tip = chain.follower.tip.seq
        yield from chain.ledger.rows(search._replace(before_seq=tip + 1))
        search = search._replace(after_seq=max(tip, search.after_seq))
        yield None
        time.sleep(_FOLLOW_POLL)


def time_bound(text: str | None) -> str | None:
    """A time, or a duration that means so long ago, as the ledger spells times."""
    if text is None:
        return None
    is_duration = re.fullmatch(r"[\d.\s]+[smhdw][\d.\ssmhdw]*", text.strip().lower())
    seconds = time.time() - parse_duration(text) if is_duration else parse_time(text)
    return format_time(max(seconds, 0))
