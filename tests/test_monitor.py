"""One monitor serves a process's gates: what it must notice, and what it must not cost."""

import fcntl
import json
import os
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
from a2a.client import ClientConfig, ClientFactory
from support import databases
from support.agent import guarded_app
from support.clients import as_user, outcome, post
from support.commands import eventually, output_of, python
from support.ledgers import audit, refusals, refuse
from support.treeship import Ship

from treeship_a2a import Gate, Unavailable, guard_client

CRAWLER = "agent://crawler"


@pytest.mark.parametrize("ending", ["a lift", "its expiry", "Treeship's lift"])
def test_a_halt_that_ended_before_the_gate_saw_it(any_workspace, spawn, effects, home, ending):
    workspace, ship = any_workspace, Ship(home)
    server = spawn(TREESHIP_A2A_STALENESS=60)
    for name in ("crawler", "writer"):
        post(server.url, f"steps {name}", as_user(name), returnImmediately=True)
        eventually((effects / f"{name}.2").exists)
    with databases.suspended(server.process, sparing=workspace):
        if ending == "Treeship's lift":
            ship.lift(CRAWLER, ship.halt(CRAWLER))
        else:
            workspace.halt(CRAWLER, duration=0.05 if ending == "its expiry" else None, timeout=0)
            workspace.lift(CRAWLER, timeout=0) if ending == "a lift" else time.sleep(0.1)
    if ending == "Treeship's lift":  # its times have whole seconds, so a gate errs on stopping
        eventually(lambda: refusals(workspace), timeout=5)
    post(server.url, "steps later", as_user("crawler"), returnImmediately=True)

    (receipt,) = eventually(lambda: refusals(workspace), timeout=5)
    for name in ("crawler", "writer", "later"):
        (effects / f"{name}.go").touch()
    eventually(lambda: (effects / "writer.5").exists() and (effects / "later.5").exists())
    assert not (effects / "crawler.3").exists()
    assert (receipt.meta["stage"], receipt.payload["actor"]) == ("running", CRAWLER)
    assert audit(workspace)["ok"]


def test_a_lift_at_once_lets_no_running_task_slip(workspace, serve, effects):
    url = serve(guarded_app(effects))
    for number in range(20):
        post(url, f"steps {number}", as_user("crawler"), returnImmediately=True)
        eventually((effects / f"{number}.2").exists)
        workspace.halt(CRAWLER)
        workspace.lift(CRAWLER)
        assert outcome(url, effects, as_user("crawler")) == "served"
        eventually(lambda number=number: len(refusals(workspace)) == number + 1, timeout=5)


@pytest.mark.parametrize("separator", [" ", ","])
@pytest.mark.parametrize("header", ["Treeship-Via", "Treeship-Actor"])
def test_the_number_of_claims_is_limited(workspace, serve, effects, header, separator):
    def claims(number):
        joiner = "," if header == "Treeship-Actor" else separator
        return {header: joiner.join(f"n{each}" for each in range(number))}

    url = serve(guarded_app(effects))
    assert outcome(url, effects, claims(256)) == "served"
    response = post(url, "touch many", claims(257))
    assert (response.status_code, "256" in response.text) == (431, True)
    assert not (effects / "many").exists()
    workspace.halt("human://n255")
    assert outcome(url, effects, claims(256)) == "halted"


def test_a_process_has_one_gates_threads_and_one_entry(workspace, serve, effects, cli):
    serve(guarded_app(effects, agent="billing"))
    threads = set(threading.enumerate())
    factories = [guard_client(ClientFactory(ClientConfig()), actor=f"a{n}") for n in range(40)]
    gates = [Gate(agent=f"job-{n}", work="batch") for n in range(5)]
    serve(guarded_app(effects, agent="pager"))
    assert len(set(threading.enumerate()) - threads) <= 2  # the second server's own
    (entry,) = cli.json("halt", "agent://pager", "--wait")["enforcement"]["gates"]
    assert entry["pid"] == os.getpid()
    assert all(name in cli("status").stdout for name in ("agent://billing", "agent://pager"))
    assert (len(factories), [gate.check() for gate in gates]) == (40, [None] * 5)


FIRST_REQUEST = """
    import asyncio, json, os, sys, time
    import httpx
    from support.agent import guarded_app
    from support.clients import rpc_body

    async def attempt():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            client.headers["A2A-Version"] = "1.0"
            call = asyncio.create_task(client.post("http://a/", json=rpc_body("touch a")))
            turns = 0
            while not call.done():
                turns += 1
                await asyncio.sleep(0.01)
            return call.result().status_code, turns

    app = guarded_app(sys.argv[1])
    if sys.argv[2] == "fork":
        app.middleware_stack = app.build_middleware_stack()
    print(flush=True)
    input()
    if sys.argv[2] == "fork" and os.fork():
        os._exit(os.wait()[1])
    print(json.dumps(asyncio.run(attempt())), flush=True)
    os._exit(0)
"""


@pytest.mark.parametrize("start", ["fork", "no lifespan"])
def test_a_first_request_leaves_the_loop_free_while_the_database_is_silent(
    postgres, database_url, cli, effects, start
):
    cli("init", "--ledger", database_url)
    process = python(FIRST_REQUEST, effects, start)
    process.stdout.readline()
    with databases.frozen(postgres):
        print(file=process.stdin, flush=True)
        status, turns = json.loads(output_of(process))
    assert (status, turns > 10) == (503, True)
    assert not (effects / "a").exists()


@pytest.mark.parametrize("start", ["fork", "no lifespan"])
def test_a_first_request_is_served_by_a_healthy_database(database_url, cli, effects, start):
    cli("init", "--ledger", database_url)
    process = python(FIRST_REQUEST, effects, start)
    print(file=process.stdin, flush=True)
    assert json.loads(output_of(process))[0] == 200


def test_a_lock_that_another_process_keeps_leaks_nothing(workspace):
    def held():
        return threading.active_count() + psutil.Process().num_fds()

    workspace.halt(CRAWLER)
    gate, ledger = Gate(), workspace.location.ledger_file
    with open(f"{ledger}.lock", "w") as lock, closing(sqlite3.connect(ledger)) as holder:
        fcntl.flock(lock, fcntl.LOCK_EX)
        refuse(CRAWLER, 1, gate)
        holder.execute("SELECT 1 FROM records").fetchall()  # opens its own files
        before = held()
        for _ in range(2):
            holder.execute("BEGIN IMMEDIATE")
            refuse(CRAWLER, 1, gate)
            holder.rollback()
            eventually(lambda: refuse(CRAWLER, 1, gate)[0].receipt, timeout=12)
        eventually(lambda: held() <= before, timeout=3)


@pytest.mark.parametrize("when", ["at the start", "later"])
def test_a_treeship_read_that_hangs_is_an_outage(workspace, home, monkeypatch, when):
    ship, answers, real_stat = Ship(home), threading.Event(), os.stat

    def stat(path, *arguments, **keywords):
        if str(path).startswith(f"{ship.directory}/"):
            answers.wait(30)
        return real_stat(path, *arguments, **keywords)

    def is_unavailable():
        try:
            return gate.check("agent://other")
        except Unavailable as error:
            return "reeship" in str(error)

    monkeypatch.setenv("TREESHIP_A2A_STALENESS", "1")
    gate = Gate() if when == "later" else None
    monkeypatch.setattr(os, "stat", stat)
    try:
        gate = gate or Gate()
        eventually(is_unavailable, timeout=10)
        workspace.halt(CRAWLER)
        assert gate.check(CRAWLER)
    finally:
        answers.set()
    eventually(lambda: not is_unavailable())


def test_a_process_that_was_suspended_has_no_outage(workspace, spawn, effects):
    server = spawn(TREESHIP_A2A_STALENESS=1)
    with ThreadPoolExecutor(1) as pool:
        with databases.suspended(server.process):
            waiting = pool.submit(outcome, server.url, effects)
            time.sleep(1.5)
        assert waiting.result() == "served"
