"""Keeping a gate's view fresh: on the request path for local sources, in threads for the rest."""

import atexit
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf
from time import monotonic
from weakref import WeakSet

from treeship_a2a.core.errors import TreeshipError
from treeship_a2a.core.halts import LEDGER
from treeship_a2a.core.text import printable
from treeship_a2a.gate.presence import Presence
from treeship_a2a.gate.recorder import Recorder
from treeship_a2a.gate.runs import Runs
from treeship_a2a.gate.view import View
from treeship_a2a.store.chain import REUSE_WINDOW
from treeship_a2a.store.creation import ensure_workspace
from treeship_a2a.store.forks import reset_in_children
from treeship_a2a.store.location import Location
from treeship_a2a.store.writer import Writer

logger = logging.getLogger("treeship_a2a")

#: Nobody waits after touching a halt file, so requests reuse a look at one only for about as
#: long as touching it takes.
_FILES_WINDOW = 0.0001
#: Seconds between the rounds of the threads.
_STOP_ROUND = 0.02
_SLOW_ROUND = 0.04
#: Polling is the guarantee on a remote ledger; its announcements only make it faster.
_REMOTE_POLL = 0.5
_RETRY = 0.1

live_watches: WeakSet["Watch"] = WeakSet()


class Watch:
    """A gate's moving parts. Its threads hold this and not the gate, which can be collected."""

    def __init__(self, view: View, settings: dict[str, object], staleness: float) -> None:
        self.view = view
        self.runs = Runs()
        self.presence = Presence()
        self.recorder = Recorder(self.writer)
        #: Why the check cannot run, as of the last refresh.
        self.outage: str | None = None
        #: When the last complete reading of the ledger began.
        self.ledger_read_at = -inf
        #: False from when the gate is closed or collected until it is next used.
        self.is_wanted = True
        self._settings = settings
        self._staleness = staleness
        self._writer: Writer | None = None
        self._reset_threads()
        reset_in_children(self)
        live_watches.add(self)

    def _reset_threads(self) -> None:
        self._lock = threading.RLock()
        self._reporting = threading.Lock()
        #: The threads on duty. Each one ends when it is no longer listed.
        self._threads: list[threading.Thread] = []
        #: Until these monotonic times, `check` and a new request need no `refresh`.
        self.fresh_until = self.files_fresh_until = 0.0
        self._ledger_due = self._recovery_due = 0.0
        self._stopped_as_of = -1
        self._settled_order: str | None = None

    def after_fork(self) -> None:
        for part in (self.view.halts, self.runs, self.presence, self.recorder):
            part.after_fork()
        self._reset_threads()

    def writer(self) -> Writer:
        if self._writer is None:
            self._writer = Writer(self.view.open_chain())
        return self._writer

    def refresh(self) -> None:
        """Bring the local sources up to date. Never waits on a network, once started."""
        if not self._threads:
            self._start()
        self._refresh_local()

    def _refresh_local(self) -> None:
        with self._lock:
            now, view = monotonic(), self.view
            view.refresh_files()
            if now >= self._ledger_due and not self._is_remote():
                self._read_ledger()
            fresh_until = now + REUSE_WINDOW
            outage = view.outage() if view.problems else None
            if self._is_remote():
                outage = self._remote_outage(now)
            else:
                fresh_until = min(fresh_until, self._ledger_due)
            if outage != self.outage:
                self._log_change(outage)
            self.outage, self.fresh_until = outage, fresh_until
            self.files_fresh_until = min(fresh_until, now + _FILES_WINDOW)

    def dismiss_threads(self) -> None:
        self._threads, self.is_wanted = [], False
        self.fresh_until = self.files_fresh_until = 0.0

    def close(self) -> None:
        """Record what is pending and leave the list of gates. The next check starts anew."""
        self.recorder.flush()
        threads = self._threads
        self.dismiss_threads()
        for thread in threads:
            thread.join(1.0)

    def report(self, *, force: bool = False) -> None:
        if self.view.chain is None:
            return
        with self._reporting:
            state = {
                **self._settings,
                # Read before the counts, so that they include every task this order stopped.
                "last_order": self._settled_order,
                "outage": self.outage,
                "receipts_failing": self.recorder.failure,
                "running": len(self.runs.active),
                "tasks": self.runs.outcomes(),
            }
            self.presence.publish(self.writer(), state, force=force)

    def _start(self) -> None:
        duties: dict[str, Callable[[], None]] = {
            "stopper": partial(self._repeat, self._stop_round),
            "treeship": partial(self._repeat, self._treeship_round),
            "ledger": self._keep_ledger,
        }
        with self._lock:
            if self._threads:
                return
            self.is_wanted = True
            self._read_ledger()
            self.view.refresh_treeship()
            logger.info("obeying the workspace at %s", self.view.location.path)
            self._refresh_local()
            self._stop_covered_runs()
            if self.ledger_read_at > -inf or not self._is_remote():
                self.report(force=True)
                # An order given before we were listed waited for nobody, so look once more.
                self._read_ledger()
            self._threads = [
                threading.Thread(target=duty, name=f"treeship-{name}", daemon=True)
                for name, duty in duties.items()
            ]
            for thread in self._threads:
                thread.start()

    def _is_remote(self) -> bool:
        chain = self.view.chain
        return chain is not None and chain.ledger.remote

    def _read_ledger(self) -> None:
        began, view = monotonic(), self.view
        if view.chain is None and not view.attempt(LEDGER, create_if_local, view.location):
            self._ledger_due = began + _RETRY
        elif view.refresh_ledger():
            self.ledger_read_at = began
            self._ledger_due = began + (_REMOTE_POLL if self._is_remote() else REUSE_WINDOW)
        else:
            self._ledger_due = began + (_RETRY if self._is_remote() else REUSE_WINDOW)

    def _remote_outage(self, now: float) -> str | None:
        """A failed poll is an outage only once the view is stale; known damage is one at once."""
        problems, chain = self.view.problems.copy(), self.view.chain
        cause = problems.pop(LEDGER, "it does not answer")
        if now - self.ledger_read_at > self._staleness or (chain and chain.follower.faults):
            problems[LEDGER] = f"the view of the ledger is stale: {cause}"
        return "; ".join(problems.values()) or None

    def _log_change(self, outage: str | None) -> None:
        if outage is None:
            logger.warning("the halt check runs again")
        elif self.outage is None and self._settings["strict"]:
            logger.error("refusing work, as the halt check cannot run: %s", printable(outage))

    def _repeat(self, round_: Callable[[], None]) -> None:
        while threading.current_thread() in self._threads:
            try:
                round_()
            except Exception:
                logger.exception("a round of the gate's watch failed")
                time.sleep(1.0)

    def _stop_round(self) -> None:
        time.sleep(_STOP_ROUND)
        # Busy requests keep the view fresh themselves, and need not share the GIL for it.
        if monotonic() > self.fresh_until + _STOP_ROUND / 4:
            self._refresh_local()
        self._stop_covered_runs()
        self.recorder.release_overdue()

    def _stop_covered_runs(self) -> None:
        halts, chain = self.view.halts, self.view.chain
        with halts.lock:
            version, order = halts.version, chain and chain.follower.last_order
        if version != self._stopped_as_of:
            self.runs.stop_covered(self.view.verdict)
        self._stopped_as_of, self._settled_order = version, order.id if order else None

    def _treeship_round(self) -> None:
        time.sleep(_SLOW_ROUND)
        self.presence.take_in_callers()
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
            time.sleep(_SLOW_ROUND)
            return
        announced = chain.ledger.wait_for_order(_SLOW_ROUND)
        if chain.ledger.remote and (announced or monotonic() >= self._ledger_due):
            self._read_ledger()
        if chain.follower.has_lost_records() and monotonic() >= self._recovery_due:
            self._recovery_due = monotonic() + 1.0
            self._record_loss()
        self.report()

    def _record_loss(self) -> None:
        with suppress(TreeshipError):
            with self.writer().appending(None) as pen:
                pass  # any write first records a loss, if the write lock confirms one
            if pen.rows:
                logger.error("the ledger lost records, as in a rollback: see %s", pen.rows[0].id)


def create_if_local(location: Location) -> None:
    # A replica that made a shared ledger would hold the only copy of its root key.
    if not location.ledger_url and not location.root and ensure_workspace(location):
        logger.warning(
            "created a new workspace at %s: only halts given there reach this gate", location.path
        )


@atexit.register
def _close_all() -> None:
    for watch in list(live_watches):
        watch.close()
