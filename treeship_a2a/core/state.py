"""What a ledger's orders add up to. An untrusted record is verified, and only then counts."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import NamedTuple

from treeship_a2a.core.halts import KNOWN_META, Halt, halt_from_record
from treeship_a2a.core.keys import Keyring, outlives_its_key
from treeship_a2a.core.records import (
    BLOCKED,
    HALT,
    KEY,
    ORDER_KINDS,
    SESSION,
    Record,
    decode_record,
    record_id,
)
from treeship_a2a.core.text import is_list_of
from treeship_a2a.errors import InvalidRecord, UntrustedSigner, WorkspaceError

#: The `meta` key under which a halt says why it was given outside the chain.
UNCHAINED = "unchained"


class OrderBook:
    """Every authentic order ever shown to it, in any order and from anywhere. It forgets none."""

    def __init__(self, keyring: Keyring) -> None:
        self.keyring = keyring
        #: Grows with each order taken in.
        self.version = 0
        self.orders: dict[str, Record] = {}
        #: The halts, lifts and keys that no ledger row has been seen to hold, by digest.
        self.loose: dict[bytes, Record] = {}
        self.issued: dict[str, Halt] = {}
        #: The lift that ended each halt, by the halt's id.
        self.lifts: dict[str, Record] = {}
        #: Orders once taken in that a retirement then showed to be backdated.
        self.voided: list[Record] = []

    def unlifted(self) -> list[Halt]:
        return [halt for halt in self.issued.values() if halt.id not in self.lifts]

    def accept(
        self, record: Record, *, signature_checked: bool = False, is_vouched_for: bool = False
    ) -> None:
        """Take in an order, or raise InvalidRecord and change nothing."""
        signer = self.keyring.signer_of(
            record, signature_checked=signature_checked, is_vouched_for=is_vouched_for
        )
        if record.id in self.orders:
            return
        if record.kind == KEY:
            self.keyring.apply(record, signer)
        elif is_lift(record):
            self._lift(record)
        elif record.kind == HALT:
            self._halt(record)
        if record.kind != SESSION:
            self.loose[record.digest] = record
        self.orders[record.id] = record
        self.version += 1
        if record.kind == KEY and record.action == "retire":
            self._void_backdated(str(record.payload.get("key_id")))

    def accept_credentials(self, record: Record) -> None:
        """Take in the key records that a marker or receipt carries with it."""
        for data in record.credentials:
            grant = decode_record(data)
            if grant.kind != KEY:
                raise InvalidRecord("it carries something other than key records")
            self.accept(grant)

    def accept_halt(self, record: Record) -> str:
        """Take in a halt that came by itself with its credentials, and return its id."""
        if record.kind != HALT or is_lift(record):
            raise InvalidRecord("its record is not a halt")
        known = self.orders.get(record.id)
        if known is None or known.signature != record.signature:
            self.accept_credentials(record)
            self.accept(record)
        return record.id

    def accept_recovered(self, record: Record) -> list[Record]:
        """Take in the orders that a `recover` record put back, and return them.

        Call it before `accept`: they may include the grant of its own signer.
        """
        accepted: dict[str, Record] = {}
        orders = orders_in(record)
        for is_vouched_for in (False, True) if orders else ():
            # Any key may sign a recovery, so each order has to prove itself.
            for order in [order for order in orders if order.id not in accepted]:
                with suppress(InvalidRecord):
                    if is_vouched_for:
                        self.keyring.signer_of(record)
                    self.accept(order, is_vouched_for=is_vouched_for)
                    accepted[order.id] = order
        return [*accepted.values()]

    def _void_backdated(self, key_id: str) -> None:
        """Undo what a retired key slipped in before its retirement, which does not list it.

        Its halts stand: a failover may have kept an honest one from whoever retired the key.
        """
        key = self.keyring.keys.get(key_id)
        if key is None or key.retirement is None:
            return
        signed = (order for order in self.orders.values() if order.kid == key_id)
        for order in [order for order in signed if order.digest not in key.valid_orders]:
            if not outlives_its_key(order):
                self.voided.append(self.orders.pop(order.id))
                self.loose.pop(order.digest, None)
            for granted in list(self.keyring.keys.values()):
                if granted.grant is order:
                    disowned = granted._replace(retirement=key.retirement, valid_orders=frozenset())
                    self.keyring.keys[granted.id] = disowned
                    self._void_backdated(granted.id)
            if self.lifts.get(halt_id := str(order.payload.get("halt"))) is order:
                del self.lifts[halt_id]
                self._honour_other_lifts(halt_id)

    def _honour_other_lifts(self, halt_id: str) -> None:
        for order in self.orders.values():
            if is_lift(order) and order.payload.get("halt") == halt_id:
                self._lift(order)

    def _halt(self, record: Record) -> None:
        halt = self.issued[record.id] = halt_from_record(record)
        if halt.warning:
            self.lifts.pop(halt.id, None)

    def _lift(self, record: Record) -> None:
        halt_id = str(record.payload.get("halt"))
        halt = self.issued.get(halt_id)
        if not record.has_unknown_crit(KNOWN_META) and not (halt and halt.warning):
            self.lifts.setdefault(halt_id, record)


def is_lift(record: Record) -> bool:
    return record.kind == HALT and record.action == "lift"


def is_recovery(record: Record) -> bool:
    return record.kind == SESSION and record.action == "recover"


def is_unchained(order: Record) -> bool:
    """Whether it is a halt that was given while the chain could not be written."""
    return order.kind == HALT and not is_lift(order) and UNCHAINED in order.meta


def orders_in(record: Record) -> list[Record]:
    """The halts, lifts and key records that a recovery holds, not yet verified."""
    listed, orders = record.payload.get("orders") if is_recovery(record) else None, []
    for data in record.payload["orders"] if is_list_of(listed, bytes) else ():
        with suppress(InvalidRecord):
            orders.append(decode_record(data))
    return [order for order in orders if order.kind in (HALT, KEY)]


def tells_of_loss(record: Record) -> bool:
    """Whether it is a recovery that does more than bring unchained halts into the chain."""
    orders = orders_in(record)
    is_join = orders and "lost" not in record.payload and all(map(is_unchained, orders))
    return is_recovery(record) and not is_join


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
        self._by_strangers: set[bytes] = set()

    def continues(self, entries: Sequence[Entry]) -> bool:
        """Whether rows read from the tip onwards still start with the tip."""
        return bool(entries) and (entries[0].seq, entries[0].data) == (self.tip.seq, self.tip.data)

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
            doubt = ". Is the root key in use its own?" * isinstance(error, UntrustedSigner)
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
            if entry.kind != BLOCKED:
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
        ended = self.book.issued.get(str(order.payload.get("halt")))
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
