"""The activity log beside provedex, `tasks` on a fleet and on a long history, and pruning."""

import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from uuid import uuid4

import provedex
from support.commands import python

from benchmarks.measure import command_time, compare, each_ledger, in_turns, report, seconds, span
from benchmarks.refusals import peer_records, peer_session
from treeship_a2a.core.actors import Actors
from treeship_a2a.gate.activity import ActivityLog

CALLERS = [
    Actors((f"agent://user-{n}", f"human://user-{n}"), (), ("agent://a",)) for n in range(50)
]
GATE = """
    import asyncio, sys, types, uuid
    from treeship_a2a import guard_executor

    class Waiter:
        async def execute(self, context, queue):
            await asyncio.sleep(600)

    async def main():
        waiter, tasks = guard_executor(Waiter()), []
        for _ in range(625):
            ids = {"task_id": str(uuid.uuid4()), "context_id": str(uuid.uuid4())}
            context = types.SimpleNamespace(**ids, call_context=None, current_task=None)
            tasks.append(asyncio.create_task(waiter.execute(context, None)))
        await asyncio.sleep(3)
        print(flush=True)
        await asyncio.to_thread(sys.stdin.read)

    asyncio.run(main())
"""


def write_tasks(workspace, total, at_once=2000):
    """Seconds spent on them, from the request's own step to the commit."""
    log, spent = ActivityLog("gate_" + uuid4().hex, "host", lambda: workspace.writer), 0
    applied = workspace.snapshot().last_order
    for _ in range(total // at_once):
        lines = [
            [str(uuid4()), str(uuid4()), time.time(), time.time(), "completed"]
            for _ in range(at_once)
        ]
        began = time.perf_counter()
        for number, line in enumerate(lines):
            log.add((CALLERS[number % len(CALLERS)], "task", applied), line)
        log.write_due(is_last=True)
        spent += time.perf_counter() - began
    return spent


def size_of(workspace):
    ledger = workspace.reader.ledger
    if ledger.remote:
        return ledger.browse("SELECT pg_total_relation_size('treeship_records')", ())[0][0]
    return ledger.browse(
        "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size", ()
    )[0][0]


def list_a_fleet(ledger, workspace):
    with ExitStack() as stack:
        gates = [
            stack.enter_context(python(GATE, TREESHIP_A2A_HOME=workspace.path)) for _ in range(16)
        ]
        for gate in gates:
            stack.callback(gate.kill)
        for gate in gates:
            gate.stdout.readline()
        assert len(workspace.tasks()["tasks"]) == 10_000
        for words in (["tasks"], ["tasks", "--format", "json"], ["halt", "*", "--dry-run"]):
            (took,) = in_turns(5, partial(command_time, *words, "--workspace", workspace.path))
            report(f"{ledger}, {' '.join(words)}, 10,000 on 16 gates", span(took), took <= 1)


def run(workspace):
    session = peer_session("peer.ndjson")
    for ledger, each in each_ledger(workspace):
        command = partial(command_time, "--workspace", each.path)
        each.halt("agent://other")
        ours, theirs = in_turns(
            5,
            lambda each=each: write_tasks(each, 200_000) / 200_000,
            lambda: seconds(lambda: peer_records(session, 10_000)) / 10_000,
        )
        compare(f"{ledger}, a task written", ours, theirs, faster=10)
        report(f"{ledger}, the ledger with 1,000,000 tasks", f"{size_of(each) / 1e6:.0f} MB")
        file = Path.home() / "peer.ndjson"
        peer = seconds(partial(provedex.verify_file, str(file))) / len(
            file.read_bytes().splitlines()
        )
        compare(f"{ledger}, a task verified", command("verify") / 1e6, peer, faster=10)
        (took,) = in_turns(3, partial(command, "tasks", "--since", "1d", "--actor", "user-7"))
        report(f"{ledger}, one actor's 20,000 tasks among them", span(took), took <= 2)
        report(f"{ledger}, `halt list` beside them", span(command("halt", "list")))
        command("session", "start")
        pruning = command("session", "prune", "--older-than", "0s", "--archive", ledger)
        report(f"{ledger}, pruning them", span(pruning))
        write_tasks(each, 1_000_000)
        report(f"{ledger}, the ledger with the next 1,000,000", f"{size_of(each) / 1e6:.0f} MB")
        list_a_fleet(ledger, each)
