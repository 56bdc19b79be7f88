"""No path through an app skips the check, and every handler that a request reaches is guarded."""

import asyncio
import gzip
import json
import socket
import time
import zlib
from contextlib import asynccontextmanager
from typing import Annotated

import pytest
from a2a.server.context import ServerCallContext
from a2a.server.request_handlers import DefaultRequestHandler, LegacyRequestHandler
from a2a.server.tasks import InMemoryTaskStore
from a2a.types import SendMessageRequest
from fastapi import Body, FastAPI, Request
from fastapi.routing import APIRoute
from google.protobuf.json_format import MessageToDict, ParseDict
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import JSONResponse
from starlette.routing import Mount, Route
from support import mcp_server
from support.agent import Worker, guarded_app, make_card, make_handler, make_routes
from support.clients import (
    as_user,
    claiming,
    http,
    outcome,
    post,
    refusal_in,
    rpc_body,
    state_of,
)
from support.commands import eventually
from support.ledgers import audit, refusals
from support.wiring import (
    AUTH,
    CRAWLER,
    HALT,
    NAMINGS,
    V1,
    behind_a_dependency,
    coverage,
    in_a_closure,
    passing_on,
    reading_the_body,
    sdk_endpoint,
    touch,
)

from treeship_a2a import HaltMiddleware


def by_hand(handler):
    async def endpoint(request: Request):
        params = ParseDict((await request.json())["params"], SendMessageRequest())
        task = await handler.on_message_send(params, ServerCallContext())
        return JSONResponse({"result": {"task": MessageToDict(task)}})

    return endpoint


def without_the_sdk(effects):
    """An agent that is a bare ASGI app."""

    async def agent(scope, receive, send):
        answer = touch(effects, await Request(scope, receive).json())
        await JSONResponse(answer)(scope, receive, send)

    return agent


def handing_to(agent):
    def middleware(app):
        async def call(scope, receive, send):
            await (agent if scope["type"] == "http" else app)(scope, receive, send)

        return call

    return Middleware(middleware)


@pytest.mark.parametrize("kind", ["an app", "a route", "bare"])
@pytest.mark.parametrize("exempt", [[], ["ops"]])
def test_middleware_that_hands_the_request_to_the_agent(workspace, serve, effects, kind, exempt):
    routes = make_routes(make_handler(effects))
    agents = {"an app": Starlette(routes=routes), "a route": routes[1].app}
    agent = agents.get(kind) or without_the_sdk(effects)
    url = serve(Starlette(middleware=[HALT, AUTH, handing_to(agent)]))
    assert outcome(url, effects) == "served"
    workspace.halt("*", exempt_agents=exempt)
    assert outcome(url, effects) == outcome(url, effects, as_user("crawler")) == "halted"
    assert outcome(url, effects, as_user("ops")) == ("served" if exempt else "halted")


def test_an_agent_that_middleware_hides_behind_a_route_of_the_app(workspace, serve, effects):
    decoy = Route("/", lambda _: JSONResponse({}), methods=["POST"])
    url = serve(Starlette(routes=[decoy], middleware=[HALT, handing_to(without_the_sdk(effects))]))
    assert outcome(url, effects) == "served"
    workspace.halt("*", exempt_agents=["ops"])
    assert outcome(url, effects) == "halted"


def upload_across_a_halt(workspace, url, path, body, sent_first, **headers):
    """The answer to a request whose last bytes are sent after a halt."""
    data = json.dumps(body).encode()
    lines = {**V1, "Host": url[7:], "Content-Length": len(data), "Connection": "close", **headers}
    lines |= {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
    head = f"POST {path} HTTP/1.1\r\n" + "".join(f"{k}: {v}\r\n" for k, v in lines.items())
    with socket.create_connection(("127.0.0.1", url.rpartition(":")[2]), 20) as raw:
        raw.sendall(head.encode() + b"\r\n" + data[:sent_first])
        time.sleep(0.2)
        workspace.halt("*")
        raw.sendall(data[sent_first:])
        return raw.makefile("rb").read().partition(b"\r\n\r\n")[2]


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("sent_first", [0, 30, -1])
@pytest.mark.parametrize("size", [0, 3_000_000])
def test_a_tool_call_whose_body_ends_after_the_halt(
    workspace, serve, effects, caplog, sent_first, size, wrapped
):
    app = mcp_server.make_server(effects).streamable_http_app(stateless_http=True)
    if wrapped:
        app.add_middleware(BaseHTTPMiddleware, dispatch=passing_on)
    app.add_middleware(HaltMiddleware)
    params = {"name": "touch", "arguments": {"name": "a", "padding": "x" * size}}
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    answer = upload_across_a_halt(workspace, serve(app), "/mcp", call, sent_first)
    (receipt,) = refusals(workspace)
    assert receipt.id.encode() in answer
    assert list(effects.iterdir()) == []
    assert "Traceback" not in caplog.text


def test_a_push_config_whose_body_ends_after_the_halt(workspace, serve, effects):
    url = serve(guarded_app(effects))
    task = post(url, "ask a").json()["result"]["task"]["id"]
    path = f"/rest/tasks/{task}/pushNotificationConfigs"
    answer = upload_across_a_halt(workspace, url, path, {"url": url + "/echo"}, 5)
    assert json.loads(answer)["error"]["code"] == 403
    assert not http.get(url + path, headers=V1).json().get("configs")


def test_other_uploads_go_on_across_a_halt(workspace, serve, effects):
    url = serve(guarded_app(effects))
    assert upload_across_a_halt(workspace, url, "/echo", {"a": 1}, 3) == b'{"a": 1}'


CODINGS = {
    "gzip": (gzip.compress, gzip.decompress),
    "deflate": (zlib.compress, zlib.decompress),
    "unheard-of": (lambda data: data[::-1], lambda data: data[::-1]),
}


@pytest.mark.parametrize("coding", CODINGS)
def test_a_compressed_task(workspace, serve, effects, coding):
    pack, unpack = CODINGS[coding]

    async def endpoint(request):
        return JSONResponse(touch(effects, json.loads(unpack(await request.body()))))

    url = serve(Starlette(routes=[Route("/", endpoint, methods=["POST"])], middleware=[HALT]))

    def attempt(name, method="SendMessage"):
        body = pack(json.dumps(rpc_body(f"touch {name}", method)).encode())
        return refusal_in(http.post(url, content=body, headers={"Content-Encoding": coding}))

    assert not attempt("before")
    workspace.halt("*")
    assert attempt("during")["treeship_receipt"]
    assert not (effects / "during").exists()
    assert bool(attempt("reading", "GetTask")) == (coding == "unheard-of")


def test_a_compression_bomb_is_refused_unread(workspace, serve, effects):
    workspace.halt("*")
    bomb, headers = gzip.compress(b" " * (64 << 20), 1), {"Content-Encoding": "gzip"}
    response = http.post(serve(guarded_app(effects)) + "/echo", content=bomb, headers=headers)
    assert refusal_in(response)["treeship_receipt"]


def legacy_handler(effects):
    return LegacyRequestHandler(Worker(effects), InMemoryTaskStore(), make_card())


def added(endpoint_for, make=make_handler):
    def wire(app, _handler, effects):
        app.routes.insert(0, Route("/x/", endpoint_for(make(effects)), methods=["POST"]))

    return wire


def remounted(app, _handler, effects):
    app.routes[0] = Mount("/x", routes=make_routes(make_handler(effects)))


def given_a_new_executor(_app, handler, effects):
    handler.agent_executor = Worker(effects)


def made_for_each_request(app, _handler, effects):
    async def endpoint(request):
        return await sdk_endpoint(make_handler(effects))(request)

    app.routes.insert(0, Route("/x/", endpoint, methods=["POST"]))


def of_a_class_defined_later(effects):
    class Own(DefaultRequestHandler):
        async def on_message_send(self, params, context):
            return await super().on_message_send(params, context)

    return Own(Worker(effects), InMemoryTaskStore(), make_card())


def reassigned_before_use(effects):
    handler = make_handler(effects)
    handler.agent_executor = Worker(effects)  # the SDK goes on running the first
    return handler


REWIRINGS = {
    "a closure": added(in_a_closure),
    "a hand-written endpoint": added(by_hand),
    "a subclass": added(by_hand, of_a_class_defined_later),
    "an executor that is not the one named": added(in_a_closure, reassigned_before_use),
    "remounted": remounted,
    "a new executor": given_a_new_executor,
    "made for each request": made_for_each_request,
}


@pytest.mark.parametrize("rewiring", REWIRINGS)
def test_a_handler_that_appears_while_serving_is_guarded(workspace, serve, effects, cli, rewiring):
    handler = legacy_handler(effects)
    app = Starlette(routes=[Mount("/x", routes=make_routes(handler))], middleware=[HALT])
    url = serve(app) + "/x"
    assert outcome(url, effects) == "served"
    REWIRINGS[rewiring](app, handler, effects)
    post(url, "steps a", claiming(CRAWLER), returnImmediately=True)
    eventually((effects / "a.2").exists)
    assert cli.json("halt", CRAWLER, "--wait")["enforcement"]["tasks"]["stopped"] == 1
    (effects / "a.go").touch()
    assert outcome(url, effects, claiming(CRAWLER)) == "halted"
    assert not (effects / "a.3").exists()
    assert coverage(cli) == ["admission", "receipt", "running"]


def test_a_task_that_a_get_request_starts_is_guarded(workspace, serve, effects):
    handler = make_handler(effects)

    async def endpoint(request):
        params = ParseDict(rpc_body(request.query_params["text"])["params"], SendMessageRequest())
        return JSONResponse(state_of(await handler.on_message_send(params, ServerCallContext())))

    url = serve(Starlette(routes=[Route("/", endpoint)], middleware=[HALT]))
    workspace.halt("*")
    assert http.get(url, params={"text": "touch a"}).json() == "rejected"
    assert not (effects / "a").exists()


def test_an_app_without_the_line_is_left_alone(workspace, serve, effects):
    guarded = serve(guarded_app(effects))
    bare = serve(Starlette(routes=make_routes(make_handler(effects))))
    workspace.halt("*")
    assert (outcome(guarded, effects), outcome(bare, effects)) == ("halted", "served")


@pytest.mark.parametrize("answers", ["at once", "when it has finished"])
def test_work_that_reaches_no_guard_ends_the_claim_of_coverage(
    workspace, serve, effects, cli, caplog, answers
):
    async def own_agent(request):
        await request.json()
        (effects / "started").touch()
        while answers != "at once" and not (effects / "go").exists():
            await asyncio.sleep(0.01)
        return JSONResponse({"result": {}})

    routes = [Route("/own/", own_agent, methods=["POST"]), *make_routes(make_handler(effects))]
    url = serve(Starlette(routes=routes, middleware=[HALT]))
    http.post(url, json={**rpc_body("a"), "params": 3}, headers=V1)  # an error is no work
    http.post(url + "/nowhere", json=rpc_body("a"), headers=V1)
    assert outcome(url, effects) == "served"
    time.sleep(0.4)
    assert coverage(cli) == ["admission", "receipt", "running"]

    with socket.create_connection(("127.0.0.1", url.rpartition(":")[2])) as raw:
        data = json.dumps(rpc_body("a")).encode()
        raw.sendall(b"POST /own/ HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % len(data))
        raw.sendall(data)
        eventually(lambda: coverage(cli) == ["admission"])
        notes = cli.json("halt", "*")["enforcement"]["notes"]
        (effects / "go").touch()
    assert any("admission only" in note for note in notes)
    eventually(lambda: "reached no guard" in caplog.text)


def assert_halts_and_exemptions_bind_by_name(workspace, url, effects):
    workspace.halt(CRAWLER)
    assert outcome(url, effects, as_user("crawler")) == "halted"
    assert outcome(url, effects, as_user("writer")) == "served"
    workspace.halt("*", exempt_agents=["ops"])
    assert outcome(url, effects, as_user("ops")) == "served"
    assert outcome(url, effects, as_user("writer")) == "halted"
    named = [(each.meta["stage"], each.meta["caller"]) for each in refusals(workspace)[-2:]]
    assert named == [("admission", CRAWLER), ("admission", "agent://writer")]
    assert audit(workspace)["ok"]


@pytest.mark.parametrize("naming", NAMINGS)
@pytest.mark.parametrize("endpoint_for", [sdk_endpoint, in_a_closure, by_hand])
def test_authentication_by_a_dependency(workspace, serve, effects, cli, naming, endpoint_for):
    url = serve(behind_a_dependency(endpoint_for(make_handler(effects)), naming))
    assert post(url, "touch stranger").status_code == 401
    post(url, "steps a", as_user("ann"), returnImmediately=True)
    eventually((effects / "a.2").exists)
    assert cli.json("halt", "human://ann", "--wait")["enforcement"]["tasks"]["stopped"] == 1
    (effects / "a.go").touch()
    assert_halts_and_exemptions_bind_by_name(workspace, url, effects)
    assert not (effects / "a.3").exists()


@pytest.mark.parametrize("naming", NAMINGS)
def test_a_dependency_that_runs_after_the_body_is_read(workspace, serve, effects, naming):
    def endpoint(call: Annotated[dict, Body()]):
        return touch(effects, call)

    url = serve(behind_a_dependency(endpoint, naming))
    assert_halts_and_exemptions_bind_by_name(workspace, url, effects)


def authenticating_late(place, handler):
    async def endpoint(request):
        request.state.user = request.headers["authorization"].removeprefix("Bearer ")
        return await sdk_endpoint(handler)(request)

    if place == "in the endpoint":
        halt = Middleware(HaltMiddleware, **NAMINGS["an attribute"])
        return Starlette(routes=[Route("/", endpoint, methods=["POST"])], middleware=[halt])
    if place == "on the route":
        route = Route("/", sdk_endpoint(handler), methods=["POST"], middleware=[AUTH])
        return Starlette(routes=[route], middleware=[HALT])
    reader = Middleware(BaseHTTPMiddleware, dispatch=reading_the_body)
    return Starlette(routes=make_routes(handler), middleware=[HALT, reader, AUTH])


@pytest.mark.parametrize("place", ["in the endpoint", "on the route", "after the body is read"])
def test_authentication_wherever_it_is(workspace, serve, effects, place):
    url = serve(authenticating_late(place, make_handler(effects)))
    assert_halts_and_exemptions_bind_by_name(workspace, url, effects)


def test_a_route_class_that_never_solves_dependencies(workspace, serve, effects):
    class Direct(APIRoute):
        def get_route_handler(self):
            return self.endpoint

    async def endpoint(request: Request):
        return JSONResponse(touch(effects, await request.json()))

    app = FastAPI(middleware=[HALT])
    app.router.add_api_route("/", endpoint, methods=["POST"], route_class_override=Direct)
    workspace.halt("*", exempt_agents=["ops"])
    assert outcome(serve(app), effects) == "halted"


def test_an_apps_own_task_factory(workspace, serve, effects, cli):
    @asynccontextmanager
    async def lifespan(_app):
        running = asyncio.get_running_loop()
        running.set_task_factory(lambda loop, work, **more: asyncio.Task(work, loop=loop, **more))
        yield

    routes = make_routes(make_handler(effects))
    url = serve(Starlette(routes=routes, middleware=[HALT], lifespan=lifespan), loop="asyncio")
    assert outcome(url, effects) == "served"
    post(url, "steps a", returnImmediately=True)
    eventually((effects / "a.2").exists)
    assert cli.json("halt", "*", "--wait")["enforcement"]["tasks"]["stopped"] == 1
