"""The fence, which keeps a stopped task from starting any new effect."""

import asyncio
import linecache
import os
import sys
import time
from collections import Counter
from functools import cache
from time import monotonic
from types import FrameType
from typing import Any

from treeship_a2a.containment.origins import frames_of_work, is_called_by_app, is_in_finally
from treeship_a2a.containment.owner import Hold, Owner, current_hold, running_task

#: Seconds after a stop for which cleanup passes the fence.
CLEANUP_TIME = 5.0
#: Work that meets the fence this often without a pause is taken to spin.
_SPINNING = 20

_EFFECTS = {
    *("os.remove", "os.rmdir", "shutil.rmtree"),
    *("os.rename", "os.mkdir", "os.link", "os.symlink", "os.truncate", "os.chmod", "os.chown"),
    *("os.utime", "os.exec", "os.fork", "os.forkpty", "os.posix_spawn", "os.spawn", "os.system"),
    *("socket.connect", "sqlite3.connect", "subprocess.Popen"),
}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT


class Stopped(asyncio.CancelledError):
    """Raised where a stopped task would start an effect. It passes `except Exception`."""


def put_up(owner: Owner, cleanup_time: float = CLEANUP_TIME) -> None:
    """Begin a stop. The reaper does the rest. Safe from any thread."""
    if owner.stopped_at is None:
        owner.found = Counter(hold.kind for hold in owner.holds.copy() if hold.is_working())
        if cleanup_time:
            owner.cleanup = Owner(owner.conversation, contains=owner.contains)
            owner.cleanup.cleans_up_for = owner
        owner.asking_ends = owner.cleanup_ends = monotonic() + cleanup_time
        owner.stopped_at = owner.cleanup_ends - cleanup_time
        if owner.contains:
            _add_audit_hook()
            owner.is_fenced = True


def pass_fence() -> Owner | None:
    """Raise Stopped in a stopped task. Otherwise return the owner of what the caller starts."""
    hold = current_hold()
    if hold is None or not hold.is_owned():
        return None
    owner = hold.owner
    if not owner.is_fenced:
        return owner
    frames = list(frames_of_work(sys._getframe(1)))
    # A library's timers and connections keep the context of whichever task came first.
    is_callback = asyncio._get_running_loop() and not running_task()
    if is_callback and not is_called_by_app():
        return None
    if monotonic() < owner.cleanup_ends and (
        is_stop(sys.exception())
        or any(map(is_in_finally, frames))
        or any(frame.f_code.co_name in ("__exit__", "__aexit__") for frame in frames)
    ):
        return owner.cleanup
    hold.told_at = monotonic()
    _prevent_spinning(hold, frames)
    raise Stopped


def is_stop(error: BaseException | None) -> bool:
    """Whether `error` is a stop, or arose while one was being handled."""
    for _ in range(16):
        if error is None or isinstance(error, asyncio.CancelledError) or hasattr(error, "is_stop"):
            return error is not None
        error = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__context__
    return False


def _prevent_spinning(hold: Hold, frames: list[FrameType]) -> None:
    """A loop that swallows the stop may never reach its pause again, and starve all others."""
    loop, hold.attempts = asyncio._get_running_loop(), hold.attempts + 1
    if loop and hold.attempts == 1:
        loop.call_soon(_note_turn, hold)
    elif hold.attempts > _SPINNING and not loop:
        time.sleep(0.05)
    elif hold.attempts > _SPINNING:
        # Nothing can make it yield. The head of its loop is outside the `try` that catches all.
        sys.settrace(lambda *_: None)
        for frame in frames[1:]:
            frame.f_trace = _raise_at_head_of_loop


def _note_turn(hold: Hold) -> None:
    if hold.attempts > _SPINNING:
        sys.settrace(None)
    hold.attempts = 0


def _raise_at_head_of_loop(frame: FrameType, event: str, _: object) -> Any:
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip()
    if event == "line" and line.startswith(("while ", "for ")) and not is_stop(sys.exception()):
        raise Stopped
    return _raise_at_head_of_loop


@cache
def _add_audit_hook() -> None:
    """Not before the first stop: a hook cannot be removed, and slows every audited call."""

    def fence(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EFFECTS or (event == "open" and (arguments[2] or 0) & _WRITING):
            pass_fence()

    sys.addaudithook(fence)
