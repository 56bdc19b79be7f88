"""Following a ledger's chain of orders, and noticing what it has lost."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import NamedTuple

from treeship_a2a.core.halts import Halt
from treeship_a2a.core.records import (
    ACTIVITY,
    BLOCKED,
    HALT,
    ORDER_KINDS,
    SESSION,
    Record,
    decode_record,
    record_id,
)
from treeship_a2a.core.state import OrderBook, is_lift, is_unchained, pruned_by
from treeship_a2a.core.text import is_list_of
from treeship_a2a.errors import InvalidRecord, UntrustedSigner, WorkspaceError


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

    def is_first_of(self, entries: Sequence[Entry]) -> bool:
        return bool(entries) and (entries[0].seq, entries[0].data) == (self.seq, self.data)


START = Tip(-1, None, b"")


class Follower:
    """Follows a ledger by its orders alone, and notices when it cannot be believed."""

    def __init__(self, book: OrderBook, concerns: Callable[[Halt], bool] | None = None) -> None:
        """A process that wants one verdict names the halts that it `concerns`.

        Of halts and lifts, it then checks the signatures that its verdict rests on: the lifts of
        those halts, and the newest order, whose links fix the content of all the rest.
        """
        self.book = book
        self._concerns = concerns
        #: The tip as it was when the ledger was found to have lost it, until that is recorded.
        self.lost_tip: Tip | None = None
        self.restarts = 0
        self.rewind()

    def rewind(self) -> None:
        self.restarts += 1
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
        self._by_strangers: set[bytes] = set()

    def continues(self, entries: Sequence[Entry]) -> bool:
        """Whether rows read from the tip onwards still start with the tip, or it was pruned."""
        if entries and entries[0].seq == self.tip.seq:
            return self.tip.is_first_of(entries)
        with suppress(InvalidRecord):  # the orders' own links then show that none is missing
            orders = (decode_record(entry.data) for entry in entries if entry.kind == SESSION)
            return self.tip is not START and any(self.tip.seq in pruned_by(o) for o in orders)
        return False

    def restart(self, entries: Sequence[Entry]) -> None:
        """Follow a ledger from its first row. The book keeps all that it knew."""
        self._check_genesis(entries)
        if self.tip is not START:
            self.lost_tip = self.tip
        self.rewind()
        known = self.book.orders.values()
        self.book.loose = {order.digest: order for order in known if order.kind != SESSION}
        self.advance(entries)

    def advance(self, entries: Sequence[Entry]) -> None:
        """Take in the orders after the tip, and the ledger's last row."""
        newest = max((entry.seq for entry in entries if entry.kind in ORDER_KINDS), default=None)
        for entry in entries:
            if entry.seq > self.tip.seq:
                digest = self._take(entry, is_newest=entry.seq == newest)
                self.tip = Tip(entry.seq, digest, entry.data)

    @property
    def applied(self) -> int:
        """The position of the last order taken in."""
        return self.last_order.seq if self.last_order else -1

    def has_lost_records(self) -> bool:
        """Whether the ledger lacks what it once held. Exact only under its write lock."""
        return bool(self.lost_tip) or not all(map(is_unchained, self.book.loose.copy().values()))

    def is_incomplete(self) -> bool:
        """Whether it has lost records, or an unchained halt has yet to join it."""
        return bool(self.lost_tip or self.book.loose)

    def _check_genesis(self, entries: Sequence[Entry]) -> None:
        try:
            if not entries or entries[0].seq != 0:
                raise InvalidRecord("it is missing")
            genesis = decode_record(entries[0].data)
            self.book.keyring.signer_of(genesis)
        except InvalidRecord as error:
            doubt = (
                ". Is the root key in use its own?" if isinstance(error, UntrustedSigner) else ""
            )
            raise WorkspaceError(
                f"the ledger's first record cannot be trusted: {error}{doubt}"
            ) from None

    def _take(self, entry: Entry, *, is_newest: bool) -> bytes:
        record = None
        try:
            record = decode_record(entry.data)
            if record.kind in ORDER_KINDS:
                self._take_order(record, entry.seq, is_newest=is_newest)
            elif entry.kind in ORDER_KINDS:
                raise InvalidRecord(f"it is filed as a {entry.kind} and is not one")
            elif record.prev_order not in self.held:
                # A refusal is only worth verifying when it tells of an order that is gone.
                self.book.keyring.signer_of(record)
                self._note_gap(record)
                self.prev_order = record.prev_order
        except UntrustedSigner as error:
            self.ignored.append(f"record {entry.seq} counts for nothing: {error}")
            if record and record.kind in ORDER_KINDS:
                self._pass_over(record)
        except InvalidRecord as error:
            if entry.kind not in (BLOCKED, ACTIVITY):
                self.faults[sha256(entry.data).digest()] = f"record {entry.seq} is damaged: {error}"
        return record.digest if record else sha256(entry.data).digest()

    def _take_order(self, record: Record, seq: int, *, is_newest: bool) -> None:
        voided, recovered = len(self.book.voided), self.book.accept_recovered(record)
        self.book.accept(record, signature_checked=not is_newest and self._cannot_admit(record))
        for order in self.book.voided[voided:]:
            self.ignored.append(f"{order.id} counts for nothing: a retired key backdated it")
        if record.seq != seq:
            raise InvalidRecord(f"it was signed for position {record.seq}")
        self._note_gap(record)
        for order in (record, *recovered):
            self.held.setdefault(order.digest, seq)
            self.book.loose.pop(order.digest, None)
            self.faults.pop(order.digest, None)
        self.prev_order, self.last_order = record.digest, record
        if record.kind == SESSION and record.action == "start":
            self.session = record
        elif record.kind == SESSION and record.action == "seal":
            self._write_off(record)

    def _cannot_admit(self, order: Record) -> bool:
        """Whether this order, even if forged, could not let the one request in question pass."""
        if self._concerns is None or order.kind != HALT:
            return False
        ended = self.book.issued.get(order.lifted_halt)
        return not is_lift(order) or (ended is not None and not self._concerns(ended))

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
