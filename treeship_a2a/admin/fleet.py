"""Which gates are alive, and which of them enforce an order."""

import time
from contextlib import suppress
from typing import Any

from treeship_a2a.core.actors import ANONYMOUS, EVERYONE, uris_of
from treeship_a2a.core.halts import SCOPES, Halt, HaltSet
from treeship_a2a.core.receipts import GUARD_STAGES
from treeship_a2a.core.records import Record
from treeship_a2a.core.reports import HEARTBEAT, LIVE_FOR, SHOWN_FOR, decode_report
from treeship_a2a.errors import InvalidRecord, WorkspaceError
from treeship_a2a.ledger.reader import Reader

Report = dict[str, Any]

#: Seconds that an order waits for confirmations unless told otherwise.
BRIEF_WAIT = 1.0
MAX_CALLERS_SHOWN = 200


def read_gates(reader: Reader) -> tuple[list[Report], list[Report]]:
    """The live gates and those that lately vanished, by host."""
    reports = []
    for data, age in reader.ledger.gate_reports(SHOWN_FOR):
        with suppress(InvalidRecord):
            reports.append({**decode_report(data, reader.keyring), "age": round(max(age, 0), 3)})
    # One entry a gate, however many rows hold a copy of its report.
    newest = {each["id"]: each for each in sorted(reports, key=lambda each: -each["age"])}
    reports = sorted(newest.values(), key=lambda each: (each["host"], each["pid"], each["id"]))
    for report in reports:
        order = reader.book.orders.get(report["last_order"])
        report["applied"] = reader.follower.held.get(order.digest, -1) if order else -1
        # Whoever can write a local report can also rewrite the pinned root.
        report["verified"] = report["verified"] or not reader.ledger.remote
        report["current"] = (
            report["verified"]
            and report["applied"] >= reader.follower.applied
            and not reader.book.loose
        )
    live = [report for report in reports if report["age"] <= LIVE_FOR]
    return live, [report for report in reports if report["age"] > LIVE_FOR]


def recent_callers(gates: list[Report]) -> list[dict[str, str]]:
    callers = sorted((c for gate in gates for c in gate["callers"]), key=lambda c: c["last_seen"])
    latest = {(caller["actor"], caller["trust"]): caller for caller in callers}
    ordered = sorted(latest.values(), key=lambda caller: caller["last_seen"], reverse=True)
    # Claims are free to make, so they come after the names that were checked.
    return sorted(ordered, key=lambda caller: caller["trust"] == "claimed")[:MAX_CALLERS_SHOWN]


def await_gates(reader: Reader, order: Record, timeout: float, expect_hosts: int = 0) -> Report:
    """Wait until every gate has applied `order` and stopped its tasks, and say how it stands."""
    deadline = time.monotonic() + timeout
    while True:
        began = time.monotonic()
        try:
            state = _enforcement(reader, order, expect_hosts)
        except WorkspaceError as error:
            state = _summary([], [], expect_hosts, [f"the gates cannot be listed: {error}"])
        is_final = not state["lagging"] and state["hosts"] >= expect_hosts
        if (is_final and not state["tasks"]["stopping"]) or time.monotonic() >= deadline:
            return state
        time.sleep(max(0.005, time.monotonic() - began))


def _enforcement(reader: Reader, order: Record, expect_hosts: int) -> Report:
    reader.refresh()  # a gate may confirm by naming a later order
    live, vanished = read_gates(reader)
    halt = reader.book.issued.get(order.id)
    for gate in live + vanished:
        gate["confirmed"] = gate["verified"] and gate["applied"] >= order.seq
        gate["tasks"] = gate["tasks"].get(order.id, {"stopping": 0, "stopped": 0, "ignored": 0})
    notes = _notes(halt, live) if halt and live else []
    if not live:
        notes.append("no gate is running on this workspace: only hooks and checks will obey this")
    state = _summary(live, vanished, expect_hosts, notes)
    for gate in live + vanished:
        del gate["callers"]
    return state


def _summary(
    live: list[Report], vanished: list[Report], expect_hosts: int, notes: list[str]
) -> Report:
    enforcing = [gate for gate in live if gate["confirmed"]]
    hosts = len({gate["host"] for gate in enforcing})
    unaccounted = [g for g in vanished if not g["confirmed"] and _may_be_working(g)]
    if unaccounted:
        notes.append(f"{_names(unaccounted)} vanished, and may still be doing work")
    if unverified := [gate for gate in live if not gate["verified"]]:
        notes.append(f"{_names(unverified)} cannot confirm without an enrolled key: see `status`")
    if hosts < expect_hosts:
        notes.append(f"{hosts} of the {expect_hosts} hosts expected have confirmed")
    tasks = {
        outcome: sum(gate["tasks"][outcome] for gate in live)
        for outcome in ("stopped", "stopping", "ignored")
    }
    if tasks["stopped"]:
        notes.append("threads and subprocesses of the stopped tasks may still be running")
    return {
        "confirmed": bool(live) and live == enforcing and hosts >= expect_hosts and not unaccounted,
        "enforcing": len(enforcing),
        "lagging": len(live) - len(enforcing),
        "hosts": hosts,
        "tasks": tasks,
        "gates": live,
        "vanished": vanished,
        "notes": notes,
    }


def _may_be_working(vanished: Report) -> bool:
    """Cut off, a gate stops no running task, and admits until it knows that its view is stale."""
    admits = not vanished["strict"] or vanished["age"] < vanished["staleness"] + HEARTBEAT
    return bool(admits or vanished["running"])


def _notes(halt: Halt, processes: list[Report]) -> list[str]:
    gates = [{**process, **point} for process in processes for point in process["points"]]
    notes = []
    if out_of_scope := [gate for gate in gates if gate["work"] not in SCOPES[halt.scope]]:
        notes.append(f"the scope {halt.scope} does not stop the work of {_names(out_of_scope)}")
    if exempt := [gate for gate in gates if gate["agent"] in halt.exempt]:
        notes.append(f"the service of {_names(exempt)} is exempt, and admits every caller")
    by_hand = {(g["host"], g["pid"]) for g in gates if set(g["coverage"]) == GUARD_STAGES}
    admitting = [gate for gate in gates if gate["coverage"] == ["admission"]]
    if partial := [g for g in admitting if g["unguarded"] or (g["host"], g["pid"]) not in by_hand]:
        notes.append(f"running tasks are not stopped by {_names(partial)} (admission only)")
    blind = [g for g in gates if g["identity"] != "authenticated" and "admission" in g["coverage"]]
    unnamed = [gate for gate in gates if gate in blind or gate["names_late"]]
    if halt.exempt and (refusing := [gate for gate in unnamed if gate not in exempt]):
        notes.append(f"{_names(refusing)} cannot identify callers: there no caller is exempt")
    if halt.actor in (EVERYONE, ANONYMOUS):
        return notes
    named = HaltSet([halt])

    def covers(actor: str | None) -> bool:
        # A report lists a bare name once, as an agent.
        spellings = (*uris_of(actor), *uris_of((actor or "").removeprefix("agent://")))
        return any(named.covering(spelling, 0) for spelling in spellings)

    seen = [gate["agent"] for gate in gates]
    seen += [caller["actor"] for gate in processes for caller in gate["callers"]]
    if not any(map(covers, seen)):
        notes.append(f"no gate has seen {halt.actor} lately: `status` lists the recent callers")
    if dodgeable := [gate for gate in blind if not covers(gate["agent"])]:
        notes.append(
            f"{_names(dodgeable)} cannot identify callers: there the halt binds only a caller "
            "that names itself"
        )
    return notes


def _names(gates: list[Report]) -> str:
    names = list(dict.fromkeys(f"{gate['host']} (pid {gate['pid']})" for gate in gates))
    return ", ".join(names[:10]) + (f" and {len(names) - 10} more" if len(names) > 10 else "")
