"""The agents that the benchmarks serve, and a load generator light enough not to be the limit."""

import asyncio
import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager

from stage import free_port, wait_for_port


def make_app():
    """The sample agent with the lightest executor there is, where overhead shows most."""
    import agent
    from a2a.helpers import new_text_message
    from a2a.types import Task, TaskStatus
    from starlette.responses import JSONResponse
    from starlette.routing import Route

    from treeship_a2a import HaltMiddleware

    waiting, cancelled_at = [0], []

    async def execute(_self, context, queue):
        if context.message.message_id != "wait":
            await queue.enqueue_event(new_text_message("done"))
            return
        status = TaskStatus(state="TASK_STATE_WORKING")
        await queue.enqueue_event(
            Task(id=context.task_id, context_id=context.context_id, status=status)
        )
        waiting[0] += 1
        try:
            await asyncio.sleep(600)
        finally:
            waiting[0] -= 1
            cancelled_at.append(time.monotonic())

    async def state(_request):
        return JSONResponse({"waiting": waiting[0], "cancelled_at": cancelled_at[-1:]})

    agent.Echo.execute = execute
    app = agent.build_app("http://127.0.0.1/")
    app.routes.append(Route("/state", state))
    if os.environ["GUARDED"] == "True":
        app.add_middleware(HaltMiddleware)
    return app


@contextmanager
def serving(workspace, *, guarded=True):
    port = free_port()
    command = [sys.executable, "-m", "uvicorn", "--factory", "benchmarks.agents:make_app"]
    command += ["--port", str(port), "--log-level", "warning", "--timeout-keep-alive", "60"]
    env = {**os.environ, "GUARDED": str(guarded), "TREESHIP_A2A_HOME": str(workspace.path)}
    with subprocess.Popen(command, env={**env, "PYTHONHASHSEED": "0"}) as process:
        try:
            wait_for_port(port, process)
            process.port = port
            yield process
        finally:
            process.terminate()


def request(actor, size=200, method="SendMessage", message_id="m", **configuration):
    message = {
        "messageId": message_id,
        "role": "ROLE_USER",
        "parts": [{"text": "x" * max(size - 170, 1)}],
    }
    params = {"message": message, "configuration": configuration}
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode()
    head = f"POST / HTTP/1.1\r\nHost: x\r\nA2A-Version: 1.0\r\nTreeship-Actor: {actor}\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


def per_request(port, data, total, expected, connections=16):
    """Seconds for each of `total` requests, whose answers must all hold `expected`."""

    async def converse(reader, writer):
        for _ in range(total // connections):
            writer.write(data)
            head = await reader.readuntil(b"\r\n\r\n")
            if length := head.partition(b"content-length: ")[2]:
                body = await reader.readexactly(int(length.split()[0]))
            else:
                body = await reader.readuntil(b"\r\n0\r\n\r\n")
            assert expected in body, body
        writer.close()

    async def load():
        streams = [await asyncio.open_connection("127.0.0.1", port) for _ in range(connections)]
        began = time.perf_counter()
        await asyncio.gather(*(converse(*each) for each in streams))
        return (time.perf_counter() - began) / (total // connections * connections)

    return asyncio.run(load())
