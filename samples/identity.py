"""Two ways to tell the gate who is calling. The first needs PyJWT."""

import hmac

import jwt
from starlette.applications import Starlette
from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from treeship_a2a import HaltMiddleware


def identify_by_jwt(app: Starlette, issuer_public_key: str, audience: str) -> None:
    async def authenticate(request: Request, call_next: RequestResponseEndpoint) -> Response:
        if request.url.path != "/.well-known/agent-card.json":
            token = request.headers.get("authorization", "").removeprefix("Bearer ")
            try:
                request.state.claims = jwt.decode(
                    token,
                    issuer_public_key,
                    algorithms=["EdDSA"],
                    audience=audience,
                    options={"require": ["sub", "exp"]},
                )
            except jwt.InvalidTokenError:
                return JSONResponse({"error": "invalid token"}, 401)
        return await call_next(request)

    app.add_middleware(BaseHTTPMiddleware, dispatch=authenticate)
    app.add_middleware(HaltMiddleware, actor=lambda request: request.state.claims["sub"])


def identify_by_gateway(app: Starlette, gateway_secret: str) -> None:
    def caller(request: Request) -> str | None:
        # Anyone can send the header, so believe it only beside the gateway's own secret.
        given = request.headers.get("x-gateway-secret", "")
        if hmac.compare_digest(given.encode(), gateway_secret.encode()):
            return request.headers.get("x-authenticated-user")
        return None

    app.add_middleware(HaltMiddleware, actor=caller)
