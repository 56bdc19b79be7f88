"""An open workspace: its ledger and markers, read into one verified order book."""

import threading
from contextlib import suppress

from treeship_a2a.core.errors import WorkspaceError
from treeship_a2a.core.follower import START, Entry, Follower
from treeship_a2a.core.halts import HaltSet
from treeship_a2a.core.keyring import Keyring
from treeship_a2a.core.orders import OrderBook
from treeship_a2a.core.records import BLOCKED
from treeship_a2a.store.forks import reset_in_children
from treeship_a2a.store.ledger import Ledger, Query
from treeship_a2a.store.location import Config, Location, read_config
from treeship_a2a.store.markers import Markers
from treeship_a2a.store.sqlite import SqliteLedger
from treeship_a2a.store.verified import VerifiedNote

#: Seconds for which a gate may reuse what it read from a local ledger. Orders wait this long
#: before they return, so no gate admits a later request on an earlier reading.
REUSE_WINDOW = 0.001
#: Seconds for which it may go on doing so while the markers' directory stays untouched.
GLANCE_WINDOW = 0.04


def open_ledger(location: Location, config: Config) -> Ledger:
    if not config.ledger_url:
        return SqliteLedger(location.ledger_file)
    try:
        from treeship_a2a.store.postgres import PostgresLedger
    except ImportError as error:
        raise WorkspaceError(
            f"a PostgreSQL ledger needs the `postgres` extra of treeship-a2a: {error}"
        ) from None
    return PostgresLedger(config.ledger_url)


class Chain:
    def __init__(
        self,
        location: Location,
        halts: HaltSet | None = None,
        *,
        config: Config | None = None,
        ledger: Ledger | None = None,
        verdict_only: bool = False,
    ) -> None:
        """With `verdict_only`, the book may leave out lifted halts and their lifts."""
        self.location = location
        self.config = config or read_config(location)
        self.ledger = ledger or open_ledger(location, self.config)
        self.halts = halts or HaltSet()
        self.keyring = Keyring(self.config.root, self.config.workspace_id)
        self.book = OrderBook(self.keyring, self.halts)
        self.follower = Follower(self.book)
        self.markers = Markers(location.markers, self.book)
        #: Held from reading rows to applying them, so that an older reading never lands last.
        self.lock = threading.RLock()
        self._revision: object = None
        self._note = VerifiedNote(location.path / "verified", self.config.root)
        self._verdict_only = verdict_only
        self._skipped_settled = False
        reset_in_children(self)

    def after_fork(self) -> None:
        self.lock = threading.RLock()
        self.halts.after_fork()

    def require_key(self) -> None:
        location = self.location
        if location.key_text and "PRIVATE KEY" not in location.key_text:
            raise WorkspaceError(
                "$TREESHIP_A2A_KEY holds no PEM private key: a path goes in $TREESHIP_A2A_KEY_FILE"
            )
        if not location.key_text and not location.key_file.exists():
            raise WorkspaceError(
                f"the private key {location.key_file} is missing and will not be recreated: "
                "restore it, or name an enrolled one in $TREESHIP_A2A_KEY_FILE"
            )

    def refresh(self) -> None:
        """Read what is new in both copies. The markers are read even when the ledger fails."""
        with self.lock:
            try:
                revision = self.ledger.revision()
                if revision != self._revision:
                    self.read_ledger()
                    self._revision = revision
            except WorkspaceError:
                self._follow_move()
                raise
            finally:
                self.markers.refresh()
            if self._skipped_settled and self.book.loose:  # a marker that may outlive its lift
                self._verdict_only = False
                self.follower.rewind()
                self.read_ledger()

    def _follow_move(self) -> None:
        """Use the shared ledger from now on, if `init` has moved this one there."""
        if not self.ledger.remote:
            with suppress(WorkspaceError):
                config = read_config(self.location)
                if config.ledger_url and config.root == self.config.root:
                    self.config, self.ledger = config, open_ledger(self.location, config)

    def require_whole(self) -> None:
        for fault in self.follower.faults.copy().values():
            raise WorkspaceError(
                f"in the ledger {self.ledger.name}, {fault}. Restore a backup, or review "
                "`halt list` and run `session close --accept-loss`"
            )

    def read_ledger(self, query: Query | None = None) -> None:
        follower = self.follower
        with self.lock:
            entries = self.ledger.changes(follower.tip.seq, query)
            if follower.continues(entries):
                follower.advance(entries)
            elif follower.tip is START:
                self._read_from_start(entries)
            else:
                follower.restart(self.ledger.changes(START.seq, query))

    def _read_from_start(self, entries: list[Entry]) -> None:
        follower = self.follower
        orders = entries[:-1] if entries and entries[-1].kind == BLOCKED else entries
        verified = self._note.read(orders)
        self._skipped_settled = self._verdict_only and 0 < verified.orders == len(orders)
        if self._skipped_settled:
            kept = [orders[index] for index in verified.unsettled]
            follower.restart(kept + entries[len(orders) :], len(kept))
            return
        follower.restart(entries, verified.orders)
        is_sound = not (follower.faults or follower.ignored or self.book.loose)
        if is_sound and verified.orders < len(orders) <= follower.sound_rows:
            self._note.write(orders, self.book)
