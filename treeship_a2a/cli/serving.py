"""Listening, for the commands that serve."""

import socket

from treeship_a2a.errors import InvalidInput


def listen(host: str, port: int) -> tuple[socket.socket, str]:
    """The socket and its URL. It is open before that is printed, so a client may use it at once."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise InvalidInput(f"cannot listen on {host} port {port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    address = f"[{host}]" if family == socket.AF_INET6 else host
    return listener, f"http://{address}:{listener.getsockname()[1]}/"
