"""Many processes on one ledger: first starts, floods, forks and kills."""

import json
import os
import shutil
import threading
import time
from contextlib import suppress

import httpx
import psutil
import pytest
from support.clients import as_user, outcome, post, refusal_in
from support.commands import eventually, output_of, python
from support.ledgers import audit, refusals, refuse

from treeship_a2a import Gate, Workspace
from treeship_a2a.core.actors import Actors
from treeship_a2a.core.receipts import Refusal, Verdict
from treeship_a2a.gate import budget

CRAWLER = "agent://crawler"


def released_together(source, count):
    """Start `count` scripts that each wait at `go()`, and return their outputs."""
    preamble = "\n        go = lambda: (print('ready', flush=True), input())"
    processes = [python(preamble + source) for _ in range(count)]
    assert [process.stdout.readline() for process in processes] == ["ready\n"] * count
    for process in processes:
        print(file=process.stdin, flush=True)
    return [output_of(process).strip() for process in processes]


def test_many_first_starts_make_one_workspace():
    source = """
        import os
        from treeship_a2a import Workspace
        go()
        print([Workspace(f"{os.environ['HOME']}/{n}").root_key for n in range(10)])
    """
    assert len(set(released_together(source, 8))) == 1


def test_racing_halts_of_one_actor_give_one_halt(any_workspace):
    source = """
        from treeship_a2a import TreeshipError, Workspace
        workspace = Workspace()
        go()
        try:
            print(workspace.halt("agent://crawler").id)
        except TreeshipError as error:
            print(error)
    """
    outputs = released_together(source, 4)
    (halt,) = any_workspace.halts()
    told = sorted(each.partition(": given by")[0] for each in outputs)
    assert told == [f"{CRAWLER} is already halted by {halt.id}"] * 3 + [halt.id]


def test_eight_processes_refusing_at_once_give_one_gapless_chain(any_workspace):
    any_workspace.halt(CRAWLER)
    source = """
        from support.ledgers import Gate, refuse
        from treeship_a2a.gate import recorder
        recorder._PATIENCE = 60  # or a stalled machine would hand out no receipts
        gate = Gate()
        go()
        print(*(e.receipt_id for _ in range(20) for e in refuse("agent://crawler", 10, gate)))
    """
    handed_out = " ".join(released_together(source, 8)).split()
    assert sorted(handed_out) == sorted(receipt.id for receipt in refusals(any_workspace))
    assert len(handed_out) == 1600
    assert audit(any_workspace)["ok"]


def test_every_receipt_handed_out_survives_kill_9(workspace, spawn):
    workspace.halt("*")
    server, handed_out = spawn(), []

    def flood():
        with suppress(httpx.TransportError):
            for _ in range(5000):
                handed_out.append(refusal_in(post(server.url, "touch a"))["treeship_receipt_id"])

    threads = [threading.Thread(target=flood) for _ in range(8)]
    for thread in threads:
        thread.start()
    eventually(lambda: len(handed_out) > 200)
    server.process.kill()
    for thread in threads:
        thread.join()
    assert set(handed_out) <= {receipt.id for receipt in refusals(workspace)}
    assert audit(workspace)["ok"]


def test_every_worker_obeys_at_once_and_after_a_restart(workspace, spawn, effects, cli):
    server = spawn(workers=3)
    eventually(lambda: len(cli.json("status")["gates"]) == 3, timeout=90)
    for _ in range(10):
        workspace.halt(CRAWLER)
        assert {outcome(server.url, effects, as_user("crawler")) for _ in range(4)} == {"halted"}
        workspace.lift(CRAWLER)
        assert {outcome(server.url, effects, as_user("crawler")) for _ in range(4)} == {"served"}
    assert cli.json("halt", CRAWLER, "--wait")["enforcement"]["enforcing"] == 3
    workers = psutil.Process(server.process.pid).children()
    server.process.terminate()
    psutil.wait_procs(workers, 20)
    assert cli.json("status")["gates"] == []
    assert outcome(spawn().url, effects, as_user("crawler")) == "halted"


@pytest.mark.parametrize("markers", ["busy", "long untouched", "missing"])
def test_no_check_is_stale_once_an_order_has_returned(workspace, markers):
    gate, done = Gate(), threading.Event()

    def keep_the_view_warm():
        while not done.wait(0.0002):
            gate.check()

    checker = threading.Thread(target=keep_the_view_warm)
    checker.start()
    try:
        for order in [workspace.halt, workspace.lift] * 25:
            if markers == "long untouched":
                os.utime(workspace.location.markers, (0, 0))
            elif markers == "missing":
                shutil.rmtree(workspace.location.markers, ignore_errors=True)
            time.sleep(0.003)
            order(CRAWLER)
            assert bool(gate.check(CRAWLER)) == (order == workspace.halt)
    finally:
        done.set()
        checker.join()


def test_a_worker_forked_after_first_use_is_right_once_its_parent_has_gone(any_workspace):
    any_workspace.halt(CRAWLER)
    process = python("""
        import json, os, time
        from support.ledgers import Gate, refuse
        gate, parent = Gate(), os.getpid()
        refuse("agent://crawler", 1, gate)
        if os.fork() == 0:
            while os.getppid() == parent:
                time.sleep(0.01)
            print(json.dumps(refuse("agent://crawler", 1, gate)[0].receipt_id), flush=True)
            deadline = time.monotonic() + 30
            while gate.check("agent://crawler") and time.monotonic() < deadline:
                time.sleep(0.01)
            print(gate.check("agent://crawler"), flush=True)
    """)
    receipt_id = json.loads(process.stdout.readline())
    any_workspace.lift(CRAWLER)
    assert output_of(process) == "None\n"
    assert receipt_id == refusals(any_workspace)[1].id
    assert audit(any_workspace)["ok"]


def test_a_flood_past_the_budget_is_refused_and_summarised(workspace, monkeypatch):
    monkeypatch.setattr("treeship_a2a.gate.recorder._PATIENCE", 60)  # only the budget is to bite
    workspace.halt("*")
    gate = Gate()
    errors = [error for _ in range(21) for error in refuse(CRAWLER, 500, gate)]
    with_receipt = sum(error.receipt is not None for error in errors)
    assert 0 <= with_receipt - budget.PER_ACTOR // budget.RECEIPT < 50
    assert refuse("agent://other", 1, gate)[0].receipt
    eventually(lambda: audit(Workspace())["refusals"]["total"] == 10_501)
    assert len(refusals(workspace)) < with_receipt + 20


@pytest.mark.parametrize("names", [1, 10**6])
def test_claims_never_spend_an_authenticated_actors_budget(names):
    def verdict(actor, trust):
        return Refusal(Verdict(None, actor, trust, Actors((CRAWLER,)), "task", 0, 0), "check", {})

    allowance = budget.Budget(0)
    claims = (verdict(f"{CRAWLER}{number % names or ''}", "claimed") for number in range(100_100))
    signed = sum(allowance.spend(claim, 0) for claim in claims)
    assert signed * budget.RECEIPT == (budget.PER_ACTOR if names == 1 else budget.ANONYMOUS)
    assert allowance.spend(verdict(CRAWLER, "authenticated"), 0)
    assert allowance.spend(verdict(CRAWLER, "claimed"), 60)
