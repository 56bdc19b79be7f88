"""The AgentCard extension by which an agent says which workspace it obeys."""

from typing import Any

from treeship_a2a.core.actors import uris_of
from treeship_a2a.gate.gate import root_key
from treeship_a2a.settings import PathArgument, own_actor

EXTENSION_URI = "urn:treeship-a2a:halt:v1"


def card_extension(workspace: PathArgument | None = None, *, agent: str | None = None) -> Any:
    """An optional `AgentExtension` with the root public key, for `capabilities.extensions`.

    Add it before the card is signed. Its `agent` lets an orchestrator's own halt name this one.
    """
    from a2a.types import AgentExtension

    params = {"public_key": root_key(workspace)}
    if service := uris_of(own_actor(agent)):
        params["agent"] = service[0]
    description = "Obeys signed halts, and refuses with blocked.v1 receipts under this key."
    return AgentExtension(uri=EXTENSION_URI, description=description, required=False, params=params)


def agent_named_by(card: Any) -> str | None:
    extensions = getattr(getattr(card, "capabilities", None), "extensions", None) or ()
    for extension in extensions:
        if extension.uri == EXTENSION_URI and "agent" in (extension.params or ()):
            return str(extension.params["agent"])
    return None
