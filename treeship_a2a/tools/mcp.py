"""The gate on an MCP client's tool calls, which is how a stdio server is covered."""

from typing import Any, TypeVar

from treeship_a2a.client.dispatch import Dispatcher
from treeship_a2a.store.location import PathArgument

T = TypeVar("T")


def guard_session(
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
    inner: Any = getattr(session, "session", session)
    send_request = inner.send_request

    async def guarded(request: Any, *arguments: Any, **keywords: Any) -> Any:
        call = getattr(request, "root", request)
        if call.method == "tools/call":
            await dispatcher.check(None, tool=getattr(call.params, "name", None))
        try:
            return await send_request(request, *arguments, **keywords)
        except Exception as error:
            dispatcher.raise_any_refusal(error)
            raise

    inner.send_request = guarded
    return session
