"""The PreToolUse hook, run as a host runs it, and installing it."""

import json
import sqlite3
import subprocess
import sys
import tomllib
from contextlib import closing

import pytest
from support.commands import COMMAND, output_of, python, run
from support.ledgers import audit, records, refusals, sql

from treeship_a2a.integrations import hook_install

CLAUDE = "agent://claude-code"
CALL = json.dumps(
    {"tool_name": "Bash", "tool_input": {"command": "cat secret"}, "tool_use_id": "t"}
)
CODEX_CONFIG = """\
# my settings
model = "big"  # for now

[[hooks.PreToolUse]]
matcher = "^Bash$"

[[hooks.PreToolUse.hooks]]
type = "command"
command = "audit"  # mine

# servers
[mcp_servers.files]
command = "files"
"""


def fire(command):
    return subprocess.run(
        command, shell=True, input=CALL, capture_output=True, text=True, check=False
    )


def test_silent_when_clear_and_a_signed_block_when_halted(any_workspace):
    clear = run("hook", stdin=CALL)
    assert (clear.returncode, clear.stdout, clear.stderr) == (0, "", "")
    any_workspace.halt(CLAUDE, "off task\x1b[2J", halted_by="ann")
    blocked = run("hook", stdin=CALL)
    (receipt,) = refusals(any_workspace)
    assert (blocked.returncode, blocked.stdout) == (2, "")
    assert all(part in blocked.stderr for part in ("ann", "off task\\x1b", receipt.id))
    assert (receipt.meta["stage"], receipt.meta["tool"]) == ("tool", "Bash")
    assert b"secret" not in receipt.encode()
    assert run("hook", "--actor", "agent://codex").returncode == 0
    assert run("hook", env={"TREESHIP_ACTOR": "agent://codex"}).returncode == 0
    assert run("--workspace", any_workspace.path, "hook").returncode == 2
    assert audit(any_workspace)["ok"]


@pytest.mark.parametrize(
    "stdin",
    ["", "not json", "[]", '{"tool_name": 3}', '{"tool_name": "\\ud800"}', "[" * 20_000_000, None],
    ids=lambda text: str(text)[:20],
)
def test_bad_stdin_never_changes_the_verdict(workspace, stdin):
    def verdict():
        if stdin is not None:
            return run("hook", stdin=stdin).returncode
        with subprocess.Popen([*COMMAND, "hook"], stdin=subprocess.PIPE) as never_closed:
            return never_closed.wait(30)

    assert verdict() == 0
    workspace.halt("*")
    assert verdict() == 2
    assert len(refusals(workspace)) == 1


@pytest.mark.parametrize("failure", ["no workspace", "bad option", "broken import", "hang"])
def test_every_failure_blocks_unless_strict_is_off(workspace, tmp_path, failure):
    source = {"broken import": "raise SystemExit(0)", "hang": "import time; time.sleep(60)"}
    if failure in source:
        (tmp_path / "cbor2.py").write_text(source[failure])
    words = {"no workspace": ["--workspace", tmp_path / "none"], "bad option": ["--actr", "x"]}
    for strict, code in (("", 2), ("0", 0)):
        env = {"PYTHONPATH": tmp_path, "TREESHIP_STRICT": strict}
        done = run("hook", *words.get(failure, []), env=env)
        assert (done.returncode, done.stderr.count("\n")) == (code, 1)
    assert not (tmp_path / "none").exists()


def test_a_known_halt_blocks_past_the_deadline_even_when_not_strict(workspace):
    workspace.halt(CLAUDE)
    with closing(sqlite3.connect(workspace.location.ledger_file)) as holder:
        holder.execute("BEGIN IMMEDIATE")
        done = run("hook", env={"TREESHIP_STRICT": 0})
    assert (done.returncode, "No receipt" in done.stderr) == (2, True)


def test_checking_fewer_signatures_changes_no_verdict(workspace):
    def verdicts():
        return {run("hook").returncode}

    marker = workspace.path / "halts" / f"{workspace.halt(CLAUDE).id}.json"
    saved = marker.read_bytes()
    workspace.lift(CLAUDE)
    workspace.halt("agent://other")
    assert verdicts() == {0}
    marker.write_bytes(saved)
    assert verdicts() == {0}
    marker.unlink()
    (workspace.path / "halts" / f"{workspace.halt('*').id}.json").unlink()
    workspace.lift("agent://other")
    assert verdicts() == {2}
    assert audit(workspace)["ok"]


@pytest.mark.parametrize("followed", [False, True])
def test_a_halt_edited_to_name_another_actor_still_blocks(workspace, followed):
    halt = workspace.halt(CLAUDE)
    edited = records(workspace)[-1].encode().replace(b"claude-code", b"someone-els")
    if followed:
        workspace.halt("agent://other")
    sql(workspace, "UPDATE records SET record = ? WHERE id = ?", edited, halt.id)
    (workspace.path / "halts" / f"{halt.id}.json").unlink()
    assert run("hook").returncode == 2


def test_the_hook_loads_nothing_slow(workspace):
    workspace.halt("agent://other")
    run("hook")
    source = """
        import os, sys
        from treeship_a2a.__main__ import main
        slow = {"click", "starlette", "a2a", "asyncio", "logging", "cryptography", "urllib"}
        os._exit = lambda code: (print(code, slow & set(sys.modules)), sys.exit())
        main()
    """
    assert output_of(python(source, "hook")) == "0 set()\n"


@pytest.mark.parametrize("saved_as", ["utf-8", "utf-8-sig"])
def test_installing_for_claude_code(workspace, home, cli, saved_as):
    mine = {"matcher": "Bash", "hooks": [{"type": "command", "command": "audit"}]}
    original = json.dumps(
        {"theme": "é", "hooks": {"PreToolUse": [mine]}}, indent=4, ensure_ascii=False
    )
    real, settings = home / "dotfiles.json", home / ".claude" / "settings.json"
    real.write_text(original + "\n", encoding=saved_as, newline="\r\n")
    real.chmod(0o600)
    settings.parent.mkdir()
    settings.symlink_to(real)
    before = real.read_bytes()

    assert [cli.json("hook", "install")["changed"] for _ in range(2)] == [True, False]
    kept, ours = json.loads(real.read_bytes())["hooks"]["PreToolUse"]
    (hook,) = ours["hooks"]
    assert (kept, ours["matcher"], hook["onFailure"]) == (mine, "*", "block")
    (home / "project" / "cbor2.py").write_text("raise SystemExit")  # the agent's own files
    assert fire(hook["command"]).returncode == 0
    workspace.halt(CLAUDE)
    assert fire(hook["command"]).returncode == 2
    gone = fire(hook["command"].replace(sys.executable, "/deleted/python"))
    assert (gone.returncode, bool(gone.stderr)) == (2, True)

    assert [cli.json("hook", "uninstall")["changed"] for _ in range(2)] == [True, False]
    assert (real.read_bytes(), real.stat().st_mode & 0o777) == (before, 0o600)
    assert settings.is_symlink()


@pytest.mark.parametrize(
    "original",
    [
        CODEX_CONFIG,
        "",
        "# only\n[tui]\nx = 1\n# last\n",
        "hooks = { PreToolUse = [] }\n",
        "[hooks]\nx = 1",
    ],
)
def test_installing_for_codex(workspace, home, cli, original):
    config = home / ".codex" / "config.toml"
    config.parent.mkdir()
    config.write_text(original)
    cli("hook", "install", "codex", "--actor", "agent://earlier")
    config.write_text(config.read_text() + "\n# added later\n[later]\ny = 2\n")
    assert "/hooks" in cli("hook", "install", "codex").stdout
    assert not cli.json("hook", "install", "codex")["changed"]
    groups = tomllib.loads(config.read_text())["hooks"]["PreToolUse"]
    assert len(groups) == 1 + (original == CODEX_CONFIG)
    workspace.halt("agent://codex")
    assert fire(groups[-1]["hooks"][0]["command"]).returncode == 2

    cli("hook", "uninstall", "codex")
    expected = (original + "\n# added later\n[later]\ny = 2").replace(
        "hooks = { PreToolUse = [] }", ""
    )
    assert config.read_text().split() == expected.split()


@pytest.mark.parametrize(
    "text", ["{ // comment\n}", "[]", '{"hooks": []}', '{"hooks": {"PreToolUse": {}}}']
)
def test_settings_that_cannot_be_understood_are_left_alone(workspace, home, cli, text):
    settings = home / "project" / ".claude" / "settings.json"
    settings.parent.mkdir()
    settings.write_text(text)
    assert "left as it is" in cli("hook", "install", "--project", code=1).stderr
    assert settings.read_text() == text


@pytest.mark.parametrize("own_group", [True, False])
@pytest.mark.parametrize("change", [["uninstall"], ["install", "--actor", "agent://new"]])
def test_the_users_hooks_keep_their_positions_in_codex(workspace, home, cli, own_group, change):
    config = home / ".codex" / "config.toml"
    cli("hook", "install", "codex")
    group = '\n[[hooks.PreToolUse]]\nmatcher = "Bash"' * own_group
    theirs = '\n[[hooks.PreToolUse.hooks]]\ntype = "command"\ncommand = "guard"\n'
    config.write_text(config.read_text() + group + theirs)
    cli("hook", *change, "codex")
    groups = tomllib.loads(config.read_text())["hooks"]["PreToolUse"]
    assert groups[own_group]["hooks"][not own_group]["command"] == "guard"
    assert ("treeship_a2a" in config.read_text()) == (change != ["uninstall"])


def test_the_windows_command_survives_git_bash():
    words = [r"C:\Program Files\Python\python.exe", "--workspace", r"C:\Users\Zoë O'B\.a2a"]
    command = hook_install._windows_command(hook_install.HOSTS["claude-code"], words)
    assert fire(f"printf '%s\\n' {command}").stdout.splitlines() == [
        word.replace("\\", "/") for word in words
    ]


GROUP = '[[hooks.PreToolUse]]\nmatcher = "a"\nhooks = [{type = "command", command = "%s"}]\n'


@pytest.mark.parametrize(
    "original",
    [
        'hooks.Stop = []\nmodel = "x"\n',
        f"{GROUP % 'one'}[between]\nx = 1\n{GROUP % 'two'}",
        GROUP % "guard # runs before treeship-a2a hook",
        GROUP % "treeship-a2a hook && audit",
    ],
)
def test_codex_settings_of_any_shape_are_kept(workspace, home, cli, original):
    config = home / ".codex" / "config.toml"
    config.parent.mkdir()
    config.write_text(original)
    for actor in ("agent://a", "agent://b"):
        cli("hook", "install", "codex", "--actor", actor)
        assert (
            actor
            in tomllib.loads(config.read_text())["hooks"]["PreToolUse"][-1]["hooks"][0]["command"]
        )
    cli("hook", "uninstall", "codex")
    assert tomllib.loads(config.read_text()) == tomllib.loads(original)
