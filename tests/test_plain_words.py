"""The command says what a tired person needs to hear."""

import re
import shlex

from support.agent import guarded_app
from support.clients import as_user, claiming, outcome, post
from support.commands import commands, eventually
from support.ledgers import records


def test_a_halt_that_matches_nobody_says_so_first(workspace, serve, effects, cli):
    url = serve(guarded_app(effects, agent="agent://billing"))
    assert "cannot identify" not in cli("halt", "agent://early").stdout
    for name in ("crawler", "acme/one"):
        outcome(url, effects, as_user(name))
    meant = {
        "agent://crawlr": "agent://crawler",
        "agent://acme": "agent://acme/*",
        url: "agent://billing",
    }
    assert "nobody" not in eventually(
        lambda: "acme" in cli("status").stdout and cli("halt", "human://crawler").stdout
    )
    for typed, nearest in meant.items():
        first = cli("halt", typed).stdout.splitlines()[0]
        assert first == f"{typed} matches nobody seen in the last hour: did you mean {nearest}?"


def test_what_people_type(workspace, cli):
    assert "did you mean '*'?" in cli("halt", "all", code=1).stderr
    for typed, meant in (("stop", "halt"), ("unhalt", "lift")):
        assert f"did you mean `{meant}`?" in cli(typed, "agent://a", code=2).stderr
    assert cli.json("halt", "agent://a", "--for", "2 hours")["expires_at"]
    cli("log", "--since", "1 hour 30 mins")


def test_the_log_names_the_key_and_the_caller(workspace, serve, effects, cli):
    url = serve(guarded_app(effects, agent="agent://billing"))
    workspace.halt("agent://billing", "نمی\u200cشود\xa0👩\u200d💻\u202e\x1b")
    for headers in (as_user("ann"), claiming("agent://bob")):
        outcome(url, effects, headers)
    cli("lift", "agent://billing", "--halted-by", "the-boss")
    assert "by the-boss (key root)" in cli("log", "--tail", 1).stdout
    assert [len(cli("log", "--tail", n).stdout.splitlines()) for n in (0, 2, 99)] == [0, 2, 6]
    (line,) = cli("log", "--actor", "agent://bob").stdout.splitlines()
    assert "refused agent://bob (claimed) at admission, under the halt of agent://billing" in line
    service = cli("log", "--actor", "agent://billing").stdout
    assert (service.count("refused"), "نمی\u200cشود\xa0👩\u200d💻\\u202e\\x1b" in service) == (
        2,
        True,
    )


def test_colour_only_on_a_terminal(workspace, cli):
    assert ["\x1b[" in cli("verify", color=each).stdout for each in (True, False)] == [True, False]
    assert "\x1b[" not in cli("verify", color=True, env={"NO_COLOR": "1"}).stdout


def test_a_receipt_is_never_a_stage(workspace, serve, effects, cli):
    serve(guarded_app(effects))
    assert "admission/start/running" in cli("status").stdout
    assert "receipt" in cli.json("status")["gates"][0]["coverage"]


def test_each_help_has_an_example_that_parses(cli):
    known = dict(commands())
    for path in [(), *known]:
        (example,) = re.findall(r"Example:\n +treeship-a2a (.*)", cli(*path, "--help").stdout)
        words = shlex.split(example)
        depth = 2 if tuple(words[:2]) in known else 1
        assert tuple(words[: len(path)]) == path
        known[tuple(words[:depth])].make_context("example", words[depth:])


def test_the_report_names_a_gate_that_a_halt_may_have_missed(workspace, spawn, cli, tmp_path):
    server = spawn(TREESHIP_A2A_HOST="far")
    post(server.url, "touch a")
    eventually(lambda: records(workspace, "activity.v1"))
    server.process.kill()
    old = workspace.halt("*", scope="loops-only")
    new = workspace.halt("*", replaces=old.id)
    cli("report", "--out", tmp_path / "report.html")
    text = (tmp_path / "report.html").read_text()
    for words in ("so it let A2A tasks go on", "no sign-off: far", f"it (“replaced by {new.id}"):
        assert words in text
