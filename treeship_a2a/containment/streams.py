"""Following jobs through the app's anyio memory streams, as through its queues."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream

from treeship_a2a.containment import handovers, queues
from treeship_a2a.containment.origins import is_started_by_app
from treeship_a2a.containment.owner import detached, holding, is_used_by_app
from treeship_a2a.patching import patch


def install() -> None:
    patch(MemoryObjectSendStream, "send", _noting_waiting_sender)
    # The calls that wait try these first, even if they began before we came.
    patch(MemoryObjectSendStream, "send_nowait", _noting_sender)
    patch(MemoryObjectReceiveStream, "receive_nowait", _noting_receiver)


@contextmanager
def _handing_over(stream: Any, item: Any) -> Iterator[None]:
    queues.note_writer(stream._state)
    handed = handovers.note_item(stream._state, item)
    try:
        with detached():  # `send` calls `send_nowait`, which must not count it again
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
        with _handing_over(stream, item) if is_used_by_app(stream) else nullcontext():
            send(stream, item)
        for receiver in waiting:
            if hasattr(receiver, "item") and (task := getattr(receiver.task_info, "_task", None)):
                handovers.note_taken(stream._state, item, task())

    return noting


def _noting_receiver(receive: Any) -> Any:
    def noting(stream: Any) -> Any:
        handovers.note_return(stream._state)
        if holding.get() and is_started_by_app(stream):
            queues.note_reader(stream._state, is_apps=True)
        item = receive(stream)
        handovers.note_taken(stream._state, item)
        return item

    return noting
