"""The gate on an MCP client's tool calls, which is how a stdio server is covered."""

from typing import Any

from treeship_a2a.integrations.client import Dispatcher
from treeship_a2a.settings import PathArgument


def guard_session[T](
    session: T,
    *,
    actor: str | None = None,
    key: str | None = None,
    workspace: PathArgument | None = None,
    strict: bool | None = None,
) -> T:
    """Guard an `mcp` ClientSession, or a connected Client, in place, and return it.

    A tool call under a halt is not sent, and raises Halted with a receipt; so does one that a
    guarded server refuses. The handshake and listing keep working. The keywords are those of
    `guard_client`.
    """
    dispatcher = Dispatcher("tool", actor=actor, key=key, workspace=workspace, strict=strict)
    # Below the session's several ways to send, and below any middleware that retries.
    wire: Any = getattr(getattr(session, "session", session), "_dispatcher", None)
    if not hasattr(wire, "send_raw_request"):
        raise TypeError(f"a {type(session).__name__} is no MCP session that this version can guard")
    send_request = wire.send_raw_request

    async def guarded(method: str, params: Any, *arguments: Any, **keywords: Any) -> Any:
        if method == "tools/call":
            await dispatcher.check(None, tool=(params or {}).get("name"))
        try:
            return await send_request(method, params, *arguments, **keywords)
        except Exception as error:
            dispatcher.raise_any_refusal(error)
            raise

    wire.send_raw_request = guarded
    return session
