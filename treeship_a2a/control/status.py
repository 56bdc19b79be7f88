"""The state of the switch at a glance."""

from typing import Any

from treeship_a2a.control.fleet import Report, read_gates, recent_callers
from treeship_a2a.control.listing import list_halts
from treeship_a2a.control.workspace import Workspace
from treeship_a2a.core.errors import WorkspaceError


def read_status(workspace: Workspace) -> dict[str, Any]:
    status = list_halts(workspace, tidy=False)
    live: list[Report] = []
    vanished: list[Report] = []
    try:
        live, vanished = read_gates(workspace.chain)
    except WorkspaceError as error:
        status["outage"] = status["outage"] or str(error)
    if lifters := sum(gate["can_lift"] for gate in live):
        status["warnings"].append(
            f"the workspace of {lifters} of the gates holds a key that can lift, so whoever "
            "controls that agent can end a halt: give it a key that only refuses (`keys add`)"
        )
    session = workspace.chain.follower.session
    return {
        **status,
        "ledger": workspace.chain.ledger.name,
        "session": session.session if session else None,
        "gates": live,
        "vanished": vanished,
        "callers": recent_callers(live + vanished),
    }
