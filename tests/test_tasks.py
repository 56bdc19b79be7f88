"""Seeing what runs, what a halt would hit, and stopping one task or one conversation."""

import asyncio
import re
import subprocess
from datetime import UTC, datetime

import pytest
from support.agent import guarded_app
from support.clients import as_user, connect, http, outcome, refusal_in, rpc_body, send
from support.commands import eventually, old_sdk_python
from support.databases import suspended
from support.ledgers import audit, records, refusals
from support.traces import app_doing, assert_grows, assert_still, keep_marking, start

from treeship_a2a import Workspace, guard_client
from treeship_a2a.gate import answers


def say(url, text, user, **ids):
    body = rpc_body(text, returnImmediately=bool(text.startswith("do")))
    body["params"]["message"] |= ids
    return http.post(url, json=body, headers={"A2A-Version": "1.0", **as_user(user)})


@pytest.fixture
def working(serve, effects):
    def make(**options):
        async def work(name):
            if name == "shell":
                subprocess.Popen(["sleep", "60"])
            await asyncio.to_thread(keep_marking, effects / name)

        return serve(app_doing(effects, work, **options))

    yield make
    Workspace().halt("*")


def test_what_runs_now(any_workspace, working, effects, cli):
    url = working(agent="agent://billing")
    ids = [
        start(url, "do", name, user)
        for name, user in (("shell", "ann"), ("a", "ann"), ("b", "bob"))
    ]
    via = {**as_user("relay"), "Treeship-Via": "agent://ann human://ann", "A2A-Version": "1.0"}
    http.post(url, json=rpc_body("do c", returnImmediately=True), headers=via)
    assert_grows(effects / "c")
    listing = eventually(lambda: (each := cli.json("tasks"))["tasks"][0]["processes"] and each)
    first, *_, last = listing["tasks"]
    assert [row["task_id"] for row in listing["tasks"][:3]] == ids
    wanted = {"actor": "agent://ann", "trust": "authenticated", "agent": "agent://billing"}
    assert first.items() >= (wanted | {"state": "running", "threads": 1, "processes": 1}).items()
    assert (last["actor"], last["acting_for"]) == ("agent://relay", ["agent://ann"])
    assert (listing["total"], listing["not_known"], 0 <= first["age"] < 60) == (4, None, True)
    assert len(any_workspace.tasks("ann")["tasks"]) == 3
    assert re.search(
        f"task://{ids[0]}  running .* 1 thread, 1 process .* agent://ann", cli("tasks").stdout
    )

    def ranks():
        return [(c["actor"], c["running"], c["last_minute"]) for c in cli.json("status")["callers"]]

    eventually(lambda: ranks()[:1] == [("agent://ann", 2, 2)])
    assert sorted(actor[8:] for actor, *_ in ranks()) == ["ann", "bob", "relay"]
    assert len(any_workspace.reader.ledger.gate_reports(60)) == 1  # the question is gone


def test_a_long_list_is_cut_and_its_counts_are_exact(workspace, working, cli, monkeypatch):
    monkeypatch.setattr(answers, "MAX_LISTED", 2)
    url = working()
    for name in ("ann", "ann", "ann", "bob"):
        start(url, "do", name)
    listing = cli.json("tasks")
    assert (listing["cut"], listing["total"], len(listing["tasks"])) == (True, 4, 2)
    assert [caller["running"] for caller in listing["callers"]] == [3, 1]
    eventually(
        lambda: [*(each := cli.json("tasks", "--since", "1h"))["tasks"], each["total"]][4:] == [4]
    )
    assert cli.json("tasks", "--until", "1h")["total"] == 0
    assert "the oldest 2 of 4" in cli("tasks").stdout
    assert [row["actor"] for row in cli.json("tasks", "--actor", "bob")["tasks"]] == ["agent://bob"]


def test_a_gate_that_does_not_answer_is_named_first(workspace, spawn, cli, released):
    server, _ = spawn(TREESHIP_A2A_HOST="frozen"), spawn(TREESHIP_A2A_HOST="old", **released)
    eventually(lambda: len(cli.json("status")["gates"]) == 2)
    with suspended(server.process):
        first = cli("tasks").stdout.splitlines()[0]
    assert first.startswith("NOT KNOWN: what runs on frozen")
    assert "old (pid" in first
    state = cli.json("halt", "task://a", "--wait", "--timeout", 1, code=1)["enforcement"]
    assert [(each["host"], "too old" in each["what"]) for each in state["survivors"]] == [
        ("old", True)
    ]


def test_a_dry_run_writes_nothing(workspace, working, effects, cli):
    url, exempt = working(agent="agent://billing"), working(agent="agent://pager")
    hit = start(url, "do", "ann")
    for target, name in ((url, "ops"), (exempt, "bob")):
        start(target, "do", name)
    assert outcome(url, effects, as_user("idle")) == "served"
    terms = ["*", "--dry-run", "--exempt-agents", "human://ops,agent://pager"]
    result = eventually(lambda: "idle" in str(each := cli.json("halt", *terms)) and each)
    assert [row["task_id"] for row in result["tasks"]] == [hit]
    callers = {caller["actor"]: caller["running"] for caller in result["callers"]}
    assert (callers["agent://ann"], callers["agent://idle"], "agent://ops" in callers) == (
        1,
        0,
        False,
    )
    assert "agent://bob" not in callers
    assert result["services"] == ["agent://billing"]
    assert "would stop 1 task; none was given" in cli("halt", *terms).stdout
    assert workspace.dry_run("*", scope="loops-only")["tasks"] == []
    assert records(workspace, "halt.v1") == []
    assert_grows(effects / "ann")


def test_one_task_is_stopped_with_what_it_delegated(any_workspace, working, serve, effects, cli):
    last = working()

    async def relay(name):
        async with connect(
            last, headers=as_user("relay"), streaming=False, version="0.3"
        ) as client:
            await send(guard_client(client), f"do {name}")  # whose id a recall could not learn

    url = serve(app_doing(effects, relay))
    one, _ = start(url, "do", "one", "ann"), start(url, "do", "two", "ann")
    assert_grows(effects / "one")
    assert_grows(effects / "two")
    assert "matches nothing" in cli("halt", f"task://{one.upper()}", code=1).stderr
    given = cli.json("halt", f"task://{one}", "--wait")
    assert (given["enforcement"]["tasks"]["stopped"], given["notice"]) == (2, None)
    assert (
        86_000
        < (datetime.fromisoformat(given["expires_at"]) - datetime.now(UTC)).total_seconds()
        < 86_401
    )
    assert_still(effects / "one")
    assert_grows(effects / "two")
    assert outcome(url, effects, as_user("ann")) == "served"
    stopped = [each.meta for each in refusals(any_workspace)]
    assert {meta.get("parent_task_id") for meta in stopped} == {None, one}
    assert all(meta["context_id"] for meta in stopped)
    assert audit(any_workspace)["ok"]


def test_the_follow_ups_of_a_task_that_waits_are_refused(workspace, serve, effects, cli):
    url = serve(guarded_app(effects))
    task = say(url, "ask a", "ann").json()["result"]["task"]
    target = f"task://{task['id']}"
    assert "matches nothing that is running" in cli("halt", target, "--wait").stdout.splitlines()[0]
    answer = say(url, "touch b", "ann", taskId=task["id"], contextId=task["contextId"])
    assert (refusal_in(answer)["treeship_refusal"], (effects / "b").exists()) == ("halted", False)
    cli("lift", target)
    assert workspace.halts() == []


@pytest.mark.parametrize("context", ["Default", "a b,c://*?caller=bob%41"])
def test_a_conversation_binds_only_its_own_caller(workspace, working, effects, cli, context):
    url, target = working(), f"context://{context}"
    for name, user, each in (
        ("a", "ann", context),
        ("other", "ann", context.swapcase()),
        ("b", "bob", context),
    ):
        say(url, f"do {name}", user, contextId=each)
        assert_grows(effects / name)
    assert "used by agent://ann, agent://bob" in cli("halt", target, code=1).stderr
    assert workspace.halts() == []
    assert cli.json("halt", target, "--caller", "human://ann", "--wait")["actor"] == target
    assert_still(effects / "a")
    for name in ("other", "b"):
        assert_grows(effects / name)
    assert refusal_in(say(url, "touch late", "ann", contextId=context))
    assert not refusal_in(say(url, "touch served", "bob", contextId=context))
    assert [(effects / name).exists() for name in ("late", "served")] == [False, True]
    assert cli.json("halt", target, "--caller", "bob", "--wait")["caller"] == "agent://bob"
    assert audit(workspace)["ok"]


def test_an_unknown_id_gives_no_halt(workspace, working, cli):
    working()
    for target in ("task://nope", "context://nope"):
        assert "matches nothing that is running" in cli("halt", target, code=1).stderr
    assert "only with context://" in cli("halt", "*", "--caller", "ann", code=1).stderr
    assert workspace.halts() == []


def test_a_follow_up_with_no_context_on_the_old_sdk(workspace, spawn, effects, cli):
    url = spawn(executable=old_sdk_python()).url

    def send_old(text, **ids):
        message = {
            "messageId": text,
            "role": "user",
            "parts": [{"kind": "text", "text": text}],
            **ids,
        }
        body = {"jsonrpc": "2.0", "id": 1, "method": "message/send", "params": {"message": message}}
        return http.post(url, json=body, headers=as_user("ann")).json()["result"]

    task = send_old("ask a", contextId="conv")
    cli("halt", "context://conv", "--wait")
    assert send_old("touch b", taskId=task["id"])["status"]["state"] == "rejected"
    assert not (effects / "b").exists()


def test_a_conversations_caller_is_found_among_what_ran_too(workspace, working, effects, cli):
    url = working()
    say(url, "ask a", "ann", contextId="k")
    eventually(lambda: cli.json("tasks", "--since", "1h")["tasks"][0]["ended_at"])
    say(url, "do b", "bob", contextId="k")
    assert "used by agent://ann, agent://bob" in cli("halt", "context://k", code=1).stderr
    for context, caller in (("k", "anne"), ("typo", "ann")):
        assert (
            "matches nothing"
            in cli("halt", f"context://{context}", "--caller", caller, code=1).stderr
        )
    assert workspace.halts() == []


@pytest.mark.parametrize("ids", [("x" * 2000 + "a", "x" * 2000 + "b"), ("a\t", "a")])
def test_any_id_can_be_halted_as_it_is_listed(workspace, working, effects, cli, ids):
    url = working()
    for name, context in zip("ab", ids, strict=True):
        say(url, f"do {name}", "ann", contextId=context)
        assert_grows(effects / name)
    cli("halt", f"context://{cli.json('tasks')['tasks'][0]['context_id']}", "--wait")
    assert_still(effects / "a")
    assert_grows(effects / "b")
