"""Giving and lifting halts that take several keys to lift."""

from typing import Any

from treeship_a2a.admin.fleet import name_gates, read_gates
from treeship_a2a.core.approvals import OVERRIDE, approver, approvers_now
from treeship_a2a.core.halts import Halt
from treeship_a2a.core.state import OrderBook
from treeship_a2a.core.text import count
from treeship_a2a.errors import NoRight, OrderRejected, WorkspaceError
from treeship_a2a.ledger.reader import Reader


def obstacle_to(reader: Reader, approvals: int) -> str | None:
    """Why a halt that takes this many could not be lifted as meant."""
    if approvals == 1:
        return None
    try:
        reader.refresh()
        live, vanished = read_gates(reader)
    except WorkspaceError as error:
        return f"the keys and gates cannot be checked: {error}"
    if (keys := len(approvers_now(reader.keyring))) < approvals:
        return f"only {count(keys, 'key')} can lift"
    if old := [g for g in live + vanished if not g["dead"] and "approvals" not in g["understands"]]:
        return f"{name_gates(old)} is too old, and would never let it be lifted"
    return None


def liftable(
    book: OrderBook, kid: str, halts: list[Halt], *, override: bool
) -> list[tuple[Halt, dict[str, Any]]]:
    """The halts that a lift by this key ends or approves, each with what its lift must say."""
    standing = [halt for halt in halts if not halt.warning and halt.id not in book.lifts]
    if override:
        if book.keyring.origin_of(kid).id != book.keyring.root_id:
            raise NoRight("only the root key, or one that it was rotated to, can override")
        return [(halt, {OVERRIDE: True} if halt.approvals > 1 else {}) for halt in standing]
    causes = {halt: _why_it_adds_nothing(book, kid, halt) for halt in standing}
    if causes and all(causes.values()):
        raise OrderRejected("; ".join(map(str, causes.values())))
    return [(halt, {}) for halt in standing if not causes[halt]]


def _why_it_adds_nothing(book: OrderBook, kid: str, halt: Halt) -> str | None:
    if halt.approvals == 1:
        return None
    order, given = book.orders[halt.id], book.approvals_of(halt.id)
    needs = f"{halt.id} has {len(given)} of its {halt.approvals} approvals"
    if (name := approver(book.keyring, kid, order)) is None:
        return f"{needs}, and this key does not count, as it was enrolled after the halt"
    if any(approver(book.keyring, each.kid, order) == name for each in given):
        return f"{needs}, and this key has given its own: another must lift it"
    return None


def approved_by(book: OrderBook, halt: Halt) -> list[dict[str, Any]]:
    lifts = book.approvals_of(halt.id) if halt.approvals > 1 else []
    return [
        {
            "key_id": lift.kid,
            "key_name": book.keyring.keys[lift.kid].name,
            "by": lift.meta.get("by"),
            "at": lift.timestamp,
        }
        for lift in lifts
    ]
