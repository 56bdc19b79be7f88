"""Telling the app's own code from that of installed libraries, and cleanup from work."""

import asyncio
import gc
import linecache
import os
import sys
import sysconfig
import threading
import tokenize
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context
from functools import cache, lru_cache, partial
from inspect import CO_VARARGS
from itertools import pairwise, takewhile
from math import inf
from types import CodeType, FrameType, MethodType, ModuleType
from typing import Any

import anyio

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_ASYNCIO = os.path.dirname(asyncio.__file__) + os.sep
_ANYIO = os.path.dirname(anyio.__file__) + os.sep
_NOT_THE_APP = (sysconfig.get_path("stdlib") + os.sep, _OURS, "<frozen")
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")
_OUR_NAMES = ("HaltMiddleware", "guard_executor", "treeship_a2a")
#: Where an event loop calls a task or a callback. What lies below only started the loop.
_LOOP_ENTRIES = frozenset({"_run", "run", "run_until_complete"})
_POOLS = ("pool", "futures.process", "process_executor")
_IDLE_IN = frozenset({"Event.wait", "Queue.get", "MemoryObjectReceiveStream.receive"})

_app_packages: set[str] = set()


def find_app_packages() -> None:
    """An app may be installed like any library. It is then the package that imports this one."""
    for name, module in sys.modules.copy().items():
        if type(module) is ModuleType and not vars(module).keys().isdisjoint(_OUR_NAMES):
            top = sys.modules.get(name.partition(".")[0], module)
            file = vars(top).get("__file__") or vars(module).get("__file__") or _OURS
            if not file.startswith(_OURS):
                _app_packages.add(file.removesuffix("__init__.py"))
    is_app_file.cache_clear()


@cache
def is_app_file(file: str) -> bool:
    if file.endswith((".pyx", ".pxi")):  # Cython's, named as in the tree that it was built from
        return False
    if file.startswith(tuple(_app_packages)):
        return True
    return not file.startswith(_NOT_THE_APP) and not any(part in file for part in _INSTALLED)


def code_of(work: Any) -> CodeType | None:
    """Of a function, a method, a partial or a coroutine."""
    while isinstance(work, partial):
        work = work.func
    if asyncio.iscoroutine(work):
        return getattr(work, "cr_code", None)
    code = getattr(work, "__code__", None) if callable(work) else None
    return code if isinstance(code, CodeType) else None


def is_app_code(work: Any) -> bool:
    return (code := code_of(work)) is not None and is_app_file(code.co_filename)


def name_of(work: Any) -> str:
    code = code_of(getattr(work, "__wrapped__", work))
    return code.co_qualname if code else type(work).__name__


def is_started_by_app(started: object = None) -> bool:
    """Whether the app's code is the caller, leaving out asyncio and wrappers around `started`."""
    for frame in frames_of_work(sys._getframe(1)):
        code = frame.f_code
        if is_app_file(code.co_filename):
            return True
        if not code.co_filename.startswith((_OURS, _ASYNCIO)) and not _is_given(frame, started):
            return False
    return False


def does_nothing_but_call(called: object) -> bool:
    """Whether this asyncio task was made for the one call, as by `wait_for` or from a thread."""
    return all(
        frame.f_code.co_filename.startswith((_OURS, _ASYNCIO, _ANYIO)) or _is_given(frame, called)
        for frame in frames_of_work(sys._getframe(1))
    )


def _is_given(frame: FrameType, argument: object) -> bool:
    names = frame.f_code.co_varnames[: frame.f_code.co_argcount] if argument else ()
    return any(frame.f_locals.get(name) is argument for name in names)


def is_called_by_app() -> bool:
    """Whether any of the app's code lies between the caller and the start of its work."""
    return any(is_app_file(frame.f_code.co_filename) for frame in frames_of_work(sys._getframe(1)))


def runs_app_code(worker: Any) -> bool:
    """Whether the app starts this thread or process, or has it run or carry its own things."""
    target = getattr(worker, "_target", None) or getattr(worker, "function", None)
    while isinstance(target, partial):
        target = target.func
    if is_app_code(type(worker).run) or is_app_code(target) or is_started_by_app(worker):
        return True
    if (getattr(target, "__module__", None) or "").endswith(_POOLS):  # it carries an initializer
        return False
    arguments, keywords = getattr(worker, "_args", ()), getattr(worker, "_kwargs", {})
    carried = (getattr(target, "__self__", None), *arguments, *keywords.values())
    return any(isinstance(each, Context | Future) or is_app_code(each) for each in carried)


def frames_of_work(frame: FrameType | None) -> Iterator[FrameType]:
    """From `frame` outwards, to the start of its thread, asyncio task or callback."""
    while frame:
        code = frame.f_code
        if code.co_name in _LOOP_ENTRIES and code.co_filename.startswith(_ASYNCIO):
            return
        yield frame
        frame = frame.f_back


def is_in_finally(frame: FrameType) -> bool:
    code = frame.f_code
    return is_app_file(code.co_filename) and _is_finally_line(code, frame.f_lineno)


@lru_cache(maxsize=4096)
def _is_finally_line(code: CodeType, line: int) -> bool:
    """With no exception under way, only the source shows that a line is in a `finally` block."""
    source = iter(linecache.getlines(code.co_filename)[code.co_firstlineno - 1 : line])
    margin, begins_statement = inf, True
    with suppress(tokenize.TokenError, SyntaxError):  # `line` may be inside a statement
        for kind, text, (_, column), *_ in tokenize.generate_tokens(source.__next__):
            if kind == tokenize.NEWLINE:
                begins_statement = True
            elif begins_statement and text.strip() and kind != tokenize.COMMENT:
                begins_statement = False
                if column <= margin:
                    margin = column if text == "finally" else inf
    return margin < inf


def takes_arguments(code: CodeType) -> bool:
    """Whether it is handed anything, unlike a method that loops over its own object's state."""
    names = (*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], *code.co_freevars)
    return any(name not in ("self", "cls") for name in names)


@lru_cache(maxsize=4096)
def is_errand(code: CodeType) -> bool:
    """Whether it is handed one thing to do, unlike a service, which loops while it lives."""
    lines = [linecache.getline(code.co_filename, n).lstrip() for *_, n in code.co_lines() if n]
    is_decorator = code.co_flags & CO_VARARGS
    loops = not any(lines) or any(line.startswith("while ") for line in lines)
    return takes_arguments(code) and not is_decorator and not loops


def awaiting(task: asyncio.Task[Any]) -> Iterator[Any]:
    """The task's coroutine, the coroutine or async generator that it awaits, and so on."""
    step: Any = task.get_coro()
    while True:
        if type(step).__name__.startswith("async_generator_a"):  # it has no attribute for that
            step = gc.get_referents(step)[0]
        if not hasattr(step, "cr_await") and not hasattr(step, "ag_await"):
            return
        yield step
        step = getattr(step, "cr_await", None) or getattr(step, "ag_await", None)


def frames_awaiting(task: asyncio.Task[Any]) -> list[FrameType]:
    steps = awaiting(task)
    frames = (getattr(each, "cr_frame", None) or getattr(each, "ag_frame", None) for each in steps)
    return [frame for frame in frames if frame]


def is_running_app_code(unit: object) -> bool:
    """Of an asyncio task or a thread."""
    if isinstance(unit, threading.Thread):
        return is_in_app_code(unit)
    if not isinstance(unit, asyncio.Task):
        return False
    if asyncio._get_running_loop() and unit is asyncio.current_task():
        return is_called_by_app()
    return any(is_app_file(frame.f_code.co_filename) for frame in frames_awaiting(unit))


def is_idle(unit: object) -> bool:
    """Whether an asyncio task or a thread has nothing to do until it is handed something."""
    if isinstance(unit, asyncio.Task):
        # Not deep in a library, where a request in flight waits in the same ways.
        codes = [frame.f_code for frame in frames_awaiting(unit)]
        codes = [code for code in codes if not code.co_filename.startswith(_OURS)]
        return any(
            called.co_qualname in _IDLE_IN
            and (caller is codes[0] or is_app_file(caller.co_filename))
            for caller, called in pairwise(codes)
        ) and not _has_time_limit(unit)
    return any(frame.f_code.co_qualname == "Queue.get" for frame in _stack_of(unit))


def _has_time_limit(task: asyncio.Task[Any]) -> bool:
    """Whether the app's code waits inside a timeout. A coroutine holds the `__exit__` of each."""
    steps = (each for each in awaiting(task) if is_app_code(each))
    blocks = (each.__self__ for each in gc.get_referents(*steps) if type(each) is MethodType)
    return any(
        (isinstance(block, asyncio.Timeout) and block.when() is not None)
        or (isinstance(block, anyio.CancelScope) and block.deadline < inf)
        for block in blocks
    )


def is_in_library(frame: FrameType | None) -> bool:
    """Whether installed code lies between this frame and the app's."""
    files = (each.f_code.co_filename for each in frames_of_work(frame))
    inner = takewhile(lambda file: not is_app_file(file), files)
    return any(part in file for file in inner if not file.startswith(_OURS) for part in _INSTALLED)


def is_parked(thread: object) -> bool:
    """Whether it waits for an empty queue with no time limit, and so never wakes by itself."""
    return any(
        frame.f_code.co_qualname == "Queue.get"
        and frame.f_locals["timeout"] is None
        and frame.f_locals["block"]
        and frame.f_locals["self"].not_empty._waiters
        for frame in _stack_of(thread)
    )


def is_in_app_code(thread: object) -> bool:
    """Not on an event loop, which runs anybody's."""
    files = [frame.f_code.co_filename for frame in _stack_of(thread)]
    return any(map(is_app_file, files)) and not any(file.startswith(_ASYNCIO) for file in files)


def _stack_of(thread: object) -> Iterator[FrameType]:
    frame = sys._current_frames().get(getattr(thread, "ident", None) or 0)
    while frame:
        yield frame
        frame = frame.f_back
