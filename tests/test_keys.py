"""Keys with rights, rotation and retirement."""

import json
import os
import shutil
import subprocess
from contextlib import suppress

import pytest
from support.commands import COMMAND, eventually
from support.ledgers import (
    audit,
    back_up,
    forge,
    halt_payload,
    lift_payload,
    new_key,
    overwrite_ledger,
    own_key,
    records,
    refuse,
    sql,
)

from treeship_a2a import Gate, Workspace, verify_receipt
from treeship_a2a.core.text import to_base64url

CRAWLER = "agent://crawler"


@pytest.fixture
def enrol(cli, tmp_path):
    def enrol(name, *rights):
        file = tmp_path / f"{name}.pem"
        cli(
            "keys",
            "add",
            cli.json("keys", "new", "--out", file)["public_key"],
            "--name",
            name,
            *rights,
        )
        return file

    return enrol


def test_a_gates_key_only_refuses(any_workspace, enrol, cli, monkeypatch):
    workspace, halt = any_workspace, any_workspace.halt(CRAWLER)
    monkeypatch.setenv("TREESHIP_A2A_KEY", enrol("edge", "--role", "gate").read_text())
    gate = Gate()
    receipt = verify_receipt(refuse(CRAWLER, 1, gate)[0].receipt, workspace.root_key)
    assert receipt.kid == cli.json("keys", "show")["key_id"] != halt.key_id
    assert receipt.encode() == records(workspace)[-1].encode()
    for words in ("halt *", f"halt --lift {CRAWLER}", "keys retire root", "session start"):
        assert "has no right to" in cli(*words.split(), code=1).stderr

    stolen = own_key(Workspace())
    lift = forge(workspace, stolen, "halt.v1", lift_payload(halt))
    grant = {"action": "grant", "public_key": new_key().public, "rights": ["lift"]}
    forge(workspace, stolen, "key.v1", grant)
    assert (gate.check(CRAWLER), Gate().check(CRAWLER)) == (halt, halt)
    assert audit(workspace)["fault"]["record"] == lift.id


def test_status_says_when_a_gates_workspace_can_lift(workspace, enrol, cli, tmp_path):
    gate = Gate(Workspace(key_file=enrol("edge", "--role", "gate")))
    assert "holds a key that can lift" in cli("status").stdout
    (workspace.path / "key.pem").rename(tmp_path / "root.pem")
    (tmp_path / "edge.pem").rename(workspace.path / "key.pem")
    gate.close()
    gate = Gate()
    assert [each["can_lift"] for each in cli.json("status")["gates"]] == [False]
    cli("halt", CRAWLER, "--key-file", tmp_path / "root.pem")
    assert refuse(CRAWLER, 1, gate)[0].receipt


def test_an_operators_key_has_a_passphrase_and_is_named_in_the_timeline(workspace, cli, tmp_path):
    file, right = tmp_path / "ann.pem", {"TREESHIP_A2A_PASSPHRASE": "correct horse"}
    made = cli("keys", "new", "--out", file, "--passphrase", "--format", "json", env=right)
    cli("keys", "add", json.loads(made.stdout)["public_key"], "--name", "Ann", "--role", "operator")
    assert b"ENCRYPTED" in file.read_bytes()
    order = ("halt", CRAWLER, "--key-file", file)
    assert "needs its passphrase" in cli(*order, code=1).stderr
    assert "wrong" in cli(*order, code=1, env={"TREESHIP_A2A_PASSPHRASE": "no"}).stderr
    cli(*order, env=right)
    assert "(key Ann)" in cli("verify").stdout
    assert "never overwritten" in cli("keys", "new", "--out", file, code=1).stderr


def test_a_terminal_is_asked_for_the_passphrase_and_does_not_show_it(cli):
    pty = pytest.importorskip("pty", reason="there are no pseudo-terminals here")
    cli("init", "--passphrase", env={"TREESHIP_A2A_PASSPHRASE": "correct horse"})
    ours, theirs = pty.openpty()
    terminal = {"stdin": theirs, "stdout": theirs, "stderr": theirs, "start_new_session": True}
    with subprocess.Popen([*COMMAND, "halt", CRAWLER], **terminal) as process:
        os.close(theirs)
        shown = b""
        while not shown.endswith(b"Passphrase: ") and b"error" not in shown:
            shown += os.read(ours, 1000)
        os.write(ours, b"correct horse\n")
        with suppress(OSError):  # how a terminal says that it has closed
            while more := os.read(ours, 1000):
                shown += more
    os.close(ours)
    assert process.returncode == 0, shown
    assert b"correct horse" not in shown
    assert [row["actor"] for row in cli.json("halt", "list")["halts"]] == [CRAWLER]


def test_rotation_keeps_halts_receipts_and_running_gates(any_workspace, cli):
    workspace, halt, gate = any_workspace, any_workspace.halt(CRAWLER), Gate()
    receipts = refuse(CRAWLER, 1, gate)
    for _ in range(3):
        rotated = cli.json("keys", "rotate")
        receipts += refuse(CRAWLER, 1, gate)
        assert verify_receipt(receipts[-1].receipt, workspace.root_key).kid == rotated["key_id"]
    assert cli.json("keys", "show")["root"] == workspace.root_key
    assert [bool(key["retired_by"]) for key in cli.json("keys", "list")["keys"]] == [1, 1, 1, 0]
    assert Gate().check(CRAWLER) == halt
    assert all(cli.json("show", each.receipt_id)["verifies"] for each in receipts)
    workspace.lift(CRAWLER)
    assert audit(workspace)["ok"]


def test_a_rotation_cut_short_loses_no_key(workspace, cli):
    key, old = workspace.path / "key.pem", (workspace.path / "key.pem").read_bytes()
    cli("keys", "rotate")
    key.rename(workspace.path / "key.pem.next")
    key.write_bytes(old)
    cli("halt", CRAWLER)
    cli("keys", "rotate")
    cli("halt", "--lift", CRAWLER)
    assert audit(workspace)["ok"]


def test_a_retired_keys_halts_stand_and_its_later_orders_do_not(workspace, enrol, cli):
    ann = Workspace(key_file=enrol("ann", "--role", "operator"))
    halt = ann.halt(CRAWLER)
    backdated = forge(workspace, own_key(ann), "halt.v1", halt_payload("*"), store=False)
    cli("keys", "retire", "ann")
    assert "was retired" in cli("resume", "--key-file", ann.location.key_file, code=1).stderr

    credentials = ann.reader.keyring.credentials(backdated.kid)
    marker = {"record": to_base64url(backdated.encode(credentials))}
    (workspace.path / "halts" / f"{backdated.id}.json").write_text(json.dumps(marker))
    forge(workspace, own_key(ann), "halt.v1", lift_payload(halt), timestamp="2001-01-01T00:00:00Z")
    gate = Gate()
    assert (gate.check(CRAWLER), gate.check("agent://other")) == (halt, None)
    assert "was retired" in cli.json("halt", "list")["halts"][0]["problem"]
    assert "was retired" in audit(workspace)["fault"]["problem"]


def test_a_gate_whose_key_was_retired_still_refuses(workspace, enrol, cli):
    gate = Gate(Workspace(key_file=enrol("edge", "--role", "gate")))
    workspace.halt(CRAWLER)
    before = refuse(CRAWLER, 1, gate)[0]
    cli("keys", "retire", "edge")
    assert refuse(CRAWLER, 1, gate)[0].receipt is None
    eventually(lambda: "was retired" in cli("status").stdout)
    assert (
        "retirement is unchecked"
        in cli("verify", before.receipt, "--key", workspace.root_key).stdout
    )
    assert audit(workspace)["ok"]


def test_a_marker_carries_its_key_through_a_rollback(workspace, enrol, tmp_path):
    copy = back_up(workspace, tmp_path / "copy")
    halt = Workspace(key_file=enrol("ann", "--role", "operator")).halt(CRAWLER)
    overwrite_ledger(workspace, copy)
    assert Gate().check(CRAWLER) == halt


def test_nobody_gains_rights_or_locks_everyone_out(workspace, enrol, cli, tmp_path):
    assert "last key" in cli("keys", "retire", "root", code=1).stderr
    as_clerk = ("--key-file", enrol("clerk", "--rights", "enrol,refuse"))
    public = cli.json("keys", "new", "--out", tmp_path / "x.pem")["public_key"]
    assert (
        "lacks"
        in cli("keys", "add", public, "--name=x", "--role=operator", *as_clerk, code=1).stderr
    )
    assert "more rights" in cli("keys", "retire", "root", *as_clerk, code=1).stderr
    assert (
        "already"
        in cli("keys", "add", workspace.root_key, "--name=x", "--role=gate", code=1).stderr
    )

    greedy, clerk = new_key(), own_key(Workspace(key_file=as_clerk[1]))
    grant = {"action": "grant", "public_key": greedy.public, "rights": ["lift", "refuse"]}
    forge(workspace, clerk, "key.v1", grant)
    assert cli.json("keys", "list")["keys"][-1]["rights"] == ["refuse"]


@pytest.mark.parametrize("through", ["its own lift", "a key that it enrols"])
def test_a_retirement_voids_what_was_slipped_in_before_it(workspace, enrol, cli, through):
    key = own_key(Workspace(key_file=enrol("ann", "--role", "admin")))
    halt = workspace.halt("*")
    refuse(CRAWLER, 3)
    slots = records(workspace, "blocked.v1")
    cli("keys", "retire", "ann")
    orders = [(key, "halt.v1", lift_payload(halt))]
    if through == "a key that it enrols":
        friend = new_key()
        grant = {"action": "grant", "public_key": friend.public, "rights": ["lift"]}
        orders = [(key, "key.v1", grant), (friend, "halt.v1", lift_payload(halt))]
    for slot, order in zip(slots, orders, strict=False):
        links = {"seq": slot.seq, "parent": slot.parent, "prev_order": slot.prev_order}
        record = forge(workspace, *order, store=False, **links)
        statement = "UPDATE records SET kind = ?, record = ? WHERE seq = ?"
        sql(workspace, statement, record.kind, record.encode(), slot.seq)
    assert [Gate().check(CRAWLER), Gate().check(CRAWLER)] == [halt, halt]
    assert "backdated" in cli("halt", "list").stdout
    assert (workspace.path / "halts" / f"{halt.id}.json").exists()


def test_a_rollback_past_a_rotation_locks_nobody_out(workspace, cli, tmp_path):
    copy = back_up(workspace, tmp_path / "copy")
    cli("keys", "rotate")
    cli("halt", CRAWLER)
    overwrite_ledger(workspace, copy)
    cli("halt", CRAWLER)  # no repeat: the ledger no longer holds the first
    shutil.rmtree(workspace.path / "halts")
    assert Gate().check(CRAWLER)
    assert len(cli.json("halt", "--lift", CRAWLER)["lifts"]) == 2
    cli("session", "close", "--out", tmp_path / "p")
    assert cli.json("verify")["ok"]
    assert cli.json("verify", tmp_path / "p")["ok"]


@pytest.mark.parametrize("rotations", [1, 2])
def test_a_backup_from_before_a_rotation_locks_nobody_out(workspace, cli, tmp_path, rotations):
    copy = back_up(workspace, tmp_path / "copy")
    old_key = shutil.copy(workspace.location.key_file, tmp_path / "old.pem")
    public = cli.json("keys", "new", "--out", tmp_path / "bob.pem")["public_key"]
    cli("keys", "add", public, "--name", "bob", "--role", "operator")
    for _ in range(rotations):
        cli("keys", "rotate")
    cli("keys", "retire", "bob")
    overwrite_ledger(workspace, copy)
    cli("halt", CRAWLER)
    cli("lift", CRAWLER, "--key-file", tmp_path / "bob.pem", code=1)
    assert refuse(CRAWLER)[0].receipt
    assert "retired" in cli("lift", CRAWLER, "--key-file", old_key, code=1).stderr
    assert "records were lost" in cli("verify", code=1).stdout
    cli("session", "close", "--out", tmp_path / "package")
    cli("verify")
    cli("verify", tmp_path / "package")
