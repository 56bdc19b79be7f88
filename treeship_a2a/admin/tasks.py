"""What runs now, what ran, and what a halt would hit."""

import os
import time
from collections import Counter
from contextlib import suppress
from math import inf
from typing import Any

from treeship_a2a.admin.activity import batches_since
from treeship_a2a.admin.caveats import if_it_matches_nobody, notes_on
from treeship_a2a.admin.fleet import Report, name_gates, read_gates, runs_tasks
from treeship_a2a.admin.terms import wanted_halt
from treeship_a2a.core.activity import Group
from treeship_a2a.core.actors import (
    CONTEXT,
    EVERYONE,
    caller_key,
    parent_among,
    short_id,
)
from treeship_a2a.core.halts import Halt, HaltSet, principal
from treeship_a2a.core.listing import describe_actors, question_about, time_or_none
from treeship_a2a.core.reports import ANSWER, QUESTION, open_signed
from treeship_a2a.core.text import count, parse_time
from treeship_a2a.errors import InvalidInput, OrderRejected, TreeshipError
from treeship_a2a.ledger.reader import Reader

#: Seconds that gates have to answer, and within which they log a task.
_PATIENCE, _TIME_TO_LOG = 1.5, 3.2
#: Seconds for which the id of a task that has ended is still recognised.
_RECENT = 7 * 86_400
NOT_RUNNING = "matches nothing that is running"
_UNKNOWN_END = "not known to have ended"
_ROW: Report = {
    **dict.fromkeys(["task_id", "context_id", "actor", "trust", "agent", "parent_task_id"]),
    **dict.fromkeys(["host", "pid", "started_at", "ended_at", "age", "state"]),
    **dict.fromkeys(["threads", "processes"], 0),
    "acting_for": [],
}


def list_tasks(
    reader: Reader, actor: str | None = None, since: str | None = None, until: str | None = None
) -> Report:
    """The bounds are times as the ledger spells them. With either, what ran is listed too."""
    wanted = Halt("", actor or EVERYONE)
    listing = running_under(reader, wanted)
    if since or until:
        first, last = parse_time(since) if since else 0, parse_time(until) if until else inf
        if first > last:
            raise InvalidInput("--since is later than --until")
        rows = _ran_under(reader, wanted, first, last, listing["notes"])
        live = [row for row in listing["tasks"] if not until or (row["started_at"] or "") <= until]
        latest = {(row["task_id"], row["host"]): row for row in rows}
        for row in live:
            logged = latest.get((row["task_id"], row["host"]))
            if logged and not (logged["ended_at"] and row["state"] == "running"):
                logged |= {**row, "ended_at": logged["ended_at"]}
            else:
                rows.append(row)
        listing |= {
            "tasks": sorted(rows, key=lambda row: row["started_at"] or ""),
            "total": len(rows),
        }
        listing["notes"] += [
            f"{name_gates([gate])} cannot write its log for now, so its latest tasks are missing"
            for gate in read_gates(reader)[0]
            if gate["activity_failing"]
        ]
    return listing


def running_under(reader: Reader, halt: Halt) -> Report:
    """Ask every gate for the tasks and survivors that `halt` covers, or would."""
    reader.refresh()
    live, vanished = read_gates(reader)
    serving = [*filter(runs_tasks, live)]
    answers = _ask(reader, [gate for gate in serving if "questions" in gate["understands"]], halt)
    rows, callers, notes, now = [], Counter[tuple[str, ...]](), [], time.time()
    for gate in (gate for gate in serving if gate["id"] in answers):
        answer, where = answers[gate["id"]], {"host": gate["host"], "pid": gate["pid"]}
        for task in answer["tasks"]:
            age = round(now - parse_time(task["started_at"]), 1) if task["started_at"] else None
            rows.append({**_ROW, **task, **where, "age": age})
        callers.update({(*names,): number for *names, number in answer["callers"]})
        if (listed := len(answer["tasks"])) < answer["total"]:
            notes.append(
                f"the list of {name_gates([gate])} is cut: it shows the oldest {listed:,} of "
                f"{answer['total']:,}, and --actor narrows it"
            )
    is_cut = bool(notes)
    for gate in (gate for gate in vanished if gate["dead"] and gate["survivors"]):
        left = [each["what"].partition(", left by")[0] for each in gate["survivors"]]
        notes.append(
            f"{name_gates([gate])} is gone, and some actor's tasks left {', '.join(left[:20])}"
        )
        if halt.actor == EVERYONE:
            rows.append({**_ROW, "host": gate["host"], "state": "survivor", "processes": len(left)})
    silent = [gate for gate in serving if gate["id"] not in answers]
    silent += [gate for gate in vanished if not gate["dead"] and gate["coverage"] != ["check"]]
    causes = "is silent, has no enrolled key or is too old to say"
    return {
        "not_known": f"what runs on {name_gates(silent)}, which {causes}" if silent else None,
        "total": len(rows) + sum(each["total"] - len(each["tasks"]) for each in answers.values()),
        "cut": is_cut,
        "tasks": sorted(rows, key=lambda row: row["started_at"] or ""),
        "callers": _by_caller(callers),
        "services": sorted({service for *_, service in callers if service}),
        "gates": len(answers),
        "notes": notes,
    }


def dry_run(reader: Reader, actor: str, **terms: Any) -> Report:
    """What a halt would hit. Besides the callers with running tasks, those of the last hour."""
    for name in ("issue_ref", "incident_url", "demerzel", "replaces"):
        terms.pop(name, None)
    wanted = wanted_halt(actor, **terms)
    if wanted.names_an_id:
        wanted = wanted._replace(caller=owner_of(reader, wanted))
    listing, halts = running_under(reader, wanted), HaltSet([wanted])
    callers = {(each["actor"], each["trust"]): each for each in listing["callers"]}
    services = {*listing["services"]}
    for batch in batches_since(reader, time.time() - 3600, []):
        for group in (each for each in batch.groups if halts.match(each.actors, each.work, 0)):
            name, trust = principal(group.actors)
            callers.setdefault((name, trust), {"actor": name, "trust": trust, "running": 0})
            services.update(group.actors.service[:1])
    hit: Report = {"callers": [*callers.values()], "services": sorted(services)}
    hit["notice"] = if_it_matches_nobody(reader, wanted.actor)
    with suppress(TreeshipError):  # the listing says so already
        hit["notes"] = [*listing["notes"], *notes_on(wanted, read_gates(reader)[0])]
    return {"status": "dry run", "actor": wanted.actor, **listing, **hit}


def owner_of(reader: Reader, halt: Halt) -> str | None:
    """Check that a halt of one task or conversation names a real one. Returns whose that is."""
    is_context, rows = halt.actor.startswith(CONTEXT), []
    try:
        listing = running_under(reader, halt)
        rows, doubt = listing["tasks"], listing["not_known"]
        if is_context or not rows:
            rows += _ran_under(reader, halt, time.time() - _RECENT, inf, [])
        deadline = time.monotonic() + (_TIME_TO_LOG if listing["gates"] and not doubt else 0)
        while not (_owners(rows, halt) if is_context else rows) and time.monotonic() < deadline:
            time.sleep(0.2)  # it may only just have ended
            rows += _ran_under(reader, halt, time.time() - 60, inf, [])
    except TreeshipError as error:
        doubt = str(error)
    if not rows and not doubt:
        whose = f" of {halt.caller}" if halt.caller else ""
        raise OrderRejected(
            f"{halt.actor}{whose} {NOT_RUNNING}, nor anything that ran in the last week, so no "
            "halt was given. Ids match exactly: `tasks` lists them"
        )
    if halt.caller or not is_context:
        return halt.caller
    if len(owners := _owners(rows, halt)) != 1:
        found = f"is used by {', '.join(owners[:20])}" if owners else "has no caller in sight"
        raise OrderRejected(f"{halt.actor} {found}: say whose with --caller. No halt was given")
    return owners[0]


def _owners(rows: list[Report], halt: Halt) -> list[str]:
    """Not the agents that a task of the conversation has delegated to."""
    context = short_id(halt.actor.removeprefix(CONTEXT))
    own = [row for row in rows if row["context_id"] == context]
    tasks = {row["task_id"] for row in rows} - {None}
    first = (row["actor"] for row in own if row["parent_task_id"] not in tasks)
    return sorted({caller_key(actor): actor for actor in first}.values())


def _by_caller(callers: Counter[tuple[str, ...]]) -> list[Report]:
    totals: Counter[tuple[str, str]] = Counter()
    for (actor, trust, _), number in callers.items():
        totals[actor, trust] += number
    return [{"actor": a, "trust": trust, "running": n} for (a, trust), n in totals.most_common()]


def _ask(reader: Reader, gates: list[Report], halt: Halt) -> dict[str, Report]:
    """The answers, by the gate's id. Each is signed, and names this one question."""
    ledger, question, answers = reader.ledger, QUESTION + os.urandom(12).hex(), {}
    awaited = {f"{ANSWER}{question}{gate['id']}": gate["id"] for gate in gates}
    if not gates:
        return {}
    ledger.report_gate(question, question_about(halt))
    try:
        ledger.announce()
        deadline = time.monotonic() + _PATIENCE + len(gates) / 200
        while awaited and time.monotonic() < deadline:
            time.sleep(0.02)
            for row, data, _ in ledger.gate_reports(60, ANSWER + question):
                ledger.remove_gate(row)
                gate = awaited.pop(row, None)
                with suppress(ValueError, TypeError, LookupError, RecursionError):
                    answer = open_signed(data, reader.keyring)
                    if gate and answer["row"] == row and (answer["verified"] or not ledger.remote):
                        answers[gate] = answer
    finally:
        ledger.remove_gate(question)
    return answers


def _ran_under(
    reader: Reader, halt: Halt, first: float, last: float, notes: list[str]
) -> list[Report]:
    """The logged tasks that `halt` would have covered, and that ran at some time in the span."""
    halts, unlogged = HaltSet([halt]), 0
    rows: dict[tuple[Any, ...], Report] = {}
    for batch in batches_since(reader, first, notes):
        unlogged += sum(batch.unlogged.values())
        for group in (group for group in batch.groups if _may_cover(halts, group)):
            common = {**_ROW, **describe_actors(group.actors), "host": batch.host}
            for task, context, parents, began, ended, outcome in group.entries():
                if halt.names_an_id:
                    actors = group.actors._replace(claimed=(*group.actors.claimed, *parents))
                    if not halts.match(actors, group.work, 0, (task, context)):
                        continue
                rows.pop((batch.gate, None, began) if group.is_update else (), None)  # named since
                if began / 1000 <= last and (ended or inf) / 1000 >= first:
                    rows[batch.gate, task, began] = common | {
                        "task_id": task,
                        "context_id": context,
                        "parent_task_id": parent_among(parents) if parents else None,
                        "started_at": time_or_none(began / 1000),
                        "ended_at": time_or_none((ended or 0) / 1000),
                        "state": outcome or _UNKNOWN_END,
                    }
    if unlogged:
        notes.append(
            f"gates only counted {count(unlogged, 'more task')}, of any actor: see `verify`"
        )
    return [*rows.values()]


def _may_cover(halts: HaltSet, group: Group) -> bool:
    if not halts.by_id:
        return bool(halts.match(group.actors, group.work, 0))
    name = short_id(halts.all[0].actor.partition("://")[2])
    return name.encode(errors="replace") in group.tasks or not name.replace("-", "").isalnum()
