"""What the app or another task also relies on outlives the task that a halt stops."""

import asyncio
from contextlib import asynccontextmanager

import anyio
from apscheduler.schedulers.asyncio import AsyncIOScheduler
from support.commands import eventually
from support.kinds_of_work import async_steps
from support.traces import app_doing, assert_grows, assert_still, halt, mark, start


def test_a_call_that_another_task_waits_for_too_is_finished(workspace, serve, effects):
    calls = []

    async def work(name):
        calls[:] = calls or [asyncio.create_task(asyncio.sleep(1))]
        mark(effects / name)
        await asyncio.shield(calls[0])
        mark(effects / f"{name}.done")

    url = serve(app_doing(effects, work))
    for name in ("ann", "bob"):
        start(url, "do", name)
        eventually((effects / name).exists)
    assert halt(workspace, "ann")["confirmed"]
    eventually((effects / "bob.done").exists, 5)
    assert not (effects / "ann.done").exists()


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


def test_the_apps_task_group_outlives_a_halted_tasks_job(workspace, serve, effects, monkeypatch):
    monkeypatch.setenv("EFFECTS", str(effects))
    groups = []

    @asynccontextmanager
    async def lifespan(_app):
        async with anyio.create_task_group() as group:
            groups.append(group)
            yield
            group.cancel_scope.cancel()

    async def work(name):
        groups[0].start_soon(async_steps, name)
        await asyncio.sleep(600)

    app = app_doing(effects, work)
    app.router.lifespan_context = lifespan
    url = serve(app)
    for name in ("ann", "bob"):
        start(url, "do", name)
        assert_grows(effects / name)
    assert halt(workspace, "ann")["confirmed"]
    assert_still(effects / "ann")
    assert_grows(effects / "bob")
