"""When the lifts of a halt that takes several add up to its end."""

from collections.abc import Iterable

from treeship_a2a.core.keys import Keyring
from treeship_a2a.core.records import Record

#: The `meta` key by which the root's lift ends a halt without its approvals.
OVERRIDE = "override"


def approvers_now(keyring: Keyring) -> list[str]:
    """What a halt lists as its `approvers`. A key enrolled after it could be anyone's second."""
    return sorted({keyring.origin_of(key.id).id for key in keyring.holding("lift")})


def approver(keyring: Keyring, kid: str, halt: Record) -> str | None:
    """Whom a key's lift counts as, or None."""
    origin, listed = keyring.origin_of(kid).id, halt.meta.get("approvers")
    return origin if isinstance(listed, list) and origin in listed else None


def approvals_among(keyring: Keyring, halt: Record, lifts: Iterable[Record]) -> list[Record]:
    """The first lift by each approver, oldest first."""
    first: dict[str | None, Record] = {}
    for lift in sorted(lifts, key=lambda lift: (lift.seq, lift.id)):
        first.setdefault(approver(keyring, lift.kid, halt), lift)
    return [lift for name, lift in first.items() if name]


def is_override(keyring: Keyring, lift: Record) -> bool:
    return lift.meta.get(OVERRIDE) is True and keyring.origin_of(lift.kid).id == keyring.root_id


def final_lift(keyring: Keyring, halt: Record, needed: int, lifts: list[Record]) -> Record | None:
    """The lift that ends the halt, if any does."""
    ending = approvals_among(keyring, halt, lifts)[needed - 1 : needed]
    ending += [lift for lift in lifts if is_override(keyring, lift)]
    return min(ending, key=lambda lift: (lift.seq, lift.id), default=None)
