"""One request and its answer, passed on piece by piece."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress

import aiohttp
import anyio
from starlette.types import Receive, Scope, Send
from yarl import URL

from treeship_a2a.proxy.upstream import FAILURES, RawHeaders, Upstream, end_to_end, headers_for

logger = logging.getLogger("treeship_a2a")

#: The most of a body, an answer or an event that is held in order to read it.
HELD_BYTES = 1 << 20
_TAIL = 4096
JSON = [(b"content-type", b"application/json")]


class Exchange:
    def __init__(
        self, upstream: Upstream, public: URL, scope: Scope, receive: Receive, send: Send
    ) -> None:
        self.upstream, self.public, self.scope = upstream, public, scope
        self._receive, self._send = receive, send
        self.headers = headers_for(scope, public)
        self.path: str = scope["raw_path"].decode("latin-1")
        self.query: str = scope["query_string"].decode("latin-1")
        #: The body's beginning, and whether that is all of it.
        self.head, self.is_whole = b"", False
        self.has_begun = self.is_sent = False
        #: Shown the end of a body that was too large to hold, and says whether that may be sent.
        self.may_end_with: Callable[[bytes], bool] = lambda _tail: True
        #: Set once the client has its whole answer, or will get no more.
        self.is_over = asyncio.Event()
        self._scope = anyio.CancelScope()
        self._watcher: asyncio.Task[None] | None = None

    async def read_head(self) -> bool:
        """False if the client has gone."""
        chunks, size = [], 0
        while not self.is_whole and size <= HELD_BYTES:
            message = await self._receive()
            if message["type"] != "http.request":
                return False
            chunks.append(message.get("body", b""))
            size, self.is_whole = size + len(chunks[-1]), not message.get("more_body")
        self.head = b"".join(chunks)
        return True

    async def relay(self, pass_on: Callable[[aiohttp.ClientResponse], Awaitable[None]]) -> bool:
        """Send the request, and give the answer to `pass_on`. False if either side broke off."""
        target = f"{self.path}?{self.query}" if self.query else self.path
        body = self.head or None if self.is_whole else self._body()
        try:
            with self._scope:
                if self.is_whole:
                    self._watch_the_client()
                async with await self.upstream.request(
                    self.scope["method"], target, self.headers, body
                ) as response:
                    await pass_on(response)
                    return True
        except FAILURES as error:
            self.is_sent &= not isinstance(
                error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError
            )
            logger.warning("the upstream failed: %s", type(error).__name__)
            await self.fail(502, "the agent behind this proxy does not answer")
        finally:
            self.head = b""
            if self._watcher:
                self._watcher.cancel()
        return False

    def hang_up(self) -> None:
        """Close the connection to the upstream."""
        self._scope.cancel()

    async def pass_on(self, response: aiohttp.ClientResponse) -> None:
        await self.begin(response.status, self.headers_of(response))
        async for chunk in response.content.iter_any():
            await self.write(chunk)
        await self.finish()

    def headers_of(self, response: aiohttp.ClientResponse) -> RawHeaders:
        return [
            (name, self._relocated(value) if name == b"location" else value)
            for name, value in end_to_end(response.raw_headers)
            if name != b"content-length" or response.status != 304  # uvicorn would expect a body
        ]

    def public_address(self, own: URL) -> str:
        """Where the proxy serves what the upstream has at `own`."""
        path, prefix = own.raw_path_qs, self.upstream.prefix
        return str(self.public).rstrip("/") + (
            path[len(prefix) :] if f"{path}/".startswith(f"{prefix}/") else path
        )

    def _relocated(self, location: bytes) -> bytes:
        with suppress(ValueError):
            url, own = URL(location.decode(), encoded=True), self.upstream.url
            is_here = (
                url.host in (own.host, "localhost", "127.0.0.1", "::1") and url.port == own.port
            )
            if is_here or (
                not url.host
                and url.raw_path.startswith(f"{self.upstream.prefix}/")
                and self.upstream.prefix
            ):
                return self.public_address(url).encode()
        return location

    async def begin(self, status: int, headers: RawHeaders) -> None:
        self.has_begun = True
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def write(self, data: bytes) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def finish(self, data: bytes = b"") -> None:
        if self._watcher:
            self._watcher.cancel()
        await self._send({"type": "http.response.body", "body": data})
        self.is_over.set()

    async def answer(self, status: int, body: bytes, headers: RawHeaders) -> None:
        kept = [each for each in headers if each[0] != b"content-length"]
        await self.begin(status, [*kept, (b"content-length", b"%d" % len(body))])
        await self.finish(body)

    async def fail(self, status: int, message: str) -> None:
        """An answer that has begun is cut off instead, so that it cannot pass for a whole one."""
        if not self.has_begun:
            problem = {"error": {"code": status, "message": message}}
            await self.answer(status, json.dumps(problem).encode(), JSON)
        self.is_over.set()

    async def _body(self) -> AsyncIterator[bytes]:
        held = self.head  # one piece behind, so that a whole request never arrives unjudged
        while not self.is_sent:
            message = await self._receive()
            chunk, is_last = message.get("body", b""), not message.get("more_body")
            if message["type"] != "http.request":  # it has gone, or the gate has refused it
                self.is_over.set()
            if self.is_over.is_set() or (is_last and not self.may_end_with(held[-_TAIL:] + chunk)):
                self.hang_up()
                await asyncio.Event().wait()
            if is_last:
                self._watch_the_client()
            if len(held) > _TAIL:
                yield held[:-_TAIL]
            held = held[-_TAIL:] + chunk
        yield held

    def _watch_the_client(self) -> None:
        async def watch() -> None:
            await self._receive()
            self.is_over.set()
            self.hang_up()

        self.is_sent, self._watcher = True, asyncio.create_task(watch())
