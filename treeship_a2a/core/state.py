"""What a ledger's orders add up to. An untrusted record is verified, and only then counts."""

from contextlib import suppress

from treeship_a2a.core.approvals import approvals_among, final_lift
from treeship_a2a.core.halts import KNOWN_META, Halt, halt_from_record
from treeship_a2a.core.keys import Keyring, outlives_its_key
from treeship_a2a.core.records import (
    HALT,
    KEY,
    SESSION,
    Record,
    decode_record,
)
from treeship_a2a.core.text import is_list_of
from treeship_a2a.errors import InvalidRecord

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
        #: Every lift that names each halt, as one may take several.
        self.lifts_given: dict[str, list[Record]] = {}
        #: Orders once taken in that a retirement then showed to be backdated.
        self.voided: list[Record] = []

    def unlifted(self) -> list[Halt]:
        return [halt for halt in self.issued.values() if halt.id not in self.lifts]

    def approvals_of(self, halt_id: str) -> list[Record]:
        return approvals_among(
            self.keyring, self.orders[halt_id], self.lifts_given.get(halt_id, [])
        )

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
            if order in (given := self.lifts_given.get(order.lifted_halt, [])):
                given.remove(order)
                self._settle(order.lifted_halt)

    def _halt(self, record: Record) -> None:
        self.orders[record.id], self.issued[record.id] = record, halt_from_record(record)
        self._settle(record.id)

    def _lift(self, record: Record) -> None:
        if not record.has_unknown_crit(KNOWN_META):
            self.lifts_given.setdefault(record.lifted_halt, []).append(record)
            self._settle(record.lifted_halt)

    def _settle(self, halt_id: str) -> None:
        halt, given = self.issued.get(halt_id), self.lifts_given.get(halt_id, [])
        lift = next(iter(given), None)
        if halt and halt.approvals > 1:
            lift = final_lift(self.keyring, self.orders[halt_id], halt.approvals, given)
        if lift and not (halt and halt.warning):
            self.lifts[halt_id] = lift
        else:
            self.lifts.pop(halt_id, None)


def is_lift(record: Record) -> bool:
    return record.kind == HALT and record.action == "lift"


def is_recovery(record: Record) -> bool:
    return record.kind == SESSION and record.action == "recover"


def pruned_by(record: Record) -> range:
    """The positions whose refusals and activity this record says were archived and dropped."""
    first, last = record.payload.get("first"), record.payload.get("last")
    is_prune = record.kind == SESSION and record.action == "prune"
    return range(first, last + 1) if is_prune and type(first) is type(last) is int else range(0)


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
