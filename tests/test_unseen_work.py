"""Work that slips out of a task's hands is still ended or named, and a tidy exit is no alarm."""

import asyncio
import copy
import io
import os
import pickle
import queue
import signal
import subprocess
import threading
import time
from contextlib import suppress
from functools import partial
from os import system

import anyio
import pytest
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from support.clients import as_user, claiming, http, post
from support.commands import eventually
from support.databases import frozen
from support.traces import (
    app_doing,
    assert_grows,
    assert_still,
    halt,
    keep_marking,
    kinds_in,
    mark,
    start,
)

from treeship_a2a import HaltMiddleware, Workspace, detached
from treeship_a2a.containment import processes

pytestmark = pytest.mark.skipif(os.name != "posix", reason="it starts shells and sends signals")


def unguarded_app(answer):
    async def own_agent(request):
        await request.json()
        return answer

    routes = [Route("/", own_agent, methods=["POST"])]
    return Starlette(routes=routes, middleware=[Middleware(HaltMiddleware)])


WORKING = {"id": "t1", "status": {"state": "TASK_STATE_WORKING"}}


@pytest.mark.parametrize("launch", ["Popen", "system"])
def test_a_daemon_that_is_quicker_than_its_starter(workspace, serve, effects, monkeypatch, launch):
    adopt = processes._adopt
    monkeypatch.setattr(processes, "_adopt", lambda *given: time.sleep(0.2) or adopt(*given))

    async def work(name):
        loop = f"for i in $(seq 500); do printf x >> {effects / name}; sleep 0.02; done"
        command = f"env -i setsid -f sh -c '{loop}'"
        system(command) if launch == "system" else subprocess.run(command, shell=True, check=True)
        await asyncio.sleep(600)

    url = serve(app_doing(effects, work))
    for name in ("ann", "bob"):
        start(url, "do", name)
        assert_grows(effects / name)
    assert halt(workspace, "ann")["confirmed"]
    assert_still(effects / "ann")
    assert_grows(effects / "bob")
    halt(workspace, "*")


def test_what_others_start_meanwhile_bears_no_mark(workspace, serve, effects, stack):
    async def work(name):
        while True:
            subprocess.run(["true"], check=True)
            mark(effects / name)
            await asyncio.sleep(0)

    start(serve(app_doing(effects, work)), "do", "ann")
    assert_grows(effects / "ann")
    others = [stack.enter_context(subprocess.Popen(["sleep", "60"])) for _ in range(60)]
    for other in others:
        stack.callback(other.kill)
    assert halt(workspace, "ann")["confirmed"]
    assert [other.poll() for other in others] == [None] * 60


@pytest.mark.parametrize("kind", [queue.Queue, asyncio.Queue])
def test_a_job_that_a_shared_worker_has_is_a_survivor(workspace, serve, effects, stack, kind):
    jobs, done, workers = kind(), threading.Event(), []
    stack.callback(done.set)

    def in_thread():
        while True:
            keep_marking(effects / jobs.get(), done)

    async def on_loop():
        while True:
            await asyncio.to_thread(keep_marking, effects / await jobs.get(), done)

    async def work(name):
        with detached():
            if not workers and kind is queue.Queue:
                workers.append(threading.Thread(target=in_thread, daemon=True).start())
            elif not workers:
                workers.append(asyncio.create_task(on_loop()))
        jobs.put_nowait(name)
        await asyncio.sleep(600 * (name == "ann"))

    url = serve(app_doing(effects, work))
    start(url, "do", "ann")
    assert_grows(effects / "ann")
    start(url, "do", "bob")  # whose job waits its turn
    assert halt(workspace, "cy")["confirmed"]
    for name in ("ann", "bob"):
        assert kinds_in(halt(workspace, name, timeout=0.7)) == ["queued job"]
    done.set()
    assert halt(workspace, "*")["confirmed"]


def test_another_tasks_files_are_left_as_they_are(workspace, serve, effects):
    halted, seen = threading.Event(), []

    def write(name):
        buffer, report = io.BytesIO(), (effects / "report").open("w")
        mark(effects / name)
        halted.wait(0.5 if name == "ann" else 20)
        copy.copy(buffer).write(b"to the copy")
        report.write(name)
        seen.append(buffer.getvalue())

    url = serve(app_doing(effects, partial(asyncio.to_thread, write)))
    for name in ("bob", "ann"):
        start(url, "do", name)
        eventually((effects / name).exists)
    assert halt(workspace, "ann")["confirmed"]
    halted.set()
    assert eventually(lambda: seen) == [b""]
    assert eventually((effects / "report").read_text, 2) == "bob"  # though it is never closed


def test_a_compiled_librarys_thread_is_no_survivor(workspace, spawn, effects):
    pytest.importorskip("grpc")
    url = spawn(factory="support.indirect_work:make_app").url
    for name in ("ann", "bob"):
        start(url, "beside_a_grpc_channel", name)
        assert_grows(effects / name)
    assert halt(workspace, "ann", timeout=3)["confirmed"]


@pytest.mark.parametrize("state", ["CA", "completed"])
def test_a_messages_data_is_not_taken_for_the_tasks_state(workspace, serve, state):
    task = {**WORKING, "history": [{"parts": [{"data": {"state": state}}]}]}
    post(serve(unguarded_app(JSONResponse({"result": {"task": task}}))), "a", claiming("agent://a"))
    assert kinds_in(halt(workspace, "a", timeout=0.7)) == ["unguarded work"]


def test_a_notification_that_is_only_acknowledged_is_no_work(workspace, serve):
    call = {"jsonrpc": "2.0", "method": "tools/call", "params": {"name": "a"}}
    http.post(serve(unguarded_app(Response(status_code=202))), json=call)
    assert halt(workspace, "*", timeout=2)["confirmed"]


@pytest.mark.parametrize("end", ["expiry", "lift"])
def test_a_halt_that_ends_before_its_work_is_not_confirmed(workspace, serve, cli, end):
    post(serve(unguarded_app(JSONResponse({"result": {"task": WORKING}}))), "a")
    if end == "lift":
        threading.Timer(1, lambda: Workspace().lift("*")).start()
    term = ["--for", "1s"] * (end == "expiry")
    state = cli.json("halt", "*", *term, "--wait", code=1)["enforcement"]
    assert kinds_in(state) == ["unguarded work"]


def test_a_server_without_a_lifespan_signs_off(workspace, spawn, effects, cli):
    spawn()
    old = spawn(TREESHIP_A2A_HOST="old pod", UVICORN_LIFESPAN="off")
    start(old.url, "touch", "ann")
    eventually(lambda: len(cli.json("status")["gates"]) == 2)
    old.process.terminate()
    old.process.wait(20)
    cli("halt", "*", "--wait", "--timeout", 4)


def test_a_gate_that_said_it_would_exit_stops_its_work_when_cut_off(
    postgres, database_url, spawn, effects, cli, monkeypatch
):
    monkeypatch.setenv("TREESHIP_A2A_LEDGER", database_url)
    Workspace().close()
    server = spawn(factory="support.kinds_of_work:make_app", TREESHIP_A2A_HOST="far")
    start(server.url, "to_thread", "ann")
    assert_grows(effects / "ann")
    server.process.send_signal(signal.SIGINT)  # it then waits for the thread
    eventually(lambda: cli.json("status")["gates"][0]["leaving"])
    with frozen(postgres):
        time.sleep(2)
        assert_still(effects / "ann")


def test_a_loop_that_borrows_from_a_shared_queue_stays_its_tasks(workspace, serve, effects):
    keys = asyncio.Queue()
    for key in range(2):
        keys.put_nowait(key)

    async def crawl(name):
        while True:
            keys.put_nowait(await keys.get())
            mark(effects / name)
            await asyncio.sleep(0.01)

    async def work(name):
        if name == "ann":
            work.task = asyncio.create_task(crawl(name))
        else:
            keys.put_nowait(keys.get_nowait())
            mark(effects / name)
        await asyncio.sleep(600)

    url = serve(app_doing(effects, work))
    for name in ("ann", "bob"):
        start(url, "do", name)
        eventually((effects / name).exists)
    assert halt(workspace, "ann")["confirmed"]
    assert_still(effects / "ann")


def test_a_timer_that_a_finished_task_set_is_fenced(workspace, serve, effects):
    async def work(name):
        asyncio.get_running_loop().call_later(1.5, mark, effects / name)

    url = serve(app_doing(effects, work))
    for name in ("ann", "bob"):
        post(url, f"do {name}", as_user(name))
    assert halt(workspace, "ann")["confirmed"]
    eventually((effects / "bob").exists)
    assert not (effects / "ann").exists()


@pytest.mark.parametrize("pace", ["call_at", "asyncio.timeout", "move_on_after"])
def test_a_finished_task_that_paces_itself_is_stopped(workspace, serve, effects, pace):
    never, kept = asyncio.Event(), []

    def tick(name):
        mark(effects / name)
        loop = asyncio.get_running_loop()
        loop.call_at(loop.time() + 0.05, tick, name)

    async def poll(name):
        while True:
            if pace == "move_on_after":
                with anyio.move_on_after(0.05):
                    await never.wait()
            else:
                with suppress(TimeoutError):
                    async with asyncio.timeout(0.05):
                        await never.wait()
            mark(effects / name)

    async def work(name):
        kept.append(tick(name) if pace == "call_at" else asyncio.create_task(poll(name)))

    post(serve(app_doing(effects, work), loop="asyncio"), "do ann", as_user("ann"))
    assert_grows(effects / "ann")
    assert halt(workspace, "ann")["confirmed"]
    assert_still(effects / "ann")


def test_only_living_processes_are_listed(workspace, serve, effects):
    def run(name):
        for _ in range(6):
            subprocess.run(["true"], check=True)
        keep_marking(effects / name)

    start(serve(app_doing(effects, partial(asyncio.to_thread, run))), "do", "ann")
    assert_grows(effects / "ann")
    assert [task["processes"] for task in workspace.tasks()["tasks"]] == [0]
    assert halt(workspace, "ann")["confirmed"]


def test_what_is_wrapped_can_still_be_copied(workspace, serve, effects):
    async def work(name):
        jobs = asyncio.Queue()
        jobs.put_nowait(await jobs.put(1) or await jobs.get())
        assert copy.deepcopy(jobs).get_nowait() == 1
        assert pickle.loads(pickle.dumps(os.system)) is os.system
        mark(effects / name)

    post(serve(app_doing(effects, work)), "do ann")
    assert (effects / "ann").exists()
