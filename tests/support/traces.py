"""Telling whether work goes on, by the trace that it leaves."""

import asyncio
import time

from starlette.applications import Starlette
from starlette.middleware.authentication import AuthenticationMiddleware
from starlette.responses import Response
from starlette.routing import Route

from support.agent import BearerIsName, Worker, make_handler, make_routes
from support.clients import as_user, http, post
from support.commands import eventually
from treeship_a2a import HaltMiddleware
from treeship_a2a.admin.status import give_halt


def tally_app(effects):
    """Adds to a trace for each request, and all through a slow one for as long as it is awaited."""

    async def count(request):
        while True:
            mark(effects / request.path_params["name"])
            if "slow" not in request.path_params:
                return Response()
            await asyncio.sleep(0.02)
            if await request.is_disconnected():
                return Response()

    return Starlette(routes=[Route("/{name}", count), Route("/{name}/{slow}", count)])


def length(trace):
    return trace.stat().st_size if trace.exists() else 0


def assert_grows(trace):
    before = length(trace)
    eventually(lambda: length(trace) > before + 1, 60)


def assert_still(trace):
    time.sleep(0.03)  # a request that was sent may yet arrive
    before = length(trace)
    time.sleep(0.2)
    assert length(trace) == before


def start(url, behaviour, name, user=None):
    """Start a task as the caller `name`, and return its id."""
    answer = post(url, f"{behaviour} {name}", as_user(user or name), returnImmediately=True)
    return answer.json()["result"]["task"]["id"]


def halt(workspace, name, timeout=12, **terms):
    """What `halt --wait` would report."""
    actor = name if "://" in name or name == "*" else f"agent://{name}"
    return give_halt(workspace, actor, timeout, 0, **terms)["enforcement"]


def app_doing(effects, work, cancel=None, **options):
    """An agent whose behaviour `do NAME` is `await work(NAME)`."""

    class Doer(Worker):
        async def do(self, name, _context, updater):
            await updater.start_work()
            await work(name)

    if cancel:
        Doer.cancel = lambda _self, context, _queue: cancel(context)
    app = Starlette(routes=make_routes(make_handler(effects, Doer(effects))))
    app.add_middleware(AuthenticationMiddleware, backend=BearerIsName())
    app.add_middleware(HaltMiddleware, **options)
    return app


def mark(trace):
    with trace.open("a") as file:
        file.write("x")


def keep_marking(trace, until=None):
    while not (until and until.is_set()):
        mark(trace)
        time.sleep(0.01)


def final_status(url, task_id, user):
    def ended():
        body = {"jsonrpc": "2.0", "id": 1, "method": "GetTask", "params": {"id": task_id}}
        answer = http.post(url, json=body, headers={"A2A-Version": "1.0", **as_user(user)})
        status = answer.json()["result"]["status"]
        return status if status["state"][11:] not in ("SUBMITTED", "WORKING") else None

    return eventually(ended)


def kinds_in(state):
    return sorted(survivor["kind"] for survivor in state["survivors"])
