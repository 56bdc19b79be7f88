"""Accounting for what a task sends to a process of the app's through multiprocessing.

Nothing can be seen of that process, so a job counts until the task has received an answer.
"""

from multiprocessing import connection, queues
from typing import Any
from weakref import WeakKeyDictionary, ref

from treeship_a2a.containment.fence import pass_fence
from treeship_a2a.containment.origins import is_started_by_app
from treeship_a2a.containment.owner import Dispatch, Owner, current_hold
from treeship_a2a.patching import patch

#: The queues and pipes that a task has made, which lead to its own processes.
_makers: WeakKeyDictionary[Any, "ref[Owner]"] = WeakKeyDictionary()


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


def _noting_maker(make: Any) -> Any:
    def noting(channel: Any, *arguments: Any, **keywords: Any) -> None:
        make(channel, *arguments, **keywords)
        if hold := current_hold():
            _makers[channel] = ref(hold.owner)

    return noting


def _noting_job(send: Any) -> Any:
    def noting(channel: Any, *arguments: Any, **keywords: Any) -> Any:
        owner = pass_fence() if current_hold() and is_started_by_app(channel) else None
        result = send(channel, *arguments, **keywords)
        if owner and _makers.get(channel) != ref(owner.cleans_up_for or owner):
            sent = _sent_by(owner) or _Sent(owner, "a job that it sent to another process")
            sent.unanswered += 1
        return result

    return noting


def _noting_answer(receive: Any) -> Any:
    def noting(*arguments: Any, **keywords: Any) -> Any:
        answer = receive(*arguments, **keywords)
        if (hold := current_hold()) and (sent := _sent_by(hold.owner)):
            sent.unanswered -= 1
            if not sent.unanswered:
                sent.drop()
        return answer

    return noting


def _sent_by(owner: Owner) -> _Sent | None:
    return next((hold for hold in owner.holds.copy() if isinstance(hold, _Sent)), None)
