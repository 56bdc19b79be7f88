"""Halts given with Treeship itself."""

import json
import sys
import time

import pytest
from support.commands import eventually, run
from support.ledgers import audit, refusals, refuse
from support.treeship import Ship

from treeship_a2a import Gate, Unavailable
from treeship_a2a.sources.treeship import Store
from treeship_a2a.sources.treeship_formats import read_record

CRAWLER = "agent://crawler"
opened = []
sys.addaudithook(
    lambda event, args: event == "open" and "art_" in str(args[0]) and opened.append(1)
)


@pytest.fixture
def ship(home):
    return Ship(home)


def contents(directory):
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def test_a_running_gate_obeys_its_halts_and_lifts(workspace, home, cli):
    gate = Gate()
    ship = Ship(home)
    halt_id = ship.halt(CRAWLER)
    before = contents(ship.directory)
    assert eventually(lambda: gate.check(CRAWLER)).id == halt_id
    assert gate.check("agent://other") is None
    assert refuse(CRAWLER, 1, gate)[0].halt == halt_id
    assert refusals(workspace)[0].meta["source"] == "treeship"
    assert "treeship, attested by the gate alone" in " ".join(audit(workspace)["unproven"])
    (row,) = cli.json("halt", "list")["halts"]
    assert (row["source"], row["signed"], row["reason"]) == ("treeship", True, "why")
    assert f"treeship halt --lift {CRAWLER}" in cli("halt", "--lift", CRAWLER, code=1).stderr
    assert contents(ship.directory) == before

    ship.lift(CRAWLER, halt_id)
    eventually(lambda: gate.check(CRAWLER) is None)
    assert Gate().check(CRAWLER) is None


def test_a_halt_outlives_its_marker_and_a_rotation(ship):
    ship.halt(CRAWLER)
    ship.halt("agent://same-marker-name")
    (ship.markers / "marker.json").unlink()
    ship.rotate()
    ship.rotate()
    gate = Gate()
    assert gate.check(CRAWLER)
    assert gate.check("agent://same-marker-name")


def test_the_index_brings_a_lift_before_the_store_is_listed(ship, monkeypatch):
    halt_id, gate = ship.halt(CRAWLER), Gate()
    assert gate.check(CRAWLER).id == halt_id
    monkeypatch.setattr(Store, "_list", lambda _self: None)
    ship.lift(CRAWLER, halt_id)
    eventually(lambda: gate.check(CRAWLER) is None)


@pytest.mark.parametrize("index", [None, b"\xff" * 30, b'"art_%b"' % (b"0" * 32)])
def test_an_order_does_not_depend_on_the_index(ship, index):
    halt_id, gate = ship.halt(CRAWLER), Gate()
    unlisted, ship.index = ship.index, ship.store / "nowhere"
    unlisted.unlink() if index is None else unlisted.write_bytes(index)
    assert gate.check(CRAWLER).id == halt_id
    ship.lift(CRAWLER, halt_id)
    eventually(lambda: gate.check(CRAWLER) is None)
    later = ship.halt("agent://other")
    assert eventually(lambda: gate.check("agent://other")).id == later


def test_an_unreadable_record_is_an_outage_that_hides_no_halt(ship, monkeypatch):
    def read_unless_first(file):
        if forbidden in file:
            raise PermissionError(file)  # a mode would not stop root
        return read_record(file)

    forbidden = ship.record("note.v1", {})
    halt_id = ship.halt(CRAWLER)
    monkeypatch.setattr("treeship_a2a.sources.treeship_formats.read_record", read_unless_first)
    gate = Gate()
    assert gate.check(CRAWLER).id == halt_id
    with pytest.raises(Unavailable):
        gate.check("agent://other")


def test_only_the_ships_own_signature_counts(ship):
    halt_id, agent_key = ship.halt(CRAWLER), ship.add_agent_key()
    ship.lift(CRAWLER, halt_id, agent_key)
    ship.halt("*", agent_key)
    ship.halt("*", ship.add_key())
    (ship.markers / "lie.json").write_text(json.dumps({"actor": "*", "halt": halt_id}))
    (ship.markers / "path.json").write_text(json.dumps({"halt": "../config"}))
    gate = Gate()
    assert (gate.check(CRAWLER).id, gate.check("agent://other")) == (halt_id, None)


def test_a_record_met_half_written_is_read_again(ship):
    file = ship.store / f"{ship.halt(CRAWLER)}.json"
    whole = file.read_bytes()
    file.write_bytes(whole[:50])
    gate = Gate()
    assert gate.check(CRAWLER) is None
    time.sleep(0.2)
    file.write_bytes(whole)
    assert eventually(lambda: gate.check(CRAWLER))


@pytest.mark.parametrize("how", ["directory", "stub", "variable"])
def test_it_is_found_as_treeship_finds_it_and_home_always(ship, home, tmp_path, monkeypatch, how):
    project = home / "project"
    other = Ship(project if how == "directory" else tmp_path / "elsewhere")
    if how == "stub":
        (project / ".treeship").mkdir()
        stub = {"extends": "../../../elsewhere/.treeship/config.json"}
        (project / ".treeship" / "config.json").write_text(json.dumps(stub))
    if how == "variable":
        monkeypatch.setenv("TREESHIP_CONFIG", str(other.config))
    (project / "deep").mkdir()
    monkeypatch.chdir(project / "deep")
    ship.halt("agent://a")
    other.halt("agent://b")
    gate = Gate()
    assert gate.check("agent://a")
    assert gate.check("agent://b")


@pytest.mark.parametrize("text", ['{"secret": "hunter2",', '{"extends": "config.json"}', "[]"])
def test_an_unreadable_config_is_an_outage_that_leaks_nothing(ship, caplog, text):
    ship.config.write_text(text)
    with pytest.raises(Unavailable, match=r"config\.json") as caught:
        Gate().check(CRAWLER)
    assert "hunter2" not in str(caught.value) + caplog.text


def test_a_store_is_read_once_even_across_processes(workspace, ship):
    for _ in range(500):
        ship.record("note.v1", {})
    gate = Gate()
    opened.clear()
    halt_id = ship.halt(CRAWLER)
    eventually(lambda: gate.check(CRAWLER))
    ship.lift(CRAWLER, halt_id)
    eventually(lambda: gate.check(CRAWLER) is None)
    ship.halt("agent://other")
    assert Gate().check("agent://other")
    assert 0 < len(opened) < 100


def test_a_config_that_extends_nothing_is_no_workspace(workspace, home, caplog):
    leftover = home / "project" / ".treeship"
    (leftover / "halts").mkdir(parents=True)
    (leftover / "config.json").write_text('{"extends": "/nowhere/config.json"}')
    gate = Gate()
    gate.catch_up()
    assert gate.check(CRAWLER) is None
    assert caplog.text.count("/nowhere/config.json") == 1
    (leftover / "halts" / "a.json").write_text("{}")
    gate.catch_up()
    with pytest.raises(Unavailable, match="/nowhere/config"):
        gate.check(CRAWLER)


def test_our_lift_sets_one_of_its_halts_aside(workspace, ship, cli):
    halt_id, gate = ship.halt(CRAWLER), Gate()
    ship.halt("agent://other")
    before = contents(ship.directory)
    assert "every project" in cli("halt", "list").stdout
    assert f"treeship-a2a lift {halt_id}" in cli("lift", CRAWLER, code=1).stderr
    assert refuse(CRAWLER, 1, gate)[0].halt == halt_id
    cli("lift", halt_id, "--wait")
    assert gate.check(CRAWLER) is None
    assert eventually(lambda: gate.check("agent://other"))
    assert run("hook", "--actor", CRAWLER).returncode == 0
    assert (audit(workspace)["ok"], contents(ship.directory)) == (True, before)
