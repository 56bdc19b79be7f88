"""Halts, gates and survivors as lines of text."""

from collections.abc import Iterator
from itertools import groupby, product

from treeship_a2a.admin.fleet import Report
from treeship_a2a.cli.common import fields, table
from treeship_a2a.core.receipts import STAGE_NAMES
from treeship_a2a.core.text import count

_SURVIVORS_SHOWN = 50
_TROUBLES = {
    "outage": "outage",
    "no receipts": "receipts_failing",
    "no activity log": "activity_failing",
}


def halt_fields(row: Report) -> list[str]:
    return fields(
        actor=row["actor"],
        caller=row["caller"],
        halt=row["halt"],
        source=row["source"] + ("" if row["signed"] else " (unsigned)"),
        path=row["path"],
        issued_at=row["issued_at"],
        halted_by=row["halted_by"],
        reason=row["reason"],
        scope=row["scope"],
        until=row["expires_at"] or "lifted",
        exempt=", ".join(row["exempt"]),
        approvals=approvals_text(row) if row["approvals"] > 1 else None,
        warning=row["warning"],
        note=row.get("note"),
    )


def approvals_text(row: Report) -> str:
    names = [f"{each['by']} (key {each['key_name']})" for each in row.get("approved_by", ())]
    share = f"{len(names)} of {row['approvals']} to lift"
    return f"{share}: {', '.join(names)}" if names else share


def doubt(state: Report) -> list[str]:
    return [f"NOT KNOWN: {state['not_known']}"] if state["not_known"] else []


def listing_lines(listing: Report) -> Iterator[str]:
    yield from doubt(listing)
    honoured = [row for row in listing["halts"] if row["honoured"]]
    nothing = "no halt is known" if listing["outage"] else "nothing is halted"
    yield f"{count(len(honoured), 'halt') if honoured else nothing} in {listing['workspace']}"
    for row in honoured:
        yield from ("", *halt_fields(row))
    for row in listing["halts"]:
        if not row["honoured"]:
            yield from ("", f"not honoured: {row['problem']}")
            yield from fields(marker=row["path"], actor=row["actor"], halt=row["halt"])
    for warning in listing["warnings"]:
        yield from ("", f"warning: {warning}")


def enforcement_lines(state: Report, verb: str) -> Iterator[str]:
    if state["gates"]:
        yield f"gates: {state['enforcing']} {verb}, {state['lagging']} lagging"
    for host, members in groupby(state["gates"], lambda gate: gate["host"]):
        gates = list(members)
        parts = [f"{sum(gate['confirmed'] for gate in gates)} {verb}"]
        if lagging := [str(gate["pid"]) for gate in gates if not gate["confirmed"]]:
            parts.append(f"{len(lagging)} lagging (pid {', '.join(lagging)})")
        labels = {"stopped": "stopped", "stopping": "still stopping", "ignored": "NOT stopped"}
        for outcome, label in labels.items():
            number = sum(gate["tasks"][outcome] for gate in gates)
            if number or (outcome == "stopped" and verb == "enforcing"):
                parts.append(f"{count(number, 'running task')} {label}")
        yield f"  {host}: {', '.join(parts)}"
    for gate in state["vanished"]:
        yield f"  {gate['host']}: pid {gate['pid']} {_fate_of(gate)}"
    yield from _survivor_lines(state["survivors"])
    yield from (f"note: {note}" for note in state["notes"])


def _fate_of(vanished: Report) -> str:
    return "has died" if vanished["dead"] else f"VANISHED {vanished['age']:.0f} s ago"


def _survivor_lines(survivors: list[Report]) -> Iterator[str]:
    if survivors:
        yield "survivors, which may still be working:"
    for each in survivors[:_SURVIVORS_SHOWN]:
        task = f"task {each['task_id']}, " if each["task_id"] else ""
        yield f"  {each['host']} pid {each['pid']}: {task}{each['kind']}: {each['what']}"
        yield f"    {each['advice']}"
    if len(survivors) > _SURVIVORS_SHOWN:
        yield f"  and {len(survivors) - _SURVIVORS_SHOWN} more: see --format json"


def status_lines(state: Report) -> Iterator[str]:
    yield from doubt(state)
    yield from (state["verdict"]["text"], "")
    yield from listing_lines({**state, "not_known": None})
    yield ""
    none = "no gate is known" if state["not_known"] else "no gate is running"
    yield count(len(state["gates"]), "live gate") if state["gates"] else none
    headings = ("host", "pid", "state", "running", "callers", "covers", "services")
    yield from table(headings, map(_gate_row, state["gates"]), "  ")
    for gate, (label, name) in product(state["gates"], _TROUBLES.items()):
        if gate[name]:
            yield f"  {gate['host']} pid {gate['pid']}: {label}: {gate[name]}"
    for gate in state["vanished"]:
        yield f"  {gate['host']} pid {gate['pid']}: {_fate_of(gate)}"
    yield from _survivor_lines(state["survivors"])
    if state["callers"]:
        yield from ("", "recent callers")
    names = ("running", "last_minute", "last_seen", "trust", "actor")
    rows = ([caller[name] for name in names] for caller in state["callers"])
    yield from table(("running", "last minute", "last seen", "known as", "caller"), rows, "  ")


def _gate_row(gate: Report) -> tuple[object, ...]:
    state = "up to date" if gate["current"] else "LAGGING" if gate["verified"] else "UNVERIFIED"
    callers = gate["identity"]
    if callers == "claimed":
        callers = "only claimed" if gate["callers"] else "none yet"
    covers = "/".join(STAGE_NAMES.get(stage, stage) for stage in gate["coverage"])
    services = " ".join(sorted({point["agent"] for point in gate["points"]} - {None})) or None
    return gate["host"], gate["pid"], state, gate["running"], callers, covers, services
