"""A check made once by a short-lived process: the hook, or `check`."""

from typing import Any

from treeship_a2a.core.errors import Halted
from treeship_a2a.core.halts import Halt
from treeship_a2a.core.refusals import Refusal, Verdict
from treeship_a2a.core.text import printable
from treeship_a2a.core.times import format_expiry
from treeship_a2a.gate.view import View


def explain(halt: Halt, actor: str) -> str:
    """Who halted and why, for someone on the operator's side."""
    who = halt.halted_by or halt.path or "an operator"
    facts = [f"halt {halt.id}", f"source {halt.source}"]
    if halt.key_id is None:
        facts.append("unsigned")
    if halt.expires_at is not None:
        facts.append(f"until {format_expiry(halt.expires_at)}")
    reason = halt.reason or halt.warning or "no reason given"
    return printable(f"{Halted.prefix} {actor} is halted by {who}: {reason} ({', '.join(facts)})")


def sign_refusal(view: View, verdict: Verdict, stage: str, details: dict[str, Any]) -> Halted:
    # Only a refusal pays for loading the private key.
    from treeship_a2a.gate.signing import sign_refusals
    from treeship_a2a.store.writer import Writer

    return sign_refusals(Writer(view.open_chain()), [Refusal(verdict, stage, details)])[0]
