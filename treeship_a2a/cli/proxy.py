"""`proxy`."""

import hmac
import sys
from contextlib import suppress
from functools import partial
from typing import Any

import click
lazy import uvicorn
lazy from starlette.requests import Request

from treeship_a2a.cli.common import Invocation, fields, invoked
from treeship_a2a.cli.serving import listen
from treeship_a2a.errors import InvalidInput
from treeship_a2a.settings import gateway_secret
lazy from treeship_a2a.integrations.jwt_caller import JWTCaller


@click.command()
@click.argument("upstream")
@click.option("--port", type=click.IntRange(0, 65535), default=8478, show_default=True)
@click.option("--host", default="127.0.0.1", show_default=True, help="Elsewhere, put TLS in front.")
@click.option("--agent", metavar="URI", help="The service's own actor. Default: $TREESHIP_ACTOR.")
@click.option(
    "--public-url", metavar="URL", help="For the agent card. Default: by the Host header."
)
@click.option("--jwks", metavar="URL|FILE", help="Take callers from tokens that these keys signed.")
@click.option("--issuer", help="What a token's `iss` must be.")
@click.option("--audience", help="What a token's `aud` must hold.")
@click.option("--algorithm", "algorithms", multiple=True, help="Default: RS256, ES256 and EdDSA.")
@click.option("--caller-header", metavar="NAME", help="Take callers from a gateway's header.")
@invoked
def proxy(
    invocation: Invocation,
    upstream: str,
    host: str,
    port: int,
    agent: str | None,
    public_url: str | None,
    **identity: Any,
) -> None:
    """Put the A2A server at UPSTREAM behind a gate. Nothing else must be able to reach it."""
    try:
        from treeship_a2a.proxy.app import create_app

        actor = _caller_by(**identity)
    except ImportError as error:
        raise InvalidInput(f"this needs the `proxy` extra of treeship-a2a: {error}") from None
    location = invocation.location
    listener, url = listen(host, port)
    with listener:
        app = create_app(upstream, public_url, workspace=location, agent=agent, actor=actor)
        _allow_many_connections()
        result = {"url": url, "upstream": upstream, "workspace": str(location.path)}
        invocation.report(result, ["proxying", *fields(**result)])
        passes_all_on: dict[str, Any] = {
            "server_header": False,
            "date_header": False,
            "proxy_headers": False,
        }
        config = uvicorn.Config(
            app,
            log_level="warning",
            lifespan="on",
            ws="none",
            timeout_graceful_shutdown=2,
            **passes_all_on,
        )
        uvicorn.Server(config).run([listener])


def _caller_by(jwks: str | None, caller_header: str | None, **terms: Any) -> Any:
    if jwks and caller_header:
        raise click.UsageError("callers come from --jwks or from --caller-header, not both")
    if not (all([jwks, terms["issuer"], terms["audience"]]) or not any([jwks, *terms.values()])):
        raise click.UsageError("--jwks, --issuer and --audience go together")
    if jwks:
        return JWTCaller(jwks, **{name: value for name, value in terms.items() if value})
    if caller_header and not gateway_secret():
        raise InvalidInput(
            "anyone can send that header: set $TREESHIP_A2A_GATEWAY_SECRET, and have the gateway "
            "send it as X-Gateway-Secret"
        )
    return (
        partial(_named_by_gateway, caller_header, gateway_secret() or "") if caller_header else None
    )


def _named_by_gateway(header: str, secret: str, request: Request) -> str | None:
    given, names = request.headers.get("x-gateway-secret", ""), request.headers.getlist(header)
    is_gateway = hmac.compare_digest(given.encode(), secret.encode())
    return names[-1] if is_gateway and names else None  # a gateway may add to the client's own


def _allow_many_connections() -> None:
    """Each stream takes two descriptors, and the usual limit is 1,024."""
    if sys.platform != "win32":
        import resource

        with suppress(ValueError, OSError):
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
