"""The command: orders, listings and bad input."""

import getpass
import json
import subprocess

import pytest
from support.commands import COMMAND, eventually, output_of, python, run
from support.ledgers import records, refuse, sql

from treeship_a2a import Gate, Workspace

CRAWLER = "agent://crawler"


def test_halt_list_and_lift_answer_as_treeship_does(any_workspace, cli):
    halted = cli.json("halt", CRAWLER, "--reason", "why", "--issue-ref", "T-1")
    assert (halted["status"], halted["actor"], halted["reason"]) == ("halted", CRAWLER, "why")
    assert (halted["halted_by"], halted["workspace"]) == (
        getpass.getuser(),
        str(any_workspace.path),
    )
    assert records(any_workspace)[-1].meta["issue_ref"] == "T-1"
    (row,) = cli.json("halt", "list")["halts"]
    assert row.items() >= {"halt": halted["halt"], "honoured": True, "lifted_by": None}.items()
    assert row["issued_at"] == halted["issued_at"]

    lifted = cli.json("halt", "--lift", " Agent://Crawler/ ", "--reason", "fixed")
    assert (lifted["status"], lifted["halt"]) == ("lifted", halted["halt"])
    assert lifted["lift"] == records(any_workspace)[-1].id
    assert cli.json("halt", "list")["halts"] == []
    error = json.loads(cli("halt", "--lift", CRAWLER, "--format", "json", code=1).stderr)
    assert error == {"status": "error", "error": f"{CRAWLER} is not halted"}


@pytest.mark.parametrize(
    "weak", [["--for", "1h"], ["--scope", "loops-and-batch"], ["--exempt-agents", "ops"]]
)
def test_a_weak_halt_never_blocks_one_that_reaches_further(workspace, cli, weak):
    first = cli.json("halt", "*", *weak)
    second = cli.json("halt", "*")
    assert second["halt"] in cli("halt", "*", code=1).stderr
    cli("halt", "*", *weak, code=1)
    lifted = cli.json("resume")
    assert [each["halt"] for each in lifted["lifts"]] == [first["halt"], second["halt"]]
    assert workspace.halts() == []


def test_resume_lifts_only_everyone_and_says_what_is_left(workspace, cli):
    left, _ = workspace.halt(CRAWLER), workspace.halt("*")
    assert "halt --lift ACTOR" in cli("resume", CRAWLER, code=2).stderr
    assert len(workspace.halts()) == 2
    assert "still standing: 1 halt of named actors" in cli("resume").stdout
    assert "not halted; `halt list` shows 1 halt of others" in cli("resume", code=1).stderr
    assert workspace.halts() == [left]


@pytest.mark.parametrize(
    ("words", "meant"), [(["lift", CRAWLER], "lift ACTOR"), (["status"], "status")]
)
def test_another_commands_name_is_not_offered_as_an_actor(workspace, cli, words, meant):
    assert f"did you mean `{meant}`?" in cli("halt", *words, code=2).stderr
    assert records(workspace, "halt.v1") == []


@pytest.mark.parametrize(
    ("given", "value", "named"),
    [
        ("LEDGER", "postgresql://127.0.0.1:1/x", "$TREESHIP_A2A_ROOT"),
        ("ROOT", "ed25519:" + "A" * 43, "$TREESHIP_A2A_LEDGER"),
    ],
)
def test_half_of_a_replicas_settings_names_the_other_half(cli, given, value, named):
    assert named in cli("check", code=1, env={f"TREESHIP_A2A_{given}": value}).stderr


def test_a_path_given_as_the_key_fails_the_check(workspace, cli):
    assert "_KEY_FILE" in cli("check", code=1, env={"TREESHIP_A2A_KEY": "gate.pem"}).stderr


def test_a_lift_names_what_still_covers_the_actor(workspace, cli):
    others = [workspace.halt("agent://acme/*"), workspace.halt("*")]
    workspace.halt("agent://acme/a")
    output = cli("halt", "--lift", "agent://acme/a").stdout
    assert all(f"still halted by {halt.id}" in output for halt in others)
    assert "--lift '*'" in cli("halt", "--lift", "agent://acme/a", code=1).stderr


@pytest.mark.parametrize(
    "words",
    [
        ["*", "--exempt-agents", "a", "human://b"],
        ["*", "--exempt-agents", "a,human://b"],
        ["--exempt-agents", "a", "--exempt-agents", "human://b", "*"],
    ],
)
def test_several_exemptions(workspace, cli, words):
    assert cli.json("halt", *words)["exempt"] == ["agent://a", "human://b"]


@pytest.mark.parametrize(
    ("scope", "stopped"),
    [("loops-only", [1, 0, 0]), ("loops-and-batch", [1, 1, 0]), ("global", [1, 1, 1])],
)
def test_scopes(workspace, cli, scope, stopped):
    cli("halt", "*", "--scope", scope)
    assert [bool(Gate(work=work).check()) for work in ("loop", "batch", "task")] == stopped


def test_an_expired_halt_ends_by_itself(workspace, cli):
    cli("halt", CRAWLER, "--for", "0.3s")
    gate = Gate()
    eventually(lambda: gate.check(CRAWLER) is None)
    assert cli.json("halt", "list")["halts"] == []
    assert list(workspace.location.markers.iterdir()) == []
    in_berlin = cli.json("halt", CRAWLER, "--expires-at", "2999-01-01T02:00:00+02:00")
    assert in_berlin["expires_at"] == "2999-01-01T00:00:00Z"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["crawler"], "agent://crawler"),
        (["agent:/crawler"], "mean agent://crawler"),
        ([""], "agent://NAME"),
        (["agent://"], "agent://NAME"),
        (["agent://a,agent://b"], "one at a time"),
        (["agent://acme*"], "agent://acme/*"),
        (["agent://a\x1b[2J"], "control"),
        (["agent://" + "a" * 2000], "1024"),
        ([CRAWLER, "--expires-at", "2001-01-01T00:00:00Z"], "in the past"),
        ([CRAWLER, "--expires-at", "2999-01-01T00:00:00"], "no time zone"),
        ([CRAWLER, "--expires-at", "soon"], "not a time"),
        ([CRAWLER, "--for", "30"], "30m"),
        ([CRAWLER, "--for", "0m"], "more than zero"),
        ([CRAWLER, "--for", "1h", "--expires-at", "2999-01-01T00:00:00Z"], "not both"),
        ([CRAWLER, "--reason", "r" * 5000], "limit"),
        (["*", "--exempt-agents", "agent://acme/*"], "exactly"),
        (["*", "--demerzel"], "needs a reason"),
        ([CRAWLER, "--demerzel", "--reason", "r"], "only with '*'"),
    ],
)
def test_bad_input_names_its_cause_and_writes_nothing(workspace, cli, words, cause):
    assert cause in cli("halt", *words, code=1).stderr
    assert len(records(workspace)) == 2
    assert list(workspace.location.markers.iterdir()) == []


@pytest.mark.parametrize("files", [["notes.txt"], ["a", "b", "list"]])
def test_a_star_that_the_shell_expanded(workspace, home, files):
    for name in files:
        (home / "project" / name).touch()
    done = subprocess.run(
        ["sh", "-c", '"$@" halt *', "sh", *COMMAND], capture_output=True, text=True, check=False
    )
    assert (done.returncode, "quote it" in done.stderr) == (1, True)
    assert workspace.halts() == []


@pytest.mark.parametrize(
    "words",
    ["halt *", "halt list", "resume", "status", "log", "show 1", "verify", "keys show", "console"],
)
def test_only_init_makes_a_workspace(home, cli, words):
    assert "no workspace" in cli(*words.split(), code=3).stderr
    assert not (home / ".treeship-a2a").exists()


def test_init_is_safe_to_repeat_and_the_workspace_can_be_named(tmp_path, cli, monkeypatch):
    made = cli.json("init", "--workspace", tmp_path / "w")
    assert cli.json("--workspace", tmp_path / "w", "init") == {**made, "status": "exists"}
    monkeypatch.setenv("TREESHIP_A2A_HOME", str(tmp_path / "w"))
    shown = cli.json("keys", "show")
    assert (shown["root"], shown["public_key"]) == (made["root"], made["root"])
    monkeypatch.setenv("TREESHIP_A2A_HOME", "relative")
    assert "absolute" in cli("init", code=1).stderr


def test_log_filters_and_show(any_workspace, cli):
    halt = any_workspace.halt("agent://acme/*")
    first, second = refuse("agent://Acme/A")[0], refuse("agent://acme/b")[0]

    def ids(*filters):
        lines = cli("log", "--format", "json", *filters).stdout.splitlines()
        return [json.loads(line)["id"] for line in lines]

    assert ids() == [record.id for record in records(any_workspace)]
    assert ids("--after-seq", 3) == [second.receipt_id]
    assert ids("--kind", "halt") == [halt.id]
    assert ids("--actor", "agent://acme/a") == [first.receipt_id]
    assert ids("--actor", "agent://acme/*", "--kind", "blocked.v1") == ids("--after-seq", 2)
    assert ids("--actor", "agent://%' OR 1=1 --") == []
    assert (ids("--since", "1h"), ids("--until", "2001-01-01T00:00:00Z")) == (ids(), [])
    shown = cli.json("show", first.receipt_id)
    assert (shown["record"], shown["verifies"], shown["seq"]) == (first.receipt, True, 3)
    assert "no record" in cli("show", "art_" + "0" * 32, code=1).stderr


def test_log_follows(workspace):
    with subprocess.Popen([*COMMAND, "log", "-f", "--after-seq=0"], stdout=subprocess.PIPE) as log:
        try:
            assert b"session.v1" in log.stdout.readline()
            assert workspace.halt(CRAWLER).id.encode() in log.stdout.readline()
        finally:
            log.terminate()


@pytest.mark.parametrize("damage", ["edit", "delete"])
def test_verify_names_the_first_bad_record(any_workspace, cli, damage):
    any_workspace.halt(CRAWLER)
    refuse(CRAWLER, 6)
    assert cli.json("verify")["ok"]
    for record in records(any_workspace)[5:8:2]:
        edited = record.encode().replace(b"crawler", b"brawler")
        if damage == "edit":
            sql(any_workspace, "UPDATE records SET record = ? WHERE seq = ?", edited, record.seq)
        else:
            sql(any_workspace, "DELETE FROM records WHERE seq = ?", record.seq)
    assert cli.json("verify", code=1)["fault"]["seq"] == 5
    assert "NOT VERIFIED: record 5" in cli("verify", code=1).stdout
    cli("show", 5, code=1)


def test_an_order_is_reported_on_a_terminal_that_cannot_spell_it(workspace):
    done = run("halt", CRAWLER, "--reason", "✓", env={"PYTHONIOENCODING": "cp1251"})
    assert (done.returncode, "halted" in done.stdout) == (0, True)


def test_the_command_loads_no_server_library():
    source = """
        import sys, treeship_a2a.cli.main
        print({"starlette", "a2a", "httpx", "psycopg"} & set(sys.modules))
    """
    assert output_of(python(source)) == "set()\n"


def test_orders_are_signed_when_every_import_is_lazy(workspace):
    assert run("halt", "*", env={"PYTHON_LAZY_IMPORTS": "all"}).returncode == 0
    assert run("verify", env={"PYTHON_LAZY_IMPORTS": "all"}).returncode == 0


def test_a_workspace_whose_path_looks_like_a_url(tmp_path):
    workspace = Workspace(tmp_path / "a b?mode=ro#é%41")
    assert workspace.halt("*") in workspace.halts()
