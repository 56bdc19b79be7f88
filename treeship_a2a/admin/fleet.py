"""Which gates there are: live, silent, or known to be dead."""

import time
from contextlib import suppress
from typing import Any

lazy import psutil

from treeship_a2a.core.actors import caller_key
from treeship_a2a.core.reports import GONE_AFTER, HEARTBEAT, LIVE_FOR, decode_report
from treeship_a2a.errors import InvalidInput, InvalidRecord, WorkspaceError
from treeship_a2a.ledger.reader import Reader
from treeship_a2a.settings import host_name, process_space
lazy from treeship_a2a.containment.processes import by_family

Report = dict[str, Any]

#: Seconds for which a silent gate is shown, and a dead one that left nothing running.
SHOWN_FOR, DEAD_SHOWN_FOR = 7 * 86_400.0, 300.0
MAX_CALLERS_SHOWN = 200


def read_gates(reader: Reader) -> tuple[list[Report], list[Report]]:
    """The live gates and those that have vanished, by host."""
    reports, stored = [], [*reader.ledger.gate_reports(SHOWN_FOR)]
    for row, data, age in stored:
        with suppress(InvalidRecord):
            report = decode_report(data, reader.keyring)
            reports.append({**report, "row": row, "age": round(max(age, 0), 3)})
    # One entry a gate, however many rows hold a copy of its report.
    reports.sort(key=lambda each: (each["verified"], -each["age"]))
    newest = {each["id"]: each for each in reports}
    reports = sorted(newest.values(), key=lambda each: (each["host"], each["pid"], each["id"]))
    has_lost_records = reader.follower.has_lost_records()
    loose = {order.id for order in reader.book.loose.copy().values()}
    for report in reports:
        order = reader.book.orders.get(report["last_order"])
        report["applied"] = reader.follower.held.get(order.digest, -1) if order else -1
        # Whoever can write a local report can also rewrite the pinned root.
        report["verified"] = report["verified"] or not reader.ledger.remote
        report["current"] = (
            report["verified"]
            and report["applied"] >= reader.follower.applied
            and not has_lost_records
            and loose.issubset(report["loose"])
        )
        if "approvals" not in report["understands"] and (halt := _lifted_by_approvals(reader)):
            report["current"] = False
            report["outage"] = f"it is too old to see that {halt} was lifted, and still refuses"
    _note_deaths(reader, reports)
    if dead := {each["row"] for each in reports if each["dead"]}:
        # One may have signed off and left between the reading of its report and of its process.
        now = {row: data for row, data, _ in reader.ledger.gate_reports(SHOWN_FOR)}
        if any(now.get(row) != data for row, data, _ in stored if row in dead):
            return read_gates(reader)
    live = [each for each in reports if each["age"] <= LIVE_FOR and not each["dead"]]
    return live, [each for each in reports if each not in live and _is_kept(reader, each)]


def forget_gates(reader: Reader, host: str) -> list[Report]:
    """Drop the reports of a host's silent gates. One that speaks again is listed again."""
    live, vanished = read_gates(reader)
    if all(gate["host"] != host for gate in live + vanished):
        silent = ", ".join(sorted({gate["host"] for gate in vanished})) or "none"
        raise InvalidInput(f"no gate is listed on {host}; the hosts of silent gates are: {silent}")
    if ages := [gate["age"] for gate in live if gate["host"] == host]:
        time.sleep(max(HEARTBEAT + 1.1 - min(ages), 0))  # it may only just have fallen silent
        live, vanished = read_gates(reader)
    silent_gates = vanished + [gate for gate in live if gate["age"] > HEARTBEAT + 1]
    forgotten = [gate for gate in silent_gates if gate["host"] == host]
    for gate in forgotten:
        reader.ledger.remove_gate(gate["row"])
    return [{name: gate[name] for name in ("id", "host", "pid", "age")} for gate in forgotten]


def recent_callers(gates: list[Report]) -> list[Report]:
    """One row for each caller, the busiest first."""
    rows: dict[tuple[str, str], Report] = {}
    callers = (caller for gate in gates for caller in gate["callers"])
    for caller in sorted(callers, key=lambda caller: caller["last_seen"], reverse=True):
        zeroes = {"running": 0, "last_minute": 0}
        row = rows.setdefault((caller_key(caller["actor"]), caller["trust"]), caller | zeroes)
        row |= {name: row[name] + caller[name] for name in zeroes}
    for (name, trust), row in [*rows.items()]:  # it is only named by the tasks that it delegated
        if (
            trust == "claimed"
            and (name, "authenticated") in rows
            and not row["running"] + row["last_minute"]
        ):
            del rows[name, trust]
    # Claims are free to make, so among equals they come after the names that were checked.
    ranked = sorted(
        rows.values(), key=lambda c: (-c["running"], -c["last_minute"], c["trust"] == "claimed")
    )
    return ranked[:MAX_CALLERS_SHOWN]


def runs_tasks(gate_or_point: Report) -> bool:
    return "admission" in gate_or_point["coverage"] or "running" in gate_or_point["coverage"]


def name_gates(gates: list[Report]) -> str:
    names = list(dict.fromkeys(f"{gate['host']} (pid {gate['pid']})" for gate in gates))
    return ", ".join(names[:10]) + (f" and {len(names) - 10} more" if len(names) > 10 else "")


def _lifted_by_approvals(reader: Reader) -> str | None:
    lifted = (reader.book.issued.get(halt) for halt in reader.book.lifts.copy())
    now = time.time()
    return next((h.id for h in lifted if h and h.approvals > 1 and not h.has_expired(now)), None)


def _note_deaths(reader: Reader, reports: list[Report]) -> None:
    """Find the gates whose processes are gone, and any processes that their tasks left here."""
    host, spaces = host_name(), (process_space(), *([] if reader.ledger.remote else [None]))
    for gate in reports:
        is_here = gate["host"] == host and gate["process_space"] in spaces
        has_left = gate["leaving"] and gate["verified"] and gate["age"] > GONE_AFTER
        gate["dead"] = _is_dead(gate["pid"]) if is_here else has_left
    if dead := [gate for gate in reports if gate["dead"]]:
        left = by_family()
        for gate in dead:
            gate["running"], gate["tasks"] = 0, {}
            gate["callers"] = [each | {"running": 0, "last_minute": 0} for each in gate["callers"]]
            gate["survivors"] = [
                {"task_id": None, "kind": "process", "what": f"{name}, left by a gate that is gone"}
                for name in left.get(gate["family"], ())
            ]


def _is_dead(pid: int) -> bool:
    with suppress(psutil.Error, OverflowError):
        return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return False


def _is_kept(reader: Reader, gate: Report) -> bool:
    if not gate["dead"] or gate["survivors"]:
        return True
    if gate["age"] > DEAD_SHOWN_FOR:
        with suppress(WorkspaceError):
            reader.ledger.remove_gate(gate["row"])
    return gate["age"] <= DEAD_SHOWN_FOR and not gate["leaving"]
