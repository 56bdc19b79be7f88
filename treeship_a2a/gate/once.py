"""A check made once by a short-lived process: the hook, or `check`."""

from typing import Any

from treeship_a2a.core.actors import Actors
from treeship_a2a.core.halts import Halt, HaltSet
from treeship_a2a.core.receipts import Refusal, Verdict
from treeship_a2a.core.text import format_expiry, printable
from treeship_a2a.errors import Halted
from treeship_a2a.gate.snapshot import Decision, Sources
from treeship_a2a.settings import Location, surroundings
lazy from treeship_a2a.ledger.writer import Writer


class SingleCheck:
    def __init__(self, location: Location, actors: Actors, work: str) -> None:
        self._actors, self._work = actors, work
        self._sources = Sources(location, surroundings(), self._is_concerned_by)
        self._sources.serve(work)

    def decide(self) -> Decision:
        decision = None
        # A halt that is known must stand, even if a later source would hang.
        for source in self._sources.quickest_first():
            self._sources.poll(source)
            decision = self._sources.snapshot().decide(self._actors, self._work)
            if isinstance(decision, Verdict):
                break
        return decision

    def refuse(self, verdict: Verdict, stage: str, details: dict[str, Any]) -> Halted:
        writer = Writer(self._sources.ledger.open())
        return writer.sign_refusals([Refusal(verdict, stage, details)])[0]

    def _is_concerned_by(self, halt: Halt) -> bool:
        return bool(HaltSet([halt]).match(self._actors, self._work, 0))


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
