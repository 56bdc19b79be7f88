"""A task's jobs in a pool of processes. Killing a worker would break the pool, so it is fenced."""

import os
import tempfile
import threading
import time
from functools import cache
from importlib import import_module
from typing import Any

from treeship_a2a.containment import processes, sockets
from treeship_a2a.containment.fence import Stopped, put_up
from treeship_a2a.containment.owner import POOL_WORK, Hold, Owner, holding

_POLL = 0.025
#: In a worker, by their marks: the task of its latest job, and those that left threads in it.
_owners: dict[int, Owner] = {}


class Job:
    """Made in the task's process, pickled, and called in the worker."""

    def __init__(self, owner: Owner, function: Any) -> None:
        name = f"treeship-a2a-stop-{os.urandom(12).hex()}"
        owner.stop_file = owner.stop_file or os.path.join(tempfile.gettempdir(), name)
        self._mark, self._stop_file = processes.mark_of(owner), owner.stop_file
        self._function = function

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        _prepare_worker(os.getpid())
        if os.path.exists(self._stop_file):
            raise Stopped
        for mark in [mark for mark, each in _owners.items() if not each.holds]:
            del _owners[mark]
        owner = _owners.setdefault(self._mark, Owner(None))
        owner.mark, owner.stop_file = self._mark, self._stop_file
        token = holding.set(Hold(owner, POOL_WORK, "a job"))
        try:
            return self._function(*arguments, **keywords)
        finally:
            holding.reset(token)


def as_failure(job: Any, *arguments: Any, **keywords: Any) -> Any:
    """A worker of multiprocessing's own pools dies of anything that is no Exception."""
    try:
        return job(*arguments, **keywords)
    except Stopped:
        raise RuntimeError("a halt stopped this job") from None


@cache
def _prepare_worker(_pid: int) -> None:
    # By name, as that module imports this one.
    for name in ("processes", "sockets", "threads"):
        import_module(f"{__package__}.{name}").install()
    threading.Thread(target=_watch_for_stops, name="treeship-stops", daemon=True).start()


def _watch_for_stops() -> None:
    while True:
        time.sleep(_POLL)
        for owner in _owners.copy().values():
            if owner.stop_file and os.path.exists(owner.stop_file):
                put_up(owner)
                sockets.wake(owner)
