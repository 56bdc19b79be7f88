"""Keeping locks, threads and connections from crossing a fork."""

import os
from typing import Protocol
from weakref import WeakSet


class Forkable(Protocol):
    def after_fork(self) -> None: ...


_tracked: WeakSet[Forkable] = WeakSet()


def reset_in_children(item: Forkable) -> None:
    """Call `item.after_fork()` in each forked child, for as long as `item` lives."""
    _tracked.add(item)


def _reset_all() -> None:
    for item in list(_tracked):
        item.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_all)
