"""Fencing what a stopped task would send, and waking its threads from the network.

A request on a connection that is kept alive raises no audit event, so sending has to be wrapped.
"""

import asyncio
import socket
import ssl
import sys
import threading
from asyncio import selector_events
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary, ref

from anyio._backends import _asyncio as anyio_backend
from anyio.streams.tls import TLSStream

from treeship_a2a.containment.asyncio_tasks import loop_classes
from treeship_a2a.containment.fence import pass_fence
from treeship_a2a.containment.origins import is_in_library
from treeship_a2a.containment.owner import Owner, detached, inherited_hold
from treeship_a2a.patching import patch

_HTTP2_PREFACE = b"PRI * HTTP/2.0"
_SHARED = object()
#: Connections that carry several requests at once, each with the id of its one user, or `_SHARED`.
_multiplexed: WeakKeyDictionary[object, object] = WeakKeyDictionary()
#: The sockets that one task has made, and that no other has sent on.
_makers: WeakKeyDictionary[socket.socket, ref[Owner]] = WeakKeyDictionary()


def install() -> None:
    patch(socket.socket, "__init__", _noting_maker)
    for holder, sending, waiting in (
        (socket.socket, ("connect", "send", "sendall", "sendto", "sendmsg"), ("recv", "recv_into")),
        (ssl.SSLSocket, ("send", "write"), ("read", "do_handshake")),
    ):
        for name in (*sending, *waiting):
            patch(holder, name, partial(_fencing_socket, sends=name in sending))
    # Before anything is written, as a transport that meets an error closes for all its users.
    for holder_of_write in (
        asyncio.StreamWriter,
        vars(selector_events)["_SelectorSocketTransport"],
    ):
        patch(holder_of_write, "write", _fencing)
        patch(holder_of_write, "writelines", _fencing)
    for stream in (anyio_backend.SocketStream, TLSStream):
        patch(stream, "send", _fencing_stream)
    for loop in loop_classes():
        for name in ("create_connection", "create_unix_connection", "sock_connect"):
            patch(loop, name, _connecting)


def wake(owner: Owner) -> None:
    """Shut down the sockets that `owner`'s threads are blocked on. Closing would not wake them."""
    waits = owner.waits.copy()
    frames = sys._current_frames() if waits else {}
    frames.pop(threading.get_ident(), None)  # or this frame would keep itself
    for thread, blocked in waits.items():
        is_spared = _multiplexed.get(blocked) is _SHARED
        if not is_spared and not _is_borrowed(blocked, owner, frames.get(thread)):
            with suppress(OSError):
                socket.socket.shutdown(blocked, socket.SHUT_RDWR)


def _noting_maker(make: Any) -> Any:
    def noting(sock: socket.socket, *arguments: Any, **keywords: Any) -> None:
        make(sock, *arguments, **keywords)
        if hold := inherited_hold():
            _makers[sock] = ref(hold.owner)

    return noting


def _is_borrowed(sock: socket.socket, owner: Owner, frame: FrameType | None) -> bool:
    """A library's pool replaces a connection that was cut. One that the app keeps would be lost."""
    maker = _makers.get(sock)
    is_own = maker is not None and maker() in (owner, owner.cleans_up_for or owner.cleanup or owner)
    return not is_own and not is_in_library(frame)


def _fencing_socket(call: Any, *, sends: bool) -> Any:
    def fencing(sock: socket.socket, *arguments: Any, **keywords: Any) -> Any:
        hold = inherited_hold()
        if sends and arguments:
            _note_sender(sock, arguments[0], id(hold and hold.owner))
        if hold is None:
            return call(sock, *arguments, **keywords)
        if sock.gettimeout() == 0:  # an event loop's, and maybe the pair by which it is woken
            if sends and sock.family in (socket.AF_INET, socket.AF_INET6):
                pass_fence()
            return call(sock, *arguments, **keywords)
        if sends:
            _disown_if_anothers(sock, hold.owner)
        is_deferred = _must_finish(sock, hold.owner, sends=sends)
        owner = None if is_deferred else pass_fence()
        if owner:
            owner.waits[threading.get_ident()] = sock
        try:
            return call(sock, *arguments, **keywords)
        finally:
            if owner:
                owner.waits.pop(threading.get_ident(), None)
            if not _must_go_on(sock, hold.owner, sends=sends):
                pass_fence()

    return fencing


def _disown_if_anothers(sock: socket.socket, sender: Owner) -> None:
    first = maker() if (maker := _makers.get(sock)) else None
    if first and first.conversation != sender.conversation:
        _makers.pop(sock, None)


def _must_finish(sock: socket.socket, owner: Owner, *, sends: bool) -> bool:
    """Whether to raise before this call would garble the connection for its other users."""
    if sends:
        return sock in _multiplexed  # a frame would be dropped
    return _awaits_borrowed_answer(sock, owner)


def _must_go_on(sock: socket.socket, owner: Owner, *, sends: bool) -> bool:
    """Whether to raise after it would."""
    if sock in _multiplexed:
        return not sends  # what was read may be another's
    return _awaits_borrowed_answer(sock, owner)


def _awaits_borrowed_answer(sock: socket.socket, owner: Owner) -> bool:
    return owner.is_fenced and _is_borrowed(sock, owner, sys._getframe())


def _note_sender(sock: object, data: object, sender: int) -> None:
    if type(data) is bytes and data.startswith(_HTTP2_PREFACE):
        _multiplexed[sock] = sender
        # Its frames must pass, so the fence stands before a request's first is made.
        h2 = getattr(sys.modules.get("h2.connection"), "H2Connection", None)
        patch(h2, "send_headers", _fencing)
    elif _multiplexed and _multiplexed.get(sock, sender) != sender:
        _multiplexed[sock] = _SHARED


def _fencing(call: Any) -> Any:
    def fencing(*arguments: Any, **keywords: Any) -> Any:
        if inherited_hold():
            pass_fence()
        return call(*arguments, **keywords)

    return fencing


def _fencing_stream(send: Any) -> Any:
    async def fencing(stream: Any, item: Any) -> None:
        hold = inherited_hold()
        _note_sender(stream, item, id(hold and hold.owner))
        if hold and stream in _multiplexed:
            with detached():  # a frame that is dropped would garble the connection
                await send(stream, item)
        else:
            pass_fence()
            await send(stream, item)

    return fencing


def _connecting(connect: Any) -> Any:
    async def connecting(*arguments: Any, **keywords: Any) -> Any:
        if inherited_hold() is None:
            return await connect(*arguments, **keywords)
        pass_fence()
        with detached():  # its callbacks keep this context, whoever uses it later
            return await connect(*arguments, **keywords)

    return connecting
