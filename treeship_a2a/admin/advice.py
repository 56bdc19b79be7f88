"""Telling an operator how a halt can be ended."""

from shlex import quote

from treeship_a2a.core.halts import LEDGER, Halt
from treeship_a2a.core.text import count, format_expiry
from treeship_a2a.sources.demerzel import DEMERZEL
from treeship_a2a.sources.treeship import TREESHIP


def how_to_end(halt: Halt) -> str:
    """What an operator must do to end this halt."""
    if halt.source == TREESHIP:
        return (
            f"it is Treeship's: lift it there with `treeship halt --lift {quote(halt.actor)}`, or "
            f"set it aside for this workspace with `treeship-a2a lift {halt.id}`"
        )
    if halt.approvals > 1:
        return f"it takes `treeship-a2a lift {halt.id}` by {halt.approvals} different keys"
    if halt.source == LEDGER:
        return halt.warning or f"run `treeship-a2a halt --lift {quote(halt.actor)}`"
    return "run `treeship-a2a resume`" if halt.source == DEMERZEL else f"remove {halt.path}"


def terms_of(halt: Halt) -> str:
    why = f" ({halt.reason:.200})" if halt.reason else ""
    return (
        f"given by {halt.halted_by}{why}, until {format_expiry(halt.expires_at) or 'it is lifted'}"
    )


def nothing_to_lift(target: str, covering: list[Halt], standing: int) -> str:
    if not covering:
        elsewhere = f"; `halt list` shows {count(standing, 'halt')} of others" if standing else ""
        return f"{target} is not halted{elsewhere}"
    others = "; ".join(f"{h.id} on {h.actor} ({how_to_end(h)})" for h in covering)
    return f"{target} is not halted by an order that this can lift, but is covered by {others}"
