import json
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil
import pytest
import uvicorn
from stage import free_port, wait_for_port

from support.clients import http
from support.commands import COMMAND, ROOT, environment, eventually

JS = ROOT / "tests" / "js"


@contextmanager
def serve_in_thread(app, port=0, **options):
    listener = socket.create_server(("127.0.0.1", port))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    config = uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1, **options)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    eventually(lambda: server.started)
    try:
        yield url
    finally:
        server.should_exit = True
        thread.join(10)


@dataclass
class Served:
    url: str
    process: subprocess.Popen


@contextmanager
def serve_in_process(
    effects,
    executable=sys.executable,
    workers=1,
    stderr=None,
    factory="support.agent:from_environment",
    **env,
):
    port = free_port()
    command = [executable, "-m", "uvicorn", "--factory", factory]
    command += ["--port", str(port), "--workers", str(workers), "--log-level", "warning"]
    command += ["--timeout-graceful-shutdown", "1"]
    with subprocess.Popen(
        command, env=environment(EFFECTS=effects, **env), stderr=stderr
    ) as process:
        try:
            wait_for_port(port, process)
            yield Served(f"http://127.0.0.1:{port}", process)
        finally:
            children = []
            with suppress(psutil.Error):
                children = psutil.Process(process.pid).children(recursive=True)
            process.terminate()
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()
            for child in children:  # a pool's workers outlive a server that a signal ends
                with suppress(psutil.Error):
                    child.kill()


@contextmanager
def proxy_to(upstream, *options, **env):
    command = [*COMMAND, "proxy", upstream, "--port", "0", "--format", "json", *map(str, options)]
    with subprocess.Popen(command, env=environment(**env), stdout=subprocess.PIPE) as process:
        try:
            url = json.loads(process.stdout.readline())["url"].rstrip("/")
            http.get(url + "/is-it-up")
            yield Served(url, process)
        finally:
            process.terminate()


@contextmanager
def serve_in_node(effects):
    if not shutil.which("node") or not (JS / "node_modules" / "express").exists():
        pytest.skip("Node and @a2a-js/sdk are not installed: tests/run.py installs the SDK")
    port = free_port()
    with subprocess.Popen(["node", JS / "agent.js", str(port), effects]) as process:
        try:
            wait_for_port(port, process)
            yield Served(f"http://127.0.0.1:{port}", process)
        finally:
            process.kill()
