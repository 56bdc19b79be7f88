"""An open workspace: its ledger and markers, read into one verified order book."""

import threading
from collections.abc import Callable
from contextlib import suppress

from treeship_a2a.core.halts import Halt
from treeship_a2a.core.keys import Keyring
from treeship_a2a.core.state import START, Follower, OrderBook
from treeship_a2a.errors import WorkspaceError
from treeship_a2a.ledger.base import Ledger, Query
from treeship_a2a.ledger.config import Config, read_config
from treeship_a2a.ledger.markers import Markers
from treeship_a2a.ledger.sqlite import SqliteLedger
from treeship_a2a.settings import Location

#: Seconds for which a gate may reuse what it read from a local ledger. Orders wait this long
#: before they return, so no gate admits a later request on an earlier reading.
REUSE_WINDOW = 0.001


def open_ledger(location: Location, config: Config) -> Ledger:
    if not config.ledger_url:
        return SqliteLedger(location.ledger_file)
    try:
        from treeship_a2a.ledger.postgres import PostgresLedger
    except ImportError as error:
        raise WorkspaceError(
            f"a PostgreSQL ledger needs the `postgres` extra of treeship-a2a: {error}"
        ) from None
    return PostgresLedger(config.ledger_url)


class Reader:
    def __init__(
        self,
        location: Location,
        config: Config | None = None,
        concerns: Callable[[Halt], bool] | None = None,
    ) -> None:
        """`concerns` is for a process that wants one verdict: see `Follower`."""
        self.location = location
        self.config = config or read_config(location)
        self.ledger = open_ledger(location, self.config)
        self.keyring = Keyring(self.config.root, self.config.workspace_id)
        self.book = OrderBook(self.keyring)
        self.follower = Follower(self.book, concerns)
        self.markers = Markers(location.markers, self.book)
        #: Held from reading rows to applying them, so that an older reading never lands last.
        self.lock = threading.RLock()
        self._revision: object = None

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
                follower.restart(entries)
            else:
                follower.restart(self.ledger.changes(START.seq, query))
