"""More behaviours for `kinds_of_work`: those in which a library or a callback runs the work."""

import asyncio
import contextvars
import importlib
import multiprocessing.pool
import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from support import kinds_of_work
from support.kinds_of_work import (
    KINDS,
    PAUSE,
    async_steps,
    kind,
    process_pool,
    script,
    shared,
    step,
    steps,
    wait,
)


def installed_framework():
    directory = Path(os.environ["EFFECTS"], "site-packages")
    directory.mkdir()
    shutil.copy(Path(__file__).with_name("framework.py"), directory)
    sys.path.append(str(directory))
    return importlib.import_module("framework")


@kind
async def shell_tool_of_a_framework(name):
    await shared(installed_framework).through_a_queue(script(name))


@kind
async def daemon_thread_of_a_framework(name):
    shared(installed_framework).through_an_event(partial(steps, name))
    await wait()


@kind
async def runtime_of_a_framework(name):
    shared(installed_framework).Runtime().messages.append(partial(async_steps, name))
    await wait()


async def beside_a_grpc_channel(name):
    import grpc

    async with grpc.aio.insecure_channel(f"unix:{os.environ['EFFECTS']}/none"):
        await async_steps(name)


@kind
async def fresh_context(name):
    await asyncio.create_task(asyncio.to_thread(steps, name), context=contextvars.Context())


def pause(_=None):
    time.sleep(PAUSE)


@kind
async def callbacks_of_a_pool(name):
    def again(_):
        step(name)
        shared(ThreadPoolExecutor).submit(pause).add_done_callback(again)

    again(None)
    await wait()


@kind
async def callbacks_of_a_multiprocessing_pool(name):
    def again(_):
        step(name)
        shared(multiprocessing.pool.ThreadPool).apply_async(pause, callback=again)

    again(None)
    await wait()


def steps_in_a_pool(name):
    ThreadPoolExecutor(1).submit(steps, name).result()


@kind
async def threads_in_a_process_pool(name):
    await asyncio.wrap_future(shared(process_pool).submit(steps_in_a_pool, name))


@kind
async def loky_pool(name):
    import loky

    await asyncio.wrap_future(loky.get_reusable_executor(2).submit(steps, name))


@kind
async def scheduler_in_a_thread(name):
    from apscheduler.schedulers.background import BackgroundScheduler

    await schedule(BackgroundScheduler(), name)


@kind
async def scheduler_on_the_loop(name):
    from apscheduler.schedulers.asyncio import AsyncIOScheduler

    await schedule(AsyncIOScheduler(), name)


async def schedule(scheduler, name):
    scheduler.add_job(step, "interval", [name], seconds=2 * PAUSE)
    scheduler.start()
    await wait()


def make_app():
    return kinds_of_work.make_app({**KINDS, "beside_a_grpc_channel": beside_a_grpc_channel})
