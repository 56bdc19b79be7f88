"""What both ledgers promise, and what `halt` learns from the gates on each."""

import signal

import pytest
from support.clients import as_user, outcome, post
from support.commands import eventually, output_of, python
from support.ledgers import records, refuse, row_of

from treeship_a2a import Gate
from treeship_a2a.admin import fleet
from treeship_a2a.errors import WorkspaceError
from treeship_a2a.ledger.base import Search

CRAWLER = "agent://crawler"


def test_changes_are_the_tip_the_later_orders_and_the_head(any_workspace):
    any_workspace.halt(CRAWLER)
    refuse(CRAWLER, 3)
    any_workspace.halt("agent://other")
    refuse(CRAWLER, 2)
    ledger = any_workspace.reader.ledger
    assert [entry.seq for entry in ledger.changes(-1)] == [0, 1, 2, 6, 8]
    assert [entry.seq for entry in ledger.changes(3)] == [3, 6, 8]
    assert [entry.seq for entry in ledger.changes(8)] == [8]
    newest = ledger.page(Search(before_seq=8, kinds=["blocked.v1"], newest_first=True), 2)
    assert [row.seq for row in newest] == [7, 5]
    assert sum(ledger.refusals_by_time(Search()).values()) == 5


def test_a_position_is_taken_once_and_a_failed_write_leaves_nothing(any_workspace):
    ledger, row = any_workspace.reader.ledger, row_of(records(any_workspace)[-1])
    with pytest.raises(WorkspaceError), ledger.transaction() as query:
        ledger.insert(query, [row._replace(seq=2), row])
    assert len(records(any_workspace)) == 2
    assert any_workspace.halt(CRAWLER)


def test_a_record_is_found_by_its_id_however_old(any_workspace, cli, monkeypatch):
    monkeypatch.setattr("treeship_a2a.admin.history._RECENT_RECORDS", 2)
    any_workspace.halt("*")
    refuse(CRAWLER, 5)
    for record in records(any_workspace):
        assert cli.json("show", record.id)["seq"] == record.seq


def test_any_text_can_be_a_callers_name(any_workspace):
    any_workspace.halt("*")
    assert refuse("agent://a\x00'?%s\ud800 records ")[0].receipt


def test_halt_reports_by_host_what_it_stopped(any_workspace, spawn, effects, cli):
    assert "no gate is running" in cli("halt", "agent://early", "--wait", code=1).stdout
    east, west = spawn(TREESHIP_A2A_HOST="east"), spawn(TREESHIP_A2A_HOST="west")
    for name in "ab":
        post(east.url, f"steps {name}", as_user("crawler"), returnImmediately=True)
        eventually((effects / f"{name}.2").exists)
    (caller,) = eventually(lambda: cli.json("status")["callers"])
    post(west.url, "touch a")  # only a caller shows that a gate cannot identify any
    eventually(lambda: len(cli.json("status")["callers"]) == 2)
    assert (caller["actor"], caller["trust"]) == (CRAWLER, "authenticated")

    output = cli("halt", "human://crawler", "--expect-hosts", 2).stdout
    assert "east: 1 enforcing, 2 running tasks stopped" in output
    assert "west: 1 enforcing, 0 running tasks stopped" in output
    assert f"west (pid {west.process.pid}) cannot identify callers" in output
    assert "matches nobody" not in output
    assert "no caller is exempt" in cli("halt", "*", "--exempt-agents", "a", "--dry-run").stdout
    sparing = cli("halt", "agent://acme/*", "--exempt-agents", "acme/pager", "--wait").stdout
    assert f"note: west (pid {west.process.pid}) cannot identify callers: there no" in sparing
    assert outcome(west.url, effects, as_user("crawler")) == "halted"
    typo = cli("halt", "agent://typo", "--expect-hosts", 3, "--timeout", 0.3, code=1).stdout
    assert "agent://typo matches nobody seen" in typo
    assert "of the 3 hosts expected" in typo
    assert "does not stop the work" in cli("halt", "*", "--scope", "loops-only").stdout


def test_a_frozen_gate_lags_then_vanishes_then_is_dropped(any_workspace, spawn, cli, monkeypatch):
    frozen = spawn(TREESHIP_A2A_HOST="frozen").process
    (gate,) = eventually(lambda: cli.json("status")["gates"])
    assert (gate["host"], gate["pid"], gate["verified"]) == ("frozen", frozen.pid, True)
    frozen.send_signal(signal.SIGSTOP)
    try:
        output = cli("halt", "*", "--wait", "--timeout", 0.3, code=1).stdout
        assert f"1 lagging (pid {frozen.pid})" in output
        monkeypatch.setattr(fleet, "LIVE_FOR", 0.2)
        assert "VANISHED" in cli("status").stdout
        assert cli.json("status")["gates"] == []
        monkeypatch.setattr(fleet, "SHOWN_FOR", 0.2)
        assert cli.json("status")["vanished"] == []
    finally:
        frozen.send_signal(signal.SIGCONT)
    eventually(lambda: [gate["current"] for gate in cli.json("status")["gates"]] == [True])


def test_the_callers_that_a_gate_reports_are_bounded(any_workspace, cli):
    gate = Gate()
    for number in range(5000):
        gate.check(f"agent://caller/{number}")
    eventually(lambda: "caller/4999" in cli("status").stdout)
    assert len(cli.json("status")["gates"][0]["callers"]) <= 50


def test_a_gate_that_exits_leaves_the_list(any_workspace, cli):
    assert output_of(python("from treeship_a2a import Gate; print(Gate().check())")) == "None\n"
    assert cli.json("status")["gates"] == []
