"""The audit of a whole ledger or one sealed session, record by record."""

from collections.abc import Sequence
from hashlib import sha256
from typing import Any

from treeship_a2a.core.activity_audit import ActivityAudit
from treeship_a2a.core.actors import ID_SCHEMES, Actors, id_key
from treeship_a2a.core.findings import Findings
from treeship_a2a.core.halts import LEDGER, HaltSet
from treeship_a2a.core.keys import Keyring
from treeship_a2a.core.records import (
    ACTIVITY,
    BLOCKED,
    HALT,
    KEY,
    ORDER_KINDS,
    SESSION,
    Record,
    decode_record,
)
from treeship_a2a.core.state import OrderBook, is_recovery, is_unchained, tells_of_loss
from treeship_a2a.core.stretches import Case, Sighting, Single, Stretch
from treeship_a2a.core.text import parse_time
from treeship_a2a.errors import InvalidInput, InvalidRecord


def context_terms(digests: list[bytes]) -> list[dict[str, Any]]:
    """The ways in which a seal may name its package's earlier records: in full, or by a digest."""
    in_full: list[dict[str, Any]] = [{"context": digests}] if digests else [{}, {"context": []}]
    return [*in_full, {"context_digest": sha256(b"".join(digests)).digest()}]


class Fault(Exception):
    """The first thing wrong with the evidence."""

    def __init__(self, problem: str, seq: int | None = None, record: str | None = None) -> None:
        name = " ".join(
            filter(None, (None if seq is None else f"record {seq}", record and f"({record})"))
        )
        super().__init__(f"{name}: {problem}" if name else problem)
        self.seq, self.record = seq, record


class Audit:
    """Feed it every record in order, then call `finish`. Both raise Fault."""

    def __init__(self, keyring: Keyring, *, is_package: bool, pruned: Sequence[range] = ()) -> None:
        """Of the `pruned` positions, it is to be fed the orders alone."""
        self.book = OrderBook(keyring)
        self.activity = ActivityAudit(self.book)
        self._pruned = pruned
        if is_package:
            self.activity.note_break()
        self.findings = Findings()
        self.records = 0
        self.last: Record | None = None
        self.start: Record | None = None
        self.seal: Record | None = None
        self.recoveries: list[Record] = []
        self._is_package = is_package
        self._context: list[bytes] = []
        self._prev_order: bytes | None = None
        #: Where the chain holds each order; not those from before it.
        self._positions: dict[str, int] = {}
        self._alone: dict[str, HaltSet] = {}

    def take(self, item: Stretch | Single) -> None:
        if isinstance(item, Stretch):
            self._take_refusals(item)
            return
        record = None
        try:
            record = decode_record(item.data)
            self._take_record(record, signature_checked=item.signature_checked)
        except InvalidRecord as error:
            raise self.fault_at_next(str(error), record) from None

    def fault_at_next(self, problem: str, record: Record | None = None) -> Fault:
        if self.last is None and self._is_package:
            place = f"entry {self.records + 1} of the file"
            return Fault(f"{place}: {problem}", record and record.seq, record and record.id)
        return Fault(problem, self.last.seq + 1 if self.last else 0, record and record.id)

    def finish(self) -> None:
        if self.last is None:
            raise Fault("it holds no session")
        if self._is_package and self.last is not self.seal:
            problem = "the package ends here without its seal, so records may be missing"
            raise Fault(problem, self.last.seq, self.last.id)

    def _take_record(self, record: Record, *, signature_checked: bool) -> None:
        if record.credentials:
            raise InvalidRecord("it carries unsigned additions")
        recovered = self._recover(record) if is_recovery(record) else []
        # The seal vouches for what a package holds from before its session.
        is_earlier = self._is_package and self.last is None and record.kind in (HALT, KEY)
        signer = self.book.keyring.signer_of(
            record, signature_checked=signature_checked, is_vouched_for=is_earlier
        )
        if record.kind == BLOCKED:
            if record.crit:
                self.findings.note_unknown("a refusal with terms of a newer version")
            self._take_refusals(Stretch(record))
            return
        origin = "chain"
        if is_earlier:
            self._context.append(record.digest)
            origin = "earlier"
        else:
            self._link(record)
            self.last = record
        self.records += 1
        if record.kind == ACTIVITY and not record.crit:
            self.activity.take(record)
            return
        if record.kind not in ORDER_KINDS:
            self.findings.note_unknown(f"the unknown kind {record.kind}")
            return
        try:
            self.book.accept(record, signature_checked=True, is_vouched_for=is_earlier)
        except InvalidRecord as error:
            raise Fault(str(error), record.seq, record.id) from None
        self.findings.note_order(self.book, record, signer, origin)
        for order in recovered:
            self.activity.note_order(order, record.seq, is_chained=False)
            self._positions[order.id] = record.seq
            how = "joined" if is_unchained(order) else "recovered"
            self.findings.note_order(self.book, order, self.book.keyring.keys[order.kid], how)
        self.activity.note_order(record, record.seq, is_chained=origin == "chain")
        if self.book.voided:
            forged = self.book.voided[0]
            raise Fault(f"the retirement {record.id} disowns it", forged.seq, forged.id)
        if record.crit:
            self.findings.note_unknown("an order with critical terms")
        if origin == "chain":
            self._prev_order, self._positions[record.id] = record.digest, record.seq
        if record.kind == SESSION:
            self._take_session(record)

    def _link(self, record: Record) -> None:
        """Check that `record` is the very next one."""
        last, is_start = self.last, record.kind == SESSION and record.action == "start"
        problem = None
        if last and record.seq > last.seq + 1 and self._is_pruned(last, record):
            self.activity.note_break()
            last = last._replace(seq=record.seq - 1, digest=record.parent or b"")
        if last is None and self._is_package:
            problem = None if is_start else "the session's first record is missing before it"
        elif last is not None and last is self.seal and self._is_package:
            problem = "it comes after the seal"
        elif record.seq != (expected := last.seq + 1 if last else 0):
            raise Fault(
                f"it is missing: record {record.seq} ({record.id}) is in its place", expected
            )
        elif record.parent != (last.digest if last else None):
            problem = "it does not chain onto the record before it"
        elif record.prev_order != self._prev_order:
            problem = "it does not name the latest order before it"
        elif self.start and is_start != (last is self.seal):
            problem = "a session starts directly after a seal, and only there"
        elif self.start and not is_start and record.session != self.start.session:
            problem = "it names another session than the open one"
        if problem:
            raise Fault(problem, record.seq, record.id)

    def _is_pruned(self, last: Record, record: Record) -> bool:
        return any(last.seq in each and record.seq in each for each in self._pruned)

    def _take_session(self, record: Record) -> None:
        if record.action == "start":
            self.start = record
        elif record.action == "seal":
            self._check_seal(record)
            self.seal = record
        elif tells_of_loss(record):
            self.recoveries.append(record)

    def _recover(self, recovery: Record) -> list[Record]:
        """Take in what a recovery put back, and return what was new."""
        known = set(self.book.orders)
        return [order for order in self.book.accept_recovered(recovery) if order.id not in known]

    def _check_seal(self, seal: Record) -> None:
        count = seal.seq - self.start.seq if self.start else None
        if (seal.payload.get("head"), seal.payload.get("count")) != (seal.parent, count):
            raise Fault("the seal is not over this session's head and count", seal.seq, seal.id)
        listed = {name: value for name, value in seal.payload.items() if name.startswith("context")}
        if self._is_package and listed not in context_terms(self._context):
            problem = "the keys and halts before the session are not those that the seal lists"
            raise Fault(problem, seal.seq, seal.id)

    def _take_refusals(self, stretch: Stretch) -> None:
        self._link(stretch.first)
        faults = []
        for record in stretch.signers.values():
            try:
                self.book.keyring.signer_of(record, signature_checked=True)
            except InvalidRecord as error:
                faults.append(Fault(str(error), record.seq, record.id))
        for fields, (first, latest, refusals) in stretch.cases.items():
            case = Case._make(fields)
            try:
                self._check_citation(case, first, latest)
            except (InvalidRecord, InvalidInput) as error:
                faults.append(Fault(str(error), *first[1:]))
                break
            self.findings.note_case(case, refusals, first[0])
        if faults:
            raise min(faults, key=lambda fault: fault.seq or 0)
        self.findings.note_stretch(stretch)
        self.records += stretch.last.seq - stretch.first.seq + 1
        self.last = stretch.last

    def _check_citation(self, case: Case, first: Sighting, latest: Sighting) -> None:
        """Check that the cited halt covered the actor, as far as its gate knew."""
        _, seq, _ = first
        applied = seq - 1 if case.applied is None else case.applied
        if not (
            isinstance(case.halt, str) and isinstance(case.actor, str) and type(applied) is int
        ):
            raise InvalidRecord("it is not a well-formed refusal")
        if case.source not in (LEDGER, None):
            return
        halt, lift = self.book.issued.get(case.halt), self.book.lifts.get(case.halt)
        if halt is None:
            raise InvalidRecord(f"it cites {case.halt:.80}, which is no halt before it")
        # No lower bound: a gate can learn of a halt from its marker, and citing it shows that.
        if applied >= seq:
            raise InvalidRecord("it claims an order that came after it")
        # A gate that cannot count approvals rightly goes on refusing.
        if lift and halt.approvals == 1 and self._positions.get(lift.id, lift.seq) <= applied:
            raise InvalidRecord(f"its gate had applied {lift.id}, the lift of the halt it cites")
        if halt.id not in self._alone:
            self._alone[halt.id] = HaltSet([halt._replace(caller=None)])
        if not self._alone[halt.id].match(_actors_of(case), case.work or "task", 0):
            raise InvalidRecord(f"it cites {halt.id}, which did not cover {case.actor:.200}")
        if halt.expires_at is not None and halt.has_expired(parse_time(latest[0])):
            raise Fault(f"it cites {halt.id}, which had expired", *latest[1:])


def _actors_of(case: Case) -> Actors:
    caller, service = ((str(name),) if name else () for name in (case.caller, case.service))
    if case.actor.startswith(ID_SCHEMES):
        return Actors(caller, (id_key(case.actor),), service)
    if case.trust == "authenticated":
        return Actors((case.actor,), (), service)
    return Actors(caller, (case.actor,), service)
