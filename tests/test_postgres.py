"""A fleet on one PostgreSQL: set-up, what the database is trusted with, and its outages."""

import threading
import time

import pytest
from stage import free_port
from support import databases
from support.clients import as_user, outcome, post, refusal_in
from support.commands import eventually, run
from support.ledgers import audit, forge, lift_payload, new_key, records, refusals, refuse, sql

from treeship_a2a import Gate, TreeshipError, Unavailable, Workspace
from treeship_a2a.core.reports import decode_report, encode_report
from treeship_a2a.ledger.reader import REUSE_WINDOW

psycopg = pytest.importorskip("psycopg", reason="the postgres extra is not installed")

CRAWLER = "agent://crawler"


def test_an_append_does_not_scan_a_ledger_that_has_grown(shared):
    shared.halt("*")
    scanned = "SELECT seq_tup_read FROM pg_stat_xact_user_tables WHERE relname = 'treeship_records'"
    for _ in range(12):  # the database settles on a plan after five uses
        with shared.writer.appending("refuse") as pen:
            pen.add_refusals([({}, {}, 0)] * 300)
    with shared.reader.ledger.transaction() as query:
        before = query(scanned, ())
        shared.reader.ledger.insert(query, [pen.rows[-1]._replace(seq=pen.seq + 1)])
        assert query(scanned, ()) == before


def test_a_second_operator_joins_from_their_own_machine(shared, database_url, cli, tmp_path):
    theirs = ("--workspace", tmp_path / "theirs")
    assert "--root" in cli("init", "--ledger", database_url, *theirs, code=1).stderr
    wrong = Workspace(tmp_path / "other").root_key
    cli("init", "--ledger", database_url, "--root", wrong, *theirs, code=1)
    joined = cli.json("init", "--ledger", database_url, "--root", shared.root_key, *theirs)
    assert "not enrolled" in cli("halt", "*", *theirs, code=1).stderr
    cli("keys", "add", joined["public_key"], "--name", "bo", "--role", "operator")
    cli("halt", "*", *theirs)
    cli("resume")
    assert not [row for row in cli.json("halt", "list", *theirs)["halts"] if row["honoured"]]
    assert "(key bo)" in cli("verify").stdout


def test_a_sqlite_workspace_moves_whole_and_its_gates_follow(
    workspace, database_url, spawn, effects, cli
):
    workspace.halt(CRAWLER)
    refuse(CRAWLER, 2500)
    before, url = records(workspace), spawn().url
    assert outcome(url, effects) == "served"
    assert cli.json("init", "--ledger", database_url)["status"] == "moved"
    moved = Workspace()
    assert moved.reader.ledger.remote
    assert records(moved)[: len(before)] == before  # the gate may have logged its task since
    eventually(lambda: cli.json("status")["gates"])
    cli("halt", "agent://later", "--wait")
    assert outcome(url, effects, as_user("later")) == "halted"
    assert audit(moved)["refusals"]["total"] == 2501


def test_a_gate_never_starts_a_shared_ledger(database_url, monkeypatch, home):
    monkeypatch.setenv("TREESHIP_A2A_LEDGER", database_url)
    with pytest.raises(Unavailable, match="no workspace"):
        Gate().check()
    assert not (home / ".treeship-a2a").exists()


def test_whoever_can_write_the_database_cannot_release_a_gate(shared, replica, spawn, effects, cli):
    url = spawn(**replica).url
    halt = shared.halt(CRAWLER)
    cli("halt", "agent://other", "--wait")
    forge(shared, new_key(), "halt.v1", lift_payload(halt))
    assert outcome(url, effects, as_user("crawler")) == "halted"
    sql(shared, "DELETE FROM records WHERE seq >= ?", shared.reader.book.orders[halt.id].seq)
    eventually(lambda: any(record.action == "recover" for record in records(shared)))
    assert outcome(url, effects, as_user("crawler")) == "halted"
    assert outcome(spawn(**replica).url, effects, as_user("crawler")) == "halted"


def test_a_forged_report_confirms_nothing(shared, cli):
    gate, ledger = Gate(), shared.reader.ledger
    cli("halt", "*", "--wait")
    report = decode_report(ledger.gate_reports(60)[0].report, shared.reader.keyring)
    ledger.report_gate("forged", encode_report({**report, "id": "forged", "host": "b"}, new_key()))
    ledger.report_gate("junk", b"\xff" * 200)
    gates = {each["id"]: each["current"] for each in cli.json("status")["gates"]}
    assert gates == {report["id"]: True, "forged": False}
    assert gate.check()


def test_orders_arrive_behind_a_transaction_pooler(
    postgres, shared, replica, spawn, effects, cli, stack
):
    if not databases.pgbouncer_binary():
        pytest.skip("PgBouncer is not installed")
    port = stack.enter_context(databases.pooler(postgres))
    pooled = replica["TREESHIP_A2A_LEDGER"].replace(str(postgres.port), str(port))
    url = spawn(**{**replica, "TREESHIP_A2A_LEDGER": pooled}).url
    for _ in range(3):
        cli("halt", "*", "--wait", env={"TREESHIP_A2A_LEDGER": pooled})
        assert [outcome(url, effects) for _ in range(8)] == ["halted"] * 8
        cli("resume", "--wait")
        assert outcome(url, effects) == "served"
    assert audit(shared)["refusals"]["total"] == 24


@pytest.mark.parametrize("outage", [databases.killed, databases.frozen, databases.restarted])
def test_an_outage_in_a_flood_loses_nothing(postgres, shared, replica, spawn, effects, cli, outage):
    urls = [spawn(**replica, TREESHIP_A2A_STALENESS=1.5).url for _ in range(2)]
    cli("halt", CRAWLER, "--wait")
    answers, done = [], threading.Event()

    def flood(url):
        for _ in range(4000):
            answers.append(refusal_in(post(url, "touch flood", as_user("crawler"))))
            if done.wait(0.005):
                return

    threads = [threading.Thread(target=flood, args=(url,)) for url in urls * 2]
    for thread in threads:
        thread.start()
    try:
        eventually(lambda: len(answers) > 50)
        with outage(postgres):
            eventually(lambda: outcome(urls[0], effects) == "unavailable")
            eventually(lambda: any("treeship_receipt" not in each for each in answers))
            (home := replica["TREESHIP_A2A_HOME"]).mkdir()
            (home / "HALT").touch()
            time.sleep(2 * REUSE_WINDOW)
            assert outcome(urls[1], effects) == "halted"
            (home / "HALT").unlink()
        eventually(lambda: {outcome(url, effects) for url in urls} == {"served"})
        eventually(lambda: all("treeship_receipt" in each for each in answers[-20:]))
    finally:
        done.set()
        for thread in threads:
            thread.join()

    assert {each["treeship_refusal"] for each in answers} == {"halted"}
    assert not (effects / "flood").exists()
    handed_out = {each.get("treeship_receipt_id") for each in answers} - {None}
    assert handed_out <= {receipt.id for receipt in refusals(shared)}
    eventually(lambda: audit(shared)["refusals"]["total"] > len(answers))
    assert audit(shared)["ok"]


def test_a_gate_fails_over_to_the_next_host(postgres, shared, replica, spawn, effects, cli):
    if not databases.pgbouncer_binary():
        pytest.skip("PgBouncer is not installed")
    with databases.pooler(postgres) as first:
        both = replica["TREESHIP_A2A_LEDGER"].replace("@", f"@127.0.0.1:{first},")
        url = spawn(**{**replica, "TREESHIP_A2A_LEDGER": both}).url
        assert outcome(url, effects) == "served"
    cli("halt", "*", "--wait")
    assert refusal_in(post(url, "touch a"))["treeship_receipt"]


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://admin:hunter2@127.0.0.1:{live}/postgres",
        "postgresql://admin:hunter2@127.0.0.1:{dead}/postgres",
        "postgresql://127.0.0.1:{dead}/postgres?password=hunter2",
        "postgresql://admin:x@hunter2@127.0.0.1:{dead}/postgres",
        "postgresql://admin:hunter2/x@127.0.0.1:{dead}/postgres",
        "postgresql://admin:hunter2%zz@127.0.0.1:{dead}/postgres",
        "postgres+asyncpg://admin:hunter2@127.0.0.1:{dead}/postgres",
    ],
)
def test_no_credentials_in_errors(postgres, workspace, url):
    env = {"TREESHIP_A2A_LEDGER": url.format(live=postgres.port, dead=free_port())}
    done = run("status", env=env)
    assert done.returncode == 1
    assert "hunter2" not in done.stdout + done.stderr
    assert "Traceback" not in done.stderr


def test_no_credentials_in_reports(postgres, shared, cli):
    shown = cli("status", "--format", "json").output + cli("init").output + repr(shared.location)
    assert postgres.password not in shown
    assert shared.location.config_file.stat().st_mode & 0o777 == 0o600


def test_a_secret_put_in_a_file_variable_is_not_echoed(workspace, cli):
    pem = (workspace.path / "key.pem").read_text()
    for env in (
        {"TREESHIP_A2A_LEDGER_FILE": "postgresql://a:hunter2@h/d"},
        {"TREESHIP_A2A_KEY_FILE": pem},
    ):
        message = cli("halt", "*", code=1, env=env).stderr
        assert "hunter2" not in message
        assert pem.splitlines()[1] not in message


def test_an_insert_cannot_take_a_later_position(shared):
    with pytest.raises(TreeshipError, match="directly follow"):
        forge(shared, new_key(), "blocked.v1", {}, seq=2**63 - 1)
    assert shared.halt("*")
