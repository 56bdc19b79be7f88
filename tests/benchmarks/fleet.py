"""Sixteen gates on one PostgreSQL, each a process with a workspace directory of its own."""

import time
from contextlib import contextmanager

import psutil
from support import databases
from support.commands import python

from benchmarks.measure import (
    command_time,
    percentile,
    postgres_server,
    report,
    seconds,
    shared_workspace,
    span,
)
from treeship_a2a.admin.fleet import read_gates

GATES = 16
GATE = """
    import asyncio, sys, time
    from treeship_a2a import Gate, Halted
    gate = Gate()

    async def flood(actor):
        signed = 0
        for _ in range(40):
            try:
                await gate.admit(actor)
            except Halted as halted:
                signed += bool(halted.receipt)
        return signed

    async def floods():
        return sum(await asyncio.gather(*(flood(f"agent://flood/{n}") for n in range(64))))

    print(0, flush=True)
    for line in sys.stdin:
        if line == "flood\\n":
            print(asyncio.run(floods()), flush=True)
            continue
        while not gate.check(line):
            time.sleep(0.002)
        print(time.monotonic(), flush=True)
"""


@contextmanager
def gates(workspace, url):
    shared = {"TREESHIP_A2A_LEDGER": url, "TREESHIP_A2A_ROOT": workspace.root_key}
    shared["TREESHIP_A2A_KEY_FILE"] = workspace.location.key_file
    processes = [
        python(GATE, **shared, TREESHIP_A2A_HOST=n, TREESHIP_A2A_HOME=f"{workspace.path}-{n}")
        for n in range(GATES)
    ]
    try:
        answers(processes)
        yield processes
    finally:
        for process in processes:
            process.communicate()


def tell(processes, line):
    for process in processes:
        print(line, file=process.stdin, flush=True)


def answers(processes):
    return [float(process.stdout.readline()) for process in processes]


def enforcement(what, workspace, processes, rounds, limit):
    delays = []
    for number in range(rounds):
        actor = f"agent://{what}/{number}"
        tell(processes, actor)
        time.sleep(0.07)
        began = time.monotonic()
        workspace.halt(actor, timeout=0)
        delays += [at - began for at in answers(processes)]
    median, worst = percentile(delays, 0.5), percentile(delays, 0.99)
    report(
        f"halt to enforcement, {what}", f"median {span(median)}, p99 {span(worst)}", worst <= limit
    )


def idle_cost(postgres, processes):
    server = psutil.Process(postgres.process.pid)
    groups = {"the database": [server, *server.children()]}
    groups["the gate"] = [psutil.Process(process.pid) for process in processes]

    def used():
        return [sum(sum(each.cpu_times()[:2]) for each in group) for group in groups.values()]

    before = used()
    time.sleep(20)
    for name, start, end in zip(groups, before, used(), strict=True):
        report(f"an idle gate's cost to {name}", f"{(end - start) / 20 / GATES:.3%} of a core")


def listing_cost(workspace):
    ledger = workspace.reader.ledger
    sample = ledger.gate_reports(60)[0].report
    for number in range(1000 - GATES):
        ledger.report_gate(f"copy-{number}", sample)
    report(
        "reading and verifying 1,000 gates' reports",
        span(seconds(lambda: read_gates(workspace.reader))),
    )


def run(workspace):
    with postgres_server() as postgres:
        if not postgres:
            return
        shared = shared_workspace(postgres, workspace, "fleet")
        if databases.pgbouncer_binary():
            with (
                databases.pooler(postgres) as port,
                gates(shared, postgres.url("fleet", port)) as up,
            ):
                enforcement("PgBouncer", shared, up, 30, 5)
        with gates(shared, postgres.url("fleet")) as up:
            idle_cost(postgres, up)
            enforcement("direct", shared, up, 100, 0.1)
            order = ("halt", "agent://flood/*", "--expect-hosts", GATES, "--workspace", shared.path)
            report("the command, until all 16 have confirmed", span(command_time(*order)))
            began = time.monotonic()
            tell(up, "flood")
            time.sleep(1)
            report(
                "a halt in the middle of a flood",
                span(seconds(lambda: shared.halt("agent://x", timeout=0))),
            )
            signed = sum(answers(up))
            figure = f"{signed / (time.monotonic() - began):,.0f} a second"
            report(f"signed refusals, fleet-wide ({signed:,.0f} of {GATES * 2560:,})", figure)
            listing_cost(shared)
