"""The live stream: the status when it changes, and the refusals since the last event."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable

from starlette.concurrency import run_in_threadpool

from treeship_a2a.admin.history import RefusalFeed
from treeship_a2a.admin.status import read_status
from treeship_a2a.admin.workspace import Workspace
from treeship_a2a.console.api import Document
from treeship_a2a.core.times import format_time

PLOT_SECONDS = 600
_FEED_LENGTH = 50
_TICK, _HEARTBEAT = 0.25, 2.0


async def stream_events(
    workspace: Workspace, is_allowed: Callable[[], bool]
) -> AsyncIterator[dict[str, str]]:
    feeds: dict[str, Callable[[], Document | None]] = {
        "status": _StatusFeed(workspace).read,
        "refusals": RefusalFeed(workspace, _FEED_LENGTH, PLOT_SECONDS).read,
    }
    while is_allowed():
        began = time.monotonic()
        for name, read in feeds.items():
            if document := await run_in_threadpool(read):
                yield {"event": name, "data": json.dumps(document)}
        # A large fleet or a flood slows the stream, and not the service beside it.
        pause = max(_TICK, 4 * (time.monotonic() - began))
        await asyncio.sleep(min(pause, _HEARTBEAT))


class _StatusFeed:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._sent: Document | None = None
        self._sent_at = 0.0

    def read(self) -> Document | None:
        status = read_status(self._workspace)
        steady = {**status, "gates": [{**gate, "age": None} for gate in status["gates"]]}
        if steady == self._sent and time.monotonic() < self._sent_at + _HEARTBEAT:
            return None
        self._sent, self._sent_at = steady, time.monotonic()
        return {**status, "now": format_time(time.time())}
