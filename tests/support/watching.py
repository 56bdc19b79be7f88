"""`watch` in a process of its own, and a server that takes its messages."""

import json
import subprocess
import threading
from contextlib import contextmanager
from types import SimpleNamespace

from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from support.commands import COMMAND, environment, eventually


class Watch:
    def __init__(self, process):
        self.process, self.events = process, []
        assert b"watching" in process.stderr.readline()
        threading.Thread(
            target=lambda: [self.events.append(json.loads(line)) for line in process.stdout],
            daemon=True,
        ).start()

    def told(self, kind):
        return [each for each in self.events if each["type"] == kind]

    def wait_for(self, kind, number=1):
        return eventually(lambda: self.told(kind)[number - 1 :], 30)[0]


@contextmanager
def watching(*words, **env):
    command = [*COMMAND, "watch", "--format", "json", *map(str, words)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment(**env), **pipes) as process:
        try:
            yield Watch(process)
        finally:
            process.kill()
            process.wait()


def inbox():
    """Its `got` has the headers and body of every request, and it answers with its `status`."""
    box = SimpleNamespace(got=[], status=200, limit=1 << 30)

    async def take(request):
        if len(await request.body()) > box.limit:
            return Response(status_code=413)
        box.got.append((dict(request.headers), await request.body()))
        return Response(status_code=box.status)

    box.app = Starlette(routes=[Route("/{path:path}", take, methods=["POST"])])
    return box
