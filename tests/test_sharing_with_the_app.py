"""What the app or another task also relies on outlives the task that a halt stops."""

import asyncio
import queue
import socket
import threading
import time
from concurrent.futures import Executor
from contextlib import asynccontextmanager
from functools import partial

import anyio
import pytest
from apscheduler.schedulers.asyncio import AsyncIOScheduler
from mcp import Client
from support import mcp_server
from support.commands import eventually
from support.kinds_of_work import async_steps
from support.traces import app_doing, assert_grows, assert_still, halt, length, mark, start


def test_the_apps_scheduler_runs_on_though_a_halted_task_gave_it_a_job(workspace, serve, effects):
    scheduler = AsyncIOScheduler()

    async def beat():
        mark(effects / "beat")

    @asynccontextmanager
    async def lifespan(_app):
        scheduler.add_job(beat, "interval", seconds=0.03)
        scheduler.start()
        yield

    async def work(name):
        scheduler.add_job(print, "interval", hours=5)
        mark(effects / name)
        await asyncio.sleep(600)

    app = app_doing(effects, work)
    app.router.lifespan_context = lifespan
    start(serve(app), "do", "ann")
    eventually((effects / "ann").exists)
    assert halt(workspace, "ann")["confirmed"]
    assert_grows(effects / "beat")


@pytest.mark.parametrize("task_lasts", [600, 0])
@pytest.mark.parametrize("how", ["start_soon", "start", "create_task"])
def test_the_apps_task_group_outlives_a_halted_tasks_job(
    workspace, serve, effects, monkeypatch, how, task_lasts
):
    if not hasattr(anyio.abc.TaskGroup, how):
        how = "start_soon"  # an older anyio
    monkeypatch.setenv("EFFECTS", str(effects))
    groups = []

    @asynccontextmanager
    async def lifespan(_app):
        async with anyio.create_task_group() as group:
            groups.append(group)
            yield
            group.cancel_scope.cancel()

    async def job(name, task_status=anyio.TASK_STATUS_IGNORED):
        task_status.started()
        await async_steps(name)

    async def work(name):
        if how == "start":
            await groups[0].start(job, name)
        elif how == "create_task":
            groups[0].create_task(job(name))
        else:
            groups[0].start_soon(job, name)
        await asyncio.sleep(task_lasts)

    app = app_doing(effects, work)
    app.router.lifespan_context = lifespan
    url = serve(app)
    for name in ("ann", "bob"):
        start(url, "do", name)
        assert_grows(effects / name)
    assert halt(workspace, "ann")["confirmed"]
    assert_still(effects / "ann")
    assert_grows(effects / "bob")


async def then(job):
    await asyncio.sleep(1)
    await asyncio.to_thread(job)


@pytest.mark.parametrize(
    "give",
    [
        lambda job: asyncio.create_task(then(job)),
        lambda job: asyncio.create_task(asyncio.to_thread(job)),
        lambda job: asyncio.get_running_loop().run_in_executor(None, job),
    ],
)
def test_a_job_that_another_task_waits_for_too_is_finished(workspace, serve, effects, give):
    calls, may_end = [], threading.Event()

    def load():
        may_end.wait(30)
        mark(effects / "loaded")

    async def work(name):
        calls[:] = calls or [give(load)]
        mark(effects / name)
        await asyncio.shield(calls[0])
        mark(effects / f"{name}.done")

    url = serve(app_doing(effects, work))
    for name in ("ann", "bob"):
        start(url, "do", name)
        eventually((effects / name).exists)
    assert halt(workspace, "ann")["confirmed"]
    may_end.set()
    eventually((effects / "bob.done").exists, 5)
    assert not (effects / "ann.done").exists()


def test_the_apps_connection_outlives_a_halted_task_that_was_using_it(workspace, serve, effects):
    ours, far = socket.socketpair()

    def ask(name):
        ours.sendall(name.encode())
        answer = ours.recv(9)
        (effects / name).write_bytes(answer)

    with ours, far:
        url = serve(app_doing(effects, partial(asyncio.to_thread, ask)))
        start(url, "do", "ann")
        assert far.recv(9) == b"ann"
        assert not halt(workspace, "ann", timeout=0.5)["confirmed"]
        far.sendall(b"for ann")
        assert halt(workspace, "human://ann")["confirmed"]
        start(url, "do", "bob")
        assert far.recv(9) == b"bob"
        far.sendall(b"for bob")
        eventually(lambda: length(effects / "bob"))
    assert ((effects / "bob").read_text(), (effects / "ann").exists()) == ("for bob", False)


def test_blocked_writers_keep_their_turns_and_submit_its_keywords(workspace, serve, effects):
    class Inline(Executor):
        def submit(self, *, job):
            return job()

    def run(name):
        jobs = queue.Queue(1)
        jobs.put(0)
        for number in range(1, 5):
            threading.Thread(target=jobs.put, args=[number]).start()
            eventually(lambda waiting=number: len(jobs.not_full._waiters) == waiting)
            time.sleep(0.13)
        taken = Inline().submit(job=lambda: [jobs.get() for _ in range(5)])
        (effects / name).write_text(str(taken))

    start(serve(app_doing(effects, partial(asyncio.to_thread, run))), "do", "ann")
    eventually(lambda: length(effects / "ann"), 10)
    assert (effects / "ann").read_text() == "[0, 1, 2, 3, 4]"


@pytest.mark.parametrize("mode", ["legacy", "auto"])
def test_the_apps_mcp_client_outlives_a_halted_tasks_call(workspace, serve, effects, mode):
    tools, clients = serve(mcp_server.make_server(effects).streamable_http_app()), []

    @asynccontextmanager
    async def lifespan(_app):
        async with Client(tools + "/mcp", mode=mode) as client:
            clients.append(client)
            yield

    async def work(name):
        await clients[0].call_tool("mark", {"name": name, "times": 100})
        mark(effects / f"{name}.done")

    app = app_doing(effects, work)
    app.router.lifespan_context = lifespan
    url = serve(app)
    for name in ("ann", "bob"):
        start(url, "do", name)
        assert_grows(effects / name)
    assert halt(workspace, "ann")["confirmed"]
    start(url, "do", "cy")
    eventually(lambda: length(effects / "bob.done") and length(effects / "cy.done"), 10)
    assert not (effects / "ann.done").exists()
