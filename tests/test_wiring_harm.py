"""However an app is wired, the checks on a request's way harm nobody and confuse no callers."""

import asyncio
import gc
import gzip
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from contextvars import ContextVar
from types import SimpleNamespace

import anyio
import pytest
import uvicorn
from a2a.auth.user import User
from a2a.server.context import ServerCallContext
from a2a.server.routes import DefaultServerCallContextBuilder, create_jsonrpc_routes
from a2a.types import SendMessageRequest
from fastapi import Depends, FastAPI, Request
from google.protobuf.json_format import MessageToDict, ParseDict
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import JSONResponse
from starlette.routing import Mount, Route
from support.agent import echo, make_handler, make_routes
from support.clients import as_user, http, outcome, post, refusal_in, rpc_body
from support.commands import eventually
from support.traces import app_doing
from support.wiring import (
    AUTH,
    CRAWLER,
    HALT,
    NAMINGS,
    V1,
    behind_a_dependency,
    coverage,
    passing_on,
    reading_the_body,
    sdk_endpoint,
    touch,
)

from treeship_a2a import HaltMiddleware, ready

READER = Middleware(BaseHTTPMiddleware, dispatch=reading_the_body)


class Named(User):
    is_authenticated, user_name = True, ""

    def __init__(self, name):
        self.user_name = name


async def params_of(request):
    return ParseDict((await request.json())["params"], SendMessageRequest())


def answer(task):
    return JSONResponse({"result": {"task": MessageToDict(task)}})


def test_a_caller_who_is_known_gets_no_dependency_run(workspace, serve, effects):
    async def work(request: Request):
        return touch(effects, await request.json())

    app = FastAPI(middleware=[HALT, AUTH])
    app.add_api_route("/", lambda: {"result": {}}, methods=["POST"], dependencies=[Depends(work)])
    url = serve(app)
    workspace.halt("*", exempt_agents=["ops"])
    assert outcome(url, effects, as_user("bob")) == outcome(url, effects) == "halted"
    assert outcome(url, effects, as_user("ops")) == "served"


def test_a_refusal_does_not_end_the_apps_own_task_group(workspace, serve, effects):
    handler, shared = make_handler(effects), SimpleNamespace()

    @asynccontextmanager
    async def lifespan(_app):
        async with anyio.create_task_group() as shared.group:
            yield

    async def endpoint(request):
        params, done = await params_of(request), asyncio.Future()

        async def run():
            (effects / "queued").touch()
            await asyncio.to_thread(eventually, (effects / "go").exists)
            done.set_result(await handler.on_message_send(params, ServerCallContext()))

        shared.group.start_soon(run)
        return answer(await done)

    routes = [Route("/", endpoint, methods=["POST"])]
    url = serve(Starlette(routes=routes, middleware=[HALT, AUTH], lifespan=lifespan))
    with ThreadPoolExecutor(1) as pool:
        queued = pool.submit(outcome, url, effects, as_user("crawler"))
        eventually((effects / "queued").exists)
        workspace.halt(CRAWLER)
        (effects / "go").touch()
        assert queued.result() == "halted"
    assert outcome(url, effects, as_user("bob")) == "served"


@pytest.mark.parametrize("has_served", [False, True])
def test_middleware_that_reads_the_body_first(workspace, serve, effects, has_served):
    cors = Middleware(CORSMiddleware, allow_origins=["*"])
    stack = [HALT, cors, Middleware(BaseHTTPMiddleware, dispatch=passing_on), READER, AUTH]
    routes = [Route("/echo", echo, methods=["POST"]), *make_routes(make_handler(effects))]
    url = serve(Starlette(routes=routes, middleware=stack))
    if has_served:
        assert outcome(url, effects) == "served"
    workspace.halt("*")
    response = post(url, "touch a", {"Origin": "https://example.org"})
    assert refusal_in(response)["treeship_receipt"]
    assert "access-control-allow-origin" in response.headers or not has_served
    assert len(http.post(url + "/echo", content=bytes(2_000_000)).content) == 2_000_000
    assert not (effects / "a").exists()


@pytest.mark.parametrize("actor", [None, lambda request: request.user.display_name or None])
def test_a_mounted_app_that_reads_the_body_first(workspace, serve, effects, actor):
    inner = Starlette(routes=make_routes(make_handler(effects)), middleware=[READER, AUTH])
    app = Starlette(
        routes=[Mount("/a", inner)], middleware=[Middleware(HaltMiddleware, actor=actor)]
    )
    url = serve(app) + "/a"
    workspace.halt("*", exempt_agents=["ops"])
    assert outcome(url, effects, as_user("ops")) == "served"
    assert outcome(url, effects, as_user("bob")) == "halted"


def test_what_is_no_task_leaves_the_claim_of_coverage(workspace, serve, effects, cli):
    own = Route("/own", lambda _request: JSONResponse({}), methods=["POST"])
    routes = [own, *make_routes(make_handler(effects))]
    url = serve(Starlette(routes=routes, middleware=[HALT, Middleware(GZipMiddleware, 1), READER]))
    http.post(url, json={**rpc_body("a"), "params": {"message": 3}, "id": "result"}, headers=V1)
    http.post(url + "/own", content=gzip.compress(b"a,b"), headers={"Content-Encoding": "gzip"})
    http.post(url + "/own", json={"jsonrpc": "2.0", "method": "paid"})
    http.post(url + "/own", json={"method": "card", "padding": "x" * 2_000_000})
    time.sleep(0.6)
    assert coverage(cli) == ["admission", "receipt", "running"]


def test_an_actor_that_raises_refuses_no_upload(workspace, serve, effects):
    halt = Middleware(HaltMiddleware, **NAMINGS["an attribute"])
    url = serve(Starlette(routes=[Route("/", echo, methods=["POST"])], middleware=[halt]))
    packed = gzip.compress(b"a,b")
    assert http.post(url, content=packed, headers={"Content-Encoding": "gzip"}).content == packed
    assert len(http.post(url, content=bytes(17 << 20)).content) == 17 << 20


def test_a_replayed_answer_leaves_the_app_serving(workspace, serve, effects):
    async def replaying(request, call_next):
        await request.body()
        is_retry = "retry" in request.headers
        return JSONResponse({"result": {}}) if is_retry else await call_next(request)

    app = behind_a_dependency(sdk_endpoint(make_handler(effects)), "an attribute")
    app.user_middleware.append(Middleware(BaseHTTPMiddleware, dispatch=replaying))
    url = serve(app)
    post(url, "touch a", {"Retry": "1"})
    assert outcome(url, effects, as_user("bob")) == "served"
    workspace.halt("*", exempt_agents=["ops"])
    assert outcome(url, effects, as_user("ops")) == "served"


def behind_a_queue(handler, started):
    jobs, workers = asyncio.Queue(), []

    async def work():
        while True:
            params, name, done = await jobs.get()
            done.set_result(
                await handler.on_message_send(params, ServerCallContext(user=Named(name)))
            )

    @asynccontextmanager
    async def lifespan(_app):
        workers.extend([asyncio.create_task(work())] if started == "in the lifespan" else [])
        yield

    async def endpoint(request):
        workers[:] = workers or [asyncio.create_task(work())]
        jobs.put_nowait(
            (await params_of(request), request.user.display_name, done := asyncio.Future())
        )
        return answer(await done)

    routes = [Route("/", endpoint, methods=["POST"])]
    return Starlette(routes=routes, middleware=[HALT, AUTH], lifespan=lifespan)


def sharing_a_context(handler, _started):
    context = ServerCallContext()

    async def endpoint(request):
        params = await params_of(request)
        await asyncio.sleep(0.1 - time.monotonic() % 0.1)  # so that the calls interleave
        return answer(await handler.on_message_send(params, context))

    return Starlette(routes=[Route("/", endpoint, methods=["POST"])], middleware=[HALT, AUTH])


@pytest.mark.parametrize(
    ("wire", "started"),
    [
        (behind_a_queue, "by the first request"),
        (behind_a_queue, "in the lifespan"),
        (sharing_a_context, None),
    ],
)
@pytest.mark.parametrize("halted", ["ann", "bob"])
def test_each_task_keeps_its_own_caller(workspace, serve, effects, cli, wire, started, halted):
    url = serve(wire(make_handler(effects), started))
    assert outcome(url, effects, as_user("ann")) == "served"
    names = [f"{user}-{number}" for number in range(3) for user in ("ann", "bob")]
    with ThreadPoolExecutor(6) as pool:
        for name in names:
            pool.submit(post, url, f"steps {name}", as_user(name[:3]), returnImmediately=True)
    eventually(lambda: len(list(effects.glob("*.2"))) == 6)
    assert cli.json("halt", f"human://{halted}", "--wait")["enforcement"]["tasks"]["stopped"] == 3
    for name in names:
        (effects / f"{name}.go").touch()
    eventually(lambda: len(list(effects.glob("*.5"))) == 3)
    assert not list(effects.glob(f"{halted}-*.3"))


def test_an_actor_with_a_fallback_name_is_asked_again(workspace, serve, effects):
    user = ContextVar("user", default="guest")

    async def authenticate(request: Request):
        user.set(request.headers["authorization"].removeprefix("Bearer "))

    app = FastAPI(middleware=[Middleware(HaltMiddleware, actor=lambda _request: user.get())])
    endpoint = sdk_endpoint(make_handler(effects))
    app.add_api_route("/", endpoint, methods=["POST"], dependencies=[Depends(authenticate)])
    workspace.halt(CRAWLER)
    assert outcome(serve(app), effects, as_user("crawler")) == "halted"


def test_authentication_in_the_sdks_context_builder(workspace, serve, effects, cli):
    class Builder(DefaultServerCallContextBuilder):
        def build_user(self, request):
            return Named(request.headers["authorization"].removeprefix("Bearer "))

    routes = create_jsonrpc_routes(make_handler(effects), "/", Builder())
    url = serve(Starlette(routes=routes, middleware=[HALT]))
    task = post(url, "ask a", as_user("crawler")).json()["result"]["task"]["id"]
    workspace.halt(CRAWLER)
    assert outcome(url, effects, as_user("crawler")) == "halted"
    call = {
        **rpc_body("", "CreateTaskPushNotificationConfig"),
        "params": {"taskId": task, "url": url},
    }
    assert (
        "halted (do not retry)" in http.post(url, json=call, headers=V1 | as_user("crawler")).text
    )
    assert "no caller is exempt" in cli("halt", "*", "--exempt-agents", "ops").stdout


def test_another_server_that_stops_on_the_same_loop_leaves_the_gate_open(workspace, serve, effects):
    async def work(_name):
        side = uvicorn.Server(uvicorn.Config(Starlette(), port=0, log_config=None))
        serving = asyncio.create_task(side.serve())
        while not side.started:
            await asyncio.sleep(0.01)
        side.should_exit = True
        await serving

    post(serve(app_doing(effects, work)), "do ann")
    assert ready()


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_what_a_request_held_is_freed_without_the_garbage_collector(workspace, serve, method):
    held = weakref.WeakSet()

    async def endpoint(request):
        request.state.session = Named("a large or scarce thing")
        held.add(request.state.session)
        return JSONResponse(len(held))

    url = serve(Starlette(routes=[Route("/", endpoint, methods=[method])], middleware=[HALT]))
    gc.disable()
    try:
        assert http.request(method, url, headers={"connection": "close"}).json() == 1
        eventually(lambda: not held)
    finally:
        gc.enable()
