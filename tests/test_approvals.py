"""A halt that takes several keys to lift."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.clients import as_user, outcome
from support.commands import eventually, run
from support.ledgers import audit, forge, lift_payload

from treeship_a2a import Gate, Workspace
from treeship_a2a.core.ed25519 import SigningKey
from treeship_a2a.core.keys import Keyring
from treeship_a2a.core.state import OrderBook
from treeship_a2a.ledger.writer import Pen

CRAWLER = "agent://crawler"


@pytest.fixture
def enrol(cli, tmp_path):
    """Returns the options by which that operator signs."""

    def enrol(name, role="admin"):
        public = cli.json("keys", "new", "--out", tmp_path / name)["public_key"]
        cli("keys", "add", public, "--name", name, "--role", role)
        return "--key-file", tmp_path / name

    return enrol


def test_it_stands_until_enough_keys_have_signed(
    any_workspace, enrol, spawn, effects, cli, tmp_path
):
    ann, bob, url = enrol("ann"), enrol("bob"), spawn().url
    cli("halt", "*", "--approvals", 2, "--exempt-agents", "human://ops", "--wait")
    first = cli.json("resume", *ann, "--wait")
    assert (first["status"], first["pending"][0]["approved_by"][0]["key_name"]) == (
        "pending",
        "ann",
    )
    assert [outcome(url, effects, as_user(name)) for name in ("a", "ops")] == ["halted", "served"]
    assert run("hook").returncode == 2
    assert re.search(r"1 of 2 to lift: .* \(key ann\)", cli("halt", "list").stdout)
    cli("session", "start")
    assert cli.json("lift", "*", *bob, "--wait")["status"] == "lifted"
    assert (outcome(url, effects), run("hook").returncode) == ("served", 0)
    cli("session", "close", "--out", tmp_path / "package")
    for report in (audit(any_workspace), cli.json("verify", tmp_path / "package")):
        told = [e["event"] for e in report["timeline"] if e.get("actor")]
        assert (report["ok"], told) == (True, ["halt", "approval", "lift"])


def test_one_person_cannot_end_it(workspace, enrol, cli):
    ann, _ = enrol("ann"), enrol("bob")
    halt = workspace.halt(CRAWLER, approvals=2)
    assert "STILL HALTED" in cli("lift", CRAWLER, *ann).stdout
    assert "has given its own" in cli("lift", halt.id, *ann, code=1).stderr
    cli("keys", "rotate", *ann)
    assert "has given its own" in cli("lift", CRAWLER, *ann, code=1).stderr
    late = enrol("late")
    assert "enrolled after the halt" in cli("lift", CRAWLER, *late, code=1).stderr
    assert "only the root" in cli("lift", CRAWLER, "--override-approvals", *ann, code=1).stderr
    for _, file in (ann, late):  # past the command's own checks
        key = Workspace(key_file=file).writer.key_file.load()
        forge(workspace, key, "halt.v1", lift_payload(halt), {"override": True})
    cli("keys", "retire", "bob", *ann)
    assert Gate().check(CRAWLER).id == halt.id
    cli("lift", CRAWLER, "--override-approvals")
    assert Gate().check(CRAWLER) is None
    assert "BY THE ROOT'S OVERRIDE" in cli("verify").stdout


@pytest.mark.parametrize("cause", ["only 1 key can lift", "too old"])
def test_where_they_cannot_be_honoured_the_plain_halt_is_given(
    workspace, enrol, spawn, released, effects, cli, cause
):
    url = spawn(**released).url
    eventually(lambda: cli.json("status")["gates"])
    if cause == "too old":
        enrol("ann")
    assert cause in cli("halt", "*", "--approvals", 2, code=1).stdout.splitlines()[0]
    assert outcome(url, effects) == "halted"
    cli("resume")
    assert outcome(url, effects) == "served"


def test_a_reader_that_cannot_count_them_never_lifts(workspace, enrol, cli, released):
    ann = enrol("ann")
    workspace.halt("*", approvals=2)
    cli("resume", *ann)
    assert run("hook", env=released).returncode == 2


@given(st.data(), st.lists(st.integers(0, 3), max_size=5), st.integers(2, 3))
def test_any_order_of_arrival_gives_the_same(data, lifters, needed):
    keys = [SigningKey(bytes([number]) * 32) for number in range(4)]
    root = Pen(keys[0], "wsp")
    grants = [root.grant(key.public, "", ["lift"]) for key in keys[1:]]
    terms = {"approvals": needed, "approvers": [key.id for key in keys[:3]]}
    halt = root.add("halt.v1", {"action": "halt", "actor": "*"}, terms)
    lifts = [
        Pen(keys[n], "wsp").add("halt.v1", {"action": "lift", "halt": halt.id}, {}) for n in lifters
    ]
    book = OrderBook(Keyring(keys[0].public))
    for order in (*grants, *data.draw(st.permutations([halt, *lifts]))):
        book.accept(order)
    assert bool(book.unlifted()) == (len({*lifters} - {3}) < needed)


def test_an_old_gate_that_starts_after_the_lift_is_named(
    workspace, enrol, cli, spawn, released, effects
):
    ann = enrol("ann")
    assert run("keys", "rotate", env=released).returncode == 0
    cli("halt", "*", "--approvals", 2)
    cli("resume", *ann)
    cli("resume", "--override-approvals")
    assert outcome(spawn(**released).url, effects) == "halted"
    eventually(lambda: "too old to see that" in run("status").stdout)
    assert audit(workspace)["ok"]
