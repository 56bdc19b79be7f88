"""The agents that the benchmarks serve, and a load generator light enough not to be the limit."""

import asyncio
import json
import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

from stage import free_port, wait_for_port


def pause_for(trace):
    """Between two effects: 2 ms, or 250 for each of a crowd."""
    return 0.25 if trace.parent.name == "many" else 0.002


async def in_a_coroutine(trace):
    while True:
        trace.write_bytes(b"x")
        await asyncio.sleep(pause_for(trace))


async def in_a_thread(trace):
    def work():
        while True:
            trace.write_bytes(b"x")
            time.sleep(pause_for(trace))

    threading.Thread(target=work, daemon=True).start()
    await asyncio.sleep(600)


async def in_a_process_tree(trace):
    """A shell whose child does the work, and ignores SIGTERM."""
    script = f"(trap '' TERM; while :; do echo > '{trace}'; sleep {pause_for(trace)}; done) & wait"
    await (await asyncio.create_subprocess_shell(script)).wait()


WORK = {"coroutine": in_a_coroutine, "thread": in_a_thread, "processes": in_a_process_tree}


def make_app():
    """The sample agent with the lightest executor there is, where overhead shows most."""
    import agent
    from a2a.helpers import new_text_message
    from a2a.types import Task, TaskStatus

    from treeship_a2a import HaltMiddleware

    async def execute(_self, context, queue):
        kind, _, name = context.message.message_id.partition(" ")
        if not name:
            await queue.enqueue_event(new_text_message("done"))
            return
        status = TaskStatus(state="TASK_STATE_WORKING")
        await queue.enqueue_event(
            Task(id=context.task_id, context_id=context.context_id, status=status)
        )
        await WORK[kind](Path(os.environ["EFFECTS"], name, context.task_id))

    agent.Echo.execute = execute
    app = agent.build_app("http://127.0.0.1/")
    if os.environ["GUARDED"] == "True":
        app.add_middleware(HaltMiddleware)
    return app


@contextmanager
def serving(workspace, *, guarded=True, stderr=None, factory="agents:make_app"):
    port = free_port()
    command = [sys.executable, "-m", "uvicorn", "--factory", f"benchmarks.{factory}"]
    command += ["--port", str(port), "--log-level", "warning", "--timeout-keep-alive", "60"]
    env = {**os.environ, "GUARDED": str(guarded), "TREESHIP_A2A_HOME": str(workspace.path)}
    env["SECOND_PORT"] = str(second_port := free_port())
    with subprocess.Popen(
        command, env={**env, "PYTHONHASHSEED": "0", "EFFECTS": str(workspace.path)}, stderr=stderr
    ) as process:
        try:
            wait_for_port(port, process)
            process.port, process.second_port = port, second_port
            yield process
        finally:
            process.terminate()


def params_of(size=200, message_id="m", **configuration):
    parts = [{"text": "x" * max(size - 170, 1)}]
    message = {"messageId": message_id, "role": "ROLE_USER", "parts": parts}
    return {"message": message, "configuration": configuration}


def request(actor, size=200, method="SendMessage", message_id="m", **configuration):
    return rpc("/", actor, method, params_of(size, message_id, **configuration))


def rpc(path, actor, method, params):
    return posting(path, actor, {"jsonrpc": "2.0", "id": 1, "method": method, "params": params})


def posting(path, actor, document):
    body = json.dumps(document).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1:1\r\nA2A-Version: 1.0\r\n"
    head += "Content-Type: application/json\r\nAccept: application/json\r\n"
    return f"{head}Treeship-Actor: {actor}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body


def per_request(port, data, total, expected, connections=16):
    """Seconds for each of `total` requests, whose answers must all hold `expected`."""

    async def converse(reader, writer):
        for _ in range(total // connections):
            writer.write(data)
            head = await reader.readuntil(b"\r\n\r\n")
            if length := head.lower().partition(b"content-length: ")[2]:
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
