"""The state of the switch, and an order's effect on it: recorded, enforced and tasks stopped."""

import time
from contextlib import suppress
from typing import Any

from treeship_a2a.admin.advice import how_to_end
from treeship_a2a.admin.approvals import approved_by, obstacle_to
from treeship_a2a.admin.caveats import if_it_matches_nobody
from treeship_a2a.admin.confirmation import await_gates, survivors_on
from treeship_a2a.admin.fleet import Report, read_gates, recent_callers
from treeship_a2a.admin.tasks import NOT_RUNNING
from treeship_a2a.admin.verdict import verdict_on
from treeship_a2a.admin.workspace import Workspace
from treeship_a2a.core.halts import LEDGER, Halt
from treeship_a2a.core.state import UNCHAINED, tells_of_loss
from treeship_a2a.core.text import count
from treeship_a2a.errors import WorkspaceError
from treeship_a2a.ledger.reader import Marker
from treeship_a2a.sources.treeship import TREESHIP


def read_status(workspace: Workspace) -> dict[str, Any]:
    status = list_halts(workspace, tidy=False)
    live: list[Report] = []
    vanished: list[Report] = []
    try:
        live, vanished = read_gates(workspace.reader)
        status["warnings"] += workspace.reader.ledger.shortcomings()
    except WorkspaceError as error:
        status["outage"] = status["outage"] or str(error)
        status["not_known"] = f"which halts stand and which gates run. {_advice(error)}"
    if silent := [gate for gate in vanished if not gate["dead"]]:
        what = f"what {count(len(silent), 'silent gate')} may be doing"
        status["not_known"] = status["not_known"] or what
    if (
        strays := {each for gate in live for each in gate["loose"]}
        - workspace.reader.book.orders.keys()
    ):
        status["warnings"].append(
            f"some gates obey halts that the ledger has lost, and cannot put them back: "
            f"{', '.join(sorted(strays))}. Give those halts again before they restart"
        )
    if lifters := sum(gate["can_lift"] for gate in live):
        status["warnings"].append(
            f"the workspace of {lifters} of the gates holds a key that can lift, so whoever "
            "controls that agent can end a halt: give it a key that only refuses (`keys add`)"
        )
    session = workspace.reader.follower.session
    status = {
        **status,
        "to_end": {h.id: how_to_end(h) for h in workspace.sources.snapshot().halts.all if h.path},
        "ledger": workspace.reader.ledger.name,
        "session": session.session if session else None,
        "gates": live,
        "vanished": vanished,
        "survivors": survivors_on(live + vanished),
        "callers": recent_callers(live + vanished),
    }
    return {**status, "verdict": verdict_on(workspace.reader, status)}


def list_halts(workspace: Workspace, *, tidy: bool = True) -> dict[str, Any]:
    """With `tidy`, also examine the markers and remove those whose halt has ended."""
    snapshot, reader, now = workspace.snapshot(), workspace.reader, time.time()
    unhonoured = []
    with reader.lock, suppress(OSError):  # the snapshot has already noted it as an outage
        for marker in reader.markers.read_all() if tidy else ():
            if row := _examine(workspace, marker, now):
                unhonoured.append(row)
    rows = [
        {
            **halt.to_json(),
            "honoured": True,
            "lifted_by": None,
            "note": _note(workspace, halt),
            "approved_by": approved_by(reader.book, halt),
        }
        for halt in snapshot.halts.standing(now)
    ]
    return {
        "halts": sorted(rows + unhonoured, key=lambda row: row["issued_at"] or ""),
        "workspace": str(workspace.path),
        "outage": snapshot.outage,
        "not_known": snapshot.outage and f"which halts stand. {_advice(snapshot.outage)}",
        "warnings": ledger_warnings(workspace),
    }


def _advice(cause: object) -> str:
    return f"A gate with the same problem refuses new work, but others may serve. Mend: {cause}"


def _note(workspace: Workspace, halt: Halt) -> str | None:
    reader = workspace.reader
    if halt.source == TREESHIP:
        return f"it stops every project that uses these Treeship keys; {how_to_end(halt)}"
    order = reader.book.orders.get(halt.id)
    if order is None or order.digest not in reader.book.loose:
        return None
    if LEDGER in workspace.sources.problems:
        return "known only from a copy outside the chain, so it may have been lifted"
    cause = order.meta.get(UNCHAINED)
    return cause and f"it stands, and joins the chain once that can be written: {cause}"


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
        if session and order.session == session.session and tells_of_loss(order):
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
    asked = terms.pop("approvals", 1)
    obstacle = obstacle_to(workspace.reader, asked)
    halt = workspace.halt(actor, timeout=0, approvals=1 if obstacle else asked, **terms)
    effect = _effect(workspace, halt.id, timeout, hosts)
    book, old = workspace.reader.book, terms.get("replaces")
    if old in book.lifts:
        lift = book.lifts[old]
        effect["replaced"] = {"halt": old, "actor": lift.payload["actor"], "lift": lift.id}
    elif old:
        effect["warnings"].append(f"{old} stands too, until other keys have approved its lift")
    if cause := book.orders[halt.id].meta.get(UNCHAINED):
        effect["warnings"].insert(
            0, f"{cause}. The halt holds all the same, and joins the chain once it can"
        )
    state = effect["enforcement"]
    is_idle = halt.names_an_id and not any(state["tasks"].values()) and state["confirmed"]
    notice = f"{halt.actor} {NOT_RUNNING}; its follow-ups will be refused" if is_idle else None
    notice = notice or if_it_matches_nobody(workspace.reader, halt.actor)
    if halt.approvals < asked:
        notice = f"NO APPROVALS: any one key can lift this halt, as {obstacle or 'things changed'}"
    return {"status": "halted", **halt.to_json(), **effect, "notice": notice}


def give_lift(
    workspace: Workspace,
    actor: str,
    timeout: float,
    hosts: int,
    reason: str | None,
    by: str | None,
    *,
    override: bool = False,
) -> Report:
    lifted = workspace.lift(actor, reason, lifted_by=by, override=override, timeout=0)
    lifts = [{"lift": lift.id, "halt": lift.payload["halt"]} for lift in lifted.lifts]
    return {
        "status": "pending" if lifted.pending else "lifted",
        "pending": [
            {**halt.to_json(), "approved_by": approved_by(workspace.reader.book, halt)}
            for halt in lifted.pending
        ],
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
        + ([f"gates refuse all work: {outage}"] if outage else []),
    }
