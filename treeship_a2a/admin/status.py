"""The state of the switch, and an order's effect on it: recorded, enforced and tasks stopped."""

import time
from contextlib import suppress
from typing import Any

from treeship_a2a.admin.confirmation import await_gates, survivors_on
from treeship_a2a.admin.fleet import Report, read_gates, recent_callers
from treeship_a2a.admin.workspace import Workspace, how_to_end
from treeship_a2a.errors import WorkspaceError
from treeship_a2a.ledger.reader import Marker


def read_status(workspace: Workspace) -> dict[str, Any]:
    status = list_halts(workspace, tidy=False)
    live: list[Report] = []
    vanished: list[Report] = []
    try:
        live, vanished = read_gates(workspace.reader)
    except WorkspaceError as error:
        status["outage"] = status["outage"] or str(error)
    if lifters := sum(gate["can_lift"] for gate in live):
        status["warnings"].append(
            f"the workspace of {lifters} of the gates holds a key that can lift, so whoever "
            "controls that agent can end a halt: give it a key that only refuses (`keys add`)"
        )
    session = workspace.reader.follower.session
    return {
        **status,
        "to_end": {h.id: how_to_end(h) for h in workspace.sources.snapshot().halts.all if h.path},
        "ledger": workspace.reader.ledger.name,
        "session": session.session if session else None,
        "gates": live,
        "vanished": vanished,
        "survivors": survivors_on(live + vanished),
        "callers": recent_callers(live + vanished),
    }


def list_halts(workspace: Workspace, *, tidy: bool = True) -> dict[str, Any]:
    """With `tidy`, also examine the markers and remove those whose halt has ended."""
    snapshot, reader, now = workspace.snapshot(), workspace.reader, time.time()
    unhonoured = []
    with reader.lock, suppress(OSError):  # the snapshot has already noted it as an outage
        for marker in reader.markers.read_all() if tidy else ():
            if row := _examine(workspace, marker, now):
                unhonoured.append(row)
    rows = [
        {**halt.to_json(), "honoured": True, "lifted_by": None}
        for halt in snapshot.halts.standing(now)
    ]
    return {
        "halts": sorted(rows + unhonoured, key=lambda row: row["issued_at"] or ""),
        "workspace": str(workspace.path),
        "outage": snapshot.outage,
        "warnings": ledger_warnings(workspace),
    }


def ledger_warnings(workspace: Workspace) -> list[str]:
    reader = workspace.reader
    warnings = reader.follower.ignored[-20:]
    if reader.follower.has_lost_records() and workspace.sources.poll(workspace.sources.ledger):
        with reader.lock:
            reader.read_ledger()  # a marker can be seen just before its row
            if reader.follower.has_lost_records():
                warnings.append("the ledger lacks orders that it once held: it was rolled back")
    session = reader.follower.session
    for order in reader.book.orders.copy().values():
        if order.action == "recover" and session and order.session == session.session:
            warnings.append(f"the ledger lost records before {order.id}, as in a rollback")
    return warnings


def _examine(workspace: Workspace, marker: Marker, now: float) -> dict[str, Any] | None:
    book = workspace.reader.book
    row = {"honoured": False, "lifted_by": None, "source": "marker", "path": str(marker.file)}
    if marker.halt is None:
        return {**marker.claims, **row, "problem": marker.problem}
    halt, lift = book.issued[marker.halt], book.lifts.get(marker.halt)
    if lift or halt.has_expired(now):
        with suppress(OSError):
            marker.file.unlink()
    if lift:
        return {**halt.to_json(), **row, "lifted_by": lift.id, "problem": f"lifted by {lift.id}"}
    return None


def give_halt(workspace: Workspace, actor: str, timeout: float, hosts: int, **terms: Any) -> Report:
    halt = workspace.halt(actor, timeout=0, **terms)
    return {"status": "halted", **halt.to_json(), **_effect(workspace, halt.id, timeout, hosts)}


def give_lift(
    workspace: Workspace, actor: str, timeout: float, hosts: int, reason: str | None, by: str | None
) -> Report:
    lifted = workspace.lift(actor, reason, lifted_by=by, timeout=0)
    lifts = [{"lift": lift.id, "halt": lift.payload["halt"]} for lift in lifted.lifts]
    return {
        "status": "lifted",
        "actor": lifted.actor,
        **(lifts[0] if lifts else {"lift": None, "halt": None}),
        "issued_at": lifted.lifts[0].payload["issued_at"] if lifts else None,
        "lifts": lifts,
        "archived": lifted.archived and str(lifted.archived),
        "still_halted_by": [
            {**halt.to_json(), "to_end": how_to_end(halt)} for halt in lifted.still_halted_by
        ],
        "halts_standing": len(workspace.sources.snapshot().halts.standing(time.time())),
        **_effect(workspace, lifted.lifts[-1].id if lifts else None, timeout, hosts),
    }


def _effect(workspace: Workspace, order_id: str | None, timeout: float, hosts: int) -> Report:
    reader = workspace.reader
    workspace.sources.poll(workspace.sources.ledger)
    state = order_id and await_gates(reader, reader.book.orders[order_id], timeout, hosts)
    outage = workspace.sources.outage()
    return {
        "workspace": str(workspace.path),
        "enforcement": state,
        "warnings": ledger_warnings(workspace)
        + [f"gates refuse all work: {outage}"] * bool(outage),
    }
