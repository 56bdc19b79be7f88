"""`console` and `tokens`."""

import click
lazy import uvicorn

from treeship_a2a.admin.tokens import TOKEN_RIGHTS, Tokens
from treeship_a2a.cli.common import Invocation, fields, invoked, shared_options, table
from treeship_a2a.cli.serving import listen
lazy from treeship_a2a.console import create_app


@click.command()
@click.option("--port", type=click.IntRange(0, 65535), default=8477, show_default=True)
@click.option("--host", default="127.0.0.1", show_default=True, help="Elsewhere, put TLS in front.")
@invoked
def console(invocation: Invocation, host: str, port: int) -> None:
    """Serve the incident console and its API. The first start prints a way in."""
    workspace = invocation.open(signing=True)
    listener, url = listen(host, port)
    known = Tokens(workspace.path)
    secret = None if known.were_ever_made() else known.add("first-operator", TOKEN_RIGHTS)
    # A fragment is never sent, so the token stays out of access logs.
    way_in = (
        f"open {url}#token={secret}" if secret else f"open {url} and give a token (`tokens add`)"
    )
    lines = [f"console for {workspace.path}", way_in]
    if secret:
        lines.append("that token may view, halt and lift, and is shown only this once")
    invocation.report({"url": url, "token": secret, "workspace": str(workspace.path)}, lines)
    config = uvicorn.Config(create_app(workspace), log_level="warning", timeout_graceful_shutdown=2)
    uvicorn.Server(config).run([listener])


@click.group()
@shared_options
def tokens(**_: object) -> None:
    """Make, list and revoke the console's tokens."""


@tokens.command()
@click.argument("name")
@click.option("--rights", required=True, help=f"Some of {','.join(TOKEN_RIGHTS)}.")
@click.option("--for", "duration", metavar="DURATION", help="Expire after, say, 12h or 30d.")
@invoked
def add(invocation: Invocation, name: str, rights: str, duration: str | None) -> None:
    """Make a token. Its NAME is signed into each order that it gives."""
    secret = Tokens(invocation.open().path).add(name, rights.replace(",", " ").split(), duration)
    result = {"name": name, "token": secret}
    invocation.report(result, ["token made; it is shown only this once", *fields(**result)])


@tokens.command(name="list")
@invoked
def list_tokens(invocation: Invocation) -> None:
    """List the tokens' names and rights."""
    listed = Tokens(invocation.open().path).all()
    rows = [
        (
            each.created_at,
            "expired" if each.has_expired() else each.expires_at or "never",
            ",".join(each.rights),
            each.name,
        )
        for each in listed
    ]
    lines = table(("made", "expires", "rights", "name"), rows)
    invocation.report({"tokens": [each._asdict() for each in listed]}, lines or ["no tokens"])


@tokens.command()
@click.argument("name")
@invoked
def revoke(invocation: Invocation, name: str) -> None:
    """Revoke a token at once, ending its open streams too."""
    Tokens(invocation.open().path).revoke(name)
    invocation.report({"status": "revoked", "name": name}, [f"token {name} revoked"])
