"""Following a ledger by its orders alone, and noticing when it cannot be believed."""

from collections.abc import Sequence
from hashlib import sha256
from typing import NamedTuple

from treeship_a2a.core.errors import InvalidRecord, UntrustedSigner, WorkspaceError
from treeship_a2a.core.orders import OrderBook
from treeship_a2a.core.records import (
    BLOCKED,
    ORDER_KINDS,
    SESSION,
    Record,
    decode_record,
    is_list_of,
    record_id,
)


class Entry(NamedTuple):
    """A ledger row. Only `data` is signed; the rest says where to look."""

    seq: int
    kind: str
    data: bytes


class Tip(NamedTuple):
    """The last row read, which the next record chains onto."""

    seq: int
    digest: bytes | None
    data: bytes


START = Tip(-1, None, b"")


class Follower:
    def __init__(self, book: OrderBook) -> None:
        self.book = book
        #: The tip as it was when the ledger was found to have lost it, until that is recorded.
        self.lost_tip: Tip | None = None
        self.rewind()

    def rewind(self) -> None:
        self.tip = START
        self.prev_order: bytes | None = None
        self.last_order: Record | None = None
        self.session: Record | None = None
        #: Where the ledger holds each order, by digest.
        self.held: dict[bytes, int] = {}
        #: Orders that are missing or damaged, by digest. While there is one, no check can run.
        self.faults: dict[bytes, str] = {}
        #: Rows that count for nothing, because no key with the right signed them.
        self.ignored: list[str] = []
        #: How many rows, from the first on, were all verified orders.
        self.sound_rows = 0
        self._rows = 0
        self._by_strangers: set[bytes] = set()

    def continues(self, entries: Sequence[Entry]) -> bool:
        """Whether rows read from the tip onwards still start with the tip."""
        if self.tip is START:
            return False
        return bool(entries) and (entries[0].seq, entries[0].data) == (self.tip.seq, self.tip.data)

    def restart(self, entries: Sequence[Entry], already_verified: int = 0) -> None:
        """Follow a ledger from its first row. The book keeps all that it knew."""
        self._check_genesis(entries, signature_checked=already_verified > 0)
        if self.tip is not START:
            self.lost_tip = self.tip
        self.rewind()
        known = self.book.orders.values()
        self.book.loose = {order.digest: order for order in known if order.kind != SESSION}
        self.advance(entries, already_verified)

    def advance(self, entries: Sequence[Entry], already_verified: int = 0) -> None:
        """Take in the orders after the tip, and the ledger's last row.

        The first `already_verified` are known to be well signed and to have no gap.
        """
        for index, entry in enumerate(entries):
            if entry.seq > self.tip.seq:
                digest = self._take(entry, signature_checked=index < already_verified)
                self.tip = Tip(entry.seq, digest, entry.data)
                self._rows += 1

    def has_lost_records(self) -> bool:
        """Whether the ledger lacks what it once held. Exact only under its write lock."""
        return self.lost_tip is not None or bool(self.book.loose)

    def _check_genesis(self, entries: Sequence[Entry], *, signature_checked: bool) -> None:
        try:
            if not entries or entries[0].seq != 0:
                raise InvalidRecord("it is missing")
            genesis = decode_record(entries[0].data)
            self.book.keyring.signer_of(genesis, signature_checked=signature_checked)
        except InvalidRecord as error:
            doubt = ". Is the root key in use its own?" * isinstance(error, UntrustedSigner)
            raise WorkspaceError(
                f"the ledger's first record cannot be trusted: {error}{doubt}"
            ) from None

    def _take(self, entry: Entry, *, signature_checked: bool) -> bytes:
        record = None
        try:
            record = decode_record(entry.data)
            if record.kind in ORDER_KINDS:
                self._take_order(record, entry.seq, signature_checked=signature_checked)
            elif entry.kind in ORDER_KINDS:
                raise InvalidRecord(f"it is filed as a {entry.kind} and is not one")
            elif record.prev_order not in self.held and not signature_checked:
                # A refusal is only worth verifying when it tells of an order that is gone.
                self.book.keyring.signer_of(record)
                self._note_gap(record)
                self.prev_order = record.prev_order
        except UntrustedSigner as error:
            self.ignored.append(f"record {entry.seq} counts for nothing: {error}")
            if record and record.kind in ORDER_KINDS:
                self._pass_over(record)
        except InvalidRecord as error:
            if entry.kind != BLOCKED:
                self.faults[sha256(entry.data).digest()] = f"record {entry.seq} is damaged: {error}"
        return record.digest if record else sha256(entry.data).digest()

    def _take_order(self, record: Record, seq: int, *, signature_checked: bool) -> None:
        halts = self.book.halts
        with halts.lock:
            voided, recovered = len(self.book.voided), self.book.accept_recovered(record)
            self.book.accept(record, signature_checked=signature_checked)
            for order in self.book.voided[voided:]:
                self.ignored.append(f"{order.id} counts for nothing: a retired key backdated it")
            if record.seq != seq:
                raise InvalidRecord(f"it was signed for position {record.seq}")
            if not signature_checked:
                self._note_gap(record)
            for order in (record, *recovered):
                self.held.setdefault(order.digest, seq)
                self.book.loose.pop(order.digest, None)
                self.faults.pop(order.digest, None)
            self.prev_order, self.last_order, halts.applied = record.digest, record, seq
        if self.sound_rows == self._rows:
            self.sound_rows += 1
        if record.kind == SESSION and record.action == "start":
            self.session = record
        elif record.kind == SESSION and record.action == "seal":
            self._write_off(record)

    def _pass_over(self, order: Record) -> None:
        # A signer is also unknown when its grant was deleted, and then the links show a gap.
        if order.prev_order not in self._by_strangers:
            self._note_gap(order)
        if order.kid in self.book.keyring.keys:
            self.held.setdefault(order.digest, order.seq)
        else:
            self._by_strangers.add(order.digest)

    def _note_gap(self, record: Record) -> None:
        wanted = record.prev_order
        if wanted is not None and wanted not in self.held:
            self.faults[wanted] = (
                f"order {record_id(wanted)}, before record {record.seq}, is missing"
            )

    def _write_off(self, seal: Record) -> None:
        """An operator's seal may accept a loss, which is the only way past one but a backup."""
        if is_list_of(seal.payload.get("written_off"), bytes):
            for digest in seal.payload["written_off"]:
                self.faults.pop(digest, None)
