"""An agent with a behaviour for each way to do work. Each goes on for ever, and leaves a trace.

A message is `<behaviour> <name>`. The trace is a byte at a time in the file `<name>`, written
directly or by the server at $TALLY.
"""

import asyncio
import multiprocessing
import multiprocessing.pool
import os
import subprocess
import threading
import time
import urllib.request
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import anyio
import httpx

PAUSE = 0.02
KINDS = {}


def kind(function):
    KINDS[function.__name__] = function
    return function


def step(name):
    with Path(os.environ["EFFECTS"], name).open("a") as trace:
        trace.write("x")


def forever(action, *arguments):
    while True:
        with suppress(Exception):  # as an agent's loop survives a failed tool
            action(*arguments)
        time.sleep(PAUSE)


def steps(name):
    forever(step, name)


async def async_steps(name):
    while True:
        step(name)
        await asyncio.sleep(PAUSE)


def script(name):
    return f"while :; do printf x >> '{os.environ['EFFECTS']}/{name}'; sleep {PAUSE}; done"


def tally(name):
    return f"{os.environ['TALLY']}/{name}"


@cache
def shared(make):
    """Made on first use, inside whichever task comes first."""
    return make()


def plain_client():
    return httpx.Client(verify=False, timeout=600)


def async_client():
    return httpx.AsyncClient(verify=False, timeout=600)


def process_pool():
    return ProcessPoolExecutor(2)


def forked_pool():
    return multiprocessing.get_context("fork").Pool(2)


async def wait():
    await asyncio.sleep(600)


@kind
async def background_task(name):
    task = asyncio.create_task(async_steps(name))
    await wait()
    await task


@kind
async def shielded_task(name):
    await asyncio.shield(async_steps(name))


@kind
async def task_group(name):
    async with anyio.create_task_group() as group:
        group.start_soon(async_steps, name)


@kind
async def callbacks(name):
    def again():
        step(name)
        asyncio.get_running_loop().call_later(PAUSE, again)

    again()
    await wait()


@kind
async def to_thread(name):
    await asyncio.to_thread(steps, name)


@kind
async def anyio_thread(name):
    await anyio.to_thread.run_sync(steps, name)


@kind
async def run_in_executor(name):
    await asyncio.get_running_loop().run_in_executor(None, steps, name)


@kind
async def thread_of_a_thread(name):
    inner = partial(threading.Thread, target=steps, args=(name,), daemon=True)
    threading.Thread(target=lambda: inner().start()).start()
    await wait()


@kind
async def timers(name):
    def again():
        step(name)
        threading.Timer(PAUSE, again).start()

    again()
    await wait()


@kind
async def loop_in_a_thread(name):
    await asyncio.to_thread(asyncio.run, async_steps(name))


@kind
async def queued_in_a_thread_pool(name):
    def slowly():
        step(name)
        time.sleep(PAUSE)

    pool = ThreadPoolExecutor(1)
    for _ in range(2000):
        pool.submit(slowly)
    await wait()


@kind
async def shared_thread_pool(name):
    await asyncio.wrap_future(shared(ThreadPoolExecutor).submit(steps, name))


@kind
async def multiprocessing_thread_pool(name):
    await asyncio.to_thread(shared(multiprocessing.pool.ThreadPool).map, steps, [name])


@kind
async def shared_process_pool(name):
    await asyncio.wrap_future(shared(process_pool).submit(steps, name))


@kind
async def shared_multiprocessing_pool(name):
    await asyncio.to_thread(shared(forked_pool).apply, steps, (name,))


@kind
async def shell_in_a_process_pool(name):
    await asyncio.wrap_future(
        shared(process_pool).submit(subprocess.run, ["sh", "-c", script(name)])
    )


@kind
async def file_kept_open(name):
    def write():
        with Path(os.environ["EFFECTS"], name).open("ab", buffering=0) as trace:
            while trace.write(b"x"):
                time.sleep(PAUSE)

    await asyncio.to_thread(write)


@kind
async def shared_httpx(name):
    await asyncio.to_thread(forever, shared(plain_client).get, tally(name))


@kind
async def shared_async_httpx(name):
    while True:
        await shared(async_client).get(tally(name))
        await asyncio.sleep(PAUSE)


@kind
async def loop_that_swallows_everything(name):
    while True:
        with suppress(BaseException):
            step(name)
            await asyncio.sleep(PAUSE)


@kind
async def shared_requests(name):
    import requests

    await asyncio.to_thread(forever, shared(requests.Session).get, tally(name))


@kind
async def urllib_in_a_thread(name):
    await asyncio.to_thread(forever, urllib.request.urlopen, tally(name))


@kind
async def request_in_flight(name):
    await asyncio.to_thread(forever, shared(plain_client).get, tally(name) + "/slow")


@kind
async def subprocess_run(name):
    await asyncio.to_thread(forever, subprocess.run, ["sh", "-c", script(name)])


@kind
async def asyncio_subprocess(name):
    await (await asyncio.create_subprocess_exec("sh", "-c", script(name), env={})).wait()


@kind
async def asyncio_shell(name):
    await (await asyncio.create_subprocess_shell(f"({script(name)}) & wait")).wait()


@kind
async def os_system(name):
    await asyncio.to_thread(os.system, script(name))


@kind
async def daemon_of_os_system(name):
    os.system(f'setsid -f sh -c "{script(name)}"')
    await wait()


@kind
async def daemon_with_no_environment(name):
    subprocess.run(["env", "-i", "setsid", "-f", "sh", "-c", script(name)], check=True)
    await wait()


@kind
async def process_that_ignores_sigterm(name):
    subprocess.Popen(["sh", "-c", f"trap '' TERM; {script(name)}"], start_new_session=True)
    await wait()


@kind
async def posix_spawn(name):
    os.posix_spawnp("sh", ["sh", "-c", script(name)], {})
    await wait()


@kind
async def os_fork(name):
    if not os.fork():
        os.execvp("sh", ["sh", "-c", script(name)])
    await wait()


async def by_multiprocessing(method, name):
    process = multiprocessing.get_context(method).Process(target=steps, args=(name,))
    process.start()
    await asyncio.to_thread(process.join)


for method in ("fork", "spawn", "forkserver"):
    KINDS[f"multiprocessing_{method}"] = partial(by_multiprocessing, method)


def make_app(kinds=KINDS):
    from support.agent import Worker, guarded_app

    if os.environ.get("TRACED"):
        import sentry_sdk
        from opentelemetry.instrumentation.threading import ThreadingInstrumentor

        sentry_sdk.init(auto_enabling_integrations=False)
        ThreadingInstrumentor().instrument()
    for behaviour, work in kinds.items():
        setattr(Worker, behaviour, lambda _self, name, *_, work=work: work(name))
    return guarded_app(os.environ["EFFECTS"])
