"""Work that a task passes on by an unusual way is still stopped, or named."""

import _thread
import ast
import asyncio
import contextvars
import copy
import gc
import multiprocessing
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import asynccontextmanager

import pytest
from apscheduler.schedulers.asyncio import AsyncIOScheduler
from apscheduler.schedulers.background import BackgroundScheduler
from support.clients import as_user, post
from support.commands import eventually
from support.kinds_of_work import async_steps, step, steps
from support.traces import app_doing, assert_grows, assert_still, halt, kinds_in, mark, start

from treeship_a2a.containment.origins import is_in_finally

SPAWN = multiprocessing.get_context("spawn")


@pytest.fixture(params=["running", "finished"])
def begin(request, serve, effects, monkeypatch):
    """Have ann and bob each run `work`, in a task that then goes on or finishes."""
    monkeypatch.setenv("EFFECTS", str(effects))

    def begin(work, lifespan=None):
        async def task(name):
            await work(name)
            await asyncio.sleep(600 * (request.param == "running"))

        app = app_doing(effects, task)
        app.router.lifespan_context = lifespan or app.router.lifespan_context
        url = serve(app)
        for name in ("ann", "bob"):
            start(url, "do", name)
            assert_grows(effects / name)

    return begin


def assert_only_ann_is_stopped(workspace, effects):
    assert halt(workspace, "ann")["confirmed"]
    assert_still(effects / "ann")
    assert_grows(effects / "bob")
    assert halt(workspace, "bob")["confirmed"]


@pytest.mark.parametrize(
    "launch",
    [
        lambda name: asyncio.Task(async_steps(name)),
        lambda name: contextvars.Context().run(asyncio.create_task, async_steps(name)),
        lambda name: _thread.start_new_thread(steps, (name,)),
    ],
    ids=["Task", "empty context", "_thread"],
)
def test_what_is_started_below_the_usual_calls(workspace, effects, begin, launch):
    kept = []

    async def work(name):
        kept.append(launch(name))

    begin(work)
    assert_only_ann_is_stopped(workspace, effects)


async def async_step(name):
    step(name)


@pytest.mark.parametrize(
    ("kind", "job", "when"),
    [
        (BackgroundScheduler, step, {"trigger": "interval", "seconds": 0.03}),
        (BackgroundScheduler, steps, {}),
        (AsyncIOScheduler, async_step, {"trigger": "interval", "seconds": 0.03}),
        (AsyncIOScheduler, async_steps, {}),
    ],
)
def test_a_job_in_the_apps_scheduler(workspace, effects, begin, kind, job, when):
    scheduler = kind()

    @asynccontextmanager
    async def lifespan(_app):
        scheduler.start()
        yield
        scheduler.shutdown(wait=False)

    async def work(name):
        scheduler.add_job(job, args=[name], **when)
        # Every task keeps this one, so it is the process's.
        scheduler.add_job(step, "interval", ["all"], id="all", seconds=0.03, replace_existing=True)

    begin(work, lifespan)
    assert_only_ann_is_stopped(workspace, effects)
    assert_grows(effects / "all")


def leave_a_thread(name):
    threading.Thread(target=steps, args=[name], daemon=True).start()


def names_of_threads():
    return [thread.name for thread in threading.enumerate()]


def test_a_thread_that_a_job_left_in_a_pools_worker(workspace, effects, begin, stack):
    pool = stack.enter_context(ProcessPoolExecutor(1, SPAWN))

    async def work(name):
        if name == "ann":
            assert await asyncio.wrap_future(pool.submit(names_of_threads)) == ["MainThread"]
        await asyncio.wrap_future(pool.submit(leave_a_thread, name))

    begin(work)
    assert_only_ann_is_stopped(workspace, effects)


@pytest.mark.parametrize("kind", ["Queue", "JoinableQueue", "SimpleQueue"])
def test_a_job_for_a_process_of_the_apps_is_named(workspace, serve, effects, kind):
    jobs, answers = getattr(SPAWN, kind)(), SPAWN.Queue()
    answers.put("done")

    async def work(name):
        (getattr(SPAWN, kind)() if name == "own" else jobs).put(name)
        if name == "answered":
            answers.get()

    url = serve(app_doing(effects, work))
    for name in ("ann", "answered", "own"):
        post(url, f"do {name}", as_user(name))
    assert kinds_in(halt(workspace, "ann", timeout=0.7)) == ["delegated task"]
    assert halt(workspace, "answered")["confirmed"]
    assert halt(workspace, "own")["confirmed"]


def test_a_tasks_context_variables_can_be_copied(serve, effects):
    async def work(name):
        context = contextvars.copy_context()
        copy.deepcopy([context[each] for each in context if each.name.startswith("treeship_a2a")])
        mark(effects / name)

    post(serve(app_doing(effects, work)), "do ann")
    eventually((effects / "ann").exists, 2)


def test_cleanup_is_recognised_while_other_code_is_being_parsed():
    """In Python 3.11, two uses of `ast.parse` that overlap make one of them fail."""

    def parse(*_, depth=20):
        return parse(depth=depth - 1) if depth else ast.parse("x")

    seen, thresholds = [], gc.get_threshold()
    gc.callbacks.append(parse)
    gc.set_threshold(50)
    try:
        seen.append(is_in_finally(sys._getframe()))
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(parse)
        ast.parse("""
"a line at the margin"
""")
        seen.append(is_in_finally(sys._getframe()))
    assert [*seen, is_in_finally(sys._getframe())] == [False, True, False]
