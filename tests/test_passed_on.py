"""Work that a task passes on by an unusual way is still stopped, or named."""

import _thread
import asyncio
import contextvars
import copy
import multiprocessing
import os
import queue
import sys
import threading
import time
from concurrent.futures import InterpreterPoolExecutor, ProcessPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import partial

import anyio.from_thread
import pytest
from anyio.to_process import run_sync as run_in_process
from apscheduler.jobstores.base import BaseJobStore
from apscheduler.schedulers.asyncio import AsyncIOScheduler
from apscheduler.schedulers.background import BackgroundScheduler
from support.clients import as_user, post
from support.commands import eventually
from support.kinds_of_work import async_steps, script, step, steps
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


#: For work whose processes a finished task would leave running, as survivors.
while_running = pytest.mark.parametrize("begin", ["running"], indirect=True)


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
        lambda name: asyncio.create_task(async_steps(name), eager_start=True),
        lambda name: threading.Thread(
            target=steps, args=[name], context=contextvars.Context()
        ).start(),
    ],
    ids=["Task", "empty context", "_thread", "eager", "thread with a context"],
)
def test_what_is_started_below_the_usual_calls(workspace, effects, begin, launch):
    kept = []

    async def work(name):
        kept.append(launch(name))

    begin(work)
    assert_only_ann_is_stopped(workspace, effects)


def shell(name):
    """It returns at once, so that nothing but its mark leads to the process."""
    os.system(f"({script(name)}) &")


async def shell_from_a_thread(name):
    await asyncio.to_thread(shell, name)
    await asyncio.sleep(600)


#: As an installed library would have them, such as a wrapper around the executor.
LIBRARY = {}
exec(
    compile(
        """
import asyncio
async def relay(work):
    await work
async def entering(saved, work):
    await saved.run(asyncio.create_task, relay(work))
async def passing(saved, work):
    await asyncio.create_task(relay(work), context=saved)
async def eagerly(work):
    async with asyncio.TaskGroup() as group:
        group.create_task(relay(work), eager_start=True)
""",
        "/site-packages/library.py",
        "exec",
    ),
    LIBRARY,
)


@pytest.mark.parametrize(
    "work",
    [
        lambda saved, name: LIBRARY["entering"](saved, shell_from_a_thread(name)),
        lambda saved, name: LIBRARY["passing"](saved, shell_from_a_thread(name)),
        lambda saved, name: saved.run(asyncio.create_task, async_steps(name)),
        lambda saved, name: asyncio.sleep(0, saved.run(shell, name)),
        lambda saved, name: asyncio.to_thread(saved.run, steps, name),
        lambda saved, name: asyncio.sleep(
            0, threading.Thread(target=saved.run, args=[steps, name]).start()
        ),
    ],
    ids=["library enters", "library passes", "task", "call", "pool job", "thread"],
)
@while_running
def test_work_in_a_context_that_was_saved_before_the_task(workspace, effects, begin, work):
    saved = contextvars.Context()
    saved.run(contextvars.ContextVar("setting").set, 1)
    begin(lambda name: work(saved.copy(), name))
    assert_only_ann_is_stopped(workspace, effects)


@while_running
def test_a_tool_that_a_library_starts_eagerly(workspace, effects, begin):
    async def tool(name):
        shell(name)
        await asyncio.sleep(600)

    begin(lambda name: LIBRARY["eagerly"](tool(name)))
    assert_only_ann_is_stopped(workspace, effects)


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
@while_running
def test_a_process_that_detaches_before_its_start_returns(
    workspace, effects, begin, monkeypatch, method
):
    context = multiprocessing.get_context(method)
    launch = context.Process._Popen

    def launch_slowly(process):
        (launched := launch(process)).wait()
        return launched

    monkeypatch.setattr(context.Process, "_Popen", staticmethod(launch_slowly))

    async def work(name):
        context.Process(target=os.system, args=[f"({script(name)}) &"]).start()

    begin(work)
    assert_only_ann_is_stopped(workspace, effects)


def test_the_jobs_of_a_pool_that_was_terminated_are_no_survivors(workspace, serve, effects):
    async def work(name):
        with SPAWN.Pool(1) as pool:
            pool.apply_async(time.sleep, [600])
            mark(effects / name)
            await asyncio.sleep(600)

    start(serve(app_doing(effects, work)), "do", "ann")
    eventually((effects / "ann").exists)
    assert halt(workspace, "ann", 4)["confirmed"]


@pytest.mark.parametrize("call", ["get", "put"])
def test_a_queue_that_is_shut_down_just_before_a_wait(serve, effects, call):
    class Closing(queue.Queue):
        def _qsize(self):
            size = super()._qsize()
            self.looks += 1
            self.is_shutdown = self.looks > 2  # as by another thread, after the first attempt
            return size

    async def work(name):
        (jobs := Closing(1)).looks = 1
        jobs.queue += [name] * (call == "put")
        with pytest.raises(queue.ShutDown):
            await asyncio.to_thread(getattr(jobs, call), *jobs.queue)
        mark(effects / name)

    start(serve(app_doing(effects, work)), "do", "ann")
    eventually((effects / "ann").exists, 5)


async def async_step(name):
    step(name)


@pytest.mark.parametrize(
    ("kind", "job", "when"),
    [
        (BackgroundScheduler, step, {"trigger": "interval", "seconds": 0.03}),
        (BackgroundScheduler, steps, {}),
        (AsyncIOScheduler, async_step, {"trigger": "interval", "seconds": 0.03}),
        (AsyncIOScheduler, step, {"trigger": "interval", "seconds": 0.03}),
        (AsyncIOScheduler, async_steps, {}),
    ],
)
def test_a_job_in_the_apps_scheduler(workspace, effects, begin, kind, job, when):
    scheduler = kind()

    @asynccontextmanager
    async def lifespan(_app):
        scheduler.start()
        scheduler.add_job(step, "interval", ["app"], id="app", hours=1)
        yield
        scheduler.shutdown(wait=False)

    async def work(name):
        scheduler.add_job(job, args=[name], **when)
        keep = partial(scheduler.add_job, step, "interval", seconds=0.03, replace_existing=True)
        keep(args=["all"], id="all")
        if name == "ann":
            keep(args=["app"], id="app")
            keep(args=["changed"], id="changed")
        else:
            scheduler.modify_job("changed", name="taken over")

    begin(work, lifespan)
    assert_only_ann_is_stopped(workspace, effects)
    for shared in ("all", "app", "changed"):
        assert_grows(effects / shared)


def test_a_job_in_a_lasting_store_is_named(workspace, serve, effects, stack):
    class Lasting(BaseJobStore):
        add_job = remove_job = update_job = remove_all_jobs = lookup_job = lambda *_: None
        get_next_run_time = lookup_job
        get_all_jobs = get_due_jobs = lambda *_: []

    scheduler = BackgroundScheduler(jobstores={"default": Lasting()})
    scheduler.start()
    stack.callback(scheduler.shutdown)

    async def work(name):
        job = scheduler.add_job(print, "interval", hours=1)
        if name == "bob":
            job.remove()

    url = serve(app_doing(effects, work))
    for name in ("ann", "bob"):
        post(url, f"do {name}", as_user(name))
    assert kinds_in(halt(workspace, "ann", timeout=0.7)) == ["delegated task"]
    assert halt(workspace, "bob")["confirmed"]


@pytest.mark.parametrize(
    "call",
    [
        lambda name: (async_steps, name),
        lambda name: (anyio.to_thread.run_sync, steps, name),
        lambda name: (anyio.run_process, script(name)),
    ],
    ids=["coroutine", "thread", "process"],
)
def test_work_in_the_apps_portal(workspace, effects, stack, begin, call):
    portal = stack.enter_context(anyio.from_thread.start_blocking_portal())
    stack.callback(portal.call, portal.stop, True)
    begin(lambda name: asyncio.to_thread(portal.start_task_soon, *call(name)))
    assert_only_ann_is_stopped(workspace, effects)


def test_a_process_in_a_portal_of_the_tasks_own(workspace, effects, begin):
    def work(name):
        with anyio.from_thread.start_blocking_portal() as portal:
            portal.call(anyio.run_process, script(name))

    async def start_thread(name):
        threading.Thread(target=work, args=[name]).start()

    begin(start_thread)
    assert_only_ann_is_stopped(workspace, effects)


def test_anyios_worker_processes_belong_to_no_task(workspace, serve, effects, monkeypatch):
    monkeypatch.setenv("EFFECTS", str(effects))

    async def work(name):
        if name == "first":
            await run_in_process(os.getpid)
            mark(effects / name)
        else:
            await run_in_process(os.system, script(name))

    url = serve(app_doing(effects, work))
    post(url, "do first", as_user("first"))
    for name in ("bob", "ann"):
        start(url, "do", name)
        assert_grows(effects / name)
    assert halt(workspace, "first")["confirmed"]
    assert_only_ann_is_stopped(workspace, effects)


@pytest.mark.parametrize("size", [0, 5])
def test_a_job_in_a_stream_to_the_apps_worker_is_named(workspace, serve, effects, size):
    send, receive = anyio.create_memory_object_stream(size)

    async def worker():
        async for name in receive:
            while not (effects / f"{name}.done").exists():
                mark(effects / name)
                await asyncio.sleep(0.02)

    @asynccontextmanager
    async def lifespan(_app):
        async with send, receive, anyio.create_task_group() as group:
            group.start_soon(worker)
            yield
            group.cancel_scope.cancel()

    async def work(name):
        with anyio.move_on_after(0.1 if name == "impatient" else 60):
            await send.send(name)

    app = app_doing(effects, work)
    app.router.lifespan_context = lifespan
    url = serve(app)
    post(url, "do ann", as_user("ann"))
    assert_grows(effects / "ann")
    start(url, "do", "bob")
    post(url, "do impatient", as_user("impatient"))
    assert halt(workspace, "impatient", timeout=0.7 if size else 12)["confirmed"] == (size == 0)
    for name in ("ann", "bob"):
        assert_grows(effects / name)
        assert kinds_in(halt(workspace, name, timeout=0.7)) == ["queued job"]
        (effects / f"{name}.done").touch()
        workspace.lift(f"agent://{name}")
        assert halt(workspace, name)["confirmed"]


@pytest.fixture(params=["stream", "queue"])
def channel(request, stack):
    """Its `put` and its `get`."""
    send, receive = map(stack.enter_context, anyio.create_memory_object_stream(5))
    jobs = asyncio.Queue(5)
    return (send.send, receive.receive) if request.param == "stream" else (jobs.put, jobs.get)


async def from_a_thread(put, item):
    loop = asyncio.get_running_loop()
    await asyncio.to_thread(lambda: asyncio.run_coroutine_threadsafe(put(item), loop).result())


each_way_to_put = pytest.mark.parametrize(
    "hand_over",
    [
        lambda put, item: put(item),
        lambda put, item: asyncio.wait_for(put(item), 60),
        lambda put, item: anyio.to_thread.run_sync(lambda: anyio.from_thread.run(put, item)),
        from_a_thread,
    ],
    ids=["directly", "with a timeout", "from anyio's thread", "from a thread"],
)


@each_way_to_put
def test_a_job_is_named_however_it_was_put(workspace, serve, effects, channel, hand_over):
    put, get = channel

    async def worker():
        name = await get()
        while True:
            mark(effects / name)
            await asyncio.sleep(0.02)

    @asynccontextmanager
    async def lifespan(_app):
        working = asyncio.create_task(worker())
        yield
        working.cancel()

    app = app_doing(effects, lambda name: hand_over(put, name))
    app.router.lifespan_context = lifespan
    post(serve(app), "do ann", as_user("ann"))
    assert_grows(effects / "ann")
    assert kinds_in(halt(workspace, "ann", timeout=0.7)) == ["queued job"]


def test_handing_back_a_slot_shares_nobodys_work(workspace, effects, begin, channel):
    put, get = channel
    kept = []

    async def with_a_slot(name):
        await put(await get())
        await async_steps(name)

    async def work(name):
        if name == "ann":
            await put("slot")
        kept.append(asyncio.create_task(with_a_slot(name)))

    begin(work)
    assert_only_ann_is_stopped(workspace, effects)


@each_way_to_put
def test_a_worker_that_others_use_outlives_its_starter(
    workspace, serve, effects, channel, hand_over
):
    put, get = channel
    workers = []

    async def worker():
        while True:
            mark(effects / await get())

    async def work(name):
        workers[:] = workers or [asyncio.create_task(worker())]
        while True:
            await hand_over(put, name)
            await asyncio.sleep(0.02)

    url = serve(app_doing(effects, work))
    for name in ("ann", "bob"):
        start(url, "do", name)
        assert_grows(effects / name)
    assert_only_ann_is_stopped(workspace, effects)


def test_a_group_calls_its_function_at_once(serve, effects):
    async def note(name):
        mark(effects / name)

    async def work(_name):
        async with anyio.create_task_group() as group:
            for name in "abc":
                group.start_soon(lambda: note(name))  # noqa: B023
            with pytest.raises(TypeError):
                group.start_soon(note)

    post(serve(app_doing(effects, work)), "do ann")
    assert all((effects / name).exists() for name in "abc")


def test_a_job_in_another_interpreter_runs_and_is_named(workspace, serve, effects, stack):
    pool = stack.enter_context(InterpreterPoolExecutor(1))
    os.mkfifo(pipe := effects / "pipe")

    async def work(name):
        assert await asyncio.wrap_future(pool.submit(len, name)) == 3
        mark(effects / name)
        pool.submit(os.open, str(pipe), os.O_RDONLY)

    post(serve(app_doing(effects, work)), "do ann", as_user("ann"))
    assert (effects / "ann").exists()
    survivors = kinds_in(halt(workspace, "ann", timeout=0.7))
    pipe.write_bytes(b"")
    assert survivors == ["pool job"]
    workspace.lift("agent://ann")
    assert halt(workspace, "ann")["confirmed"]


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


@pytest.mark.parametrize("kind", ["Queue", "JoinableQueue", "SimpleQueue", "a manager's"])
def test_a_job_for_a_process_of_the_apps_is_named(workspace, serve, effects, stack, kind):
    manager = stack.enter_context(SPAWN.Manager())
    make = getattr(SPAWN, kind, manager.Queue)
    jobs, answers, states, finished = make(), make(), manager.dict(), SPAWN.JoinableQueue()
    answers.put("done")
    threading.Thread(target=lambda: (finished.get(), finished.task_done()), daemon=True).start()

    async def work(name):
        await asyncio.to_thread({"own": make(), "joined": finished}.get(name, jobs).put, name)
        states[name] = "queued"
        if name == "answered":
            answers.get()
        elif name == "joined":
            await asyncio.to_thread(finished.join)

    url = serve(app_doing(effects, work))
    for name in ("ann", "answered", "joined", "own"):
        post(url, f"do {name}", as_user(name))
    assert kinds_in(halt(workspace, "ann", timeout=0.7)) == ["delegated task"]
    assert all(halt(workspace, name, 2)["confirmed"] for name in ("answered", "joined", "own"))


def test_a_managers_other_objects(workspace, serve, effects, stack):
    manager = stack.enter_context(SPAWN.Manager())
    shared, pool = manager.Namespace(), manager.Pool(1)
    stack.callback(pool.terminate)

    async def work(name):
        shared.latest = name
        with suppress(ValueError):
            {**unanswered, **answered}[shared.latest]()

    unanswered = {
        "ann": lambda: pool.apply_async(int),
        "bob": lambda: pool.imap(int, "12"),
    }
    answered = {
        "got": lambda: pool.apply_async(int).get(),
        "failed": lambda: pool.apply_async(int, "x").get(),
        "waited": lambda: pool.map_async(int, "12").wait(),
        "iterated": lambda: [*pool.imap(int, "12")],
    }
    url = serve(app_doing(effects, work))
    for name in unanswered | answered:
        post(url, f"do {name}", as_user(name))
        assert shared.latest == name
        left = kinds_in(halt(workspace, name, timeout=0.7 if name in unanswered else 12))
        assert left == (["delegated task"] if name in unanswered else [])


def test_a_tasks_context_variables_can_be_copied(serve, effects):
    async def work(name):
        context = contextvars.copy_context()
        copy.deepcopy([context[each] for each in context if each.name.startswith("treeship_a2a")])
        mark(effects / name)

    post(serve(app_doing(effects, work)), "do ann")
    eventually((effects / "ann").exists, 2)


def test_a_finally_block_is_recognised_by_its_source():
    seen = []
    try:
        seen.append(is_in_finally(sys._getframe()))
    finally:
        seen.append(
            not """
"a line at the margin"
"""
        )
        seen.append(is_in_finally(sys._getframe()))
    assert [*seen, is_in_finally(sys._getframe())] == [False, False, True, False]
