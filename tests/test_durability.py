"""A halt holds, a lift holds, and not knowing is not permission."""

import json
import os
import shutil
import sqlite3
import time
from contextlib import closing
from hashlib import sha256

import pytest
from support.agent import guarded_app
from support.clients import as_user, http, outcome, post
from support.commands import eventually, output_of, python, run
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

from treeship_a2a import Gate, TreeshipError, Unavailable, Workspace, ready
from treeship_a2a.core.ed25519 import parse_public_key
from treeship_a2a.core.text import to_base64url
from treeship_a2a.errors import OrderRejected
from treeship_a2a.testing import temporary_workspace

CRAWLER = "agent://crawler"


def marker_of(workspace, halt):
    return workspace.path / "halts" / f"{halt.id}.json"


def is_unavailable(gate):
    try:
        gate.check("agent://bystander")
    except Unavailable:
        return True
    return False


@pytest.fixture
def garbage(tmp_path):
    (tmp_path / "garbage").write_bytes(b"not a database" * 1000)
    return tmp_path / "garbage"


def test_a_halt_holds_without_its_marker(workspace):
    halt = workspace.halt(CRAWLER)
    assert set(json.loads(marker_of(workspace, halt).read_bytes())) == {
        *("actor", "halt", "issued_at", "reason", "key_id", "record")
    }
    shutil.rmtree(workspace.path / "halts")
    assert Gate().check(CRAWLER) == halt


def test_a_halt_holds_through_a_rollback_which_is_reported(workspace, tmp_path, cli):
    copy = back_up(workspace, tmp_path / "copy")
    halt = workspace.halt(CRAWLER)
    overwrite_ledger(workspace, copy)
    assert "rolled back" in cli("verify", code=1).stdout
    assert "rolled back" in cli("halt", "list").stdout

    assert refuse(CRAWLER)[0].halt == halt.id
    marker_of(workspace, halt).unlink()
    assert Gate().check(CRAWLER) == halt  # the ledger has its copy again
    assert "records were lost" in cli("verify", code=1).stdout
    cli("session", "close", "--out", tmp_path / "package")
    assert "rolled back" in " ".join(cli.json("verify")["unproven"])
    cli("halt", "--lift", CRAWLER)
    assert Gate().check(CRAWLER) is None


@pytest.mark.parametrize("in_place", [False, True])
def test_a_running_gate_forgets_nothing_and_follows_a_replaced_file(
    workspace, spawn, effects, tmp_path, in_place
):
    old = workspace.halt("agent://lifted")
    copy = back_up(workspace, tmp_path / "copy")
    url = spawn().url
    workspace.lift(old.actor)
    halt = workspace.halt(CRAWLER)
    assert outcome(url, effects, as_user("crawler")) == "halted"
    workspace.close()
    marker_of(workspace, halt).unlink()
    overwrite_ledger(workspace, copy, in_place=in_place)

    assert outcome(url, effects, as_user("crawler")) == "halted"
    eventually(lambda: "recover" in run("log").stdout)
    assert outcome(url, effects, as_user("lifted")) == "served"
    assert run("halt", "agent://later").returncode == 0
    assert outcome(url, effects, as_user("later")) == "halted"
    listed = json.loads(run("halt", "list", "--format", "json").stdout)["halts"]
    assert {row["actor"] for row in listed} == {CRAWLER, "agent://later"}


def test_a_restored_marker_does_not_rearm_a_lifted_halt(workspace, cli):
    marker = marker_of(workspace, workspace.halt(CRAWLER))
    saved, running = marker.read_bytes(), Gate()
    (lift,) = workspace.lift(CRAWLER).lifts
    marker.write_bytes(saved)
    assert (running.check(CRAWLER), Gate().check(CRAWLER)) == (None, None)
    (row,) = cli.json("halt", "list")["halts"]
    assert (row["honoured"], row["lifted_by"]) == (False, lift.id)
    assert not marker.exists()
    assert cli.json("halt", "list")["halts"] == []


def test_bad_markers_are_listed_and_not_obeyed(workspace, tmp_path, cli):
    other, markers = Workspace(tmp_path / "other"), workspace.path / "halts"
    shutil.copy(marker_of(other, other.halt("*")), markers / "foreign.json")
    genuine = forge(
        workspace, own_key(workspace), "halt.v1", halt_payload("agent://a"), store=False
    )
    for name, record in {
        "forged": forge(workspace, new_key(), "halt.v1", halt_payload("*"), store=False),
        "edited": genuine._replace(body=genuine.body.replace(b"agent://a", b"agent://b")),
        "replayed": forge(
            workspace, own_key(workspace), "halt.v1", halt_payload("*"), store=False, workspace="w"
        ),
    }.items():
        fields = {"actor": "*", "record": to_base64url(record.encode())}
        (markers / f"{name}.json").write_text(json.dumps(fields))
    (markers / "bare.json").write_text('{"actor": "*\\u001b[2J", "issued_at": 3}')
    (markers / "torn.json").write_text('{"actor": ')
    (markers / "deep.json").write_text("[" * 100_000)
    (markers / "folder.json").mkdir()
    os.mkfifo(markers / "pipe.json")

    assert Gate().check("agent://b") is None
    rows = cli.json("halt", "list")["halts"]
    assert [row["honoured"] for row in rows] == [False] * 9
    assert sum(row["problem"].startswith("not signed by this workspace") for row in rows) == 5
    assert sum(row["problem"].startswith("unreadable") for row in rows) == 4
    assert "\x1b" not in cli("halt", "list").stdout


def test_only_the_signed_record_in_a_marker_is_believed(workspace):
    marker = marker_of(workspace, workspace.halt(CRAWLER))
    marker.write_text(json.dumps({**json.loads(marker.read_bytes()), "actor": "agent://other"}))
    gate = Gate()
    assert gate.check(CRAWLER)
    assert gate.check("agent://other") is None


def test_a_corrupt_ledger_refuses_is_kept_and_recovers(
    workspace, spawn, effects, garbage, tmp_path
):
    workspace.halt(CRAWLER)
    copy, url = back_up(workspace, tmp_path / "copy"), spawn().url
    assert outcome(url, effects) == "served"
    workspace.close()
    overwrite_ledger(workspace, garbage)

    response = post(url, "touch a")
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")
    assert response.json()["error"]["message"].startswith("unavailable (retry):")
    assert str(workspace.path) not in response.text
    assert outcome(url, effects) == "unavailable"
    assert outcome(url, effects, as_user("crawler")) == "halted"
    assert http.post(url + "/echo", content=b"own").content == b"own"
    failed = run("halt", "*")
    assert (failed.returncode, "touch" in failed.stderr) == (1, True)
    assert run("init").returncode == 1
    assert not json.loads(run("verify", "--format", "json").stdout)["ok"]
    assert workspace.location.ledger_file.read_bytes() == garbage.read_bytes()

    overwrite_ledger(workspace, copy)
    assert outcome(url, effects) == "served"


@pytest.mark.parametrize("by_variable", [False, True])
def test_not_strict_admits_and_says_so_once_an_outage(
    workspace, serve, effects, garbage, tmp_path, capsys, monkeypatch, by_variable
):
    workspace.halt(CRAWLER)
    if by_variable:
        monkeypatch.setenv("TREESHIP_STRICT", "0")
    url = serve(guarded_app(effects, **({} if by_variable else {"strict": False})))
    copy = back_up(workspace, tmp_path / "copy")
    for _ in range(2):
        overwrite_ledger(workspace, garbage)
        assert [outcome(url, effects) for _ in range(3)] == ["served"] * 3
        assert outcome(url, effects, as_user("crawler")) == "halted"
        overwrite_ledger(workspace, copy)
        assert outcome(url, effects) == "served"
        assert capsys.readouterr().err.count("admitting work unchecked") == 1


@pytest.mark.parametrize("lost", ["key.pem", "ledger.db", "workspace.json"])
def test_a_workspace_that_lost_a_part_is_never_recreated(workspace, lost, cli):
    workspace.close()
    (workspace.path / lost).rename(workspace.path.with_name("aside"))
    with pytest.raises(TreeshipError, match="recreated"):
        Workspace()
    cli("init", code=1)
    gate = Gate()
    assert is_unavailable(gate)
    assert not ready()
    assert not (workspace.path / lost).exists()

    workspace.path.with_name("aside").rename(workspace.path / lost)
    eventually(lambda: not is_unavailable(gate))
    assert ready()


@pytest.mark.parametrize("followed_by", ["an order", "a refusal"])
def test_a_missing_order_is_a_gap(any_workspace, followed_by, cli, tmp_path):
    workspace = any_workspace
    halt = workspace.halt(CRAWLER)
    workspace.halt("agent://other") if followed_by == "an order" else refuse(CRAWLER)
    sql(workspace, "DELETE FROM records WHERE id = ?", halt.id)
    marker_of(workspace, halt).unlink()
    gate = Gate()
    with pytest.raises(Unavailable, match=f"{halt.id}.* is missing"):
        gate.check(CRAWLER)

    cli("session", "close", "--out", tmp_path / "package", code=1)
    cli("session", "close", "--out", tmp_path / "package", "--accept-loss")
    eventually(lambda: not is_unavailable(gate))


def test_an_edited_order_is_an_outage_even_after_it_was_verified(workspace):
    halt = workspace.halt(CRAWLER)
    with closing(Gate()) as gate:  # a running one would put the genuine order back
        assert gate.check(CRAWLER)
    marker_of(workspace, halt).unlink()
    edited = records(workspace)[-1].encode().replace(b"crawler", b"brawler")
    sql(workspace, "UPDATE records SET record = ? WHERE id = ?", edited, halt.id)
    for _ in range(2):
        with pytest.raises(Unavailable, match="record 2 is damaged"):
            Gate().check(CRAWLER)


def test_orders_by_a_stranger_count_for_nothing(any_workspace, cli):
    workspace = any_workspace
    halt = workspace.halt(CRAWLER)
    lift = forge(workspace, new_key(), "halt.v1", lift_payload(halt))
    forge(workspace, new_key(), "halt.v1", halt_payload("*"))
    for gate in (Gate(), Gate()):
        assert (gate.check(CRAWLER), gate.check("agent://other")) == (halt, None)
    assert "counts for nothing" in cli("halt", "list").stdout
    assert audit(workspace)["fault"]["record"] == lift.id


def test_a_reader_errs_towards_stopping_on_a_newer_format(workspace):
    key, later = own_key(workspace), {"crit": ["quorum"]}
    narrow = {"scope": "loops-only", "expires_at": "2001-01-01T00:00:00Z", "exempt": [CRAWLER]}
    forge(workspace, key, "halt.v1", halt_payload(CRAWLER), narrow, **later)
    forge(workspace, key, "halt.v1", lift_payload(Gate().check(CRAWLER)))
    forge(workspace, key, "halt.v1", lift_payload(workspace.halt("agent://plain")), **later)
    grant = {"action": "grant", "public_key": new_key().public, "rights": ["lift"]}
    last_order = forge(workspace, key, "key.v1", grant, **later)
    forge(workspace, key, "admitted.v1", {})

    gate = Gate()
    assert gate.check(CRAWLER)
    assert gate.check("agent://plain")
    assert gate.check("agent://other") is None
    assert len(Workspace().reader.keyring.keys) == 1
    with pytest.raises(OrderRejected, match="newer version"):
        workspace.lift(CRAWLER)
    refuse(CRAWLER)
    assert records(workspace)[-1].prev_order == last_order.digest
    assert "unknown kind admitted.v1" in " ".join(audit(workspace)["unproven"])


def test_only_expiry_follows_the_wall_clock(workspace, monkeypatch):
    workspace.halt(CRAWLER, duration="1h")
    gate, real = Gate(), time.time
    monkeypatch.setattr(time, "time", lambda: real() + 7200)
    assert gate.check(CRAWLER) is None
    monkeypatch.setattr(time, "time", lambda: real() - 7200)
    assert gate.check(CRAWLER)
    workspace.lift(CRAWLER)
    assert gate.check(CRAWLER) is None


def test_a_locked_ledger_still_refuses_and_counts_it_later(workspace):
    workspace.halt(CRAWLER)
    gate = Gate()
    with closing(sqlite3.connect(workspace.location.ledger_file)) as holder:
        holder.execute("BEGIN IMMEDIATE")
        errors = [*refuse(CRAWLER, 2, gate), *refuse(CRAWLER, 3, gate)]
        assert gate.check("agent://other") is None
    assert [error.receipt for error in errors] == [None] * 5
    eventually(lambda: audit(workspace)["refusals"]["total"] == 5)
    assert any("count" in record.meta for record in records(workspace))
    assert refuse(CRAWLER, 1, gate)[0].receipt


@pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="only root can be two users")
def test_a_halt_given_as_root_works_for_the_services_user():
    service = """
        import asyncio, os, sys, tempfile, shutil
        from treeship_a2a import Gate, Halted, Workspace
        from treeship_a2a.core.text import printable
        async def admit(gate):
            try:
                await gate.admit("agent://crawler")
            except Halted as halted:
                return bool(halted.receipt)
        Workspace().halt("agent://crawler")
        asyncio.run(admit(Gate()))  # loads every module while root can still read them
        roots_home = os.environ["HOME"]
        os.setgid(65534), os.setuid(65534)
        os.environ["HOME"] = home = tempfile.mkdtemp()
        os.chdir(home)
        workspace = Workspace()
        workspace.close()
        print(workspace.path, flush=True)
        input()
        os.environ["HOME"] = roots_home  # which this user cannot enter
        gate = Gate(workspace)
        assert gate.check("agent://other") is None
        print(asyncio.run(admit(gate)), bool(workspace.lift("agent://crawler").lifts))
        print([p.name for p in workspace.path.rglob("*") if p.stat().st_uid != 65534])
        gate.close()
        shutil.rmtree(home)
    """
    process = python(service)
    path = process.stdout.readline().strip()
    previous = os.umask(0o077)
    try:
        assert run("halt", CRAWLER, "--workspace", path).returncode == 0
    finally:
        os.umask(previous)
    process.stdin.write("\n")
    assert output_of(process).split("\n")[:2] == ["True True", "[]"]


def test_the_test_helper_is_cut_off_from_the_real_workspace(workspace, home, monkeypatch):
    workspace.halt("*")
    (home / ".demerzel").mkdir()
    (home / ".demerzel" / "HALT-ALL").write_text('{"schema_version": 1, "scope": "global"}')
    monkeypatch.setenv("TREESHIP_A2A_HOME", str(workspace.path))
    with temporary_workspace() as temporary:
        assert Gate().check(CRAWLER) is None
        assert run("halt", CRAWLER).returncode == 0
        assert [halt.actor for halt in temporary.halts()] == [CRAWLER]
    assert not temporary.path.exists()
    assert Gate().check(CRAWLER).actor == "*"


def test_a_gate_says_which_workspace_it_obeys_and_that_it_made_it(home, caplog):
    caplog.set_level("INFO")
    Gate()
    Gate()
    assert caplog.text.count(f"created a new workspace at {home / '.treeship-a2a'}") == 1
    assert caplog.text.count("obeying the workspace") == 2
    assert (home / ".treeship-a2a" / "key.pem").stat().st_mode & 0o777 == 0o600


def note_as_verified(workspace):
    """The file in which version 0.1.0 kept its word that signatures had been checked."""
    orders = [(record.seq, record.encode()) for record in records(workspace)]
    numbers = list(range(len(orders)))
    shape = f"(Verified(orders={len(orders)}, unsettled={numbers}), "
    shape += f"{[(seq, len(data)) for seq, data in orders]})"
    root = parse_public_key(workspace.root_key)
    digest = sha256(root + shape.encode() + b"".join(data for _, data in orders)).hexdigest()
    (workspace.path / "verified").write_text(" ".join(map(str, [digest, len(orders), *numbers])))


@pytest.mark.parametrize("followed", [False, True])
@pytest.mark.parametrize("named", [CRAWLER, "agent://someone-else"])
def test_no_unsigned_file_stands_in_for_a_signature(any_workspace, named, followed):
    workspace, halt = any_workspace, any_workspace.halt(CRAWLER)
    key = own_key(workspace)
    lift = forge(workspace, key, "halt.v1", {**lift_payload(halt), "actor": named})
    if followed:
        forge(workspace, key, "halt.v1", halt_payload("agent://other"))
    unsigned = lift._replace(signature=bytes(64)).encode()
    sql(workspace, "UPDATE records SET record = ? WHERE seq = ?", unsigned, lift.seq)
    marker_of(workspace, halt).unlink()
    note_as_verified(workspace)
    assert run("hook", "--actor", CRAWLER).returncode == 2
    assert run("check", CRAWLER).returncode == 1
    assert Gate().check(CRAWLER) == halt
