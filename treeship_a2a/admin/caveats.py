"""What an operator should know about a halt's reach, beyond whether it is confirmed."""

import time
from contextlib import suppress
from difflib import get_close_matches
from urllib.parse import urlsplit

from treeship_a2a.admin.activity import batches_since
from treeship_a2a.admin.fleet import Report, name_gates, read_gates
from treeship_a2a.core.actors import ANONYMOUS, EVERYONE, ID_SCHEMES, canonical, uris_of
from treeship_a2a.core.halts import SCOPES, Halt, HaltSet
from treeship_a2a.core.receipts import GUARD_STAGES
from treeship_a2a.errors import WorkspaceError
from treeship_a2a.ledger.reader import Reader

NOBODY = "matches nobody seen"
_SEEN_FOR, _NAMES_COMPARED = 3600, 2000


def if_it_matches_nobody(reader: Reader, target: str) -> str | None:
    """Says so, with the nearest name that would match. A halt of a typo stops nothing."""
    if target in (EVERYONE, ANONYMOUS) or target.startswith(ID_SCHEMES):
        return None
    with suppress(WorkspaceError):
        gates = [gate for listed in read_gates(reader) for gate in listed]
        services = {point["agent"] for gate in gates for point in gate["points"]} - {None}
        seen = services | {caller["actor"] for gate in gates for caller in gate["callers"]}
        if not gates or any(_covers(target, name) for name in seen):
            return None
        for batch in batches_since(reader, time.time() - _SEEN_FOR, []):
            seen.update(name for group in batch.groups for names in group.actors for name in names)
        if not any(_covers(target, name) for name in seen):
            nearest = _nearest(target, sorted(seen)[:_NAMES_COMPARED], sorted(services))
            hint = f": did you mean {nearest}?" if nearest else ""
            return f"{target} {NOBODY} in the last hour{hint}"
    return None


def _nearest(target: str, seen: list[str], services: list[str]) -> str | None:
    prefix = target.rstrip("/") + "/*"
    if any(_covers(prefix, name) for name in seen):
        return prefix
    if target.lower().startswith("http") and services:  # a service's address, and not its name
        host = (urlsplit(target).hostname or "").partition(".")[0]
        return (get_close_matches(f"agent://{host}", services, 1, 0) or services)[0]
    by_name = {canonical(name).partition("://")[2]: name for name in reversed(seen)}
    close = get_close_matches(canonical(target).partition("://")[2], by_name, 1)
    return by_name[close[0]] if close else None


def _covers(target: str, actor: str | None) -> bool:
    # A report lists a bare name once, as an agent.
    spellings = (*uris_of(actor), *uris_of((actor or "").removeprefix("agent://")))
    return any(HaltSet([Halt("", target)]).covering(spelling, 0) for spelling in spellings)


def notes_on(halt: Halt, processes: list[Report]) -> list[str]:
    gates = [{**process, **point} for process in processes for point in process["points"]]
    notes = []
    if out_of_scope := [gate for gate in gates if gate["work"] not in SCOPES[halt.scope]]:
        notes.append(f"the scope {halt.scope} does not stop the work of {name_gates(out_of_scope)}")
    if exempt := [gate for gate in gates if gate["agent"] in halt.exempt]:
        notes.append(f"the service of {name_gates(exempt)} is exempt, and admits every caller")
    by_hand = {(g["host"], g["pid"]) for g in gates if set(g["coverage"]) == GUARD_STAGES}
    admitting = [gate for gate in gates if gate["coverage"] == ["admission"]]
    if partial := [g for g in admitting if g["unguarded"] or (g["host"], g["pid"]) not in by_hand]:
        notes.append(f"running tasks are not stopped by {name_gates(partial)} (admission only)")
    # One that has had no caller yet may well be able to.
    blind = [
        g
        for g in gates
        if g["identity"] != "authenticated" and "admission" in g["coverage"] and g["callers"]
    ]
    unnamed = [gate for gate in gates if gate in blind or gate["names_late"]]
    if halt.exempt and (refusing := [gate for gate in unnamed if gate not in exempt]):
        notes.append(f"{name_gates(refusing)} cannot identify callers: there no caller is exempt")
    serving = [gate for gate in gates if "admission" in gate["coverage"] and gate not in exempt]
    if (
        halt.exempt
        and len({gate["agent"] or gate["id"] for gate in serving + exempt}) > 1
        and serving
    ):
        services = sorted({gate["agent"] or name_gates([gate]) for gate in serving})
        notes.append(
            "an exemption does not follow delegated work to the next agent: if the exempt need "
            f"any of these services, exempt it too: {', '.join(services[:20])}"
        )
    if halt.actor in (EVERYONE, ANONYMOUS) or halt.names_an_id:
        return notes
    if dodgeable := [gate for gate in blind if not _covers(halt.actor, gate["agent"])]:
        notes.append(
            f"{name_gates(dodgeable)} cannot identify callers: there the halt binds only a caller "
            "that names itself"
        )
    return notes
