"""Signing records one after another onto a ledger's head."""

import os
import time
from collections.abc import Iterable, Iterator
from hashlib import sha256
from math import inf
from typing import Any

from treeship_a2a.core.ed25519 import SigningKey
from treeship_a2a.core.follower import START, Follower
from treeship_a2a.core.keyring import RIGHTS
from treeship_a2a.core.records import (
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
from treeship_a2a.core.times import format_time
from treeship_a2a.store.ledger import Query, Row, searchable_columns

#: A record's payload, its meta, and its time in seconds since the epoch.
Content = tuple[dict[str, Any], dict[str, Any], float]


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
        (row,) = self.add_many(kind, [(payload, meta, time.time())])
        record = decode_record(row.record)
        if kind in ORDER_KINDS:
            self.prev_order = record.digest
            self.orders.append(record)
        return record

    def add_many(self, kind: str, contents: Iterable[Content], deadline: float = inf) -> list[Row]:
        """Sign at least one, and none past the monotonic `deadline`. Only `add` links orders."""
        rows = []
        # Encoding all first takes a sixth less time than alternating with the signing.
        for columns, body, digest in list(self._drafts(kind, contents)):
            rows.append(Row._make((*columns, sign_body(self.key, body))))
            self.seq, self.head = self.seq + 1, digest
            if time.monotonic() > deadline:
                break
        self.rows += rows
        return rows

    def _drafts(
        self, kind: str, contents: Iterable[Content]
    ) -> Iterator[tuple[tuple[Any, ...], bytes, bytes]]:
        parent = self.head
        for seq, (payload, meta, at) in enumerate(contents, self.seq + 1):
            fields = {
                "kind": kind,
                "workspace": self.workspace,
                "seq": seq,
                "parent": parent,
                "prev_order": self.prev_order,
                "session": self.session,
                "timestamp": format_time(at),
                "system": "ship://" + self.workspace,
                "payload": payload,
                "meta": meta,
            }
            body = encode_body(self.key.id, fields)
            parent = sha256(body).digest()
            yield searchable_columns(record_id(parent), fields), body, parent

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
