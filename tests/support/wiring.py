"""Parts for putting an app together in unusual ways."""

from a2a.server.routes import create_jsonrpc_routes
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request
from starlette.authentication import SimpleUser
from starlette.middleware import Middleware
from starlette.middleware.authentication import AuthenticationMiddleware

from support.agent import BearerIsName
from treeship_a2a import HaltMiddleware

CRAWLER = "agent://crawler"
V1 = {"A2A-Version": "1.0"}
HALT = Middleware(HaltMiddleware)
AUTH = Middleware(AuthenticationMiddleware, backend=BearerIsName())
NAMINGS = {
    "an attribute": {"actor": lambda request: request.state.user},
    "a default": {"actor": lambda request: getattr(request.state, "user", None)},
    "the scope": {},
}


def sdk_endpoint(handler):
    return create_jsonrpc_routes(handler, "/")[0].endpoint


def touch(effects, call):
    (effects / call["params"]["message"]["parts"][0]["text"].split()[1]).touch()
    return {"result": {}}


def coverage(cli):
    (gate,) = cli.json("status")["gates"]
    return gate["coverage"]


async def passing_on(request, call_next):
    return await call_next(request)


async def reading_the_body(request, call_next):
    await request.body()
    return await call_next(request)


def authenticate(request: Request):
    name = request.headers.get("authorization", "").removeprefix("Bearer ")
    if not name:
        raise HTTPException(401)
    request.state.user = name
    if request.app.state.sets_scope:
        request.scope["user"] = SimpleUser(name)


def behind_a_dependency(endpoint, naming):
    router = APIRouter(dependencies=[Depends(authenticate)])
    router.add_api_route("/", endpoint, methods=["POST"], response_model=None)
    app = FastAPI(middleware=[Middleware(HaltMiddleware, **NAMINGS[naming])])
    app.state.sets_scope = naming == "the scope"
    app.include_router(router)
    return app


def in_a_closure(handler):
    inner = sdk_endpoint(handler)

    async def endpoint(request: Request):
        return await inner(request)

    return endpoint
