"""Whether an order has taken effect: every gate has applied it, and the covered work has ended."""

import time
from contextlib import suppress
from math import inf

from treeship_a2a.admin.caveats import notes_on
from treeship_a2a.admin.fleet import Report, name_gates, read_gates, runs_tasks
from treeship_a2a.core.halts import SCOPES, Halt
from treeship_a2a.core.records import Record
from treeship_a2a.core.reports import (
    HEARSAY,
    HEARTBEAT,
    OUTCOMES,
    PRESUMED_WORKING_FOR,
    PROXY,
    UNGUARDED,
)
from treeship_a2a.core.text import count
from treeship_a2a.errors import LedgerBusy, WorkspaceError
from treeship_a2a.ledger.reader import Reader

#: Seconds that an order waits for confirmations unless told otherwise.
BRIEF_WAIT = 1.0

_RESTART = "wait for it, or restart that gate's process"
_TOO_OLD = {
    "what": "is too old to obey a halt of one task or conversation",
    "advice": "halt the caller instead, or upgrade it",
}
_CLOCKS_DIFFER = {
    "what": "has a clock by which the halt has already expired",
    "advice": "halt again with no expiry, and set that host's clock or this one's right",
}
_ADVICE = {
    "gate": "kill it if it is frozen or cut off; if it is gone, run `gates forget` with its host",
    "process": "kill it on that host",
    "delegated task": "cancel it there, or halt that agent",
    "agent's task": "the agent has not said that it ended: stop or restart that agent",
    "queued job": "wait for it, or have the worker call checkpoint(context)",
    UNGUARDED: "a halt cannot reach it: restart that gate's process",
}


def await_gates(reader: Reader, order: Record, timeout: float, expect_hosts: int = 0) -> Report:
    """Wait until `order` is confirmed or cannot be, and say how it stands."""
    deadline, while_it_stood = time.monotonic() + timeout, None
    while True:
        began = time.monotonic()
        try:
            state = _enforcement(reader, order, expect_hosts)
        except WorkspaceError as error:
            state = _summary([], [], [], expect_hosts, [])
            state["not_known"] = f"whether any gate obeys, as they cannot be listed: {error}"
        is_final = (
            not state["survivors"] and not state["lagging"] and state["hosts"] >= expect_hosts
        )
        if _stands(reader, order):
            while_it_stood = state
        elif while_it_stood and is_final and _has_lost_sight(while_it_stood, state):
            while_it_stood["notes"].append("the halt ended before all of its work had")
            return while_it_stood
        if (is_final and not state["not_known"]) or time.monotonic() >= deadline:
            return state
        time.sleep(max(0.005, 4 * (time.monotonic() - began)))


def _stands(reader: Reader, order: Record) -> bool:
    halt = reader.book.issued.get(order.id)
    return bool(halt and order.id not in reader.book.lifts and not halt.has_expired(time.time()))


def _has_lost_sight(before: Report, after: Report) -> bool:
    """Gates hold work against a halt that has ended only if that halt stopped it."""
    return bool(after["tasks"]["stopped"] < sum(before["tasks"].values()))


def survivors_on(gates: list[Report], halt_id: str | None = None) -> list[Report]:
    """What the gates say has outlived a stop: of one halt, or of any."""
    return [
        _survivor(gate, each["kind"], each["what"], each["task_id"])
        for gate in gates
        for each in gate["survivors"]
        if halt_id is None or halt_id in each.get("halts", [halt_id])
    ]


def _survivor(gate: Report, kind: str, what: str, task_id: str | None = None) -> Report:
    where = {"host": gate["host"], "pid": gate["pid"]}
    advice = _ADVICE.get(kind, _RESTART)
    return {"task_id": task_id, **where, "kind": kind, "what": what, "advice": advice}


def _enforcement(reader: Reader, order: Record, expect_hosts: int) -> Report:
    with suppress(LedgerBusy):
        reader.refresh()  # a gate may confirm by naming a later order
    return enforcement_among(reader, order, *read_gates(reader), expect_hosts)


def enforcement_among(
    reader: Reader, order: Record, live: list[Report], vanished: list[Report], expect_hosts: int = 0
) -> Report:
    live, vanished = [dict(gate) for gate in live], [dict(gate) for gate in vanished]
    halt = reader.book.issued.get(order.id)
    position, survivors = reader.follower.held.get(order.digest, inf), []
    for gate in live + vanished:
        gate["confirmed"] = gate["verified"] and (
            gate["applied"] >= position or order.id in gate["loose"]
        )
        obstacle = _why_it_cannot_obey(gate, halt) if halt else {}
        gate["confirmed"] &= not obstacle
        gate["tasks"] = gate["tasks"].get(order.id, dict.fromkeys(OUTCOMES, 0))
        survivors += _unended(gate, halt) if halt else []
        if not gate["confirmed"] and not gate["dead"] and (gate in live or _matters(gate, halt)):
            silence = f"silent for {gate['age']:.0f} s, " if gate["age"] > HEARTBEAT + 1 else ""
            what = f"{silence}has not confirmed the order"
            survivors.append(_survivor(gate, "gate", what) | obstacle)
    notes = notes_on(halt, live) if halt and live else []
    if not live:
        notes.append("no gate is running on this workspace: only hooks and checks will obey this")
    if old := [g for g in vanished if not g["dead"] and g["age"] > PRESUMED_WORKING_FOR]:
        notes.append(f"{name_gates(old)} fell silent over a day ago, and is taken to be gone")
    state = _summary(live, vanished, survivors, expect_hosts, notes)
    for gate in live + vanished:
        del gate["callers"], gate["survivors"]
    return state


def _why_it_cannot_obey(gate: Report, halt: Halt) -> dict[str, str]:
    """Even once it has applied the order."""
    if halt.has_expired(gate["expired_through"]) and not halt.has_expired(time.time()):
        return _CLOCKS_DIFFER
    is_deaf = halt.names_an_id and "ids" not in gate["understands"]
    return _TOO_OLD if is_deaf and runs_tasks(gate) else {}


def _unended(gate: Report, halt: Halt) -> list[Report]:
    """A report's counts are exact, and its list of survivors may be cut."""
    named = survivors_on([gate], halt.id)
    unnamed = gate["tasks"]["stopping"] + gate["tasks"]["ignored"] - len(named)
    if unnamed > 0:
        named.append(_survivor(gate, "tasks", f"{count(unnamed, 'task')} not named here"))
    return named


def _matters(silent: Report, halt: Halt | None) -> bool:
    """Cut off, a gate stops no running task, and admits until it knows that its view is stale."""
    points = [
        point
        for point in silent["points"]
        if not halt or (point["work"] in SCOPES[halt.scope] and point["agent"] not in halt.exempt)
    ]
    admits = not silent["strict"] or silent["age"] < silent["staleness"] + HEARTBEAT
    may_have_tasks = any(map(runs_tasks, points)) or not silent["points"]
    may_work = (admits and points) or (halt and may_have_tasks)
    return bool(may_work) and silent["age"] <= PRESUMED_WORKING_FOR


def _summary(
    live: list[Report],
    vanished: list[Report],
    survivors: list[Report],
    expect_hosts: int,
    notes: list[str],
) -> Report:
    enforcing = [gate for gate in live if gate["confirmed"]]
    hosts = len({gate["host"] for gate in enforcing})
    if unverified := [gate for gate in live if not gate["verified"]]:
        notes.append(
            f"{name_gates(unverified)} cannot confirm without an enrolled key: see `status`"
        )
    if hosts < expect_hosts:
        notes.append(f"{hosts} of the {expect_hosts} hosts expected have confirmed")
    silent = [each for each in survivors if each["kind"] == "gate"] or None
    if older := [g for g in live if g["tasks"]["stopped"] and not g["accounts_for_work"]]:
        notes.append(
            f"{name_gates(older)} is too old to end or report its tasks' threads and processes"
        )
    if proxies := [g for g in live if g["tasks"]["stopped"] and PROXY in g["coverage"]]:
        notes.append(f"behind the proxy on {name_gates(proxies)}, each task's end is {HEARSAY}")
    return {
        "confirmed": bool(live) and hosts >= expect_hosts and not survivors,
        "not_known": silent
        and f"whether work goes on at {name_gates(silent)}, which has not confirmed",
        "enforcing": len(enforcing),
        "lagging": len(live) - len(enforcing),
        "hosts": hosts,
        "tasks": {each: sum(gate["tasks"][each] for gate in live) for each in OUTCOMES},
        "survivors": survivors,
        "gates": live,
        "vanished": vanished,
        "notes": notes,
    }
