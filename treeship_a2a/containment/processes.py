"""Marking the processes that a task starts, so that they are found wherever they go.

A mark is a random number that descendants inherit in two ways: in a variable, and on Linux as the
limit on file locks, which the kernel no longer applies. The second outlives `env -i`. A child can
fork before its starter next runs, so it must be born with the limit: this process takes it on for
the moment of the spawn, and meanwhile starts no other.
"""

import os
import secrets
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import count
from multiprocessing.process import BaseProcess
from threading import RLock
from time import monotonic, sleep
from typing import Any, ClassVar
lazy import resource

import psutil

from treeship_a2a.containment import origins
from treeship_a2a.containment.asyncio_tasks import loop_classes
from treeship_a2a.containment.fence import pass_fence
from treeship_a2a.containment.owner import Owner, current_hold, detached, holding
from treeship_a2a.patching import patch, patch_everywhere
from treeship_a2a.settings import TASK_VARIABLE, environment

_HAS_LIMIT, _RLIMIT_LOCKS = sys.platform == "linux", 10
#: Popen's arguments before `env`.
_BEFORE_ENV = 10
_FAMILY_BITS, _NUMBER_BITS = 31, 31
#: Seconds within which `os.system` has started its shell, as it cannot hold the lock until then.
_SYSTEM_START = 0.05
_ON_ARRIVAL = "_treeship_a2a_mark"
_numbers = count(1)


class _Births:
    lock = RLock()
    #: This process's own limit, while it has a task's mark in its place.
    own_limit: int | None = None
    #: When each call of `os.system` that is no task's began.
    systems: ClassVar[list[float]] = []


def install() -> None:
    patch(subprocess.Popen, "__init__", _marking_popen)
    patch(subprocess.Popen, "wait", _raising_after)
    patch(subprocess, "_fork_exec", _marking_fork_exec)
    patch(sys.modules.get("_posixsubprocess"), "fork_exec", _taking_turns)  # multiprocessing's
    patch(BaseProcess, "start", _marking_process)
    patch_everywhere(os, "system", _marking_system)
    patch_everywhere(os, "posix_spawn", _marking_posix_spawn)
    patch_everywhere(os, "posix_spawnp", _marking_posix_spawn)
    for loop in loop_classes()[1:]:  # asyncio's own uses Popen
        patch(loop, "subprocess_exec", _marking_transport)
        patch(loop, "subprocess_shell", _marking_transport)
    _follow_forks()


def mark_of(owner: Owner) -> int:
    """The mark for a process that `owner` is about to have."""
    owner.mark = owner.mark or family_of(os.getpid()) << _NUMBER_BITS | next(_numbers)
    owner.empty_scans = 0
    return owner.mark


@cache
def family_of(_pid: int) -> int:
    """What all of this process's marks begin with."""
    return 1 << _FAMILY_BITS | secrets.randbits(_FAMILY_BITS)


def by_family() -> dict[int, list[str]]:
    """The names of all living processes that some task started, whichever process ran it."""
    found: dict[int, list[str]] = {}
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE:
                for family in {mark >> _NUMBER_BITS for mark in _marks_on(process)}:
                    found.setdefault(family, []).append(f"{process.name()} (pid {process.pid})")
    return found


def scan(owners: Iterable[Owner]) -> None:
    """Find the living processes of these owners, by their marks and by their parents."""
    by_mark = {owner.mark: owner for owner in owners}
    known = {owner: owner.processes.copy() for owner in by_mark.values()}
    owner_of = {process: owner for owner, processes in known.items() for process in processes}
    ourselves, children = psutil.Process(), dict[int, list[psutil.Process]]()
    found: list[tuple[psutil.Process, Owner]] = []
    for pid in psutil.pids():
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            if pid == ourselves.pid or process.create_time() < ourselves.create_time():
                continue
            if owner := owner_of.get(process) or next(
                filter(None, map(by_mark.get, _marks_on(process))), None
            ):
                found.append((process, owner))
            else:
                children.setdefault(process.ppid(), []).append(process)
    alive: dict[Owner, dict[psutil.Process, str]] = {owner: {} for owner in known}
    for process, owner in found:
        found += [(child, owner) for child in children.pop(process.pid, ())]
        with suppress(psutil.Error), process.oneshot():
            if process.status() != psutil.STATUS_ZOMBIE:
                alive[owner][process] = f"{process.name()} (pid {process.pid})"
    for owner, processes in alive.items():
        owner.processes.update(processes)  # in place, as the task may be adding one
        for ended in known[owner].keys() - processes.keys():
            owner.processes.pop(ended, None)
        is_busy = any(hold.is_working() for hold in owner.holds.copy())
        owner.empty_scans = 0 if owner.processes or is_busy else owner.empty_scans + 1


def _marks_on(process: psutil.Process) -> Iterator[int]:
    with suppress(psutil.AccessDenied, OSError):
        if _HAS_LIMIT:
            yield process.rlimit(_RLIMIT_LOCKS)[0]
    with suppress(psutil.AccessDenied, OSError, ValueError):
        yield from map(int, process.environ().get(TASK_VARIABLE, "").split())


def _marked(env: Any, owner: Owner) -> dict[Any, Any]:
    """A task of a server that is itself some task's process keeps that mark too."""
    inherited = environment()
    marks = f"{inherited.get(TASK_VARIABLE, '')} {mark_of(owner)}".lstrip()
    return {**(inherited if env is None else env), TASK_VARIABLE: marks}


def _adopt(pid: int, owner: Owner) -> None:
    mark = mark_of(owner)
    with suppress(psutil.Error, OSError):
        process = psutil.Process(pid)
        owner.processes[process] = f"pid {pid}"
        _limit(process, mark)
    if not len(owner.processes) % 64:
        for ended in owner.ended_processes():
            owner.processes.pop(ended, None)


def _limit(process: psutil.Process, mark: int) -> None:
    if _HAS_LIMIT:
        with suppress(psutil.Error, OSError, ValueError):
            process.rlimit(_RLIMIT_LOCKS, (mark, process.rlimit(_RLIMIT_LOCKS)[1]))


@contextmanager
def _spawning_for(owner: Owner | None) -> Iterator[None]:
    with _Births.lock:
        if owner:
            while monotonic() < max(_Births.systems, default=0) + _SYSTEM_START:
                sleep(0.001)
            _Births.own_limit = psutil.Process().rlimit(_RLIMIT_LOCKS)[0] if _HAS_LIMIT else None
            _limit(psutil.Process(), mark_of(owner))
        try:
            yield
        finally:
            _take_back_limit()


def _take_back_limit() -> None:
    if _Births.own_limit is not None:
        _limit(psutil.Process(), _Births.own_limit)
        _Births.own_limit = None


def _marking_fork_exec(fork_exec: Any) -> Any:
    def marking(*arguments: Any) -> Any:
        with _spawning_for(pass_fence()):
            return fork_exec(*arguments)

    return marking


def _taking_turns(fork_exec: Any) -> Any:
    def in_turn(*arguments: Any) -> Any:
        with _spawning_for(None):
            return fork_exec(*arguments)

    return in_turn


def _marking_popen(initialise: Any) -> Any:
    def marking(popen: Any, *arguments: Any, **keywords: Any) -> None:
        owner = pass_fence()
        if owner and len(arguments) <= _BEFORE_ENV:
            keywords["env"] = _marked(keywords.get("env"), owner)
        initialise(popen, *arguments, **keywords)
        if owner:
            _adopt(popen.pid, owner)

    return marking


def _raising_after(wait: Any) -> Any:
    def raising(*arguments: Any, **keywords: Any) -> Any:
        """Its caller would take a process that we ended for one that failed, and go on."""
        status = wait(*arguments, **keywords)
        pass_fence()
        return status

    return raising


def _marking_system(system: Any) -> Any:
    def marking(command: Any) -> Any:
        if os.name == "posix" and pass_fence():
            sys.audit("os.system", os.fsencode(command))
            shell = os.posix_spawn("/bin/sh", ["sh", "-c", command], environment())
            return os.waitpid(shell, 0)[1]
        with _Births.lock:
            _Births.systems.append(began := monotonic())
        try:
            return system(command)
        finally:
            _Births.systems.remove(began)

    return _raising_after(marking)


def _marking_posix_spawn(spawn: Any) -> Any:
    def marking(path: Any, argv: Any, env: Any, /, **keywords: Any) -> Any:
        owner = pass_fence()
        with _spawning_for(owner):
            pid = spawn(path, argv, _marked(env, owner) if owner else env, **keywords)
        if owner:
            _adopt(pid, owner)
        return pid

    return marking


def _marking_transport(spawn: Any) -> Any:
    async def marking(*arguments: Any, **keywords: Any) -> Any:
        if (owner := pass_fence()) is None:
            return await spawn(*arguments, **keywords)
        keywords["env"] = _marked(keywords.get("env"), owner)
        transport, protocol = await spawn(*arguments, **keywords)
        _adopt(transport.get_pid(), owner)
        return transport, protocol

    return marking


class _Call(partial[Any]):
    """It is made in the process that unpickles it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return self.func, self.args


def _self_marking(owner: Owner) -> list[_Call]:
    """A fork server's child is not born of us, and so takes the mark before it runs its target."""
    calls = [_Call(os.putenv, TASK_VARIABLE, _marked({}, owner)[TASK_VARIABLE])]
    if _HAS_LIMIT and resource.getrlimit(_RLIMIT_LOCKS)[1] == resource.RLIM_INFINITY:
        limits = mark_of(owner), resource.RLIM_INFINITY
        calls.append(_Call(resource.setrlimit, _RLIMIT_LOCKS, limits))
    return calls


def _marking_process(start: Any) -> Any:
    def marking(process: Any) -> None:
        owner = pass_fence()
        if owner and origins.runs_app_code(process):
            vars(process)[_ON_ARRIVAL] = _self_marking(owner)
            try:
                start(process)
            finally:
                del vars(process)[_ON_ARRIVAL]
            _adopt(process.pid, owner)
        else:
            with detached():  # a pool's or a manager's
                start(process)

    return marking


@cache
def _follow_forks() -> None:
    def owner() -> Owner | None:
        hold = current_hold()
        if hold is None or not hold.is_owned():
            return None
        return hold.owner.cleanup if hold.owner.is_fenced else hold.owner

    def before() -> None:
        if forking := owner():
            mark_of(forking)

    def in_child() -> None:
        _Births.lock = RLock()
        _take_back_limit()
        if forking := owner():
            os.putenv(TASK_VARIABLE, _marked({}, forking)[TASK_VARIABLE])
            _limit(psutil.Process(), mark_of(forking))
            holding.set(None)  # its copy of the task never hears of a stop, and is ended whole

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before, after_in_child=in_child)
