"""The proxy in front of an agent that answers at once, beside nginx as a plain proxy."""

import asyncio
import json
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

import psutil
from stage import free_port, wait_for_port
from support.servers import proxy_to

from benchmarks.agents import per_request, request
from benchmarks.measure import in_turns, report, span
from treeship_a2a.admin.status import give_halt

NGINX = """daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
http {{ access_log off; upstream agent {{ server 127.0.0.1:{upstream}; keepalive 64; }}
    server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass http://agent;
        proxy_http_version 1.1; proxy_set_header Connection ""; }} }} }}"""


async def agent(scope, receive, send):
    """Answers at once, but keeps a stream open until its client goes."""
    call = json.loads((await receive()).get("body") or "{}")
    is_stream, is_cancel = (word in call.get("method", "") for word in ("Stream", "Cancel"))
    state = "WORKING" if is_stream else "CANCELED" if is_cancel else "COMPLETED"
    task_id = call["params"]["id"] if is_cancel else str(uuid4())
    task = {"id": task_id, "contextId": "done", "status": {"state": f"TASK_STATE_{state}"}}
    body = json.dumps(
        {"jsonrpc": "2.0", "id": 1, "result": task if is_cancel else {"task": task}}
    ).encode()
    header = (
        (b"content-type", b"text/event-stream")
        if is_stream
        else (b"content-length", b"%d" % len(body))
    )
    await send({"type": "http.response.start", "status": 200, "headers": [header]})
    body = b"data: %b\n\n" % body if is_stream else body
    await send({"type": "http.response.body", "body": body, "more_body": is_stream})
    await receive()


@contextmanager
def started(port, *command):
    with subprocess.Popen(command) as process:
        try:
            wait_for_port(port, process)
            yield process
        finally:
            process.terminate()


def cost(name, process, port, limit=None):
    def load():
        before = sum(psutil.Process(process.pid).cpu_times()[:2])
        each = per_request(port, request("agent://caller"), 6400, b"COMPLETED", 64)
        rates.append(1 / each)
        return (sum(psutil.Process(process.pid).cpu_times()[:2]) - before) / 6400

    rates = []
    (used,) = in_turns(5, load)
    figure = f"{span(used)} of processor time a request, {sorted(rates)[2]:,.0f} a second"
    report(f"{name}, 64 connections", figure, limit and used <= limit)


async def hold_streams(workspace, process, port):
    before, streams = psutil.Process(process.pid).memory_info().rss, []
    for _ in range(1000):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(request("agent://caller", method="SendStreamingMessage"))
        await reader.readuntil(b"WORKING")
        streams.append((reader, writer))
    grown, began = psutil.Process(process.pid).memory_info().rss - before, time.perf_counter()
    state = give_halt(workspace, "*", 20, 0)["enforcement"]
    confirmed = time.perf_counter() - began
    for reader, writer in streams:
        await reader.readuntil(b"treeship_receipt")
        writer.close()
    told = span(time.perf_counter() - began)
    figure = f"{grown / 1e6:.0f} MB; confirmed after {span(confirmed)}, all told after {told}"
    report(
        "1,000 open streams, halted",
        figure,
        state["confirmed"] and state["tasks"]["stopped"] == 1000,
    )


def run(workspace):
    upstream, port = free_port(), free_port()
    options = ["--port", str(upstream), "--log-level", "warning", "--lifespan", "off"]
    with started(upstream, sys.executable, "-m", "uvicorn", "benchmarks.proxy:agent", *options):
        with proxy_to(f"http://127.0.0.1:{upstream}") as ours:
            own_port = int(ours.url.rpartition(":")[2])
            cost("the proxy", ours.process, own_port, 0.001)
            asyncio.run(hold_streams(workspace, ours.process, own_port))
        if nginx := shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin"):
            Path("nginx.conf").write_text(NGINX.format(upstream=upstream, port=port))
            with started(port, nginx, "-p", Path.cwd(), "-c", "nginx.conf") as theirs:
                cost("nginx", theirs, port)
        else:
            report("nginx", "not installed, so not measured")
