"""Appending to the chain: read the head, sign and insert, all under the ledger's write lock."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from hashlib import sha256
from itertools import takewhile
from math import inf
from time import monotonic
from typing import Any, NamedTuple

from treeship_a2a.core.ed25519 import SigningKey
from treeship_a2a.core.follower import START, Entry, Follower
from treeship_a2a.core.halts import Halt
from treeship_a2a.core.keys import RIGHTS, Key
from treeship_a2a.core.receipts import VOUCHES, Refusal, voucher_for
from treeship_a2a.core.records import (
    ACTIVITY,
    BLOCKED,
    HALT,
    KEY,
    MAX_RECORD_BYTES,
    ORDER_KINDS,
    SEQ_LIMIT,
    SESSION,
    Record,
    decode_record,
    encode_body,
    read_records,
    record_id,
    sign_body,
    with_credentials,
)
from treeship_a2a.core.state import UNCHAINED
from treeship_a2a.core.text import format_time, to_base64url, without_empty
from treeship_a2a.errors import Halted, InvalidRecord, NoRight, OutcomeUnknown, WorkspaceError
from treeship_a2a.ledger.base import WRITE_PATIENCE, Query, Row, searchable_columns
from treeship_a2a.ledger.reader import REUSE_WINDOW, Reader
from treeship_a2a.ledger.workspace import KeyFile, enrolment_file, successor_file

#: Seconds of signing after which a batch commits, so that an order never waits long for the lock.
_LOCK_HOLD = 0.05
_UPTAKE_PATIENCE, _ACTIVITY_PATIENCE = 3.0, 0.5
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
        if kind == HALT:  # or a caller could test guesses at the reason against the order's id
            meta = {**meta, "nonce": os.urandom(12).hex()}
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
        if "approvals" in meta:  # a reader that ignored it would end the halt at its first lift
            fields["crit"] = ["approvals"]
        body = encode_body(self.key.id, fields)
        digest = sha256(body).digest()
        return _Draft(searchable_columns(record_id(digest), fields), body, digest)

    def _sign(self, draft: _Draft) -> Row:
        self.rows.append(Row._make((*draft.columns, sign_body(self.key, draft.body))))
        self.seq, self.head = self.seq + 1, draft.digest
        return self.rows[-1]

    def grant(
        self, public: bytes, name: str, rights: list[str], by: str | None = None, **more: str
    ) -> Record:
        payload = {"action": "grant", "public_key": public, "name": name, "rights": rights, **more}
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


class Writer:
    def __init__(self, reader: Reader, passphrase: str | None = None) -> None:
        self.reader = reader
        self._passphrase = passphrase
        self._key: SigningKey | None = None

    @cached_property
    def key_file(self) -> KeyFile:
        return KeyFile(self.reader.location, self._passphrase)

    def own_key(self) -> tuple[SigningKey, Key | None]:
        """The private key in use, and what the ledger says of it. Follows a rotation."""
        keys = self.reader.keyring.keys
        if self._key is None or not _is_active(keys.get(self._key.id)):
            self._key = self.key_file.load()
            if self._key.id not in keys and self.reader.follower.tip is not START:
                self._recall_enrolment()
            successor = successor_file(self.reader.location)
            if not _is_active(keys.get(self._key.id)) and successor.exists():
                self._key = self.key_file.load(successor)
        return self._key, keys.get(self._key.id)

    def _recall_enrolment(self) -> None:
        """Show the book what a rollback may have lost. The next write puts it back."""
        reader = self.reader
        with suppress(OSError, InvalidRecord), enrolment_file(reader.location).open("rb") as file:
            for record in map(decode_record, read_records(file)):
                with reader.lock, suppress(InvalidRecord):
                    if record.kind == KEY:
                        reader.book.accept(record)

    def workspace_can_lift(self, enrolled: Key | None) -> bool:
        """Whether the key in use can lift, or an unlocked one left in the workspace can."""
        location = self.reader.location
        held = [enrolled]
        if location.key_text or location.key_file != location.path / "key.pem":
            with suppress(WorkspaceError):
                left = self.key_file.load(location.path / "key.pem")
                held.append(self.reader.keyring.keys.get(left.id))
        return any(key and _is_active(key) and "lift" in key.rights for key in held)

    def signing_key(self, right: str | None) -> SigningKey:
        key, enrolled = self.own_key()
        if enrolled is None:
            raise NoRight(f"the key {key.id} is not enrolled: see `treeship-a2a keys add`")
        if enrolled.retirement:
            raise NoRight(f"the key {key.id} was retired by {enrolled.retirement.id}")
        if right and right not in enrolled.rights:
            raise NoRight(
                f"the key {key.id} ({enrolled.name}) has no right to {right}: "
                "sign with one that has (--key-file)"
            )
        return key

    @contextmanager
    def appending(self, right: str | None, patience: float = WRITE_PATIENCE) -> Iterator[Pen]:
        """Yield a pen at the ledger's head. What it signs is synced when the block ends."""
        reader, is_order = self.reader, right not in ("refuse", None)
        if reader.follower.tip is START:  # the long first reading must not hold up other writers
            reader.read_ledger()
        if is_order:
            reader.read_posted_halts()
        with reader.ledger.transaction(announce=is_order, patience=patience) as query:
            reader.read_ledger(query)
            with reader.lock:
                reader.markers.refresh()
                tip, lost_tip = reader.follower.tip, reader.follower.lost_tip
                pen = Pen(self.signing_key(right), str(reader.keyring.workspace), reader.follower)
                pen.query = query
                recovered = self._recover(pen)
            yield pen
            reader.ledger.insert(query, pen.rows)
        self._follow_own_rows(pen, tip, lost_tip)
        for halt_id in reader.posted.intersection(recovered):
            with suppress(WorkspaceError):
                reader.ledger.remove_gate(halt_id)
        if right != "refuse" and not reader.ledger.remote:
            with suppress(OSError):  # gates of version 0.1.0 read the ledger when this changes
                os.utime(reader.location.markers)
            time.sleep(REUSE_WINDOW)

    def post_unchained(self, payload: dict[str, Any], meta: dict[str, Any], why: str) -> Record:
        """Sign a halt under no lock, and put it where gates look. The next writer chains it."""
        reader, keyring = self.reader, self.reader.keyring
        key, enrolled = self.own_key()
        # If the ledger cannot even be read, only the gates know whether this key is enrolled.
        is_blind = enrolled is None and reader.follower.tip is START and bool(keyring.workspace)
        with reader.lock:
            signer = key if is_blind else self.signing_key("halt")
            pen = Pen(signer, str(keyring.workspace), reader.follower)
        pen.seq = min(pen.seq, SEQ_LIMIT - 2)
        record = pen.add(HALT, payload, {**meta, UNCHAINED: why})
        reader.ledger.post_halt(record.id, record.encode(keyring.credentials(key.id)))
        if is_blind:
            self._await_uptake(record, why)
        with reader.lock:
            if is_blind:
                keyring.keys[key.id] = Key(key.id, key.public, "", frozenset({"halt"}))
            reader.book.accept(record)
            if is_blind:
                del keyring.keys[key.id]
        return record

    def _await_uptake(self, halt: Record, why: str) -> None:
        deadline = monotonic() + _UPTAKE_PATIENCE
        while all(
            halt.id.encode() not in row.report
            for row in self.reader.ledger.gate_reports(60, "gate")
        ):
            if monotonic() > deadline:
                raise OutcomeUnknown(f"it is not known whether any gate took this halt, as {why}")
            time.sleep(0.05)

    def post_lost_halts(self) -> None:
        """Keep known the halts that the chain has lost, where no key is left to put them back."""
        reader = self.reader
        with reader.lock:
            standing = [reader.book.orders[halt.id] for halt in reader.book.unlifted()]
        for order in standing:
            if order.digest in reader.book.loose and order.id not in reader.posted:
                reader.ledger.post_halt(
                    order.id, order.encode(reader.keyring.credentials(order.kid))
                )
                reader.posted.add(order.id)
                if not reader.ledger.remote:
                    with suppress(OSError):
                        reader.markers.write(order.id)

    def sign_activity(self, payloads: Sequence[dict[str, Any]]) -> None:
        with self.appending("refuse", _ACTIVITY_PATIENCE) as pen:
            for payload in payloads:
                pen.add(ACTIVITY, payload, {})

    def sign_refusals(self, refusals: Sequence[Refusal]) -> list[Halted]:
        """Record the first refusals, and as many more as time allows, in one commit."""
        contents = [(each.payload(), each.meta(), each.verdict.decided_at) for each in refusals]
        with self.appending("refuse") as pen:
            for refusal, (_, meta, _) in zip(refusals, contents, strict=True):
                # After a rollback that position may be gone, or lie past the halt's lift.
                meta["applied"] = min(meta["applied"], self._stood_until(refusal.verdict.halt, pen))
            rows = pen.add_refusals(contents, time.monotonic() + _LOCK_HOLD)
        credentials = self.reader.keyring.credentials(pen.key.id)
        return [
            Halted(row.halt, row.id, to_base64url(with_credentials(row.record, credentials)))
            for row in rows
        ]

    def _stood_until(self, halt: Halt, pen: Pen) -> int:
        """The last position in the chain, as the pen leaves it, that is not past the lift."""
        lift = self.reader.book.lifts.get(halt.id)
        if lift is None:
            return pen.seq
        # A lift that the ledger does not hold yet is among those that this pen has put back.
        return self.reader.follower.held.get(lift.digest, pen.seq - len(pen.rows) + 1) - 1

    def _follow_own_rows(self, pen: Pen, tip: object, lost_tip: object) -> None:
        follower = self.reader.follower
        rows = [row for row in pen.rows[:-1] if row.kind in ORDER_KINDS] + pen.rows[-1:]
        with self.reader.lock:
            if follower.lost_tip is lost_tip:
                follower.lost_tip = None
            # Otherwise another thread has read the ledger since the commit, and has them.
            if follower.tip == tip:
                follower.advance([Entry(row.seq, row.kind, row.record) for row in rows])

    def _recover(self, pen: Pen) -> list[str]:
        """Put the orders that the chain lacks into it, and say so if it was rolled back."""
        follower = self.reader.follower
        if not follower.is_incomplete():
            return []
        lost = follower.lost_tip
        seen = {"seq": lost.seq, "id": record_id(lost.digest)} if lost and lost.digest else None
        batches: list[list[bytes]] = [[]]
        size = 0
        keys_first = sorted(follower.book.loose.values(), key=lambda order: order.kind != KEY)
        for data in (order.encode() for order in keys_first):
            if size + len(data) > MAX_RECORD_BYTES // 2 and batches[-1]:
                batches.append([])
                size = 0
            batches[-1].append(data)
            size += len(data)
        for orders in batches:
            pen.add(
                SESSION, without_empty({"action": "recover", "orders": orders, "lost": seen}), {}
            )
        return [order.id for order in keys_first]


def _is_active(key: Key | None) -> bool:
    return key is not None and key.retirement is None
