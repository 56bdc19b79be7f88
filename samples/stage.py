"""What the walk-throughs share: starting the sample agent, and running the command on screen."""

import os
import shlex
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from a2a.client import Client, ClientCallContext
from a2a.helpers import new_text_message
from a2a.types import Role, SendMessageRequest


def free_port() -> int:
    """It is left in TIME_WAIT, so that the system gives it to nobody else before it is used."""
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()),
    ):
        listener.accept()[0].close()
        return listener.getsockname()[1]


def wait_for_port(port: int, process: subprocess.Popen) -> None:
    deadline = time.monotonic() + 60
    while process.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.03)
    raise RuntimeError(f"{process.args} did not start listening")


@contextmanager
def running_agent(script: str = "agent.py", **environment: str) -> Iterator[str]:
    """Run a sample agent under uvicorn in a process of its own, and yield its URL."""
    port = free_port()
    command = [sys.executable, str(Path(__file__).with_name(script)), str(port)]
    with subprocess.Popen(command, env={**os.environ, **environment}) as process:
        try:
            wait_for_port(port, process)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def operator(*arguments: str) -> None:
    print(f"\n$ treeship-a2a {shlex.join(arguments)}", flush=True)
    subprocess.run([sys.executable, "-m", "treeship_a2a", *arguments], check=True)


async def ask(client: Client, text: str, context: ClientCallContext | None = None) -> str:
    request = SendMessageRequest(message=new_text_message(text, role=Role.ROLE_USER))
    replies = [reply async for reply in client.send_message(request, context=context)]
    last = replies[-1]
    carrier = last.task if last.HasField("task") else last.status_update
    return (last.message if last.HasField("message") else carrier.status.message).parts[0].text
