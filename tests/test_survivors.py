"""`--wait` exits 0 only when the covered work has ended, and otherwise names what has not."""

import asyncio
import os
import signal
import subprocess
import threading
import time
from contextlib import suppress

import psutil
import pytest
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.responses import JSONResponse
from starlette.routing import Route
from support.agent import Worker
from support.clients import as_user, claiming, outcome, post
from support.commands import eventually, python
from support.ledgers import audit, refusals
from support.traces import (
    app_doing,
    assert_grows,
    assert_still,
    final_status,
    halt,
    keep_marking,
    kinds_in,
    mark,
    start,
)

from treeship_a2a import HaltMiddleware
from treeship_a2a.admin import confirmation, fleet
from treeship_a2a.containment import fence

pytestmark = pytest.mark.skipif(os.name != "posix", reason="it sends signals")


@pytest.fixture
def done(monkeypatch):
    """Lets stubborn work end. Its time for cleanup is made short."""
    monkeypatch.setattr(fence.put_up, "__defaults__", (0.2,))
    event = threading.Event()
    yield event
    event.set()


def not_confirmed(cli, *words, timeout=1.2):
    return cli.json("halt", *words, "--wait", "--timeout", timeout, code=1)["enforcement"]


@pytest.mark.parametrize("kind", ["executor", "thread", "asyncio task"])
def test_a_survivor_counts_against_every_halt_until_it_ends(
    any_workspace, serve, effects, cli, done, kind
):
    def in_thread(trace):
        while not done.wait(0.01):
            with suppress(BaseException):
                mark(trace)

    async def on_loop(trace):
        while not done.is_set():
            with suppress(BaseException):
                await asyncio.sleep(0.01)
                mark(trace)

    async def work(name):
        if kind == "thread":
            threading.Thread(target=in_thread, args=[effects / name]).start()
        elif kind == "asyncio task":
            work.task = asyncio.create_task(on_loop(effects / name))
        await (on_loop(effects / name) if kind == "executor" else asyncio.sleep(600))

    url = serve(app_doing(effects, work))
    task_id = start(url, "do", "ann")
    assert_grows(effects / "ann")
    (survivor,) = not_confirmed(cli, "agent://ann")["survivors"]
    assert (survivor["task_id"], survivor["kind"], survivor["pid"]) == (task_id, kind, os.getpid())
    assert_still(effects / "ann")

    message = final_status(url, task_id, "ann")["message"]
    assert f"may go on (1 {kind})" in message["parts"][0]["text"]
    assert message["metadata"]["treeship_survivors"] == "1"
    (receipt,) = refusals(any_workspace)
    assert (receipt.meta["survivors"], receipt.meta["executor"] != "ended") == ({kind: 1}, True)
    assert any("names survivors" in line for line in audit(any_workspace)["unproven"])

    cli("halt", "--lift", "agent://ann", "--wait")
    cli("halt", "agent://bob", "--wait")
    assert f"task {task_id}, {kind}" in cli("status").stdout
    assert f"task {task_id}, {kind}" in cli("halt", "*", "--wait", "--timeout", 0.7, code=1).stdout
    done.set()
    cli("halt", "human://ann", "--wait")
    assert cli.json("status")["survivors"] == []


def test_what_a_finished_task_left(workspace, serve, effects, cli, stack, done):
    children = []

    async def work(name):
        subprocess.run(["true"], check=True)
        if name == "ann":
            threading.Thread(target=keep_marking, args=[effects / name, done]).start()
        elif name == "bob":
            children.append(stack.enter_context(subprocess.Popen(["sleep", "60"])))
            stack.callback(children[0].kill)

    url = serve(app_doing(effects, work))
    tasks = {name: start(url, "do", name) for name in ("ann", "bob", "cy")}
    for name, task_id in tasks.items():
        assert final_status(url, task_id, name)["state"] == "TASK_STATE_COMPLETED"
    cli("halt", "agent://cy", "--wait")
    assert refusals(workspace) == []
    assert_grows(effects / "ann")
    cli("halt", "agent://ann", "--wait")
    assert_still(effects / "ann")
    (survivor,) = not_confirmed(cli, "agent://bob")["survivors"]
    assert (survivor["task_id"], survivor["what"]) == (
        tasks["bob"],
        f"sleep (pid {children[0].pid})",
    )
    assert children[0].poll() is None
    children[0].kill()
    cli("halt", "*", "--wait")


def test_a_task_left_open_to_background_work_is_ended(workspace, serve, effects, monkeypatch):
    async def open_task(_self, name, _context, updater):
        await updater.start_work()
        subprocess.Popen(
            ["sh", "-c", f"while :; do printf x >> {effects / name}; sleep 0.01; done"]
        )
        updater.complete = lambda: asyncio.sleep(0)

    monkeypatch.setattr(Worker, "open_task", open_task, raising=False)
    url = serve(app_doing(effects, None))
    task_id = start(url, "open_task", "ann")
    assert_grows(effects / "ann")
    assert halt(workspace, "ann")["confirmed"]
    assert_still(effects / "ann")
    assert final_status(url, task_id, "ann")["state"] == "TASK_STATE_CANCELED"


@pytest.mark.parametrize(
    ("answer", "survives"),
    [
        (None, True),
        ({"task": {"id": "t1", "status": {"state": "TASK_STATE_WORKING"}}}, True),
        ({"task": {"id": "t1", "status": {"state": "TASK_STATE_COMPLETED"}}}, False),
        ({"message": {"parts": []}}, False),
    ],
)
def test_work_that_reached_no_guard(workspace, serve, effects, cli, done, answer, survives):
    async def own_agent(request):
        await request.json()
        mark(effects / "began")
        await asyncio.to_thread(done.wait, 0 if answer else 60)
        return JSONResponse({"result": answer or {"message": {"parts": []}}})

    routes = [Route("/", own_agent, methods=["POST"])]
    url = serve(Starlette(routes=routes, middleware=[Middleware(HaltMiddleware)]))
    threading.Thread(target=post, args=(url, "a", claiming("agent://ann"))).start()
    eventually((effects / "began").exists)
    cli("halt", "agent://bob", "--wait")
    assert kinds_in(halt(workspace, "ann", timeout=0.7)) == ["unguarded work"] * survives
    done.set()
    assert halt(workspace, "*", timeout=1)["confirmed"] == (not survives or answer is None)


def test_a_silent_gate_counts_until_it_is_forgotten(any_workspace, spawn, cli, monkeypatch):
    spawn()
    frozen = spawn(TREESHIP_A2A_HOST="far").process
    eventually(lambda: len(cli.json("status")["gates"]) == 2)
    frozen.kill()  # from here, nothing tells that from a cut cable
    assert not_confirmed(cli, "agent://a")["survivors"][0]["host"] == "far"
    monkeypatch.setattr(fleet, "LIVE_FOR", 2.5)
    eventually(lambda: cli.json("status")["vanished"])
    output = cli("halt", "agent://b", "--wait", "--timeout", 0.7, code=1).stdout
    assert "gates forget" in output
    cli("halt", "agent://c", "--scope", "loops-only", "--wait")
    with monkeypatch.context() as later:
        later.setattr(confirmation, "PRESUMED_WORKING_FOR", 1)
        assert "over a day ago" in cli("halt", "agent://d", "--wait").stdout
    assert "far" in cli("gates", "forget", "fat", code=1).stderr
    assert [gate["pid"] for gate in cli.json("gates", "forget", "far")["forgotten"]] == [frozen.pid]
    cli("halt", "*", "--wait")


def test_a_live_gate_is_not_forgotten(workspace, spawn, cli):
    spawn(TREESHIP_A2A_HOST="far")
    assert cli.json("gates", "forget", "far")["forgotten"] == []
    assert len(cli.json("status")["gates"]) == 1


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_a_dead_gate_counts_for_the_processes_that_it_left(
    any_workspace, spawn, effects, cli, ending
):
    spawn()
    server = spawn(factory="support.kinds_of_work:make_app")
    start(server.url, "process_that_ignores_sigterm", "ann")
    assert_grows(effects / "ann")
    (shell,) = psutil.Process(server.process.pid).children()
    try:
        server.process.send_signal(ending)
        server.process.wait(20)
        survivors = not_confirmed(cli, "agent://ann", timeout=0.7)["survivors"]
        assert f"sh (pid {shell.pid}), left by a gate that is gone" in [
            s["what"] for s in survivors
        ]
    finally:
        shell.kill()
    cli("halt", "*", "--wait")


def test_a_rolling_restart_and_a_checker_raise_no_alarm(any_workspace, spawn, effects, cli, stack):
    source = "import treeship_a2a; gate = treeship_a2a.Gate(); print(flush=True); input()"
    checker = stack.enter_context(python(source))
    stack.callback(checker.kill)
    checker.stdout.readline()
    old = spawn(TREESHIP_A2A_HOST="old pod")
    start(old.url, "steps", "ann")
    new = spawn(TREESHIP_A2A_HOST="new pod")
    old.process.terminate()
    old.process.wait(20)
    state = cli.json("halt", "agent://ann", "--wait")["enforcement"]
    assert (state["enforcing"], state["vanished"]) == (2, [])
    assert outcome(new.url, effects, as_user("ann")) == "halted"


def test_a_task_left_open_to_a_shared_worker_is_asked_to_cancel(
    workspace, serve, effects, monkeypatch
):
    async def hand_over(_self, _name, _context, updater):
        await updater.start_work()
        updater.complete = lambda: asyncio.sleep(0)

    monkeypatch.setattr(Worker, "hand_over", hand_over, raising=False)
    url = serve(app_doing(effects, None))
    task_id = start(url, "hand_over", "ann")
    time.sleep(0.4)
    assert halt(workspace, "ann")["tasks"]["stopped"] == 1
    assert (effects / f"cancel.{task_id}").exists()
    assert final_status(url, task_id, "ann")["state"] == "TASK_STATE_CANCELED"
