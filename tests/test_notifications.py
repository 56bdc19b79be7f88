"""`watch` tells everyone, at least once."""

import json
import re
import socket

import pytest
from standardwebhooks import Webhook
from support.commands import eventually, run
from support.ledgers import records, sql
from support.traces import start
from support.watching import inbox, watching

from treeship_a2a.core.records import decode_text

SECRET = "whsec_c2VjcmV0IG9mIHRoZSB0ZXN0cyBhbG9uZQ=="


@pytest.fixture
def box(serve):
    box = inbox()
    box.url = serve(box.app)
    return box


def test_each_kind_of_event(any_workspace, spawn, stack, cli, tmp_path, effects):
    any_workspace.halt("agent://before")
    public = cli.json("keys", "new", "--out", tmp_path / "ann")["public_key"]
    cli("keys", "add", public, "--name", "ann", "--role", "operator")
    server, watch = spawn(), stack.enter_context(watching())
    start(server.url, "stubborn", "crawler")
    given = any_workspace.halt("agent://crawler", "why", approvals=2)
    any_workspace.halt("agent://brief", duration=0.5)
    assert decode_text(watch.wait_for("halt")["record"]).id == given.id
    assert watch.wait_for("expiry")["actor"] == "agent://brief"
    assert watch.wait_for("survivors")["survivors"][0]["kind"] == "executor"
    cli("lift", given.id)
    cli("lift", given.id, "--key-file", tmp_path / "ann")
    assert "Approval 1 of 2" in watch.wait_for("approval")["text"]
    assert "key ann" in watch.wait_for("lift")["text"]
    (any_workspace.path / "HALT").touch()
    assert watch.wait_for("halt", 3)["source"] == "halt-file"
    server.process.kill()
    assert watch.wait_for("gate_vanished")["pid"] == server.process.pid
    sql(
        any_workspace,
        "DELETE FROM records WHERE seq >= ?",
        records(any_workspace, "halt.v1")[-1].seq,
    )
    watch.wait_for("ledger_loss")
    assert len({each["id"] for each in watch.events}) == len(watch.events)


def test_a_gate_that_cannot_check(workspace, spawn, stack, tmp_path):
    watch = stack.enter_context(watching())
    spawn(TREESHIP_A2A_KEY_FILE=tmp_path / "missing")
    assert "missing" in watch.wait_for("gate_outage")["text"]


def test_a_webhook_is_signed_and_tried_again_across_a_restart(workspace, box, stack):
    silent = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
    words = ["--notify", f"http://127.0.0.1:{silent}/", "--notify", box.url + "/hunter2?k=hunter2"]
    box.status = 500
    with watching(*words, TREESHIP_A2A_WEBHOOK_SECRET=SECRET) as watch:
        assert "--state" in run("watch").stderr
        workspace.halt("*")
        eventually(lambda: len(box.got) > 1, 9)  # before the silent one has timed out
        assert watch.process.stderr.readline().endswith(
            b"(http) fails, and will be tried again: HTTP 500\n"
        )
    workspace.lift("*")
    box.status = 200
    with watching(*words, TREESHIP_A2A_WEBHOOK_SECRET=SECRET):
        eventually(lambda: b"LIFT" in box.got[-1][1])
    *halts, lift = (Webhook(SECRET).verify(body, headers) for headers, body in box.got)
    assert (len(halts) > 2, len({each["id"] for each in halts}), lift["type"]) == (True, 1, "lift")
    assert b"hunter2" not in (workspace.path / "watch.db").read_bytes()


def test_a_flood_is_one_message(workspace, box):
    with watching("--notify", box.url):
        with workspace.writer.appending("halt") as pen:
            for actor in [*(f"agent://{number}" for number in range(199)), "*"]:
                pen.add("halt.v1", {"action": "halt", "actor": actor}, {})
        ((_, body),) = eventually(lambda: box.got)
    message = json.loads(body)
    assert (len(message["events"]), message["text"].splitlines()[1][:16]) == (
        200,
        "HALT of everyone",
    )


def test_apprise_and_other_peoples_text(workspace, box):
    pytest.importorskip("apprise", reason="the notify extra is not installed")
    with watching(TREESHIP_A2A_NOTIFY=box.url.replace("http", "json")):
        workspace.halt(
            "agent://<!channel>@here_a",
            "*b* _c_ `d` [e](https://f.test) #g &lt; \x1b[2J\nh i.test/j ssh://k",
        )
        ((_, body),) = eventually(lambda: box.got)
    text = json.loads(body)["message"].rpartition("\n")[0]
    assert text.startswith("HALT of agent://")
    assert not re.search(r"[<>@*`#&\[\]\n\x1b]|https:| _|i\.test|ssh:", text)


def test_a_test_message(workspace, box, cli):
    assert "receiver 1 (http): sent" in cli("watch", "--test", "--notify", box.url).stdout
    assert json.loads(box.got[0][1])["type"] == "test"
    box.status = 403
    for url in (
        box.url + "/hunter2",
        "hunter2",
        "nosuch://hunter2",
        "http://[hunter2",
        box.url.replace("http://", "json://a:hunter2@"),
    ):
        done = run("watch", "--test", "--notify", url)
        assert (done.returncode, "hunter2" in done.stdout + done.stderr) == (1, False)


def test_a_receiver_with_a_limit_gets_the_text_and_what_follows(workspace, box):
    box.limit = 10_000
    with watching("--notify", box.url):
        with workspace.writer.appending("halt") as pen:
            for number in range(50):
                pen.add("halt.v1", {"action": "halt", "actor": f"agent://{number}"}, {})
        eventually(lambda: box.got)
        workspace.halt("*")
        eventually(lambda: len(box.got) == 2)
    assert [json.loads(body)["text"][:10] for _, body in box.got] == ["50 events:", "HALT of ev"]


def test_a_url_in_the_wrong_place_is_not_shown(workspace):
    for extra in (["http://a/hunter2"], ["http://a/hunter2"] * 2):
        done = run("watch", "--notify", "http://127.0.0.1:1/", *extra)
        assert ("before each URL" in done.stderr, "hunter2" in done.stderr) == (True, False)
