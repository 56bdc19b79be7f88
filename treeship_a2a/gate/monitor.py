"""The one monitor of a process and workspace: it reads the sources and publishes snapshots.

A request looks at the local sources itself when the snapshot is a millisecond old. Anything that
can hang has a thread, and counts as an outage once its last reading is too old.
"""

import atexit
import logging
import os
import time
from collections import deque
from collections.abc import Callable
from math import inf
from threading import Event, Lock, RLock, Thread
from time import monotonic
from typing import NamedTuple
from weakref import WeakSet

from treeship_a2a.containment.owner import detached
from treeship_a2a.core.halts import LEDGER
from treeship_a2a.gate.activity import ActivityLog
from treeship_a2a.gate.answers import Answers
from treeship_a2a.gate.recorder import Recorder, totals
from treeship_a2a.gate.reporter import Point, Reporter
from treeship_a2a.gate.roster import Roster
from treeship_a2a.gate.snapshot import Snapshot, Sources
from treeship_a2a.gate.tasks import Run, stop_runs
from treeship_a2a.ledger.creation import create_if_local
from treeship_a2a.ledger.reader import REUSE_WINDOW
from treeship_a2a.ledger.writer import Writer
from treeship_a2a.settings import DEFAULT_STALENESS, Location, Surroundings
from treeship_a2a.sources.base import Reading
from treeship_a2a.sources.treeship import TREESHIP

logger = logging.getLogger("treeship_a2a")

#: Seconds between two looks while tasks run, and while none does.
_TICK, _IDLE_TICK = 0.025, 0.1
_TREESHIP_POLL, _REST = 0.06, 0.25
#: Polling is the guarantee on a remote ledger; its announcements only make it faster.
_REMOTE_POLL, _RETRY = 0.45, 0.1
#: Seconds for which a new monitor's callers wait for its first reading, and how many of those
#: for a database's first answer.
_START_PATIENCE, _CONNECT_PATIENCE = 5.0, 1.0
_LOOSE_REPORTED = 200


class Setup(NamedTuple):
    """All that a monitor depends on. Gates that agree on it share one."""

    location: Location
    surroundings: Surroundings
    staleness: float
    host: str


class Monitor:
    def __init__(self, setup: Setup, known: Snapshot | None) -> None:
        """The halts of a `known` earlier snapshot are obeyed until the ledger has been read."""
        self.setup = setup
        self.sources = Sources(setup.location, setup.surroundings)
        self.sources.ledger.reading = Reading(known.readings[0].halts if known else ())
        self.snapshot = Snapshot(self.sources.readings(), None)
        #: The monotonic time until which `snapshot` may be used without a `look`.
        self.fresh_until = 0.0
        self.is_closed = False
        self.roster = Roster()
        self.reporter = Reporter(setup.host, self._writer)
        self.activity = ActivityLog(self.reporter.id, setup.host, self._writer)
        self.recorder = Recorder(self._writer, self.activity)
        self._answers = Answers(self.reporter, self.roster, self._writer)
        #: When these began: the ledger's last good poll, and Treeship's present one.
        self.ledger_read_at = self._treeship_polled_since = -inf
        #: When each thread's last finished poll began, whatever came of it.
        self._tried_at = {LEDGER: -inf, TREESHIP: -inf}
        self._started_at = monotonic()
        self._is_starting = self._is_resting = True
        self._has_had_runs = False
        self._lock = Lock()
        #: Snapshots that the running tasks have yet to be held against, after the last that was.
        self._unapplied = deque([self.snapshot])
        self._own_writer: Writer | None = None
        self._poll_due = 0.0
        self._has_left = Event()
        self._wake = {name: Event() for name in ("tasks", TREESHIP, LEDGER)}
        self._wake["recorder"] = self.recorder.wake

    def start(self) -> None:
        self.look()
        duties = (self._tend_tasks, self._tend_treeship, self._tend_ledger, self._record)
        for (name, wake), duty in zip(self._wake.items(), duties, strict=True):
            with detached():
                Thread(None, self._repeat, f"treeship-{name}", (duty, wake), daemon=True).start()

    def look(self) -> Snapshot:
        """Read the local sources, and publish what has changed. Never waits on a network."""
        sources = self.sources
        with detached(), self._lock:  # a stopped task may be the one that looks
            now = monotonic()
            for source in sources.files:
                sources.poll(source)
            is_open = sources.ledger.reader or sources.poll(sources.ledger, self._open_ledger)
            if is_open and not sources.ledger.is_remote and sources.poll(sources.ledger):
                self.ledger_read_at = now
            self._is_starting = self._is_starting and self._is_worth_waiting(now)
            readings, outage, before = sources.readings(), self._outage(now), self.snapshot
            if readings != before.readings or outage != before.outage:
                self.snapshot = Snapshot(readings, outage, before.serial + 1)
                self._unapplied.append(self.snapshot)
                new = {*readings[0].halts}.difference(before.readings[0].halts)
                self.activity.note_applied((halt.id for halt in new), time.time())
                self._wake["tasks"].set()
            if not self._is_starting:
                self.fresh_until = 0.0 if self.is_closed else now + REUSE_WINDOW
            return self.snapshot

    def current(self) -> Snapshot:
        return self.snapshot if monotonic() < self.fresh_until else self.look()

    def watch(self, run: Run) -> None:
        self.roster.runs.add(run)
        self.roster.loops.add(run.loop)
        self._has_had_runs = True
        if self._is_resting:
            self._is_resting = False
            self._wake["tasks"].set()

    def is_starting(self) -> bool:
        """Whether a decision should wait for the first reading. Ask again in a few ms."""
        if self._is_starting:
            self.look()
        return self._is_starting

    def catch_up(self) -> None:
        """Wait, within limits, until every source has been polled anew."""
        asked_at, self._poll_due = monotonic(), 0.0
        for wake in self._wake.values():
            wake.set()
        while min(self._tried_at.values()) < asked_at and monotonic() < asked_at + _START_PATIENCE:
            time.sleep(0.001)
        self.look()

    def release(self, point: Point) -> None:
        """Record what is pending, and leave the list of gates if `point` was the last to serve."""
        self.recorder.flush(signs_off=point.stages != {"check"})
        self.reporter.points.pop(id(point), None)
        serving = ["admission" in each.stages for each in self.reporter.listed_points()]
        self._close_if_unused()
        if self.is_closed:
            self.close()
        elif not serving or ("admission" in point.stages and not any(serving)):
            signed_off = self.reporter.ask_to_sign_off()  # the process is probably about to exit
            self._wake[LEDGER].set()
            signed_off.wait(1.0)

    def close(self) -> None:
        self.recorder.flush()
        with _registry_lock:
            self._unregister()
        self._has_left.wait(1.0)

    def _close_if_unused(self) -> None:
        with _registry_lock:
            if not self.reporter.points and not self.roster.runs:
                self._unregister()

    def _unregister(self) -> None:
        self.is_closed, self.fresh_until = True, 0.0
        if monitors.get(self.setup) is self:
            del monitors[self.setup]
        for wake in self._wake.values():
            wake.set()

    def _open_ledger(self) -> None:
        create_if_local(self.setup.location)
        self.sources.ledger.open()

    def _writer(self) -> Writer:
        self._own_writer = self._own_writer or Writer(self.sources.ledger.open())
        return self._own_writer

    def _awaits_first_answer(self) -> bool:
        return self.sources.ledger.is_remote and not self.sources.ledger.reading.last_order

    def _is_worth_waiting(self, now: float) -> bool:
        patience = _CONNECT_PATIENCE if self._awaits_first_answer() else _START_PATIENCE
        return min(self._tried_at.values()) == -inf and now < self._started_at + patience

    def _outage(self, now: float) -> str | None:
        problems, staleness = self.sources.problems.copy(), self.setup.staleness
        reader = self.sources.ledger.reader
        if reader and reader.ledger.remote:
            # A failed poll is an outage only once the view is stale; known damage is one at once.
            cause = problems.pop(LEDGER, "it does not answer")
            if now - self.ledger_read_at > staleness or reader.follower.faults:
                problems[LEDGER] = f"the view of the ledger is stale: {cause}"
        # By the poll under way, as a process that was suspended has not hung.
        if now - self._treeship_polled_since > min(staleness, DEFAULT_STALENESS):
            problems.setdefault(TREESHIP, "Treeship's files take too long to read")
        return "; ".join(problems.values()) or None

    def _repeat(self, duty: Callable[[], float], wake: Event) -> None:
        """Run a thread. Each turn of its `duty` returns how long to rest."""
        while True:
            is_last, rest = self.is_closed, 1.0
            try:
                rest = duty()
            except Exception:
                logger.exception("a turn of the gate's monitor failed")
            if is_last:
                return
            wake.wait(0 if self.is_closed else rest)
            wake.clear()

    def _publish(self, polled: str, began: float) -> None:
        if self.sources.readings() != self.snapshot.readings and not self.is_closed:
            self.look()
        self._tried_at[polled] = began

    def _tend_tasks(self) -> float:
        if self.is_closed:
            return 0
        if monotonic() >= self.fresh_until + _TICK / 5:  # under load, requests do the looking
            self.look()
        while len(self._unapplied) > 1:
            self.roster.apply(self._unapplied[0], self._unapplied[1])
            self._unapplied.popleft()
            self._wake[LEDGER].set()
        if monotonic() > self.reporter.presumed_gone_at - _REST:  # then it must not work on
            stop_runs((run, None) for run in self.roster.runs.copy())
        self.reporter.note_outage(None if self._is_starting else self.snapshot.outage)
        self.recorder.release_overdue()
        self.reporter.take_in_callers()
        self._close_if_unused()
        self._is_resting = True  # first, so that a run listed from here on wakes us
        if self.roster.runs or self._has_had_runs:  # or each short task would have to wake us
            self._is_resting = self._has_had_runs = False
        return _IDLE_TICK if self._is_resting else _TICK

    def _record(self) -> float:
        reader = self.sources.ledger.reader
        if reader and reader.follower.is_incomplete() and not self.is_closed:
            self.recorder.complete_the_chain()
        return self.recorder.write_due(is_last=self.is_closed)

    def _tend_treeship(self) -> float:
        began = monotonic()
        self._treeship_polled_since = min(self._treeship_polled_since, began)
        self.sources.poll(self.sources.treeship)
        self._treeship_polled_since = inf
        self._publish(TREESHIP, began)
        return _TREESHIP_POLL if self.sources.treeship.is_present else _REST

    def _tend_ledger(self) -> float:
        """Do all that may wait for the ledger: poll a remote one, mend a loss, and report."""
        source, began = self.sources.ledger, monotonic()
        if self.is_closed:
            if self.roster.runs:  # the process is exiting, and its tasks' processes may not
                self.reporter.ask_to_sign_off()
                self._report()
            else:
                self.reporter.sign_off()
            if source.reader and source.is_remote:
                source.reader.ledger.close()
            self._has_left.set()
            return 0
        remote = source.reader.ledger if source.reader and source.is_remote else None
        if remote and began >= self._poll_due:
            self._poll_due = began + _RETRY
            if self.ledger_read_at == -inf and self.sources.poll(source):
                self.look()
                self._report()  # an order given before we are listed waits for nobody: read again
            if self.sources.poll(source):
                self.ledger_read_at, self._poll_due = began, began + _REMOTE_POLL
                self._answers.give()
            self._publish(LEDGER, began)
        is_behind, reporting_began = len(self._unapplied) > 1, monotonic()
        self._report()
        brisk = max(_TICK / 5, 4 * (monotonic() - reporting_began))
        rest = min(brisk, _REST) if is_behind or self.roster.is_stopping else _REST
        if source.reader and source.reader.follower.is_incomplete():
            self.recorder.wake.set()
        if not remote:
            self._publish(LEDGER, began)
            self._answers.give()
        elif remote.wait_for_order(min(rest, max(self._poll_due - monotonic(), 0))):
            self._poll_due = 0.0
        return 0 if remote else rest

    def _report(self) -> None:
        # Taken before the account, so that the account includes every task that it stopped.
        applied = self._unapplied[0]
        points = self.reporter.listed_points() if applied.halts.all else []
        unguarded = [work for point in points for work in point.unguarded_work()]
        account = self.roster.account(applied.halts, unguarded)
        if not self.sources.ledger.reader or self._awaits_first_answer():
            self.reporter.sign_off()  # there is nowhere to report
            return
        self.reporter.publish(
            staleness=self.setup.staleness if self.sources.ledger.is_remote else 0.0,
            last_order=applied.last_order,
            expired_through=applied.halts.expired_through(time.time()),
            loose=applied.readings[0].loose[-_LOOSE_REPORTED:],
            receipts_failing=self.recorder.failure,
            activity_failing=self.activity.failure,
            starts=self.activity.starts_in_last_minute,
            has_work=bool(self.roster.runs),
            **account,
        )


monitors: dict[Setup, Monitor] = {}
#: Also those that are closed and may not have signed off yet.
_started: WeakSet[Monitor] = WeakSet()
_registry_lock = RLock()


def monitor_for(setup: Setup, point: Point, known: Snapshot | None = None) -> Monitor:
    """The monitor for `setup`, started if need be. It runs while it has a point or a task."""
    with _registry_lock:
        is_new = setup not in monitors
        monitor = monitors[setup] = Monitor(setup, known) if is_new else monitors[setup]
        _started.add(monitor)
        monitor.sources.serve(point.work)
        monitor.reporter.enlist(point)
    if is_new:
        monitor.start()
    return monitor


@atexit.register
def _close_all() -> None:
    for monitor in list(_started):
        monitor.close()


def _start_anew() -> None:
    """A forked child has none of the threads, and must touch none of the locks or connections."""
    global _registry_lock  # noqa: PLW0603
    _registry_lock = RLock()
    for monitor in monitors.values():
        monitor.is_closed, monitor.fresh_until = True, 0.0
    monitors.clear()
    _started.clear()
    totals.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_anew)
