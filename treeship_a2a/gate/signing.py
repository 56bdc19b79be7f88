"""Turning refusals into synced receipts."""

import time
from collections.abc import Sequence
from functools import partial

from treeship_a2a.core.errors import Halted
from treeship_a2a.core.records import BLOCKED, with_credentials
from treeship_a2a.core.refusals import Refusal
from treeship_a2a.core.text import to_base64url
from treeship_a2a.store.pen import Content
from treeship_a2a.store.writer import Writer

#: Seconds of signing after which a batch commits, so that an order never waits long for the lock.
_LOCK_HOLD = 0.05


def sign_refusals(writer: Writer, refusals: Sequence[Refusal]) -> list[Halted]:
    """Record the first refusals, and as many more as time allows, in one commit."""
    with writer.appending("refuse") as pen:
        contents = map(partial(_content, pen.seq), refusals)
        rows = pen.add_many(BLOCKED, contents, time.monotonic() + _LOCK_HOLD)
    credentials = writer.chain.keyring.credentials(pen.key.id)
    return [
        Halted(row.halt, row.id, to_base64url(with_credentials(row.record, credentials)))
        for row in rows
    ]


def _content(tip: int, refusal: Refusal) -> Content:
    meta = refusal.meta()
    if meta["applied"] > tip:  # a position in history that a rollback has lost
        meta["applied"] = tip
    return refusal.payload(), meta, refusal.verdict.decided_at
