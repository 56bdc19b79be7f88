"""The forwarder, and the middleware around it."""

import asyncio
from contextlib import suppress
from typing import Any

from starlette.types import Receive, Scope, Send
from yarl import URL

from treeship_a2a.core.receipts import GUARD_STAGES
from treeship_a2a.core.reports import PROXY
from treeship_a2a.errors import InvalidInput
from treeship_a2a.integrations.admission import ADMISSION_KEY
from treeship_a2a.integrations.asgi import HaltMiddleware
from treeship_a2a.integrations.executor import subjects_for, take_over
from treeship_a2a.integrations.supervisor import supervise
from treeship_a2a.proxy.calls import call_in
from treeship_a2a.proxy.cards import asks_for_a_card, relay_card
from treeship_a2a.proxy.dialects import Call
from treeship_a2a.proxy.exchange import Exchange
from treeship_a2a.proxy.remote_task import RemoteTask, background
from treeship_a2a.proxy.upstream import Upstream


def create_app(upstream: str, public_url: str | None = None, **options: Any) -> HaltMiddleware:
    """`options` are the middleware's."""
    app = HaltMiddleware(_Forwarder(upstream, public_url), contain=False, **options)
    app.gate.point.stages |= {*GUARD_STAGES, PROXY}
    return app


class _Forwarder:
    def __init__(self, upstream: str, public_url: str | None) -> None:
        self._upstream, self._public = Upstream(upstream), _http_url(public_url or "")
        if public_url and not self._public:
            raise InvalidInput("the public URL is one like https://agents.example.com/billing")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await receive()
            await send({"type": "lifespan.startup.complete"})
            await receive()
            await send({"type": "lifespan.shutdown.complete"})
            await self._upstream.close()
            return
        host = dict(scope["headers"]).get(b"host", b"").decode("latin-1")
        public = self._public or _http_url(f"{scope['scheme']}://{host}")
        exchange = Exchange(self._upstream, public or URL(), scope, receive, send)
        segments = scope["path"].replace("\\", "/").split("/")
        if not public or not exchange.path.startswith("/") or {".", ".."} & {*segments}:
            await exchange.fail(
                400, "a request needs a Host, and a plain path with no dot segments"
            )
        elif not await exchange.read_head():
            return
        elif call := call_in(exchange):
            await self._supervise(exchange, call)
        elif asks_for_a_card(exchange):
            await relay_card(exchange)
        else:
            await exchange.relay(exchange.pass_on)

    async def _supervise(self, exchange: Exchange, call: Call) -> None:
        """In a task of its own, as the agent's task may outlast the request."""
        subjects = subjects_for(await take_over(exchange.scope[ADMISSION_KEY]), None)
        background.add(task := asyncio.create_task(supervise(subjects, RemoteTask(exchange, call))))
        task.add_done_callback(background.discard)
        task.add_done_callback(lambda _: exchange.is_over.set())
        await exchange.is_over.wait()


def _http_url(text: str) -> URL | None:
    with suppress(ValueError):
        url = URL(text)
        if url.scheme in ("http", "https") and url.host and not url.query and not url.user:
            return url
    return None
