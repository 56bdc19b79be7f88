"""One view of every source's halts, and what keeps it from being complete.

The hook loads this module on every tool call, so it imports nothing that is slow to start.
"""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from treeship_a2a.core.actors import Actors
from treeship_a2a.core.errors import TreeshipError
from treeship_a2a.core.halts import LEDGER, HaltSet
from treeship_a2a.core.refusals import Verdict
from treeship_a2a.sources import demerzel
from treeship_a2a.sources.files import halt_file, loop_file
from treeship_a2a.sources.treeship import TreeshipSource
from treeship_a2a.store.chain import Chain
from treeship_a2a.store.location import Location


def is_strict(argument: bool | None = None) -> bool:
    """Whether a check that cannot run refuses."""
    return os.environ.get("TREESHIP_STRICT", "").strip() != "0" if argument is None else argument


class View:
    def __init__(self, location: Location, work: str = "task", *, once: bool = False) -> None:
        """`once` is for a process that wants one verdict, and need not know the past."""
        self._once = once
        self.location = location
        self.work = work
        self.halts = HaltSet()
        self.chain: Chain | None = None
        #: Why a source cannot be read, by its name. What it showed before stays in `halts`.
        self.problems: dict[str, str] = {}
        self._refreshing = threading.Lock()
        self.treeship = TreeshipSource(location.path)
        self.files = [halt_file(location.halt_file), *demerzel.sources()]
        if work == "loop":
            with suppress(FileNotFoundError):  # a deleted directory holds no stop
                self.files.append(loop_file(Path.cwd()))

    def open_chain(self) -> Chain:
        if self.chain is None:
            self.chain = Chain(self.location, self.halts, verdict_only=self._once)
        return self.chain

    def refresh(self) -> None:
        with self._refreshing:
            self.refresh_files()
            self.refresh_ledger()
            self.refresh_treeship()

    def refresh_files(self) -> None:
        for source in self.files:
            self.attempt(source.name, source.refresh, self.halts)

    def refresh_ledger(self) -> bool:
        return self.attempt(LEDGER, self._read_ledger)

    def refresh_treeship(self) -> None:
        self.attempt(self.treeship.name, self.treeship.refresh, self.halts)

    def attempt(self, name: str, step: Callable[..., object], *arguments: object) -> bool:
        """Run a step of the check. Whatever it raises, even a bug, is an outage and no more."""
        try:
            step(*arguments)
        except Exception as error:
            self.problems[name] = str(error) if isinstance(error, TreeshipError) else repr(error)
            return False
        self.problems.pop(name, None)
        return True

    def outage(self) -> str | None:
        return "; ".join(self.problems.copy().values()) or None

    def verdict(self, actors: Actors) -> Verdict | None:
        halts = self.halts
        # Locked, so that the receipt's `applied` and time are those of the decision.
        with halts.lock:
            now = time.time()
            match = halts.match(actors, self.work, lambda: now)
            return match and Verdict._make((*match, actors, self.work, halts.applied, now))

    def _read_ledger(self) -> None:
        is_first = self.chain is None or LEDGER in self.problems
        chain = self.open_chain()
        chain.refresh()
        chain.require_whole()
        if is_first:
            chain.require_key()
