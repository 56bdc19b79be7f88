"""The order book: takes untrusted records, verifies them, and only then changes the halts."""

from contextlib import suppress

from treeship_a2a.core.errors import InvalidRecord
from treeship_a2a.core.halts import KNOWN_META, Halt, HaltSet, halt_from_record
from treeship_a2a.core.keyring import Keyring
from treeship_a2a.core.records import HALT, KEY, SESSION, Record, decode_record, is_list_of


class OrderBook:
    """Every authentic order ever shown to it, in any order and from anywhere. It forgets none."""

    def __init__(self, keyring: Keyring, halts: HaltSet) -> None:
        self.keyring = keyring
        self.halts = halts
        self.orders: dict[str, Record] = {}
        #: The halts, lifts and keys that no ledger row has been seen to hold, by digest.
        self.loose: dict[bytes, Record] = {}
        self.issued: dict[str, Halt] = {}
        #: The lift that ended each halt, by the halt's id.
        self.lifts: dict[str, Record] = {}
        #: Orders once taken in that a retirement then showed to be backdated.
        self.voided: list[Record] = []

    def accept(self, record: Record, *, signature_checked: bool = False) -> None:
        """Take in an order, or raise InvalidRecord and change nothing."""
        signer = self.keyring.signer_of(record, signature_checked=signature_checked)
        if record.id in self.orders:
            return
        if record.kind == KEY:
            self.keyring.apply(record, signer)
        elif record.kind == HALT and record.action == "lift":
            self._lift(record)
        elif record.kind == HALT:
            self._halt(record)
        if record.kind != SESSION:
            self.loose[record.digest] = record
        self.orders[record.id] = record
        if record.kind == KEY and record.action == "retire":
            self._void_backdated(str(record.payload.get("key_id")))

    def accept_credentials(self, record: Record) -> None:
        """Take in the key records that a marker or receipt carries with it."""
        for data in record.credentials:
            grant = decode_record(data)
            if grant.kind != KEY:
                raise InvalidRecord("it carries something other than key records")
            self.accept(grant)

    def accept_recovered(self, record: Record) -> list[Record]:
        """Take in the orders that a `recover` record put back, and return them.

        Call it before `accept`: they may include the grant of its own signer.
        """
        listed = record.payload.get("orders") if is_recovery(record) else None
        accepted = []
        for data in record.payload["orders"] if is_list_of(listed, bytes) else ():
            # Any key may sign a recovery, so each order has to prove itself.
            with suppress(InvalidRecord):
                order = decode_record(data)
                if order.kind in (HALT, KEY):
                    self.accept(order)
                    accepted.append(order)
        return accepted

    def _void_backdated(self, key_id: str) -> None:
        """Undo what a retired key slipped in before its retirement, which does not list it."""
        key = self.keyring.keys.get(key_id)
        if key is None or key.retirement is None:
            return
        signed = (order for order in self.orders.values() if order.kid == key_id)
        for order in [order for order in signed if order.digest not in key.valid_orders]:
            self.voided.append(self.orders.pop(order.id))
            self.loose.pop(order.digest, None)
            if halt := self.issued.pop(order.id, None):
                self.halts.remove(halt)
            for granted in list(self.keyring.keys.values()):
                if granted.grant is order:
                    disowned = granted._replace(retirement=key.retirement, valid_orders=frozenset())
                    self.keyring.keys[granted.id] = disowned
                    self._void_backdated(granted.id)
            if self.lifts.get(halt_id := str(order.payload.get("halt"))) is order:
                del self.lifts[halt_id]
                self._rearm_unless_lifted(halt_id)

    def _rearm_unless_lifted(self, halt_id: str) -> None:
        for order in self.orders.values():
            if order.kind == HALT and (order.action, order.payload.get("halt")) == (
                "lift",
                halt_id,
            ):
                self._lift(order)
        if halt_id in self.issued and halt_id not in self.lifts:
            self.halts.add(self.issued[halt_id])

    def _halt(self, record: Record) -> None:
        halt = self.issued[record.id] = halt_from_record(record)
        if halt.warning:
            self.lifts.pop(halt.id, None)
        if halt.id not in self.lifts:
            self.halts.add(halt)

    def _lift(self, record: Record) -> None:
        halt_id = str(record.payload.get("halt"))
        halt = self.issued.get(halt_id)
        if record.has_unknown_crit(KNOWN_META) or (halt and halt.warning):
            return
        self.lifts.setdefault(halt_id, record)
        if halt:
            self.halts.remove(halt)


def is_recovery(record: Record) -> bool:
    return record.kind == SESSION and record.action == "recover"
