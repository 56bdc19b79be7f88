"""Signing records one after another onto a ledger's head."""

import os
import time
from collections.abc import Sequence
from hashlib import sha256
from itertools import takewhile
from math import inf
from time import monotonic
from typing import Any, NamedTuple

from treeship_a2a.core.ed25519 import SigningKey
from treeship_a2a.core.keys import RIGHTS
from treeship_a2a.core.receipts import VOUCHES, voucher_for
from treeship_a2a.core.records import (
    BLOCKED,
    KEY,
    ORDER_KINDS,
    SESSION,
    Record,
    decode_record,
    encode_body,
    record_id,
    sign_body,
    without_empty,
)
from treeship_a2a.core.state import START, Follower
from treeship_a2a.core.times import format_time
from treeship_a2a.ledger.base import Query, Row, searchable_columns

#: A record's payload, its meta, and its time in seconds since the epoch.
Content = tuple[dict[str, Any], dict[str, Any], float]


class _Draft(NamedTuple):
    columns: tuple[Any, ...]
    body: bytes
    digest: bytes


class Pen:
    def __init__(self, key: SigningKey, workspace: str, follower: Follower | None = None) -> None:
        self.key = key
        self.rows: list[Row] = []
        self.orders: list[Record] = []
        self.workspace = workspace
        self.seq, self.head, _ = follower.tip if follower else START
        self.prev_order = follower.prev_order if follower else None
        self.session = follower.session.session if follower and follower.session else ""
        self.query: Query | None = None

    def add(self, kind: str, payload: dict[str, Any], meta: dict[str, Any]) -> Record:
        row = self._sign(self._draft(kind, (payload, meta, time.time()), self.seq, self.head))
        record = decode_record(row.record)
        if kind in ORDER_KINDS:
            self.prev_order = record.digest
            self.orders.append(record)
        return record

    def add_refusals(self, contents: Sequence[Content], deadline: float = inf) -> list[Row]:
        """Sign at least one, and no more past the monotonic `deadline`. The last one vouches."""
        # Encoding all first takes a sixth less time than alternating with the signing.
        drafts, parent = [], self.head
        for after, content in enumerate(contents[:-1], self.seq):
            drafts.append(self._draft(BLOCKED, content, after, parent))
            parent = drafts[-1].digest
        rows = [self._sign(each) for each in takewhile(lambda _: monotonic() < deadline, drafts)]
        payload, meta, at = contents[len(rows)]
        if rows:
            meta = {**meta, VOUCHES: voucher_for([row.record for row in rows])}
        return [*rows, self._sign(self._draft(BLOCKED, (payload, meta, at), self.seq, self.head))]

    def _draft(self, kind: str, content: Content, after: int, parent: bytes | None) -> _Draft:
        payload, meta, at = content
        fields = {
            "kind": kind,
            "workspace": self.workspace,
            "seq": after + 1,
            "parent": parent,
            "prev_order": self.prev_order,
            "session": self.session,
            "timestamp": format_time(at),
            "system": "ship://" + self.workspace,
            "payload": payload,
            "meta": meta,
        }
        body = encode_body(self.key.id, fields)
        digest = sha256(body).digest()
        return _Draft(searchable_columns(record_id(digest), fields), body, digest)

    def _sign(self, draft: _Draft) -> Row:
        self.rows.append(Row._make((*draft.columns, sign_body(self.key, draft.body))))
        self.seq, self.head = self.seq + 1, draft.digest
        return self.rows[-1]

    def grant(self, public: bytes, name: str, rights: list[str], by: str | None = None) -> Record:
        payload = {"action": "grant", "public_key": public, "name": name, "rights": rights}
        return self.add(KEY, payload, without_empty({"by": by}))

    def start_session(self, name: str | None = None, session: str | None = None) -> Record:
        self.session = session or new_id("ssn")
        return self.add(SESSION, without_empty({"action": "start", "name": name}), {})


def new_id(prefix: str) -> str:
    return f"{prefix}_{os.urandom(12).hex()}"


def genesis(root: SigningKey, workspace: str) -> list[Row]:
    """A new ledger's first records: the root's own key, and the first session."""
    pen = Pen(root, workspace)
    pen.session = new_id("ssn")
    pen.grant(root.public, "root", list(RIGHTS))
    pen.start_session(session=pen.session)
    return pen.rows
