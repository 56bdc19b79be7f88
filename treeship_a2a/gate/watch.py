"""A gate's background threads: standing by, following slow sources, and reporting itself."""

import atexit
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf, isfinite
from time import monotonic
from weakref import WeakSet

from treeship_a2a.core.errors import TreeshipError
from treeship_a2a.gate.freshness import Freshness
from treeship_a2a.gate.presence import Presence
from treeship_a2a.gate.recorder import Recorder
from treeship_a2a.gate.rounds import ROUND, Rounds
from treeship_a2a.gate.runs import Runs
from treeship_a2a.gate.view import View
from treeship_a2a.store.forks import reset_in_children
from treeship_a2a.store.writer import Writer

logger = logging.getLogger("treeship_a2a")

#: Seconds that a thread rests while nothing calls for haste.
_QUIET_ROUND = 0.25
_TREESHIP_REST = 1.0
#: The share of a core past which the process counts as busy, and is left to make its own rounds.
_BUSY_SHARE = 0.8
#: Seconds after a change to the halts for which reports follow the stopping of tasks closely.
_EVENTFUL_FOR = 1.5
#: Seconds that a process has to exit after `close`. Reopening sooner would list it as vanished.
_TIME_TO_EXIT = 0.5

live_watches: WeakSet["Watch"] = WeakSet()


class Watch:
    """A gate's moving parts. Its threads hold this and not the gate, which can be collected."""

    def __init__(self, view: View, freshness: Freshness, settings: dict[str, object]) -> None:
        self.view = view
        self.freshness = freshness
        self.runs = Runs()
        self.presence = Presence()
        self.recorder = Recorder(self.writer)
        self.rounds = Rounds(view, freshness, self.runs, self.presence, self.recorder, self._reopen)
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
        self._recovery_due = self._treeship_settles_at = 0.0
        self._reopens_at = inf
        self._is_busy = False

    def after_fork(self) -> None:
        for part in (self.freshness, self.runs, self.presence, self.recorder, self.rounds):
            part.after_fork()
        self.view.halts.after_fork()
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
        if monotonic() >= self.rounds.due:
            self.rounds.make()

    def dismiss_threads(self) -> None:
        self._leaving = self._threads or self._leaving
        self._threads, self.is_wanted, self._reopens_at = [], False, inf
        self.freshness.expire()

    def close(self) -> None:
        """Record what is pending and leave the list of gates. The next check starts anew."""
        self.recorder.flush()
        self.dismiss_threads()
        self.rounds.halts_changed.set()
        self.rounds.treeship_changed.set()
        for thread in self._leaving:
            thread.join(1.0)
        self._reopens_at = monotonic() + _TIME_TO_EXIT

    def _reopen(self) -> None:
        """A task can outlive its server, and must go on hearing of halts."""
        if monotonic() >= self._reopens_at:
            self._reopens_at = inf
            self.refresh()

    def _start(self) -> None:
        duties: dict[str, Callable[[], None]] = {
            "standby": partial(self._repeat, self._stand_by),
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
            self.rounds.make()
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

    def _stand_by(self) -> None:
        """Make the round if nobody else does, as in an idle process or under a blocked loop."""
        began, used = monotonic(), time.process_time()
        if not self._is_busy:
            time.sleep(max(self.rounds.due - began, ROUND / 4))
        else:  # a request reads our own ledger in time for itself, but not Treeship's store
            time.sleep(3 * ROUND if self.view.treeship.is_present else _QUIET_ROUND)
        self._is_busy = time.process_time() - used > _BUSY_SHARE * max(monotonic() - began, ROUND)
        if self.is_wanted:
            self.rounds.make_if_due()

    def _treeship_round(self) -> None:
        changed = self.rounds.treeship_changed
        # A glance misses a second change in the same tick of the file system's clock.
        is_settling = monotonic() < self._treeship_settles_at
        is_failing = self.view.treeship.name in self.view.problems
        if changed.wait(2 * ROUND if is_settling or is_failing else _TREESHIP_REST):
            changed.clear()
            self._treeship_settles_at = monotonic() + _QUIET_ROUND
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
        rounds = self.rounds
        timeout = ROUND if monotonic() < rounds.changed_at + _EVENTFUL_FOR else _QUIET_ROUND
        if not chain.ledger.remote:
            rounds.halts_changed.wait(timeout)
            rounds.halts_changed.clear()
        elif chain.ledger.wait_for_order(timeout) or monotonic() >= self.freshness.ledger_due:
            self.freshness.read_ledger()
            rounds.stop_covered_runs()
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
            "last_order": self.rounds.settled_order,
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


@atexit.register
def _close_all() -> None:
    for watch in list(live_watches):
        watch.close()
