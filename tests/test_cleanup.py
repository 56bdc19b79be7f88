"""A stop does at least what CancelTask does, and lets a task clean up after itself."""

import asyncio
import queue
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest
from a2a.utils.errors import UnsupportedOperationError
from mcp import Client, StdioServerParameters, stdio_client
from support import mcp_server
from support.clients import as_user, outcome
from support.commands import eventually
from support.ledgers import refusals
from support.traces import (
    app_doing,
    assert_grows,
    assert_still,
    final_status,
    halt,
    keep_marking,
    kinds_in,
    length,
    mark,
    start,
    tally_app,
)

from treeship_a2a import checkpoint
from treeship_a2a.containment import fence


@pytest.fixture
def stop(workspace, serve, effects):
    """Run `work` until its trace grows, halt it, and return what `--wait` says."""

    def run(work, cancel=None, timeout=12, **options):
        run.url = serve(app_doing(effects, lambda name: work(effects / name), cancel, **options))
        run.task_id = start(run.url, "do", "ann")
        eventually((effects / "ann").exists)
        return halt(workspace, "ann", timeout)

    return run


async def wait(trace):
    mark(trace)
    await asyncio.sleep(600)


def test_cancel_comes_first_and_sees_the_task(stop, effects):
    jobs, seen = {}, []

    async def work(trace):
        jobs["ann"] = "a job elsewhere"
        try:
            await wait(trace)
        finally:
            del jobs["ann"]

    async def cancel(context):
        await asyncio.sleep(0.1)
        seen.extend([*jobs.values(), context.current_task.id, context.call_context.user.user_name])
        mark(effects / "cancelled")

    assert stop(work, cancel)["confirmed"]
    assert seen == ["a job elsewhere", stop.task_id, "ann"]
    assert (effects / "cancelled").exists()


@pytest.mark.parametrize(
    ("error", "is_logged"),
    [
        (KeyError("a fault"), True),
        (UnsupportedOperationError(), False),
        (NotImplementedError(), False),
        (Exception("cancel not supported"), False),
    ],
)
def test_a_cancel_that_fails_is_logged(stop, caplog, error, is_logged):
    async def cancel(_context):
        raise error

    assert stop(wait, cancel)["confirmed"]
    assert ("cancel() failed" in caplog.text) == is_logged


@pytest.mark.parametrize("where", ["coroutine", "thread"])
def test_slow_cleanup_releases_what_it_holds(stop, serve, effects, where):
    tally, lock = serve(tally_app(effects)), effects / "lock"

    def release():
        httpx.get(f"{tally}/released", verify=False)
        lock.unlink()

    def in_thread(trace):
        with tempfile.TemporaryDirectory(dir=effects, prefix="scratch") as scratch:
            Path(scratch, "file").touch()
            try:
                keep_marking(trace)
            finally:
                time.sleep(1)
                release()

    async def work(trace):
        lock.touch()
        if where == "thread":
            await asyncio.to_thread(in_thread, trace)
        try:
            await wait(trace)
        finally:
            await asyncio.sleep(1)
            await asyncio.to_thread(release)

    assert stop(work)["confirmed"]
    assert sorted(file.name for file in effects.iterdir() if "." not in file.name) == [
        "ann",
        "released",
    ]


def test_a_finally_block_runs_though_no_error_is_under_way(stop, workspace, effects):
    def in_thread(trace):
        try:
            mark(trace)
            eventually(workspace.halts)
            time.sleep(0.2)
        finally:
            mark(effects / "released")
        mark(effects / "next step")

    assert stop(lambda trace: asyncio.to_thread(in_thread, trace))["confirmed"]
    assert (length(effects / "released"), length(effects / "next step")) == (1, 0)


@pytest.mark.parametrize("where", ["coroutine", "thread", "cancel", "process"])
def test_cleanup_is_stopped_in_its_turn(stop, effects, monkeypatch, where):
    monkeypatch.setattr(fence.put_up, "__defaults__", (0.7,))
    late = effects / "late"

    async def endless(_context=None):
        if where == "process":
            subprocess.Popen(["sh", "-c", f"while :; do printf x >> {late}; sleep 0.01; done"])
        while where in ("coroutine", "cancel"):
            mark(late)
            await asyncio.sleep(0.01)
        if where == "thread":
            await asyncio.to_thread(keep_marking, late)

    async def work(trace):
        try:
            await wait(trace)
        finally:
            await asyncio.sleep(0) if where == "cancel" else await endless()

    assert stop(work, endless if where == "cancel" else None)["confirmed"]
    assert length(late) > 1
    assert_still(late)


def test_a_tasks_own_mcp_server_ends_with_it(stop, effects):
    server = StdioServerParameters(command=sys.executable, args=[mcp_server.__file__, str(effects)])

    async def work(trace):
        async with Client(stdio_client(server, sys.__stderr__)) as client:
            await client.call_tool("touch", {"name": trace.name})
            await asyncio.sleep(600)

    assert stop(work)["confirmed"]
    commands = [each.info["cmdline"] or () for each in psutil.process_iter(["cmdline"])]
    assert not [command for command in commands if str(effects) in command]


def test_a_checkpoint_that_is_swallowed_weakens_nothing(stop):
    steps = []

    async def work(trace):
        mark(trace)
        while True:
            with suppress(Exception):
                time.sleep(0.01)
                checkpoint()
            steps.append(1)  # which no fence can see
            await asyncio.sleep(0.01)

    assert stop(work, timeout=3)["confirmed"]
    before = len(steps)
    time.sleep(0.1)
    assert len(steps) == before


def test_work_that_blocks_the_loop_stops_at_its_next_effect(stop, effects):
    async def work(trace):
        keep_marking(trace)

    with pytest.MonkeyPatch.context() as patch:  # the blocked loop cannot answer the request
        patch.setitem(
            globals(), "start", lambda *a, s=start: threading.Thread(target=s, args=a).start()
        )
        assert stop(work)["confirmed"]
    assert_still(effects / "ann")
    assert outcome(stop.url, effects, as_user("bob")) == "served"


def test_without_containment_work_goes_on_and_is_named(stop, workspace, effects, monkeypatch):
    monkeypatch.setattr(fence.put_up, "__defaults__", (0.1,))
    done, children = threading.Event(), []

    async def work(trace):
        children.append(subprocess.Popen(["sleep", "60"]))
        await asyncio.to_thread(keep_marking, trace, done)

    state = stop(work, timeout=1.5, contain=False)
    assert (state["confirmed"], kinds_in(state)) == (False, ["pool job", "process"])
    assert_grows(effects / "ann")
    assert children[0].poll() is None
    assert "may go on" in final_status(stop.url, stop.task_id, "ann")["message"]["parts"][0]["text"]
    assert refusals(workspace)[-1].meta["contained"] is False
    done.set()
    children[0].kill()
    children[0].wait()
    assert halt(workspace, "*")["confirmed"]


@pytest.mark.parametrize("shape", ["with", "async generator", "finally under way"])
def test_cleanup_in_other_shapes(stop, effects, shape):
    @contextmanager
    def lock():
        yield
        mark(effects / "released")

    def hold(trace):
        with lock():
            mark(trace)
            time.sleep(0.4)

    async def events(trace, pause):
        try:
            mark(trace)
            yield await asyncio.sleep(pause)
        finally:
            await asyncio.sleep(0.5)
            mark(effects / "released")

    async def work(trace):
        if shape == "with":
            await asyncio.to_thread(hold, trace)
        async for _ in events(trace, 600 * (shape != "finally under way")):
            pass

    assert stop(work)["confirmed"]
    assert (effects / "released").exists()


def test_a_consumer_that_nothing_will_wake_is_no_survivor(stop):
    async def work(trace):
        jobs = queue.Queue()
        threading.Thread(target=lambda: mark(jobs.get()), daemon=True).start()
        await wait(trace)

    assert stop(work, timeout=3)["confirmed"]


@pytest.mark.parametrize("call", ["get", "put"])
def test_a_job_that_is_blocked_on_a_queue_is_woken(stop, call):
    async def work(trace):
        bridge = queue.Queue(1)
        mark(trace)
        while True:
            await asyncio.to_thread(*([bridge.get] if call == "get" else [bridge.put, 1]))

    assert stop(work, timeout=3)["confirmed"]
