"""Pruning moves old refusals and activity to an archive, and loses nothing."""

import subprocess
import sys

import pytest
from support.clients import as_user, outcome
from support.commands import environment, eventually, python
from support.ledgers import audit, back_up, overwrite_ledger, records, refusals, refuse, sql

from treeship_a2a import Workspace
from treeship_a2a.ledger.reader import Reader

CRAWLER = "agent://crawler"


def fill(workspace, cli, sessions=2, times=30):
    for _ in range(sessions):
        refuse(CRAWLER, times)
        workspace.halt("agent://brief")
        refuse(CRAWLER, 2)
        workspace.lift("agent://brief")
        cli("session", "start")


def prune(cli, archive, age="0s", code=0):
    words = ["session", "prune", "--older-than", age, "--archive", archive]
    return cli(*words, code=1).stderr if code else cli.json(*words)["pruned"]


def test_while_gates_of_both_versions_run(any_workspace, spawn, effects, cli, tmp_path, released):
    urls, archive = [spawn().url, spawn(**released).url], tmp_path / "new" / "archive"
    any_workspace.halt(CRAWLER)
    assert outcome(urls[0], effects) == "served"
    eventually(lambda: records(any_workspace, "activity.v1"))
    refuse(CRAWLER)
    (asleep := Reader(any_workspace.location)).read_ledger()  # its tip is about to go
    fill(any_workspace, cli)
    kept = refuse(CRAWLER)[0]
    assert prune(cli, archive, "1d") == []
    pruned = prune(cli, archive)
    assert [each.id for each in refusals(any_workspace)] == [kept.receipt_id]
    assert sorted(archive.iterdir()) == sorted(
        archive / f"{each['session']}.cbor" for each in pruned
    )
    assert sum(cli.json("verify", each["package"])["refusals"]["total"] for each in pruned) == 65
    assert cli.json("verify", pruned[0]["package"])["activity"]["tasks"] == 1

    for url in urls:
        assert [outcome(url, effects, as_user(n)) for n in ("crawler", "b")] == ["halted", "served"]
    asleep.read_ledger()
    assert not asleep.follower.has_lost_records()
    report = cli.json("verify")
    assert report["pruned"] == [each["session"] for each in pruned]
    assert pruned[0]["session"] in report["unproven"][0]
    assert "the whole of 2 pruned sessions" in cli("verify", "--archive", archive).stdout
    assert "has been pruned" in cli("tasks", "--since", "1h").stdout
    assert "archive" in cli("session", "export", pruned[0]["session"], "--out", "a", code=1).stderr
    assert prune(cli, archive) == []
    cli("session", "close", "--out", tmp_path / "later")
    cli("verify", tmp_path / "later")


def test_verify_still_finds_what_else_is_missing(workspace, cli, tmp_path):
    workspace.halt(CRAWLER)
    fill(workspace, cli)
    one, two = (
        tmp_path / "a" / f"{each['session']}.cbor"
        for each in workspace.prune("0s", tmp_path / "a")["pruned"]
    )
    one.write_bytes(two.read_bytes())
    assert (
        "does not end with the ledger's seal"
        in cli("verify", "--archive", one.parent, code=1).stdout
    )
    one.unlink()
    assert "cannot be read" in cli("verify", "--archive", one.parent, code=1).stdout
    sql(workspace, "DELETE FROM records WHERE seq = ?", records(workspace, "halt.v1")[1].seq)
    assert "does not name the latest order" in audit(workspace)["fault"]["problem"]


@pytest.mark.parametrize("trouble", ["a file in the way", "another's package"])
def test_trouble_prunes_nothing(workspace, cli, tmp_path, trouble):
    workspace.halt(CRAWLER)
    fill(workspace, cli)
    archive, last = tmp_path / "archive", refusals(workspace)[-1]
    if trouble == "a file in the way":
        archive.touch()
    else:
        archive.mkdir()
        (archive / f"{last.session}.cbor").write_text("mine")
    before = sql(workspace, "SELECT count(*) FROM records ")
    assert "othing was pruned" in prune(cli, archive, code=1)
    assert sql(workspace, "SELECT count(*) FROM records ") == before


def test_a_damaged_session_is_kept_and_holds_up_no_other(workspace, cli, tmp_path):
    workspace.halt(CRAWLER)
    fill(workspace, cli)
    first, archive = refusals(workspace)[0], tmp_path / "archive"
    edited = first.encode()[:-4] + b"edit"
    sql(workspace, "UPDATE records SET record = ? WHERE seq = ?", edited, first.seq)
    said = cli("session", "prune", "--older-than", "0s", "--archive", archive, code=1).stdout
    assert (f"kept {first.session}, which does not verify" in said, "pruned 1 " in said) == (1, 1)
    assert [each.session for each in refusals(workspace)] == [first.session] * 32
    assert [cli.json("verify", file)["refusals"]["total"] for file in archive.iterdir()] == [32]


def test_a_session_that_a_restore_reopened_is_archived_twice(workspace, cli, tmp_path):
    workspace.halt(CRAWLER)
    copy, archive = back_up(workspace, tmp_path / "copy"), tmp_path / "archive"
    fill(workspace, cli, sessions=1, times=5)
    prune(cli, archive)
    overwrite_ledger(workspace, copy)
    fill(Workspace(), cli, sessions=1, times=1)
    assert (len(prune(cli, archive)), prune(cli, archive)) == (1, [])
    totals = [cli.json("verify", file)["refusals"]["total"] for file in archive.iterdir()]
    assert sorted(totals) == [3, 7]
    assert "the whole of 1 pruned session" in cli("verify", "--archive", archive).stdout


@pytest.mark.parametrize("step", ["exported", "checked", "dropped"])
def test_killed_at_any_step_it_loses_nothing(workspace, cli, tmp_path, step):
    workspace.halt(CRAWLER)
    fill(workspace, cli, times=1500)
    source = """
        import os, pathlib, sys
        from treeship_a2a import Workspace
        from treeship_a2a.admin.archive import prune

        def die(done, _records):
            if sys.argv[2] in done:
                os._exit(9)

        prune(Workspace(), 0, pathlib.Path(sys.argv[1]), die)
    """
    with python(source, archive := tmp_path / "archive", step) as killed:
        assert killed.wait(60) == 9
    assert audit(Workspace())["ok"]
    if step == "dropped":
        assert "othing was pruned" in prune(cli, tmp_path / "elsewhere", code=1)
    assert len(prune(cli, archive)) == 2
    assert sum(cli.json("verify", file)["refusals"]["total"] for file in archive.iterdir()) == 3004
    assert refusals(workspace) == []
    cli("verify", "--archive", archive)


def test_the_room_is_used_again(workspace, cli, tmp_path):
    workspace.halt(CRAWLER)
    sizes = []
    for _ in range(3):
        fill(workspace, cli, sessions=1, times=2000)
        sizes += sql(workspace, "PRAGMA page_count")[0]
        prune(cli, tmp_path / "archive")
    assert sizes[-1] < 1.1 * sizes[0]


def test_a_script_that_prunes_runs_only_once(workspace, cli, tmp_path):
    """Workers that are not forked would each run it again."""
    workspace.halt(CRAWLER)
    fill(workspace, cli, sessions=1, times=5000)
    (script := tmp_path / "retention.py").write_text(
        "from treeship_a2a import Workspace\n"
        "print('begun', flush=True)\n"
        "print(len(Workspace().prune('0s', 'archive')['pruned']))\n"
    )
    said = subprocess.check_output([sys.executable, script], env=environment())
    assert said.split() == [b"begun", b"1"]
