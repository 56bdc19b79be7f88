"""The live stream: the status when it changes, and the refusals since the last event."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable

from starlette.concurrency import run_in_threadpool

from treeship_a2a.console.api import Document
from treeship_a2a.control.history import describe_row
from treeship_a2a.control.status import read_status
from treeship_a2a.control.workspace import Workspace, how_to_end
from treeship_a2a.core.errors import WorkspaceError
from treeship_a2a.core.records import BLOCKED
from treeship_a2a.core.times import format_time
from treeship_a2a.store.ledger import Search

PLOT_SECONDS = 600
#: The plot counts this many records at most when a page opens, so that a huge ledger is no slower.
_MAX_COUNTED = 100_000
_FEED_LENGTH = 50
_TICK, _HEARTBEAT = 0.25, 2.0


async def stream_events(
    workspace: Workspace, is_allowed: Callable[[], bool]
) -> AsyncIterator[dict[str, str]]:
    feed = _Feed(workspace)
    while is_allowed():
        began = time.monotonic()
        for read in (feed.status, feed.refusals):
            if document := await run_in_threadpool(read):
                yield {"event": read.__name__, "data": json.dumps(document)}
        # A large fleet or a flood slows the stream, and not the service beside it.
        pause = max(_TICK, 4 * (time.monotonic() - began))
        await asyncio.sleep(min(pause, _HEARTBEAT))


class _Feed:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._sent: Document | None = None
        self._sent_at = 0.0
        self._after_seq: int | None = None

    def status(self) -> Document | None:
        status = read_status(self._workspace)
        steady = {**status, "gates": [{**gate, "age": None} for gate in status["gates"]]}
        if steady == self._sent and time.monotonic() < self._sent_at + _HEARTBEAT:
            return None
        self._sent, self._sent_at = steady, time.monotonic()
        halts = self._workspace.chain.halts.standing(time.time())
        endings = {halt.id: how_to_end(halt) for halt in halts if halt.path}
        return {**status, "now": format_time(time.time()), "to_end": endings}

    def refusals(self) -> Document | None:
        chain, since = self._workspace.chain, format_time(time.time() - PLOT_SECONDS)
        tip, is_first = chain.follower.tip.seq, self._after_seq is None
        if tip == self._after_seq:
            return None
        if self._after_seq is None or tip < self._after_seq:
            self._after_seq, is_first = None, True
        new = Search(-1 if self._after_seq is None else self._after_seq, tip + 1, [BLOCKED])
        counted = new._replace(after_seq=max(new.after_seq, tip - _MAX_COUNTED), since=since)
        try:
            latest = chain.ledger.page(new._replace(newest_first=True), _FEED_LENGTH)
            counts = chain.ledger.refusals_by_time(counted)
            skipped = chain.ledger.page(
                Search(new.after_seq, counted.after_seq + 1, newest_first=True), 1
            )
        except WorkspaceError:  # the status tells of it
            return None
        self._after_seq = tip
        return {
            "reset": is_first,
            "latest": [describe_row(chain, row) for row in latest],
            "counts": counts,
            "counted_from": skipped[0].time if skipped and skipped[0].time >= since else None,
        }
