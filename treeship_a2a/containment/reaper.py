"""The thread that ends what stopped tasks own, and looks for what finished ones left running."""

import asyncio
import io
import logging
import os
import shutil
import sys
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import monotonic, thread_time
from types import FrameType
from typing import Any

import psutil

from treeship_a2a.containment import processes, queues, sockets
from treeship_a2a.containment.asyncio_tasks import cancel_if_due
from treeship_a2a.containment.fence import pass_fence, put_up
from treeship_a2a.containment.origins import frames_awaiting, frames_of_work, is_app_file
from treeship_a2a.containment.owner import PROCESS, Hold, Owner, detached

logger = logging.getLogger("treeship_a2a")

#: Seconds between rounds while a stop is under way, and after that.
_BRISK, _SLOW = 0.01, 0.25
#: Seconds between scans for the processes that finished tasks left behind.
_LEFTOVER_SCAN = 2.0
#: Seconds from SIGTERM to SIGKILL, and from the stop until SIGKILL follows at once.
_TERM_TIME, _LAST_TERM = 0.1, 0.5
#: Seconds for the executor's own `cancel` to begin, before we end what it may be looking for.
_HEAD_START = 0.008
_FILES = (io.FileIO, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)


class _Reaper:
    def __init__(self) -> None:
        self._owners: set[Owner] = set()
        self._wake = threading.Event()
        #: Stopped owners that have had their first round.
        self._met: set[Owner] = set()
        #: When each process that was sent SIGTERM is to be killed.
        self._kill_at: dict[psutil.Process, float] = {}
        #: Loops that have yet to run the cancellations last sent to them.
        self._busy_loops: set[asyncio.AbstractEventLoop] = set()
        self._scanned_at = 0.0
        with detached():
            threading.Thread(target=self._run, name="treeship-reaper", daemon=True).start()

    def watch(self, owners: Sequence[Owner]) -> None:
        was_idle = not self._owners
        self._owners.update(owners)
        if was_idle or any(owner.stopped_at for owner in owners):
            self._wake.set()

    def _run(self) -> None:
        while True:
            is_brisk, began = False, thread_time()
            try:
                is_brisk = self._make_round()
            except Exception:
                logger.exception("a round of ending stopped tasks' work failed")
            rest = min(max(_BRISK, 2 * (thread_time() - began)), _TERM_TIME) if is_brisk else _SLOW
            self._wake.wait(rest if self._owners else None)
            self._wake.clear()

    def _make_round(self) -> bool:
        now, owners = monotonic(), self._owners.copy()
        stopped = [o for o in owners if o.stopped_at and now >= o.stopped_at + _HEAD_START]
        new = [owner for owner in stopped if owner not in self._met]
        self._met.update(new)
        self._end_in_process(stopped)
        self._fence_open_files([owner for owner in new if owner.is_fenced])
        is_brisk = any(now < owner.cleanup_ends + 1 and owner.remains() for owner in owners)
        cleanups = [owner.cleanup for owner in stopped if owner.cleanup]
        if marked := [owner for owner in (*owners, *cleanups) if owner.may_have_processes()]:
            doomed = [owner for owner in stopped if owner.is_fenced and not owner.is_finished]
            # A scan takes tens of milliseconds on a busy machine, so one serves every task.
            rest = 0 if is_brisk else _SLOW if stopped else _LEFTOVER_SCAN
            if now >= self._scanned_at + rest:
                self._kill_overdue()
                processes.scan(marked)
                self._scanned_at = monotonic()
            self._terminate(doomed)
        for owner in owners:
            if owner.cleanup and now >= owner.cleanup_ends and not owner.cleanup.stopped_at:
                put_up(owner.cleanup, cleanup_time=0)
                self._owners.add(owner.cleanup)
            is_done = not owner.remains() and (not owner.cleanup or owner.cleanup.stopped_at)
            is_being_read = owner.stop_file and now < (owner.stopped_at or 0) + _SLOW
            if is_done and not is_being_read and not owner.has_anything():
                self._forget(owner)
        return is_brisk

    def _forget(self, owner: Owner) -> None:
        self._owners.discard(owner)
        self._met.discard(owner)
        if owner.stop_file:
            Path(owner.stop_file).unlink(missing_ok=True)
            shutil.rmtree(owner.leftovers_directory, ignore_errors=True)

    def _end_in_process(self, stopped: list[Owner]) -> None:
        by_loop: dict[asyncio.AbstractEventLoop, list[Hold]] = {}
        queues.wake()
        for owner in stopped:
            if owner.is_fenced:
                sockets.wake(owner)
                if owner.stop_file:
                    with suppress(OSError):  # its jobs then go on, and are named as survivors
                        Path(owner.stop_file).touch(exist_ok=False)
            for hold in owner.holds.copy():
                unit = hold.unit
                if isinstance(unit, asyncio.Task):
                    by_loop.setdefault(unit.get_loop(), []).append(hold)
                elif (
                    isinstance(unit, Future | threading.Timer)
                    and owner.is_fenced
                    and hold.is_owned()
                ):
                    unit.cancel()
        for loop in by_loop.keys() - self._busy_loops:
            with suppress(RuntimeError):  # it has closed
                self._busy_loops.add(loop)
                loop.call_soon_threadsafe(self._cancel, loop, by_loop[loop])
        self._busy_loops.intersection_update(by_loop)

    def _cancel(self, loop: asyncio.AbstractEventLoop, holds: list[Hold]) -> None:
        self._busy_loops.discard(loop)
        for hold in holds:
            cancel_if_due(hold)

    def _fence_open_files(self, owners: list[Owner]) -> None:
        """Writing to an open file raises no audit event, so look for those in the app's hands."""
        units = [hold.unit for owner in owners for hold in owner.holds.copy()]
        frames: list[FrameType] = []
        for task in (unit for unit in units if isinstance(unit, asyncio.Task)):
            frames += frames_awaiting(task)
        for thread, innermost in sys._current_frames().items() if units else ():
            if thread != threading.get_ident():  # or this frame would keep itself and all those
                frames += frames_of_work(innermost)
        for frame in frames:
            if is_app_file(frame.f_code.co_filename) and frame.f_code.co_name != "<module>":
                for value in list(frame.f_locals.values()):
                    if issubclass(type(value), _FILES) and "write" not in vars(value):
                        value.write = partial(_write_past_fence, weakref.ref(value))

    def _terminate(self, owners: list[Owner]) -> None:
        now, earlier, self._kill_at = monotonic(), self._kill_at, {}
        for owner in owners:
            # A tree that keeps forking gets no more time for its late members.
            due = min(now + _TERM_TIME, (owner.stopped_at or now) + _LAST_TERM)
            for process, name in owner.processes.copy().items():
                self._kill_at[process] = earlier.get(process, due)
                if process not in earlier:
                    with suppress(psutil.Error):  # psutil signals no other process that got its pid
                        process.terminate() if due > now else process.kill()
                        owner.found[PROCESS] += 1
                        logger.warning("ending %s, which a halted task started", name)

    def _kill_overdue(self) -> None:
        for process, due in self._kill_at.items():
            if monotonic() >= due:
                with suppress(psutil.Error):
                    process.kill()


def _write_past_fence(reference: weakref.ref[Any], data: Any) -> Any:
    """The file is held weakly, as one that is never closed is flushed when it is dropped."""
    pass_fence()
    file: Any = reference()
    return type(file).write(file, data)


_reapers: dict[int, _Reaper] = {}


def watch(owners: Sequence[Owner]) -> None:
    """End what these own if they are stopped, and follow it until nothing remains."""
    pid = os.getpid()  # a forked child has no thread, and its parent's tasks are not its own
    if pid not in _reapers:
        _reapers.setdefault(pid, _Reaper())
    _reapers[pid].watch(owners)
