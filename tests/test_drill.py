"""Firing the switch on purpose."""

import pytest
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import Response
from support.agent import guarded_app, make_app
from support.commands import old_sdk_python
from support.ledgers import records, refusals

from treeship_a2a import Workspace


def test_a_guarded_agent_passes(any_workspace, serve, effects, cli):
    result = cli.json("drill", serve(guarded_app(effects)))
    halt, lift = records(any_workspace, "halt.v1")
    assert (result["halt"], lift.payload["halt"]) == (halt.id, halt.id)
    assert "expires_at" in halt.meta
    assert [result["receipt_id"]] == [receipt.id for receipt in refusals(any_workspace)]
    assert "authenticated" in result["unproven"][0]
    assert result["seconds"] > 0


def test_a_url_with_no_card_is_not_taken_for_the_agents(workspace, serve, effects, cli):
    url = serve(guarded_app(effects))
    assert "agent card" not in cli("drill", url).stdout
    assert "no agent card" in cli("drill", url + "/typo").stdout


def test_an_agent_of_the_old_sdk_passes(workspace, spawn, cli):
    assert "drill passed" in cli("drill", spawn(executable=old_sdk_python()).url).stdout


def test_credentials_go_in_a_header(workspace, serve, effects, cli):
    async def authenticate(request, call_next):
        is_known = request.headers.get("authorization") == "Bearer ok"
        return await call_next(request) if is_known else Response(status_code=401)

    app = guarded_app(effects)
    app.add_middleware(BaseHTTPMiddleware, dispatch=authenticate)
    url = serve(app)
    assert "--header" in cli("drill", url, code=1).stderr
    cli("drill", url, "--header", "Authorization: Bearer ok")


@pytest.mark.parametrize("agent", ["unguarded", "other workspace", "other workspace, halted"])
def test_it_fails_clearly_and_still_lifts(workspace, serve, effects, cli, tmp_path, agent):
    other = Workspace(tmp_path / "other")
    if "halted" in agent:
        other.halt("*")
    app = make_app(effects) if agent == "unguarded" else guarded_app(effects, workspace=other)
    assert "another workspace" in cli("drill", serve(app), code=1).stderr
    assert workspace.halts() == []


@pytest.mark.parametrize("url", ["http://[bad", "agent.internal"])
def test_a_bad_url_halts_nothing(workspace, cli, url):
    assert "URL" in cli("drill", url, code=1).stderr
    assert records(workspace, "halt.v1") == []


@pytest.mark.parametrize("host", ["claude-code", "codex"])
def test_through_the_installed_hook(workspace, cli, tmp_path, host):
    assert "hook install" in cli("drill", "--hook", code=1).stderr
    cli("hook", "install", host, "--workspace", Workspace(tmp_path / "other").path)
    assert "did NOT block" in cli("drill", "--hook", code=1).stderr
    cli("hook", "install", host)
    result = cli.json("drill", "--hook")
    assert result["receipt_id"] == refusals(workspace)[0].id
    assert "host fires the hook" in result["unproven"][0]
    assert workspace.halts() == []


@pytest.mark.parametrize(
    ("host", "file", "text", "cause"),
    [
        ("claude-code", "project/.claude/settings.json", '{"disableAllHooks": true}', "disableAll"),
        (
            "claude-code",
            "project/.claude/settings.local.json",
            '{"disableAllHooks": true}',
            "local",
        ),
        ("codex", "project/.codex/config.toml", "[features]\nhooks = false", "[features]"),
        ("codex", ".codex/history.jsonl", "", "trust it with /hooks"),
    ],
)
def test_a_hook_that_the_host_would_skip_fails(workspace, home, cli, host, file, text, cause):
    cli("hook", "install", host)
    (home / file).parent.mkdir(exist_ok=True)
    (home / file).write_text(text)
    assert cause in cli("drill", "--hook", code=1).stderr


@pytest.mark.parametrize(
    ("old", "new"),
    [('"*"', '"Bash"'), ('"timeout": 30', '"timeout": 0.1'), ('"type"', '"async": true, "type"')],
)
def test_a_hook_that_was_edited_so_that_it_cannot_block_fails(workspace, home, cli, old, new):
    cli("hook", "install")
    settings = home / ".claude" / "settings.json"
    settings.write_text(settings.read_text().replace(old, new))
    assert "`hook install` again" in cli("drill", "--hook", code=1).stderr
