"""Turning refusals into synced receipts."""

import time
from collections.abc import Sequence

from treeship_a2a.core.errors import Halted
from treeship_a2a.core.records import BLOCKED
from treeship_a2a.core.refusals import Refusal
from treeship_a2a.core.text import to_base64url
from treeship_a2a.store.writer import Writer

#: Seconds of signing after which a batch commits, so that an order never waits long for the lock.
_LOCK_HOLD = 0.05


def sign_refusals(writer: Writer, refusals: Sequence[Refusal]) -> list[Halted]:
    """Record the first refusals, and as many more as time allows, in one commit."""
    with writer.appending("refuse") as pen:
        deadline = time.monotonic() + _LOCK_HOLD
        signed = []
        for refusal in refusals:
            verdict = refusal.verdict
            meta = refusal.meta()
            if verdict.applied > pen.seq:  # a position in history that a rollback has lost
                meta["applied"] = pen.seq
            record = pen.add(BLOCKED, refusal.payload(), meta, verdict.decided_at)
            signed.append((verdict.halt.id, record, pen.rows[-1].record))
            if time.monotonic() > deadline:
                break
    credentials = writer.chain.keyring.credentials(pen.key.id)
    return [
        Halted(
            halt_id, record.id, to_base64url(record.encode(credentials) if credentials else data)
        )
        for halt_id, record, data in signed
    ]
