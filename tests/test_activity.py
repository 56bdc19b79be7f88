"""The activity log: what it holds, what `verify` makes of it, and that it harms no request."""

import sqlite3
import time
from contextlib import closing

import pytest
from support.agent import guarded_app
from support.clients import as_user, outcome, post
from support.commands import eventually, run
from support.ledgers import audit, forge, new_key, own_key, records, sql
from support.traces import halt, start

from treeship_a2a import Workspace
from treeship_a2a.core.activity import Batch, Group, encode_entries
from treeship_a2a.core.actors import Actors
from treeship_a2a.gate import activity, budget
from treeship_a2a.ledger.base import IS_ORDER


@pytest.fixture
def brisk(monkeypatch):
    monkeypatch.setattr(activity, "INTERVAL", 0.1)
    monkeypatch.setattr(activity, "_COUNTS_INTERVAL", 0.1)


def ran(cli, *words):
    return [row for row in cli.json("tasks", "--since", "1h", *words)["tasks"] if row["ended_at"]]


def log_task(
    workspace, applied, *, number=0, key=None, began=None, caller="agent://ann", last=True
):
    """As a gate would that had admitted a task after applying the order `applied`."""
    entry = ("t1", "c1", [], int((began or time.time()) * 1000), None, None)
    group = Group(Actors((caller,)), "task", applied, False, 1, encode_entries([entry]))
    payload = Batch("gate_a", "pod", number, last, [group], {}, {}, 0).payload()
    return forge(workspace, key or own_key(workspace), "activity.v1", payload)


def test_what_ran_is_listed_and_holds_no_content(any_workspace, spawn, effects, cli):
    server = spawn(TREESHIP_A2A_HOST="pod")
    post(server.url, "touch hunter2", as_user("ann"))
    post(server.url, "no_such_behaviour x", as_user("ann"))
    middle = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 1))
    time.sleep(1)
    long = start(server.url, "steps", "bob")
    eventually(lambda: len(ran(cli)) == 2 and audit(any_workspace)["activity"]["tasks"] == 3)
    assert [row["state"] for row in cli.json("tasks", "--since", "1h")["tasks"]][-1] == "running"
    given = halt(any_workspace, "bob")
    server.process.terminate()
    server.process.wait(20)

    rows = ran(cli)
    assert [(row["actor"][8:], row["state"]) for row in rows] == [
        *[("ann", "completed"), ("ann", "failed"), ("bob", "stopped")]
    ]
    assert all(
        row["context_id"] and row["host"] == "pod" and row["started_at"] <= row["ended_at"]
        for row in rows
    )
    assert [row["task_id"] for row in ran(cli, "--actor", "bob")] == [long]
    assert ran(cli, "--until", middle) == rows[:2]
    assert any_workspace.tasks(since=middle)["tasks"] == rows[2:]
    assert not any(b"hunter2" in record.body for record in records(any_workspace))
    report = audit(any_workspace)
    assert "no gate started any of 3 logged tasks" in report["proven"][-1]
    ((log,), (delay,)) = report["activity"]["gates"], report["activity"]["delays"]
    assert (log["signed_off"], log["missing"], given["confirmed"]) == (True, 0, True)
    assert (delay["host"], -0.01 < delay["seconds"] < 20) == ("pod", True)
    assert "activity" not in cli("log").stdout
    assert "batch 0 of pod" in cli("log", "--kind", "activity").stdout


def test_verify_fails_if_a_gate_started_what_it_knew_to_be_halted(workspace, cli, tmp_path):
    given = workspace.halt("agent://ann")
    log_task(workspace, given.id, caller="agent://bob")
    log_task(workspace, workspace.lift("agent://ann").lifts[0].id, number=1)
    assert audit(workspace)["ok"]
    given = workspace.halt("agent://ann")
    cli("session", "start")
    record = log_task(workspace, records(workspace)[-1].id, number=2)
    cli("session", "close", "--out", tmp_path / "package")
    for report in (audit(workspace), cli.json("verify", tmp_path / "package", code=1)):
        assert report["fault"]["record"] == record.id
        assert (
            f"task t1 of agent://ann after it had applied {given.id}" in report["fault"]["problem"]
        )


def test_verify_names_what_started_in_the_gap_and_what_a_log_lacks(workspace, cli):
    before = records(workspace)[-1].id
    workspace.halt("*")
    log_task(workspace, before, began=time.time() - 60)
    log_task(workspace, before, number=3, last=False)
    output = cli("verify").stdout
    assert "in which it started 1 covered task: t1" in output
    assert "its log lacks 2 of its batches; its log ends at" in output
    assert "lacks 2 of its batches" in cli("tasks", "--since", "1h").stdout
    cli("session", "start")
    cli("session", "prune", "--older-than", "0s", "--archive", "archive")
    assert "lacks 2 of its batches" in cli("verify", "--archive", "archive").stdout


def test_a_strangers_batch_is_left_out(workspace, cli):
    log_task(workspace, None, key=new_key())
    listing = cli.json("tasks", "--since", "1h")
    assert (listing["tasks"], "did not verify" in listing["notes"][0]) == ([], True)
    assert not audit(workspace)["ok"]


def test_past_its_budget_it_counts(workspace, serve, effects, cli, brisk, monkeypatch):
    monkeypatch.setattr(budget, "ANONYMOUS_ACTIVITY", 2000)
    url = serve(guarded_app(effects))
    for batches in (1, 2):
        assert outcome(url, effects) == "served"
        eventually(lambda wanted=batches: len(records(workspace, "activity.v1")) == wanted)
    assert outcome(url, effects, as_user("ann")) == "served"
    eventually(lambda: len(ran(cli)) == 2)
    assert "only counted 1 more task" in cli("tasks", "--since", "1h").stdout
    assert "only counted 1 task, for lack of budget" in cli("verify").stdout


def test_a_log_that_cannot_be_written_refuses_nobody(workspace, serve, effects, cli, brisk):
    url = serve(guarded_app(effects))
    with closing(sqlite3.connect(workspace.location.ledger_file)) as holder:
        holder.execute("BEGIN IMMEDIATE")
        assert outcome(url, effects) == "served"
        eventually(lambda: "no activity log: " in cli("status").stdout)
        assert outcome(url, effects) == "served"
        assert "cannot write its log" in cli("tasks", "--since", "1h").stdout
    eventually(lambda: len(ran(cli)) == 2)
    assert "of its log failed" in cli("verify").stdout


def test_orders_are_found_without_reading_activity(released, serve, effects, cli, brisk, home):
    assert run("init", env=released).returncode == 0
    outcome(serve(guarded_app(effects)), effects)
    eventually(lambda: ran(cli))
    plan = sql(
        Workspace(), f"EXPLAIN QUERY PLAN SELECT record FROM records WHERE {IS_ORDER} AND seq > 1"
    )
    assert "orders_alone" in str(plan)
    assert run("verify", env=released).returncode == 0


def test_a_task_that_could_not_be_checked_is_not_counted_as_proven(workspace):
    log_task(workspace, "art_lost", last=False)
    assert "logged task" not in " ".join(audit(workspace)["proven"])
    log_task(workspace, records(workspace, "session.v1")[0].id, number=1)
    report = audit(workspace)
    assert "any of 1 logged task " in report["proven"][-1]
    assert "that 1 task passed no halt" in " ".join(report["unproven"])
