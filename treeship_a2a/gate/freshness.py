"""When a gate's view must be read again, and whether it can be relied on.

Every request passes through here, so the usual case is a glance at a few stamps.
"""

import logging
import threading
from math import inf
from os import F_OK, access, stat
from time import monotonic, time_ns

from treeship_a2a.core.errors import WorkspaceError
from treeship_a2a.core.halts import LEDGER
from treeship_a2a.core.text import printable
from treeship_a2a.gate.view import View
from treeship_a2a.store.chain import GLANCE_WINDOW, REUSE_WINDOW
from treeship_a2a.store.creation import ensure_workspace
from treeship_a2a.store.files import COARSEST_TICK
from treeship_a2a.store.location import Location

logger = logging.getLogger("treeship_a2a")

#: Polling is the guarantee on a remote ledger; its announcements only make it faster.
_REMOTE_POLL = 0.45
_RETRY = 0.1
_LOOKS = 4


class Freshness:
    def __init__(self, view: View, staleness: float, *, strict: bool) -> None:
        self._view = view
        self.staleness = staleness
        self._strict = strict
        self._file_names = [str(source.path) for source in view.files]
        self._markers = str(view.location.markers)
        #: Why the check cannot run, as of the last reading.
        self.outage: str | None = None
        #: When the last complete reading of the ledger began, and when the next is due.
        self.ledger_read_at = -inf
        self.after_fork()

    def after_fork(self) -> None:
        self.lock = threading.RLock()
        self.ledger_due = 0.0
        self._files_seen: object = None
        self._ledger_seen: object = None
        self.expire()

    def expire(self) -> None:
        #: Until this monotonic time the ledger needs no look.
        self.until = self._glance_until = 0.0
        #: How many more times `check` looks at the files before then. Only a tight loop runs out.
        self.looks_left = 0

    @property
    def is_remote(self) -> bool:
        chain = self._view.chain
        return chain is not None and chain.ledger.remote

    def refresh(self) -> None:
        """Read the view again, unless a glance shows that it is current.

        Nobody waits after touching a halt file, so those are looked at every time.
        """
        now = monotonic()
        if self._glance_at_files() != self._files_seen:
            self.read()
        elif now < self.until:
            self.looks_left = max(self.looks_left - 1, 0)
        elif now < self._glance_until and self._glance_at_ledger() == self._ledger_seen:
            self.until, self.looks_left = min(now + REUSE_WINDOW, self._glance_until), _LOOKS
        else:
            self.read()

    def read(self) -> None:
        """Read the local sources. Never waits on a network."""
        with self.lock:
            now, view = monotonic(), self._view
            seen = self._glance_at_files(), self._glance_at_ledger()
            view.refresh_files()
            if not self.is_remote and (view.chain or now >= self.ledger_due):
                self.read_ledger()
            outage = self._remote_outage(now) if self.is_remote else view.outage()
            if outage != self.outage:
                self._log_change(outage)
            self.outage = outage
            # Set last: another thread may go on as soon as its glance agrees.
            self._files_seen, self._ledger_seen = seen
            stale_at = 0.0 if outage else self.ledger_read_at + self.staleness
            self._glance_until = min(now + GLANCE_WINDOW, stale_at)
            self.until, self.looks_left = now + REUSE_WINDOW, _LOOKS

    def read_ledger(self) -> None:
        began, view = monotonic(), self._view
        is_there = view.chain or view.attempt(LEDGER, create_if_local, view.location)
        if is_there and view.refresh_ledger():
            self.ledger_read_at, self.ledger_due = began, began + _REMOTE_POLL
        else:
            self.ledger_due = began + _RETRY

    def _glance_at_files(self) -> object:
        try:
            # A failing stat would cost several times as much as `access`.
            return [access(name, F_OK) and stat(name).st_mtime_ns for name in self._file_names]
        except OSError:
            return object()

    def _glance_at_ledger(self) -> object:
        chain = self._view.chain
        if chain is None or chain.ledger.remote:
            return chain
        try:
            touched = stat(self._markers).st_mtime_ns
            # Every order touches the markers' directory, but a second touch can hide in the
            # same tick of the file system's clock.
            if time_ns() - touched < COARSEST_TICK * 1e9:
                return chain.ledger.revision(), touched
            return stat(chain.ledger.name).st_mtime_ns, touched
        except (OSError, WorkspaceError):
            return object()

    def _remote_outage(self, now: float) -> str | None:
        """A failed poll is an outage only once the view is stale; known damage is one at once."""
        problems, chain = self._view.problems.copy(), self._view.chain
        cause = problems.pop(LEDGER, "it does not answer")
        if now - self.ledger_read_at > self.staleness or (chain and chain.follower.faults):
            problems[LEDGER] = f"the view of the ledger is stale: {cause}"
        return "; ".join(problems.values()) or None

    def _log_change(self, outage: str | None) -> None:
        if outage is None:
            logger.warning("the halt check runs again")
        elif self.outage is None and self._strict:
            logger.error("refusing work, as the halt check cannot run: %s", printable(outage))


def create_if_local(location: Location) -> None:
    # A replica that made a shared ledger would hold the only copy of its root key.
    if not location.ledger_url and not location.root and ensure_workspace(location):
        logger.warning(
            "created a new workspace at %s: only halts given there reach this gate", location.path
        )
