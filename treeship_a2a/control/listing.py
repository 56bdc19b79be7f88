"""What `halt list` shows: the halts that stand, and each marker that is not honoured."""

import time
from contextlib import suppress
from typing import Any

from treeship_a2a.control.workspace import Workspace
from treeship_a2a.store.markers import Marker


def list_halts(workspace: Workspace, *, tidy: bool = True) -> dict[str, Any]:
    """With `tidy`, also examine the markers and remove those whose halt has ended."""
    workspace.view.refresh()
    chain, now = workspace.chain, time.time()
    unhonoured = []
    with chain.lock, suppress(OSError):  # the view has already noted it as an outage
        for marker in chain.markers.read_all() if tidy else ():
            if row := _examine(workspace, marker, now):
                unhonoured.append(row)
    rows = [
        {**halt.to_json(), "honoured": True, "lifted_by": None}
        for halt in chain.halts.standing(now)
    ]
    return {
        "halts": sorted(rows + unhonoured, key=lambda row: row["issued_at"] or ""),
        "workspace": str(workspace.path),
        "outage": workspace.view.outage(),
        "warnings": ledger_warnings(workspace),
    }


def ledger_warnings(workspace: Workspace) -> list[str]:
    chain = workspace.chain
    warnings = chain.follower.ignored[-20:]
    if chain.follower.has_lost_records() and workspace.view.refresh_ledger():
        with chain.lock:
            chain.read_ledger()  # a marker can be seen just before its row
            if chain.follower.has_lost_records():
                warnings.append("the ledger lacks orders that it once held: it was rolled back")
    session = chain.follower.session
    for order in chain.book.orders.copy().values():
        if order.action == "recover" and session and order.session == session.session:
            warnings.append(f"the ledger lost records before {order.id}, as in a rollback")
    return warnings


def _examine(workspace: Workspace, marker: Marker, now: float) -> dict[str, Any] | None:
    book = workspace.chain.book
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
