"""Accounting for what a task sends to a process of the app's through multiprocessing.

Nothing can be seen of that process, so a job counts until the task has received an answer.
"""

import sys
from contextlib import suppress
from multiprocessing import connection, managers, queues
from typing import Any
from weakref import WeakKeyDictionary, ref

from treeship_a2a.containment.fence import pass_fence
from treeship_a2a.containment.owner import Dispatch, Owner, current_hold, is_used_by_app
from treeship_a2a.patching import patch

_POOL_CALLS = ("apply_async", "map_async", "starmap_async", "imap", "imap_unordered")
#: Where the result of a manager's pool keeps its hold.
_JOB = "_treeship_a2a_job"
#: The queues and pipes that a task has made, which lead to its own processes.
_makers: WeakKeyDictionary[Any, ref[Owner]] = WeakKeyDictionary()


class _Sent(Dispatch):
    unanswered = 0


def install() -> None:
    for kind, send, receive in (
        (queues.Queue, "put", "get"),
        (queues.JoinableQueue, "put", "get"),
        (queues.SimpleQueue, "put", "get"),
        (connection.Connection, "send", "recv"),
    ):
        patch(kind, "__init__", _noting_maker)
        patch(kind, send, _noting_job)
        patch(kind, receive, _noting_answer)
    patch(queues.JoinableQueue, "join", _noting_answer)
    patch(managers.BaseProxy, "__init__", _noting_maker)
    patch(managers.BaseProxy, "_callmethod", _following_manager)


def _following_manager(call: Any) -> Any:
    of_queue = dict.fromkeys(("put", "put_nowait"), _noting_job(call))
    of_queue |= dict.fromkeys(("get", "get_nowait", "join"), _noting_answer(call))
    of_pool, of_result = dict.fromkeys(_POOL_CALLS, _noting_pool_job(call)), _noting_result(call)

    def following(proxy: Any, method: str, *arguments: Any, **keywords: Any) -> Any:
        # Asked of its type, as a Namespace would put the question to its manager.
        wrapped = of_queue if hasattr(type(proxy), "qsize") else of_pool
        chosen = of_result if _JOB in vars(proxy) else wrapped.get(method, call)
        return chosen(proxy, method, *arguments, **keywords)

    return following


def _noting_pool_job(submit: Any) -> Any:
    def noting(pool: Any, *arguments: Any, **keywords: Any) -> Any:
        owner = pass_fence()
        result = submit(pool, *arguments, **keywords)
        if owner and isinstance(result, managers.BaseProxy):
            vars(result)[_JOB] = Dispatch(owner, "a job that it gave to a manager's pool")
        return result

    return noting


def _noting_result(call: Any) -> Any:
    def noting(result: Any, *arguments: Any, **keywords: Any) -> Any:
        try:
            return call(result, *arguments, **keywords)
        finally:
            with suppress(OSError, EOFError):  # the manager has gone
                is_exhausted = isinstance(sys.exception(), StopIteration)
                if is_exhausted or (hasattr(type(result), "ready") and call(result, "ready")):
                    vars(result)[_JOB].drop()

    return noting


def _noting_maker(make: Any) -> Any:
    def noting(channel: Any, *arguments: Any, **keywords: Any) -> None:
        make(channel, *arguments, **keywords)
        if hold := current_hold():
            with suppress(TypeError):  # a manager's proxy of a list or a dict
                _makers[channel] = ref(hold.owner)

    return noting


def _noting_job(send: Any) -> Any:
    def noting(channel: Any, *arguments: Any, **keywords: Any) -> Any:
        owner = pass_fence() if is_used_by_app(channel) else None
        result = send(channel, *arguments, **keywords)
        if owner and _makers.get(channel) != ref(owner.cleans_up_for or owner):
            sent = _sent_by(owner) or _Sent(owner, "a job that it sent to another process")
            sent.unanswered += 1
        return result

    return noting


def _noting_answer(receive: Any) -> Any:
    def noting(channel: Any, *arguments: Any, **keywords: Any) -> Any:
        answer = receive(channel, *arguments, **keywords)
        hold = current_hold()
        if hold and (sent := _sent_by(hold.owner)) and is_used_by_app(channel):
            sent.unanswered -= 1
            if not sent.unanswered:
                sent.drop()
        return answer

    return noting


def _sent_by(owner: Owner) -> _Sent | None:
    return next((hold for hold in owner.holds.copy() if isinstance(hold, _Sent)), None)
