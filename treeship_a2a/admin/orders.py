"""Giving an order and reporting its effect: recorded, enforced and tasks stopped, each apart."""

import time
from typing import Any

from treeship_a2a.admin.fleet import Report, await_gates
from treeship_a2a.admin.status import ledger_warnings
from treeship_a2a.admin.workspace import Workspace, how_to_end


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
