"""Two ways to tell the gate who is calling. The first needs the `jwt` extra."""

import hmac

from starlette.applications import Starlette
from starlette.requests import Request

from treeship_a2a import HaltMiddleware, JWTCaller


def identify_by_jwt(app: Starlette, jwks_url: str, issuer: str, audience: str) -> None:
    app.add_middleware(HaltMiddleware, actor=JWTCaller(jwks_url, issuer=issuer, audience=audience))


def identify_by_gateway(app: Starlette, gateway_secret: str) -> None:
    def caller(request: Request) -> str | None:
        # Anyone can send the header, so believe it only beside the gateway's own secret.
        given = request.headers.get("x-gateway-secret", "")
        if hmac.compare_digest(given.encode(), gateway_secret.encode()):
            return request.headers.get("x-authenticated-user")
        return None

    app.add_middleware(HaltMiddleware, actor=caller)
