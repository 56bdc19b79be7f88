"""The one server that the proxy talks to, and the headers that may pass each way."""

from collections.abc import Iterable
from typing import Any

import aiohttp
from starlette.types import Scope
from yarl import URL

from treeship_a2a.errors import InvalidInput

Headers = list[tuple[str, str]]
RawHeaders = list[tuple[bytes, bytes]]

FAILURES = (aiohttp.ClientError, OSError, TimeoutError)
_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer "
    b"transfer-encoding upgrade".split()
)
#: The proxy says these itself. It has answered any `Expect`, and the secret is for it alone.
_OURS = frozenset(
    {b"host", b"expect", b"x-forwarded-host", b"x-forwarded-proto", b"x-gateway-secret"}
)


class Upstream:
    def __init__(self, address: str) -> None:
        try:
            self.url = URL(address)
        except ValueError:
            self.url = URL()
        url = self.url
        if (
            url.scheme not in ("http", "https")
            or not url.host
            or url.query
            or url.user
            or url.password
        ):
            raise InvalidInput(
                "the upstream is a URL like http://127.0.0.1:9000, with no query or credentials"
            )
        self.origin, self.prefix = str(url.origin()), url.raw_path.rstrip("/")
        self._session: aiohttp.ClientSession | None = None

    async def request(
        self, method: str, target: str, headers: Headers, body: Any = None
    ) -> aiohttp.ClientResponse:
        """`target` is a path that begins with a slash, with any query, as the client spelt it."""
        if self._session is None:
            self._session = aiohttp.ClientSession(
                # Shorter than servers keep an idle connection, so that none is closed under us.
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=1.5),
                timeout=aiohttp.ClientTimeout(sock_connect=5),
                cookie_jar=aiohttp.DummyCookieJar(),
                skip_auto_headers=["Accept", "Accept-Encoding", "Content-Type", "User-Agent"],
                auto_decompress=False,
                max_field_size=1 << 16,
            )
        url = URL(self.origin + self.prefix + target, encoded=True)
        return await self._session.request(
            method, url, headers=headers, data=body, allow_redirects=False
        )

    async def close(self) -> None:
        if self._session:
            await self._session.close()
        self._session = None


def end_to_end(headers: Iterable[tuple[bytes, bytes]]) -> RawHeaders:
    lowered = [(name.lower(), value) for name, value in headers]
    listed = b",".join(value for name, value in lowered if name == b"connection")
    dropped = (
        _HOP_BY_HOP.union(listed.lower().replace(b" ", b"").split(b",")) if listed else _HOP_BY_HOP
    )
    return [(name, value) for name, value in lowered if name not in dropped]


def headers_for(scope: Scope, public: URL) -> Headers:
    kept = [each for each in end_to_end(scope["headers"]) if each[0] not in _OURS]
    hops = [value.decode("latin-1") for name, value in kept if name == b"x-forwarded-for"]
    headers = [(n.decode(), v.decode(errors="replace")) for n, v in kept if n != b"x-forwarded-for"]
    return [
        *headers,
        ("x-forwarded-for", ", ".join([*hops, (scope.get("client") or ["unknown"])[0]])),
        ("x-forwarded-host", public.raw_authority),
        ("x-forwarded-proto", public.scheme),
    ]


def without(headers: Headers, *prefixes: str) -> Headers:
    return [each for each in headers if not each[0].startswith(prefixes)]
