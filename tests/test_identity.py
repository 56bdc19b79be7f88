"""Who the caller is, wherever the one line stands and however the app is put together."""

import pytest
from a2a.server import routes as sdk_routes
from fastapi import APIRouter, FastAPI
from identity import identify_by_gateway
from starlette.applications import Starlette
from starlette.authentication import AuthCredentials, SimpleUser
from starlette.middleware import Middleware
from starlette.middleware.authentication import AuthenticationMiddleware
from starlette.routing import Mount, Router
from support.agent import BearerIsName, guarded_app, make_app, make_handler, make_routes
from support.clients import as_user, claiming, http, outcome, post
from support.ledgers import audit, refusals

from treeship_a2a import HaltMiddleware

AUTH = Middleware(AuthenticationMiddleware, backend=BearerIsName())
HALT = Middleware(HaltMiddleware)
CRAWLER = "agent://crawler"


def opaque(app):
    async def call(scope, receive, send):
        await app(dict(scope), receive, send)

    return call


def on_fastapi(handler):
    app = FastAPI(middleware=[HALT, AUTH])
    sdk_routes.add_a2a_routes_to_fastapi(
        app, jsonrpc_routes=sdk_routes.create_jsonrpc_routes(handler, "/a/")
    )
    return app


def in_an_included_router(handler):
    app = FastAPI(middleware=[HALT, AUTH])
    app.include_router(
        APIRouter(routes=sdk_routes.create_jsonrpc_routes(handler, "/")), prefix="/a"
    )
    return app


def mounted(inner, *middleware, **options):
    return Starlette(routes=[Mount("/a", inner, **options)], middleware=middleware)


def agent(handler, *middleware):
    return Starlette(routes=make_routes(handler), middleware=middleware)


LAYOUTS = {
    "outside authentication": lambda h: mounted(Router(make_routes(h)), HALT, AUTH),
    "inside authentication": lambda h: mounted(Router(make_routes(h)), AUTH, HALT),
    "behind a plain function": lambda h: mounted(agent(h), HALT, Middleware(opaque), AUTH),
    "authentication in a sub-app": lambda h: mounted(agent(h, AUTH), HALT),
    "authentication on the mount": lambda h: mounted(
        Router(make_routes(h)), HALT, middleware=[AUTH]
    ),
    "authentication on a router": lambda h: mounted(
        Router(make_routes(h), middleware=[AUTH]), HALT
    ),
    "the line in a sub-app": lambda h: mounted(agent(h, HALT, AUTH)),
    "the line twice": lambda h: mounted(agent(h, HALT, AUTH), HALT),
    "wrapped by hand": lambda h: HaltMiddleware(mounted(agent(h), AUTH)),
    "wrapped and mounted": lambda h: mounted(HaltMiddleware(agent(h, AUTH))),
    "FastAPI": on_fastapi,
    "FastAPI's included router": in_an_included_router,
}


@pytest.mark.parametrize("lifespan", ["on", "off"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_verdicts(workspace, serve, effects, cli, layout, lifespan):
    url = serve(LAYOUTS[layout](make_handler(effects)), lifespan=lifespan) + "/a"
    workspace.halt(CRAWLER)
    assert outcome(url, effects, as_user("crawler")) == "halted"
    assert outcome(url, effects, as_user("writer")) == "served"
    workspace.halt("*", exempt_agents=["human://ops"])
    assert outcome(url, effects, as_user("ops")) == "served"
    assert outcome(url, effects, as_user("writer")) == "halted"
    assert [receipt.meta["stage"] for receipt in refusals(workspace)] == ["admission"] * 2
    gates = cli.json("halt", "agent://other")["enforcement"]["gates"]
    assert all(gate["coverage"] == ["admission", "receipt", "running"] for gate in gates)


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ([("Treeship-Actor", "agent://other"), ("Treeship-Actor", CRAWLER)], "halted"),
        ([("Treeship-Actor", CRAWLER), ("Treeship-Actor", "agent://other")], "halted"),
        (claiming(f"agent://other, {CRAWLER}"), "halted"),
        (claiming("Crawler"), "halted"),
        ({"Treeship-Via": f"human://ann {CRAWLER}/"}, "halted"),
        ({**as_user("crawler"), **claiming("agent://other")}, "halted"),
        ({**as_user("writer"), **claiming(CRAWLER)}, "halted"),
        ({**as_user("ops"), **claiming(CRAWLER)}, "served"),
        ({**as_user("crawler"), **claiming("agent://ops")}, "halted"),
        (claiming("agent://other"), "served"),
        (claiming(""), "served"),
    ],
)
def test_claims_can_only_refuse(workspace, serve, effects, headers, expected):
    workspace.halt(CRAWLER, exempt_agents=["ops"])
    assert outcome(serve(guarded_app(effects)), effects, headers) == expected
    assert audit(workspace)["ok"]


def test_a_receipt_says_how_the_actor_was_known(workspace, serve, effects):
    workspace.halt(CRAWLER)
    post(serve(guarded_app(effects)), "touch a", {**as_user("writer"), **claiming(CRAWLER)})
    (receipt,) = refusals(workspace)
    assert (receipt.meta["trust"], receipt.meta["caller"]) == ("claimed", "agent://writer")


def test_the_service_itself_can_be_halted_and_exempt(workspace, serve, effects, monkeypatch):
    monkeypatch.setenv("TREESHIP_ACTOR", "agent://billing")
    billing, pager = serve(guarded_app(effects)), serve(guarded_app(effects, agent="pager"))
    workspace.halt("agent://billing")
    assert (outcome(billing, effects), outcome(pager, effects)) == ("halted", "served")
    workspace.halt("*", exempt_agents=["agent://pager"])
    assert outcome(pager, effects, claiming(CRAWLER)) == "served"


def test_identity_comes_before_the_display_name(workspace, serve, effects):
    class Person(SimpleUser):
        identity = "auth0|123"

    class Backend(BearerIsName):
        async def authenticate(self, _connection):
            return AuthCredentials(), Person("Ann")

    url = serve(agent(make_handler(effects), HALT, Middleware(AUTH.cls, backend=Backend())))
    workspace.halt("human://auth0|123")
    assert outcome(url, effects) == "halted"
    assert refusals(workspace)[0].meta["stage"] == "admission"


def test_an_async_actor_callable_that_fails_refuses_only_tasks(workspace, serve, effects):
    async def caller(request):
        return request.headers["x-user"]

    url = serve(guarded_app(effects, actor=caller))
    workspace.halt(CRAWLER)
    assert outcome(url, effects, {"X-User": "crawler"}) == "halted"
    assert outcome(url, effects, {"X-User": "writer"}) == "served"
    assert outcome(url, effects) == "unavailable"
    assert http.post(url + "/echo", content=b"login").content == b"login"


def test_unused_credentials_are_warned_of_once(workspace, serve, effects, caplog):
    url = serve(agent(make_handler(effects), HALT))
    http.post(url + "/login", headers=as_user("hunter2"))
    assert "Authorization" not in caplog.text
    for _ in range(3):
        assert outcome(url, effects, as_user("hunter2")) == "served"
    assert caplog.text.count("Authorization header but no authenticated caller") == 1
    assert "hunter2" not in caplog.text


def test_the_gateway_recipe(workspace, serve, effects):
    app = make_app(effects)
    identify_by_gateway(app, "shared")
    url = serve(app)
    workspace.halt("*", exempt_agents=["ops"])
    for secret, expected in (("shared", "served"), ("guess", "halted")):
        headers = {"X-Authenticated-User": "ops", "X-Gateway-Secret": secret}
        assert outcome(url, effects, headers) == expected
