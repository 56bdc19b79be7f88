"""The part of an audit that can run on any core: checking a batch of refusals against itself."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from treeship_a2a.core.errors import InvalidRecord
from treeship_a2a.core.records import BLOCKED, Record
from treeship_a2a.core.templates import decode_batch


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
        case = (
            payload.get("evidence_digest"),
            payload.get("actor"),
            get("source"),
            get("stage"),
            get("trust"),
            get("work"),
            get("applied"),
            get("caller"),
            get("service"),
            get("executor"),
            get("unsigned"),
        )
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


def examine(batch: Sequence[bytes], keys: dict[str, bytes]) -> list[Stretch | Single]:
    """Check the signatures in `batch` and fold its refusals into stretches."""
    # One pass for each kind of work: mixed, they push each other out of the processor's cache.
    records = list(decode_batch(batch))
    signed = [bool(r and r.kid in keys and r.is_signed_by(keys[r.kid])) for r in records]
    items: list[Stretch | Single] = []
    stretch = None
    for data, record, is_signed in zip(batch, records, signed, strict=True):
        if (
            record
            and is_signed
            and record.kind == BLOCKED
            and not (record.credentials or record.crit)
        ):
            try:
                if stretch and stretch.is_continued_by(record):
                    stretch.add(record)
                else:
                    items.append(stretch := Stretch(record))
                continue
            except InvalidRecord:
                pass
        stretch = None
        items.append(Single(data, is_signed))
    return items
