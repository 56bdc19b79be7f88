"""What callers can make a gate write, and the places where a workspace must not be."""

import asyncio
import json
import os
import sqlite3
from contextlib import closing

import pytest
from support.agent import guarded_app
from support.clients import claiming, post, refusal_in
from support.commands import eventually
from support.ledgers import refusal, sql

from treeship_a2a import Gate, TreeshipError, Workspace
from treeship_a2a.gate import budget, reporter


@pytest.mark.parametrize("letter", ["", "x", "世", "\U0001f600"])
def test_long_names_spend_the_budget_by_their_bytes(workspace, serve, effects, monkeypatch, letter):
    monkeypatch.setattr(budget, "ANONYMOUS", 200_000)
    url = serve(guarded_app(effects))
    workspace.halt("*")
    size = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
    ((before,),) = sql(workspace, size)
    for number in range(1000):
        name = f"agent://{number}{letter * 2000}".encode()
        if "treeship_receipt" not in refusal_in(post(url, "touch a", claiming(name))):
            break
    assert 0 < number < 1000 - 1
    assert sql(workspace, size)[0][0] - before < 240_000  # one may overdraw it


def test_claims_keep_a_report_small_and_age_out(workspace, serve, effects, cli, monkeypatch):
    url = serve(guarded_app(effects))
    for number in range(8):
        via = " ".join(f"agent://{number}/{each}{'x' * 600}" for each in range(50))
        post(url, "touch a", {"Treeship-Via": via})
    eventually(lambda: any(c["trust"] == "claimed" for c in cli.json("status")["callers"]))
    assert len(workspace.reader.ledger.gate_reports(60)[0].report) < 10_000
    monkeypatch.setattr(reporter, "_CALLERS_KEPT_FOR", 0)
    eventually(lambda: len(cli.json("status")["callers"]) <= 8)  # those with a task


def test_a_process_with_no_home_is_told_what_to_set(monkeypatch):
    def nobody(_uid):
        raise KeyError

    monkeypatch.delenv("HOME")
    monkeypatch.setattr(pytest.importorskip("pwd"), "getpwuid", nobody)
    with pytest.raises(TreeshipError, match="TREESHIP_A2A_HOME"):
        Workspace()
    assert not os.path.exists("~")


@pytest.mark.skipif(not os.path.exists("/proc/sys/kernel/random/boot_id"), reason="Linux only")
def test_a_second_machine_is_kept_off_a_workspace_in_use(workspace, cli):
    elsewhere = json.dumps({"boot": "another", "host": "far"})
    (workspace.path / "machine").write_text(elsewhere)
    gate = Gate()  # nobody uses it, as when it was restored from a backup
    cli("halt", "agent://a", "--wait")
    (workspace.path / "machine").write_text(elsewhere)
    assert "PostgreSQL" in cli("halt", "*", code=1).stderr
    assert gate.check("agent://b") is None


def test_a_reader_that_pins_the_log_does_not_let_it_fill_the_disk(workspace):
    workspace.halt("*")
    gate = Gate()
    with closing(sqlite3.connect(workspace.location.ledger_file)) as reader:
        reader.executescript("BEGIN; SELECT count(*) FROM records")

        async def flood():
            for _ in range(6000):
                await refusal(gate, None)

        asyncio.run(flood())
        assert os.path.getsize(f"{workspace.location.ledger_file}-wal") < 45e6
