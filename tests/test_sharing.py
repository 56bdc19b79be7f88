"""What the process shares works during a halt and after it, though a halted task started it."""

import asyncio
import logging
import logging.handlers
import os
import queue
import socket
import subprocess
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing import get_context

import aiosqlite
import anyio.from_thread
import httpx
import pytest
from hypercorn.asyncio import serve as serve_http2
from hypercorn.config import Config
from mcp import Client, StdioServerParameters, stdio_client
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from stage import free_port
from support import mcp_server
from support.clients import as_user, post
from support.commands import eventually
from support.traces import app_doing, assert_grows, assert_still, halt, mark, start, tally_app

from treeship_a2a import detached

#: Each makes the shared thing, and returns an async function that uses it to add to a trace.
SHARED = {}


def shared(function):
    SHARED[function.__name__] = function
    return function


@shared
async def an_aiosqlite_connection(effects, _tally, stack):
    connection = await aiosqlite.connect(effects / "db")
    stack.callback(lambda: asyncio.run(connection.close()))
    await connection.create_function("mark", 1, lambda name: mark(effects / name))

    async def use(name):
        await connection.execute("SELECT mark(?)", [name])

    return use


@shared
async def an_opentelemetry_exporter(effects, _tally, stack):
    class Exporter(SpanExporter):
        def export(self, spans):
            for span in spans:
                mark(effects / span.name)

    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(Exporter(), schedule_delay_millis=1))
    stack.callback(provider.shutdown)

    async def use(name):
        provider.get_tracer("test").start_span(name).end()

    return use


@shared
async def a_logging_listener(effects, _tally, stack):
    records, handler = queue.Queue(), logging.Handler()
    handler.emit = lambda record: mark(effects / record.msg)
    listener = logging.handlers.QueueListener(records, handler)
    listener.start()
    stack.callback(listener.stop)

    async def use(name):
        records.put(logging.makeLogRecord({"msg": name}))

    return use


@shared
async def an_anyio_portal(effects, _tally, stack):
    portal = stack.enter_context(anyio.from_thread.start_blocking_portal())
    return lambda name: asyncio.to_thread(portal.call, mark, effects / name)


@shared
async def a_multiprocessing_manager(effects, _tally, stack):
    counts = stack.enter_context(get_context("spawn").Manager()).dict()

    async def use(name):
        counts[name] = 1
        mark(effects / name)

    return use


@shared
async def a_worker_thread_of_the_app(effects, _tally, stack):
    jobs = queue.Queue()

    def work():
        while job := jobs.get():
            mark(effects / job[0])
            with suppress(Exception):
                job[1].set_result(None)

    threading.Thread(target=work, daemon=True).start()
    stack.callback(jobs.put, None)

    async def use(name):
        jobs.put((name, done := Future()))
        await asyncio.wrap_future(done)

    return use


@shared
async def a_worker_task_of_the_app(effects, _tally, _stack):
    jobs = asyncio.Queue()

    async def work():
        while True:
            mark(effects / await jobs.get())

    jobs.worker = asyncio.create_task(work())
    return jobs.put


@shared
async def an_http2_connection(_effects, tally, stack):
    client = stack.enter_context(httpx.Client(http1=False, http2=True, verify=False))
    return lambda name: asyncio.to_thread(client.get, f"{tally}/{name}")


@shared
async def an_async_http2_connection(_effects, tally, _stack):
    client = httpx.AsyncClient(http1=False, http2=True, verify=False)
    return lambda name: client.get(f"{tally}/{name}")


@shared
async def a_detached_mcp_server(effects, _tally, stack):
    server = StdioServerParameters(command=sys.executable, args=[mcp_server.__file__, str(effects)])
    connected = asyncio.Future()

    async def keep():
        async with Client(stdio_client(server, sys.__stderr__)) as client:
            connected.set_result(client)
            await asyncio.Event().wait()

    with detached():
        connected.keeper = asyncio.create_task(keep())

    async def use(name):
        await (await connected).call_tool("mark", {"name": name})

    await connected
    return use


@pytest.fixture
def tally(effects):
    """Over HTTP/2 too."""
    config, done = Config(), threading.Event()
    config.bind, config.errorlog, config.graceful_timeout = [f"127.0.0.1:{free_port()}"], None, 0
    until = lambda: asyncio.to_thread(done.wait)  # noqa: E731
    server = serve_http2(tally_app(effects), config, shutdown_trigger=until)
    thread = threading.Thread(target=asyncio.run, args=(server,))
    thread.start()
    wait_for_port(int(config.bind[0].partition(":")[2]))
    yield f"http://{config.bind[0]}"
    done.set()
    thread.join()


def wait_for_port(port):
    def is_open():
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", port))

    eventually(is_open)


@pytest.mark.parametrize("first_task", ["runs on", "has finished"])
@pytest.mark.parametrize("thing", SHARED)
def test_what_a_halted_task_started_for_all(
    workspace, tally, serve, effects, stack, thing, first_task
):
    made = []

    async def work(name):
        made[:] = made or [await SHARED[thing](effects, tally, stack)]
        while True:
            await made[0](name)
            if name == "ann" and first_task == "has finished":
                return
            await asyncio.sleep(0.02)

    url = serve(app_doing(effects, work))
    start(url, "do", "ann")
    eventually((effects / "ann").exists)
    if first_task == "runs on":
        start(url, "do", "bob")
        assert_grows(effects / "bob")
    assert halt(workspace, "ann")["survivors"] == []
    assert_still(effects / "ann")
    if first_task == "runs on":
        assert_grows(effects / "bob")
    workspace.lift("agent://ann")
    start(url, "do", "again", user="ann")
    assert_grows(effects / "again")
    assert halt(workspace, "*")["survivors"] == []


def test_a_file_that_tasks_share_stays_open_to_the_others(workspace, serve, effects, stack):
    log = stack.enter_context((effects / "log").open("ab", buffering=0))

    async def work(name, log=log):
        while log.write(b"x"):
            mark(effects / name)
            await asyncio.sleep(0.01)

    url = serve(app_doing(effects, work))
    for name in ("ann", "bob"):
        start(url, "do", name)
        assert_grows(effects / name)
    assert halt(workspace, "ann")["confirmed"]
    assert_grows(effects / "log")


def test_only_a_tasks_own_processes_are_signalled(workspace, serve, effects, stack, caplog):
    def sleeper():
        child = stack.enter_context(subprocess.Popen(["sleep", "60"]))
        stack.callback(child.kill)
        return child

    children = {"the app's": sleeper()}

    async def work(name):
        children[name] = sleeper()
        with detached():
            children[f"detached by {name}"] = sleeper()
        mark(effects / name)
        await asyncio.sleep(600)

    url = serve(app_doing(effects, work))
    for name in ("ann", "bob"):
        start(url, "do", name)
        eventually((effects / name).exists)
    assert halt(workspace, "ann")["confirmed"]
    assert [name for name, child in children.items() if child.poll() is not None] == ["ann"]
    assert f"(pid {children['ann'].pid})" in caplog.text


def test_with_nothing_halted_work_is_as_it_was(workspace, serve, effects):
    seen = []

    async def work(_name):
        run = subprocess.run(
            ["sh", "-c", "echo $A; exit 3"], env={"A": "a"}, capture_output=True, check=False
        )
        seen.extend([run.stdout, run.returncode, os.system("exit $(( 2 + 2 )) # '") >> 8])
        with pytest.raises(FileNotFoundError):
            subprocess.run(["no-such-program"], check=False)
        thread = threading.Thread(target=seen.append, args=["thread"])
        thread.start()
        thread.join()
        with pytest.raises(RuntimeError, match="once"):
            thread.start()
        with pytest.raises(ZeroDivisionError):
            await asyncio.get_running_loop().run_in_executor(None, divmod, 1, 0)

    answer = post(serve(app_doing(effects, work)), "do it", as_user("ann")).json()
    assert answer["result"]["task"]["status"]["state"] == "TASK_STATE_COMPLETED"
    assert seen == [b"a\n", 3, 4, "thread"]


def test_a_stop_between_requests_leaves_an_http2_connection_whole(workspace, tally, serve, effects):
    client, is_halted = httpx.AsyncClient(http1=False, http2=True, verify=False), threading.Event()

    async def work(name):
        await client.get(f"{tally}/{name}" + "/slow" * (name == "bob"))
        if name == "ann":
            mark(effects / "blocking")
            is_halted.wait(20)
            await client.get(f"{tally}/late", headers={"x-new": "for the header table"})
        await client.get(f"{tally}/{name}.done", headers={"x-new": "for the header table"})

    url = serve(app_doing(effects, work))
    start(url, "do", "bob")
    assert_grows(effects / "bob")
    threading.Thread(target=start, args=(url, "do", "ann"), daemon=True).start()
    eventually((effects / "blocking").exists)
    halt(workspace, "ann", timeout=0.3)
    is_halted.set()
    start(url, "do", "cy")
    eventually((effects / "cy.done").exists, 5)
    assert_grows(effects / "bob")
    assert not (effects / "late").exists()
    halt(workspace, "*")
