"""A gate's background threads: stopping tasks, following slow sources, and reporting itself."""

import atexit
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import isfinite
from time import monotonic
from weakref import WeakSet

from treeship_a2a.core.errors import TreeshipError
from treeship_a2a.gate.freshness import Freshness
from treeship_a2a.gate.presence import Presence
from treeship_a2a.gate.recorder import Recorder
from treeship_a2a.gate.runs import Runs
from treeship_a2a.gate.view import View
from treeship_a2a.store.forks import reset_in_children
from treeship_a2a.store.writer import Writer

logger = logging.getLogger("treeship_a2a")

#: Seconds between the threads' rounds. Each one takes the GIL from the requests, so they are as
#: rare as their duties allow.
_STOP_ROUND = 0.02
_TREESHIP_ROUND = 0.04
_TREESHIP_SEARCH_ROUND = 0.08
_QUIET_ROUND = 0.25
#: How old the view may grow before a thread reads it in a process with no time to spare.
_SATURATED_PATIENCE = 0.1
#: Seconds after a change to the halts for which reports follow the stopping of tasks closely.
_EVENTFUL_FOR = 1.5

live_watches: WeakSet["Watch"] = WeakSet()


class Watch:
    """A gate's moving parts. Its threads hold this and not the gate, which can be collected."""

    def __init__(self, view: View, freshness: Freshness, settings: dict[str, object]) -> None:
        self.view = view
        self.freshness = freshness
        self.runs = Runs()
        self.presence = Presence()
        self.recorder = Recorder(self.writer)
        #: False from when the gate is closed or collected until it is next used.
        self.is_wanted = True
        self._settings = settings
        self._writer: Writer | None = None
        self._reset_threads()
        reset_in_children(self)
        live_watches.add(self)

    def _reset_threads(self) -> None:
        #: The threads on duty. Each one ends when it is no longer listed.
        self._threads: list[threading.Thread] = []
        self._leaving: list[threading.Thread] = []
        self._news = threading.Event()
        self._recovery_due = self._eventful_until = 0.0
        self._stopped_as_of = -1
        self._settled_order: str | None = None

    def after_fork(self) -> None:
        for part in (self.view.halts, self.freshness, self.runs, self.presence, self.recorder):
            part.after_fork()
        self._reset_threads()

    def writer(self) -> Writer:
        if self._writer is None:
            self._writer = Writer(self.view.open_chain())
        return self._writer

    def refresh(self) -> None:
        """Bring the view up to date, and start the threads if they are not running."""
        if not self._threads:
            self._start()
        self.freshness.refresh()

    def dismiss_threads(self) -> None:
        self._leaving = self._threads or self._leaving
        self._threads, self.is_wanted = [], False
        self.freshness.expire()

    def close(self) -> None:
        """Record what is pending and leave the list of gates. The next check starts anew."""
        self.recorder.flush()
        self.dismiss_threads()
        self._news.set()
        for thread in self._leaving:
            thread.join(1.0)

    def _start(self) -> None:
        duties: dict[str, Callable[[], None]] = {
            "stopper": partial(self._repeat, self._stop_round),
            "treeship": partial(self._repeat, self._treeship_round),
            "ledger": self._keep_ledger,
        }
        freshness = self.freshness
        with freshness.lock:
            if self._threads:
                return
            self.is_wanted = True
            freshness.read_ledger()
            self.view.refresh_treeship()
            logger.info("obeying the workspace at %s", self.view.location.path)
            freshness.read()
            self._stop_covered_runs()
            if isfinite(freshness.ledger_read_at):
                self._report(force=True)
                # An order given before we were listed waited for nobody, so look once more.
                freshness.read_ledger()
            self._threads = [
                threading.Thread(target=duty, name=f"treeship-{name}", daemon=True)
                for name, duty in duties.items()
            ]
            for thread in self._threads:
                thread.start()

    def _repeat(self, round_: Callable[[], None]) -> None:
        while threading.current_thread() in self._threads:
            try:
                round_()
            except Exception:
                logger.exception("a round of the gate's watch failed")
                time.sleep(1.0)

    def _stop_round(self) -> None:
        is_saturated, freshness = _sleep(_STOP_ROUND), self.freshness
        if freshness.is_remote and not self.runs.active:
            patience = 1.0  # no local file can give it anything to do
        else:
            # Requests keep a busy process's view fresh themselves.
            patience = _SATURATED_PATIENCE if is_saturated else _STOP_ROUND / 2
        if monotonic() > freshness.until + patience:
            freshness.refresh()
        self._stop_covered_runs()
        self.recorder.release_overdue()
        self.presence.take_in_callers()

    def _stop_covered_runs(self) -> None:
        halts, chain = self.view.halts, self.view.chain
        with halts.lock:
            version, order = halts.version, chain and chain.follower.last_order
        state = version, order.id if order else None
        if state != (self._stopped_as_of, self._settled_order):
            self.runs.stop_covered(self.view.verdict)
            self._eventful_until = monotonic() + _EVENTFUL_FOR
            self._stopped_as_of, self._settled_order = state
            self._news.set()

    def _treeship_round(self) -> None:
        if self.view.treeship.is_present:
            time.sleep(_TREESHIP_ROUND)
        elif _sleep(_TREESHIP_SEARCH_ROUND):
            time.sleep(_QUIET_ROUND)
        self.view.refresh_treeship()

    def _keep_ledger(self) -> None:
        self._repeat(self._ledger_round)
        if chain := self.view.chain:
            with suppress(TreeshipError):
                chain.ledger.remove_gate(self.presence.id)
            if chain.ledger.remote:
                chain.ledger.close()

    def _ledger_round(self) -> None:
        chain = self.view.chain
        if chain is None:
            time.sleep(_QUIET_ROUND)
            return
        order = chain.follower.last_order
        is_eventful = monotonic() < self._eventful_until or (
            order and order.id != self._settled_order
        )
        timeout = _STOP_ROUND if is_eventful else _QUIET_ROUND
        if not chain.ledger.remote:
            self._news.wait(timeout)
            self._news.clear()
        elif chain.ledger.wait_for_order(timeout) or monotonic() >= self.freshness.ledger_due:
            self.freshness.read_ledger()
        if not self.is_wanted:
            return
        if chain.follower.has_lost_records() and monotonic() >= self._recovery_due:
            self._recovery_due = monotonic() + 1.0
            self._record_loss()
        self._report()

    def _report(self, *, force: bool = False) -> None:
        state = {
            **self._settings,
            "staleness": self.freshness.staleness if self.freshness.is_remote else 0.0,
            # Read before the counts, so that they include every task this order stopped.
            "last_order": self._settled_order,
            "outage": self.freshness.outage,
            "receipts_failing": self.recorder.failure,
            "running": len(self.runs.active),
            "tasks": self.runs.outcomes(),
        }
        self.presence.publish(self.writer(), state, force=force)

    def _record_loss(self) -> None:
        with suppress(TreeshipError):
            with self.writer().appending(None) as pen:
                pass  # any write first records a loss, if the write lock confirms one
            if pen.rows:
                logger.error("the ledger lost records, as in a rollback: see %s", pen.rows[0].id)


def _sleep(seconds: float) -> bool:
    """Sleep, and say whether another thread was keeping the GIL on waking."""
    due = monotonic() + seconds
    time.sleep(seconds)
    return monotonic() > due + 0.002


@atexit.register
def _close_all() -> None:
    for watch in list(live_watches):
        watch.close()
