"""A halt can be given whoever holds the write lock, and refusals starve nobody."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import databases
from support.clients import as_user, outcome, post, refusal_in
from support.commands import eventually, run
from support.databases import holding
from support.ledgers import audit, refuse
from support.traces import assert_grows, assert_still, start

from treeship_a2a import Gate, Workspace

CRAWLER = "agent://crawler"


@pytest.mark.parametrize("lock", ["sqlite", "advisory", "table"])
def test_a_halt_goes_round_the_lock(request, spawn, effects, cli, tmp_path, lock):
    env = {} if lock == "sqlite" else request.getfixturevalue("replica")
    workspace, factory = Workspace(), "support.kinds_of_work:make_app"
    server = spawn(factory=factory, **env)
    start(server.url, "to_thread", "crawler")
    assert_grows(effects / "crawler")
    with holding(workspace, lock) as holder:
        given = cli.json("halt", CRAWLER, "--wait")
        assert holder in given["warnings"][0]
        assert given["enforcement"]["tasks"]["stopped"] == 1
        assert_still(effects / "crawler")
        server.process.terminate()
        url = spawn(**env).url
        eventually(lambda: outcome(url, effects, as_user("crawler")) == "halted")
        assert outcome(url, effects, as_user("writer")) == "served"
    eventually(lambda: "join" in [event["event"] for event in audit(workspace)["timeline"]])
    assert eventually(lambda: refusal_in(post(url, "touch a", as_user("crawler"))))
    cli("lift", CRAWLER, "--wait")
    assert outcome(url, effects, as_user("crawler")) == "served"
    assert outcome(spawn(**env).url, effects, as_user("crawler")) == "served"
    cli("session", "close", "--out", tmp_path / "package")
    for report in (audit(workspace), cli.json("verify", tmp_path / "package")):
        (halt,) = [event for event in report["timeline"] if event["event"] == "halt"]
        assert (report["ok"], halt["halt"], holder in halt["unchained"]) == (
            True,
            given["halt"],
            True,
        )


@pytest.mark.parametrize("lock", ["even reads", "both tables"])
def test_a_lock_that_hides_the_gates_leaves_a_halt_enforced_but_unconfirmed(
    shared, replica, spawn, effects, cli, lock
):
    cli("keys", "rotate")  # only the ledger can say that the new one is enrolled
    start(spawn(factory="support.kinds_of_work:make_app", **replica).url, "to_thread", "crawler")
    assert_grows(effects / "crawler")
    with holding(shared, lock) as holder:
        output = cli("halt", CRAWLER, "--wait", "--timeout", 2, code=1).stdout
        assert (output.startswith("NOT KNOWN"), holder in output) == (True, True)
        assert_still(effects / "crawler")


def test_a_replica_cut_off_in_its_insert_blocks_nobody(
    postgres, shared, replica, spawn, effects, cli, stack
):
    healthy = spawn(**replica).url
    link = stack.enter_context(databases.Link(postgres.port))
    far = replica["TREESHIP_A2A_LEDGER"].replace(str(postgres.port), str(link.port))
    cut_off = spawn(**{**replica, "TREESHIP_A2A_LEDGER": far}).url
    cli("halt", "agent://first", "--wait")
    link.cut_at = b"INSERT INTO treeship_records"
    assert outcome(cut_off, effects, as_user("first")) == "halted"
    assert link.is_cut
    assert cli("halt", CRAWLER).stdout.startswith("NOT KNOWN")
    eventually(lambda: outcome(healthy, effects, as_user("crawler")) == "halted")
    eventually(lambda: "treeship_receipt" in refusal_in(post(healthy, "a", as_user("first"))))
    link.mend()
    assert audit(shared)["ok"]


def test_gates_that_refuse_keep_one_connection_each(shared, database_url, monkeypatch):
    shared.halt(CRAWLER)
    shared.close()
    gates = []
    for number in range(12):
        monkeypatch.setenv("TREESHIP_A2A_HOST", f"pod-{number}")  # so that they share no monitor
        gates.append(Gate())
    with ThreadPoolExecutor(12) as pool:
        assert all(pool.map(lambda gate: refuse(CRAWLER, 3, gate)[0].receipt, gates))
    ours = "SELECT count(*) FROM pg_stat_activity WHERE application_name LIKE '%pod-%'"
    eventually(lambda: databases.execute(database_url, ours) == [(12,)])


def test_stuck_writes_do_not_starve_reads_behind_a_pooler(postgres, shared, stack, monkeypatch):
    if not databases.pgbouncer_binary():
        pytest.skip("PgBouncer is not installed")
    shared.halt(CRAWLER)
    port = stack.enter_context(databases.pooler(postgres, size=4))
    pooled = shared.reader.config.ledger_url.replace(str(postgres.port), str(port))
    monkeypatch.setenv("TREESHIP_A2A_LEDGER", pooled)
    monkeypatch.setenv("TREESHIP_A2A_STALENESS", "3")
    gates = []
    for number in range(10):
        monkeypatch.setenv("TREESHIP_A2A_HOST", f"pod-{number}")
        gates.append(Gate())
    with databases.awaiting_a_standby(postgres), ThreadPoolExecutor(10) as pool:
        for _ in range(8):
            list(pool.map(lambda gate: refuse(CRAWLER, 1, gate), gates))
            assert [gate.check("agent://healthy") for gate in gates] == [None] * 10
        given = run("halt", "agent://second", "--wait")
        assert "synchronous standby" in given.stdout
        assert all(gate.check("agent://second") for gate in gates)


def test_a_halt_whose_commit_is_not_answered_holds(postgres, shared, replica, spawn, effects, cli):
    url = spawn(**replica).url
    with databases.awaiting_a_standby(postgres):
        assert "not answered" in cli("halt", CRAWLER, "--wait").stdout
        assert outcome(url, effects, as_user("crawler")) == "halted"
    cli("lift", CRAWLER, "--wait")
    assert outcome(url, effects, as_user("crawler")) == "served"
    assert audit(shared)["ok"]


def test_a_halt_after_an_unanswered_lift_outlasts_it(postgres, shared, cli):
    shared.halt(CRAWLER)
    with databases.awaiting_a_standby(postgres):
        cli("lift", CRAWLER, code=1)
        cli("halt", CRAWLER)
    assert Gate().check(CRAWLER)


def test_what_is_not_known_is_said_first(postgres, shared, cli):
    shared.halt(CRAWLER)
    with databases.restarted(postgres):
        for command in (["status"], ["halt", "list"]):
            output = cli(*command, code=1).stdout
            assert output.startswith("NOT KNOWN: which halts stand")
            assert "no gate is running" not in output
            assert "may have been lifted" in output


def test_a_poll_and_a_write_of_one_process_do_not_wait_for_each_other(shared):
    reader, is_writing = shared.reader, threading.Event()
    changes = reader.ledger.changes

    def slow_for_the_writer(tip, query=None):
        if query and not is_writing.is_set():
            is_writing.set()
            time.sleep(0.1)
        return changes(tip, query)

    reader.ledger.changes = slow_for_the_writer
    with ThreadPoolExecutor() as pool:
        halting = pool.submit(shared.halt, CRAWLER, timeout=0)
        is_writing.wait(20)
        pool.submit(shared.halts)
        time.sleep(0.03)
        if was_free := reader.lock.acquire(timeout=0.3):
            reader.lock.release()
    assert (was_free, halting.result().actor) == (True, CRAWLER)
