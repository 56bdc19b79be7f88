"""Following jobs through the app's anyio memory streams, as through its queues."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from anyio.streams import memory

from treeship_a2a.containment import handovers, queues
from treeship_a2a.containment.origins import is_started_by_app
from treeship_a2a.containment.owner import inherited_hold, is_used_by_app
from treeship_a2a.patching import patch


def install() -> None:
    patch(memory.MemoryObjectSendStream, "send", _noting_waiting_sender)
    # The calls that wait try these first, even if they began before we came.
    patch(memory.MemoryObjectSendStream, "send_nowait", _noting_sender)
    patch(memory.MemoryObjectReceiveStream, "receive_nowait", _noting_receiver)


@contextmanager
def _handing_over(stream: Any, item: Any) -> Iterator[None]:
    queues.note_writer(stream._state, is_apps=True)
    handed = handovers.note_item(stream._state, item)
    try:
        yield
    except BaseException:
        if handed:
            handed.withdraw(item)
        raise


def _noting_waiting_sender(send: Any) -> Any:
    async def noting(stream: Any, item: Any) -> None:
        with _handing_over(stream, item) if is_used_by_app(stream) else nullcontext():
            await send(stream, item)

    return noting


def _noting_sender(send: Any) -> Any:
    def noting(stream: Any, item: Any) -> None:
        waiting = [*stream._state.waiting_receivers.values()]
        outer = sys._getframe(1).f_back
        is_counted = outer and outer.f_globals is globals()  # by our wrapper around `send`
        is_new = not is_counted and is_used_by_app(stream)
        with _handing_over(stream, item) if is_new else nullcontext():
            send(stream, item)
        for receiver in waiting:
            if hasattr(receiver, "item") and (task := getattr(receiver.task_info, "_task", None)):
                handovers.note_taken(stream._state, item, task())

    return noting


def _noting_receiver(receive: Any) -> Any:
    def noting(stream: Any) -> Any:
        queues.note_borrower(stream._state)
        if inherited_hold() and is_started_by_app(stream):
            queues.note_reader(stream._state, is_apps=True)
        item = receive(stream)
        handovers.note_taken(stream._state, item)
        return item

    return noting
