"""A note of the orders that some process has verified, which spares the next one the work.

It applies only to those very bytes, and is trusted as far as the pinned root beside it.
Losing it costs only time.
"""

from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from treeship_a2a.core.follower import Entry
from treeship_a2a.core.orders import OrderBook, is_recovery
from treeship_a2a.store.files import write_atomically


class Verified(NamedTuple):
    #: How many orders, from the first on, were verified and found to have no gap.
    orders: int = 0
    #: Which of them still matter to a verdict: all but lifted halts and their lifts.
    unsettled: Sequence[int] = ()


class VerifiedNote:
    def __init__(self, file: Path, root: bytes) -> None:
        self._file = file
        self._root = root

    def read(self, orders: Sequence[Entry]) -> Verified:
        with suppress(OSError, ValueError):
            fingerprint, *numbers = self._file.read_text(encoding="ascii").split()
            count, *unsettled = map(int, numbers)
            verified = Verified(count, unsettled)
            if fingerprint == self._fingerprint(orders, verified):
                return verified
        return Verified()

    def write(self, orders: Sequence[Entry], book: OrderBook) -> None:
        settled = set()
        # A recovery can hold a second copy of a halt, which only its lift keeps down.
        if not any(map(is_recovery, book.orders.values())):
            pairs = ((book.orders.get(halt), lift) for halt, lift in book.lifts.items())
            settled = {order.seq for pair in pairs if pair[0] for order in pair if order}
        last = len(orders) - 1  # the next order links to it
        kept = [at for at, entry in enumerate(orders) if entry.seq not in settled or at == last]
        words = (self._fingerprint(orders, Verified(len(orders), kept)), len(orders), *kept)
        with suppress(OSError):
            write_atomically(self._file, " ".join(map(str, words)).encode(), durable=False)

    def _fingerprint(self, orders: Sequence[Entry], verified: Verified) -> str:
        """Also over the note's own numbers, so that a torn note cannot hide a halt."""
        rows = orders[: verified.orders]
        shape = (verified, [(entry.seq, len(entry.data)) for entry in rows])
        return sha256(
            self._root + repr(shape).encode() + b"".join([e.data for e in rows])
        ).hexdigest()
