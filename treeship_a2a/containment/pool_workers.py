"""A task's jobs in a pool of processes. Killing a worker would break the pool, so it is fenced."""

import _thread
import os
import tempfile
import time
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from treeship_a2a.containment import processes, sockets
from treeship_a2a.containment.fence import Stopped, put_up
from treeship_a2a.containment.owner import POOL_WORK, Hold, Owner, detached, thread_working_for

_POLL = 0.025
_JOB = "the present job"
#: In a worker, by their marks: the task of the present job, and those that left threads in it.
_owners: dict[int, Owner] = {}
_lock = _thread.allocate_lock()


class Job:
    """Made in the task's process, pickled, and called in the worker."""

    def __init__(self, owner: Owner, function: Any) -> None:
        name = f"treeship-a2a-stop-{os.urandom(12).hex()}"
        owner.stop_file = owner.stop_file or os.path.join(tempfile.gettempdir(), name)
        self._mark, self._stop_file = processes.mark_of(owner), owner.stop_file
        self._function = function

    def __reduce__(self) -> tuple[Any, ...]:
        """The worker is prepared first, as the function may be one that we wrap, as `os.system`."""
        return _blank_job_in_prepared_worker, (), vars(self)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if os.path.exists(self._stop_file):
            raise Stopped
        with _lock:
            owner = _owners.setdefault(self._mark, Owner(None))
            owner.mark, owner.stop_file = self._mark, self._stop_file
            owner.holds.add(hold := Hold(owner, POOL_WORK, _JOB))
        try:
            with thread_working_for(hold):
                return self._function(*arguments, **keywords)
        finally:
            hold.drop()
            _declare_leftovers(owner)


def _blank_job_in_prepared_worker() -> Job:
    _prepare_worker(os.getpid())
    return Job.__new__(Job)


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
    with detached():
        _thread.start_new_thread(_watch_for_stops, ())  # which a job that joins all threads misses


def _watch_for_stops() -> None:
    while True:
        time.sleep(_POLL)
        for owner in _owners.copy().values():
            if owner.stop_file and os.path.exists(owner.stop_file):
                put_up(owner)
                sockets.wake(owner)
            if not any(hold.name == _JOB for hold in owner.holds.copy()):
                _declare_leftovers(owner)


def _declare_leftovers(owner: Owner) -> None:
    """Tell the task's process whether anything that its jobs left here is still working."""
    declaration = Path(owner.leftovers_directory, str(os.getpid()))
    with _lock, detached(), suppress(OSError):
        if not any(hold.is_working() for hold in owner.holds.copy()):
            if not owner.holds and owner.mark:
                _owners.pop(owner.mark, None)
            declaration.unlink()
        elif not declaration.exists():
            declaration.parent.mkdir(exist_ok=True)
            declaration.touch()
