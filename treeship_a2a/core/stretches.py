"""The part of an audit that can run on any core: checking a batch of refusals against itself."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from treeship_a2a.core.ed25519 import key_id
from treeship_a2a.core.receipts import VOUCHES, voucher_for
from treeship_a2a.core.records import BLOCKED, KEY, Record, decode_record
from treeship_a2a.errors import InvalidRecord


class Case(NamedTuple):
    """All that decides whether a refusal was rightly made, but for its time."""

    halt: Any
    actor: Any
    source: Any
    stage: Any
    trust: Any
    work: Any
    applied: Any
    caller: Any
    service: Any
    executor: Any
    unsigned: Any
    contained: Any
    claimant: Any


#: A record's timestamp, position and id. Plain, as a worker sends back one or two for each case.
Sighting = tuple[str, int, str]
#: A case's first record, the one with the latest time, and how many refusals they all stand for.
Tally = tuple[Sighting, Sighting, int]


class Stretch:
    """Refusals with good signatures, each chained onto the one before."""

    def __init__(self, first: Record) -> None:
        self.first = self.last = first
        self.cases: dict[tuple[Any, ...], Tally] = {}
        #: Refusals in each second, by the timestamp's text up to the second.
        self.seconds: dict[str, int] = {}
        self.summarised = 0
        #: How many were not checked by their own signature, but by a later one that vouches.
        self.vouched = 0
        #: The first record by each key.
        self.signers: dict[str, Record] = {}
        self.add(first)

    def is_continued_by(self, record: Record) -> bool:
        last = self.last
        return (
            record.parent == last.digest
            and record.seq == last.seq + 1
            and record.prev_order == last.prev_order
            and record.session == last.session
            and record.workspace == last.workspace
        )

    def add(self, record: Record) -> None:
        """Raises InvalidRecord, and changes nothing, for a refusal that is not well formed."""
        payload, get = record.payload, record.meta.get
        case = (payload.get("evidence_digest"), payload.get("actor"), *map(get, Case._fields[2:]))
        count = get("count", 1)
        try:
            tally = self.cases.get(case)
        except TypeError:
            count = None
        if type(count) is not int or count < 1:
            raise InvalidRecord("it is not a well-formed refusal")
        seen = record.timestamp, record.seq, record.id
        first, latest, total = tally or (seen, seen, 0)
        self.cases[case] = first, max(latest, seen), total + count
        self.signers.setdefault(record.kid, record)
        if "count" in record.meta:
            self.summarised += count
        second = record.timestamp[:19]
        self.seconds[second] = self.seconds.get(second, 0) + count
        self.last = record


class Single(NamedTuple):
    """A record that the audit must take by itself: an order, or anything that looks wrong."""

    data: bytes
    signature_checked: bool


def examine(
    batch: Sequence[bytes], keys: dict[str, bytes], every_signature: bool
) -> list[Stretch | Single]:
    """Check the signatures in `batch` and fold its refusals into stretches."""
    records = list(map(_decoded, batch))
    # Whether a key that the batch itself grants is to be believed is the audit's to say.
    granted = (each.payload.get("public_key") for each in records if each and each.kind == KEY)
    keys = {key_id(public): public for public in granted if isinstance(public, bytes)} | keys
    signed, vouched = _signed_and_vouched(batch, records, keys, every_signature)
    items: list[Stretch | Single] = []
    stretch = None
    for place, record in enumerate(records):
        is_vouched = place in vouched
        is_plain = record and record.kind == BLOCKED and not (record.credentials or record.crit)
        if record and is_plain and (is_vouched or place in signed):
            with suppress(InvalidRecord):
                if stretch and stretch.is_continued_by(record):
                    stretch.add(record)
                else:
                    items.append(stretch := Stretch(record))
                stretch.vouched += is_vouched
                continue
        stretch = None
        items.append(Single(batch[place], place in signed))
    return items


def _decoded(data: bytes) -> Record | None:
    try:
        return decode_record(data)
    except InvalidRecord:
        return None


def _signed_and_vouched(
    batch: Sequence[bytes],
    records: Sequence[Record | None],
    keys: dict[str, bytes],
    every_signature: bool,
) -> tuple[set[int], set[int]]:
    """The places of the records with a good signature, and of those that one vouches for."""
    signed: set[int] = set()
    vouched: set[int] = set()
    for place, record in reversed(list(enumerate(records))):
        if place in vouched or not record or not record.is_signed_by(keys.get(record.kid, b"")):
            continue
        signed.add(place)
        match None if every_signature else record.meta.get(VOUCHES):
            # A voucher that does not fit proves nothing, and each signature then speaks for itself.
            case {"count": int(count)} as voucher if 0 < count <= place:
                if voucher == voucher_for(batch[place - count : place]):
                    before = enumerate(records[place - count : place], place - count)
                    vouched.update(at for at, each in before if each and each.kid == record.kid)
    return signed, vouched
