"""A gate's regular round: stop the tasks that a new halt covers, and tend what is waiting.

Whoever comes by first makes it: a request, a timer on a loop with running tasks, or a thread.
The thread comes last, because each time it wakes it takes the GIL from the requests.
"""

import asyncio
import logging
import threading
from collections.abc import Callable
from contextvars import Context
from time import monotonic
from weakref import WeakSet

from treeship_a2a.gate.freshness import Freshness
from treeship_a2a.gate.presence import Presence
from treeship_a2a.gate.recorder import Recorder
from treeship_a2a.gate.runs import Run, Runs
from treeship_a2a.gate.view import View

logger = logging.getLogger("treeship_a2a")

#: Seconds from one round to the next.
ROUND = 0.02


class Rounds:
    def __init__(
        self,
        view: View,
        freshness: Freshness,
        runs: Runs,
        presence: Presence,
        recorder: Recorder,
        while_tasks_run: Callable[[], None],
    ) -> None:
        self._view = view
        self._freshness = freshness
        self._runs = runs
        self._presence = presence
        self._recorder = recorder
        self._while_tasks_run = while_tasks_run
        self.after_fork()

    def after_fork(self) -> None:
        #: The monotonic times of the next round, and of the last change to the halts.
        self.due = self.changed_at = 0.0
        #: The last ledger order whose tasks have all been told to stop.
        self.settled_order: str | None = None
        self.halts_changed, self.treeship_changed = threading.Event(), threading.Event()
        self._settled_version = -1
        self._treeship_seen: object = None
        self._making = threading.Lock()
        self._timed_loops: WeakSet[asyncio.AbstractEventLoop] = WeakSet()

    def follow(self, run: Run) -> None:
        """List a run, and have its loop make rounds for as long as any is listed."""
        self._runs.active.add(run)
        if (loop := run.wake.get_loop()) not in self._timed_loops:
            self._timed_loops.add(loop)
            # An empty context, or the timer would keep this request's variables alive.
            loop.call_later(ROUND, self._on_timer, loop, context=Context())

    def make_if_due(self) -> None:
        if monotonic() >= self.due:
            self._freshness.refresh()
            self.make()

    def make(self) -> None:
        """Make a round on a view that was just refreshed."""
        self.due = monotonic() + ROUND
        if not self._making.acquire(blocking=False):
            return
        try:
            self.stop_covered_runs()
            self._glance_at_treeship()
            self._recorder.release_overdue()
            self._presence.take_in_callers()
        except Exception:  # not the fault of the request that happened to come by
            logger.exception("a round of the gate failed")
        finally:
            self._making.release()

    def stop_covered_runs(self) -> None:
        halts, chain = self._view.halts, self._view.chain
        with halts.lock:
            order = chain and chain.follower.last_order
            state = halts.version, order.id if order else None
            if state != (self._settled_version, self.settled_order):
                self._runs.stop_covered(self._view.verdict)
                self._settled_version, self.settled_order = state
                self.changed_at = monotonic()
                self.halts_changed.set()

    def _on_timer(self, loop: asyncio.AbstractEventLoop) -> None:
        if self._runs.active:
            self._while_tasks_run()
            self.make_if_due()
            # Some loops count whole milliseconds, and would fire just before it is due.
            loop.call_later(self.due - monotonic() + 0.001, self._on_timer, loop)
        else:
            self._timed_loops.discard(loop)

    def _glance_at_treeship(self) -> None:
        if (seen := self._view.treeship.glance()) != self._treeship_seen:
            self._treeship_seen = seen
            self.treeship_changed.set()
