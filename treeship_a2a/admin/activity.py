"""Reading the activity log back, and saying where it is incomplete."""

from collections import Counter
from collections.abc import Iterator

from treeship_a2a.core.activity import Batch, batch_in
from treeship_a2a.core.records import ACTIVITY, decode_record
from treeship_a2a.core.state import pruned_by
from treeship_a2a.core.text import count, format_time
from treeship_a2a.errors import InvalidRecord
from treeship_a2a.ledger.base import Row, Search
from treeship_a2a.ledger.reader import Reader


def verified_batch(reader: Reader, row: Row) -> Batch | None:
    try:
        record = decode_record(row.record)
        reader.keyring.signer_of(record, position=row.seq)
        return batch_in(record)
    except InvalidRecord:
        return None


def batches_since(reader: Reader, since: float, notes: list[str]) -> Iterator[Batch]:
    start, doubtful = format_time(max(since, 0)), 0
    numbers, missing = dict[str, int](), Counter[str]()
    for row in reader.ledger.rows(Search(kinds=[ACTIVITY], since=start)):
        if batch := verified_batch(reader, row):
            missing[batch.host] += max(batch.number - numbers.get(batch.gate, batch.number) - 1, 0)
            numbers[batch.gate] = batch.number
            yield batch
        else:
            doubtful += 1
    if doubtful:
        notes.append(f"{count(doubtful, 'record')} of activity did not verify, and were left out")
    notes += [f"the log of {host} lacks {n:,} of its batches" for host, n in (+missing).items()]
    orders = reader.book.orders.copy()
    seals = (
        orders.get(str(each.payload.get("seal"))) for each in orders.values() if pruned_by(each)
    )
    if (pruned := max((seal.timestamp for seal in seals if seal), default="")) >= start:
        notes.append(f"what ran before {pruned} has been pruned, and is in the archive")
