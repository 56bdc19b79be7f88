"""The console as a Starlette app: routing, tokens, errors, the page and its live stream."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator, Callable
from functools import cache, partial
from importlib.resources import files
from secrets import token_urlsafe

from pydantic import BaseModel, ValidationError
from sse_starlette import EventSourceResponse
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from treeship_a2a.admin.history import RefusalFeed
from treeship_a2a.admin.status import read_status
from treeship_a2a.admin.tokens import Token, Tokens
from treeship_a2a.admin.workspace import Workspace
from treeship_a2a.console import api
from treeship_a2a.console.openapi import describe_api
from treeship_a2a.core.text import format_time
from treeship_a2a.errors import InvalidInput, NoRight, OrderRejected, TreeshipError
from treeship_a2a.settings import PathArgument, locate

logger = logging.getLogger("treeship_a2a")

_FEED_LENGTH = 50
_TICK, _HEARTBEAT = 0.25, 2.0
MAX_BODY_BYTES = 256 * 1024
_HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
}
_STATUS_CODES = ((InvalidInput, 400), (NoRight, 403), (api.NotFound, 404), (OrderRejected, 409))


def create_app(
    workspace: PathArgument | None = None, *, key_file: PathArgument | None = None
) -> Starlette:
    """The console, to serve or to mount. It can do only what its key may.

    Beside an agent, give it a `key_file` that can halt but not lift.
    """
    console = _Console(workspace, key_file)
    routes = [
        Route("/", _page),
        Route("/page/{name}", _part_of_page),
        Route("/openapi.json", lambda _request: _json(describe_api())),
        *(Route(o.path, partial(console.serve, o), methods=[o.method]) for o in api.OPERATIONS),
    ]
    return Starlette(routes=routes)


class _Console:
    def __init__(self, workspace: PathArgument | None, key_file: PathArgument | None) -> None:
        self._location = locate(workspace, key_file)
        # Opened on first use: when mounted, the agent's gate may be yet to create it.
        self._workspace = workspace if isinstance(workspace, Workspace) and not key_file else None
        self._tokens = Tokens(self._location.path)
        if not self._tokens.were_ever_made():
            logger.warning(
                "the console has no token: run `treeship-a2a tokens add NAME --rights …`"
            )

    async def serve(self, operation: api.Operation, request: Request) -> Response:
        try:
            token = self._authorise(request, operation)
            terms = await _read_terms(request, operation.terms) if operation.terms else None
            if self._workspace is None:
                self._workspace = await run_in_threadpool(Workspace, self._location, create=False)
            if operation.run is None:
                events = stream_events(self._workspace, lambda: self._token_of(request) == token)
                return EventSourceResponse(events, headers=_HEADERS)
            call = api.Call(self._workspace, token, terms, request.path_params)
            return _json(await run_in_threadpool(operation.run, call))
        except HTTPException as error:
            return _error(error.status_code, error.detail)
        except TreeshipError as error:
            code = next((code for kind, code in _STATUS_CODES if isinstance(error, kind)), 503)
            return _error(code, str(error))

    def _token_of(self, request: Request) -> Token | None:
        # Only this header counts. A browser attaches cookies by itself, and URLs get logged.
        scheme, _, secret = request.headers.get("authorization", "").partition(" ")
        return self._tokens.find(secret.strip()) if scheme.lower() == "bearer" else None

    def _authorise(self, request: Request, operation: api.Operation) -> Token:
        token = self._token_of(request)
        if token is None:
            raise HTTPException(401, "send a console token as `Authorization: Bearer TOKEN`")
        if operation.right and operation.right not in token.rights:
            raise HTTPException(403, f"the token {token.name!r} has no right to {operation.right}")
        if operation.method == "POST" and _is_cross_site(request):
            raise HTTPException(403, "another site's page cannot give orders")
        return token


def _is_cross_site(request: Request) -> bool:
    headers = request.headers
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = headers.get("origin")
    own = (headers.get("host"), headers.get("x-forwarded-host"))
    return origin is not None and origin.partition("://")[2] not in own


async def _read_terms(request: Request, model: type[BaseModel]) -> BaseModel:
    try:
        # Alerting systems send a body of their own, so their terms go in the URL.
        if request.method != "POST" or request.query_params:
            query: dict[str, object] = dict(request.query_params)
            for name in query:  # a repeated term becomes a list, which only one of them may be
                if len(values := request.query_params.getlist(name)) > 1 or name == "exempt_agents":
                    query[name] = values
            return model.model_validate(query)
        body = b""
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise HTTPException(413, f"a body holds at most {MAX_BODY_BYTES} bytes")
        return model.model_validate_json(body)
    except ClientDisconnect:
        raise InvalidInput("the request was cut short") from None
    except ValidationError as error:
        causes = (f"{'.'.join(map(str, e['loc'])) or 'body'}: {e['msg']}" for e in error.errors())
        is_unread = request.method == "POST" and bool(request.query_params)
        hint = " (with terms in the URL, the body is not read)" if is_unread else ""
        raise InvalidInput("; ".join(causes)[:1000] + hint) from None


def _json(document: api.Document, status: int = 200, **headers: str) -> Response:
    # As ASCII: a marker's text may hold lone surrogates, which UTF-8 cannot.
    return Response(json.dumps(document), status, {**_HEADERS, **headers}, "application/json")


def _error(status: int, message: str) -> Response:
    challenge = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
    return _json({"status": "error", "error": message}, status, **challenge)


async def _page(_request: Request) -> Response:
    """The nonce lets in our script and what it imports, and nothing else of a host app's."""
    nonce = token_urlsafe()
    policy = (
        f"default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'; require-trusted-types-for 'script'"
    )
    html = page_files()["index.html"].replace("NONCE", nonce)
    return HTMLResponse(html, headers={**_HEADERS, "Content-Security-Policy": policy})


async def _part_of_page(request: Request) -> Response:
    name = request.path_params["name"]
    media = {"js": "text/javascript", "css": "text/css"}.get(name.rpartition(".")[2])
    if not media or name not in page_files():
        return _error(404, "there is no such file")
    return Response(page_files()[name], headers=_HEADERS, media_type=media)


@cache
def page_files() -> dict[str, str]:
    listed = files(__package__).joinpath("page").iterdir()
    return {file.name: file.read_text(encoding="utf-8") for file in listed}


async def stream_events(
    workspace: Workspace, is_allowed: Callable[[], bool]
) -> AsyncIterator[dict[str, str]]:
    feeds: dict[str, Callable[[], api.Document | None]] = {
        "status": _StatusFeed(workspace).read,
        "refusals": RefusalFeed(workspace, _FEED_LENGTH, api.PLOT_SECONDS).read,
    }
    while is_allowed():
        began = time.monotonic()
        for name, read in feeds.items():
            if document := await run_in_threadpool(read):
                yield {"event": name, "data": json.dumps(document)}
        # A large fleet or a flood slows the stream, and not the service beside it.
        pause = max(_TICK, 4 * (time.monotonic() - began))
        await asyncio.sleep(min(pause, _HEARTBEAT))


class _StatusFeed:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._sent: api.Document | None = None
        self._sent_at = 0.0

    def read(self) -> api.Document | None:
        status = read_status(self._workspace)
        steady = {**status, "gates": [{**gate, "age": None} for gate in status["gates"]]}
        if steady == self._sent and time.monotonic() < self._sent_at + _HEARTBEAT:
            return None
        self._sent, self._sent_at = steady, time.monotonic()
        return {**status, "now": format_time(time.time())}
