"""The console's API: tokens, rights, and orders."""

import json
import subprocess

import pytest
from starlette.routing import Mount
from support.agent import guarded_app
from support.clients import as_user, http, outcome
from support.commands import COMMAND
from support.ledgers import records, refuse
from support.traces import final_status, start

from treeship_a2a.admin.tokens import TOKEN_RIGHTS, Tokens
from treeship_a2a.console import create_app

CRAWLER = "agent://crawler"
ROUTES = {
    ("POST", "/api/halt"): "halt",
    ("POST", "/api/alertmanager"): "halt",
    ("POST", "/api/lift"): "lift",
    ("GET", "/api/halts"): "view",
    ("GET", "/api/gates"): "view",
    ("GET", "/api/tasks"): "view",
    ("GET", "/api/history"): "view",
    ("GET", "/api/receipts"): "view",
    ("GET", "/api/receipts/{id}"): "view",
    ("GET", "/api/events"): "view",
    ("GET", "/api/ready"): "view",
    ("GET", "/api/me"): None,
}


@pytest.fixture
def url(workspace, serve):
    return serve(create_app())


def token(workspace, name, *rights):
    return as_user(Tokens(workspace.path).add(name, rights or TOKEN_RIGHTS))


def test_the_description_lists_every_route(url):
    paths = http.get(url + "/openapi.json").json()["paths"]
    assert {(method.upper(), path) for path in paths for method in paths[path]} == set(ROUTES)
    assert {route.path for route in create_app().routes} == {
        "/",
        "/page/{name}",
        "/openapi.json",
        *paths,
    }
    assert "default-src 'none'" in http.get(url).headers["content-security-policy"]


@pytest.mark.parametrize(("method", "path"), ROUTES)
def test_each_route_with_no_token_and_with_each_right(workspace, url, method, path):
    workspace.halt(CRAWLER)
    needed = ROUTES[method, path]

    def status(headers, suffix=""):
        body = {"actor": "*" if needed == "halt" else CRAWLER}
        body = {"alerts": []} if "alert" in path else body
        address = url + path.replace("{id}", "2") + suffix
        with http.stream(method, address, json=body, headers=headers) as response:
            return response.status_code

    secret = Tokens(workspace.path).add("full", TOKEN_RIGHTS)
    assert status({}) == status(as_user("tsa_guess")) == status(as_user("../workspace")) == 401
    assert status({"Cookie": f"token={secret}"}, f"?token={secret}") == 401
    for right in set(TOKEN_RIGHTS) - {needed} if needed else ():
        assert status(token(workspace, right, right)) == 403
    assert len(records(workspace)) == 3
    assert status(token(workspace, "enough", needed or "halt")) == 200
    assert len(records(workspace)) == 3 + (method == "POST" and "alert" not in path)


def test_orders_are_signed_with_the_tokens_name(any_workspace, serve, effects):
    url, agent = serve(create_app()), serve(guarded_app(effects))
    alerts, ann = token(any_workspace, "pager", "halt"), token(any_workspace, "ann")
    alert = {"alerts": ["a body of its own"]}
    assert http.post(url + "/api/halt?actor=*&actor=a://b", headers=alerts).status_code == 400
    halted = http.post(url + "/api/halt?actor=*&duration=1h", json=alert, headers=alerts).json()
    assert "gates" not in halted["enforcement"]
    assert outcome(agent, effects) == "halted"
    assert http.post(url + "/api/halt?actor=*&duration=1m", headers=alerts).status_code == 409
    lifted = http.post(url + "/api/lift", json={"actor": "*"}, headers=ann).json()
    assert lifted["halt"] == halted["halt"]
    assert outcome(agent, effects) == "served"
    assert [r.meta["by"] for r in records(any_workspace, "halt.v1")] == ["token:pager", "token:ann"]


@pytest.mark.parametrize(
    ("body", "headers", "status", "cause"),
    [
        ('{"actor": "*"}', {"Origin": "https://elsewhere.example"}, 403, "another site"),
        ('{"actor": "*"}', {"Origin": "null"}, 403, "another site"),
        ('{"actor": "*"}', {"Sec-Fetch-Site": "same-site"}, 403, "another site"),
        ('{"actor": "crawler"}', {}, 400, "agent://crawler"),
        ('{"actor": "*", "halted_by": "someone else"}', {}, 400, "halted_by"),
        ('{"actor": "*", "expires_at": "2999-01-01T00:00"}', {}, 400, "time zone"),
        ('{"actor": 3}', {}, 400, "actor"),
        ("[" * 10_000, {}, 400, "body"),
        (" " * 300_000, {}, 413, "at most"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_orders_write_nothing(workspace, url, body, headers, status, cause):
    response = http.post(url + "/api/halt", content=body, headers=headers | token(workspace, "a"))
    assert (response.status_code, cause in response.json()["error"]) == (status, True)
    assert workspace.halts() == []


def test_receipts_come_in_pages(workspace, url):
    workspace.halt("*")
    headers, ids = token(workspace, "a"), [error.receipt_id for error in refuse(CRAWLER, 5)]
    seen, query = [], {"limit": 2}
    while query.get("before_seq", 0) is not None:
        page = http.get(url + "/api/receipts", params=query, headers=headers).json()
        seen += [receipt["id"] for receipt in page["receipts"]]
        query["before_seq"] = page["next"]
    assert seen == ids[::-1]
    assert http.get(f"{url}/api/receipts/{ids[0]}", headers=headers).json()["verifies"]
    assert http.get(f"{url}/api/receipts/999", headers=headers).status_code == 404
    assert http.get(f"{url}/api/receipts?limit=9999", headers=headers).status_code == 400


def test_the_stream_is_live_and_ends_with_its_token(workspace, url, cli):
    secret = cli.json("tokens", "add", "ann", "--rights", "view")["token"]
    assert all(secret.encode() not in f.read_bytes() for f in (workspace.path / "tokens").iterdir())
    with http.stream("GET", url + "/api/events", headers=as_user(secret)) as response:
        lines = response.iter_lines()
        halt = workspace.halt(CRAWLER)
        assert any(halt.id in line for line in lines)
        receipt_id = refuse(CRAWLER)[0].receipt_id
        assert any(receipt_id in line for line in lines)
        cli("tokens", "revoke", "ann")
        list(lines)
    assert http.get(url + "/api/me", headers=as_user(secret)).status_code == 401
    assert cli.json("tokens", "list")["tokens"] == []


def test_mounted_beside_an_agent_it_can_do_only_what_its_key_may(
    workspace, serve, effects, cli, tmp_path
):
    public = cli.json("keys", "new", "--out", tmp_path / "alert.pem")["public_key"]
    cli("keys", "add", public, "--name", "console", "--role", "alert")
    app = guarded_app(effects)
    app.routes.append(Mount("/console", create_app(key_file=tmp_path / "alert.pem")))
    url, headers = serve(app), token(workspace, "ann")
    for actor in ("*", CRAWLER):
        answer = http.post(url + "/console/api/halt", json={"actor": actor}, headers=headers)
        assert answer.json()["status"] == "halted"
    refused = http.post(url + "/console/api/lift", json={"actor": "*"}, headers=headers)
    assert (refused.status_code, outcome(url, effects)) == (403, "halted")
    me = http.get(url + "/console/api/me", headers=headers).json()
    assert me["usable_rights"] == ["view", "halt"]


def test_readiness(workspace, url):
    headers = token(workspace, "probe", "view")
    assert http.get(url + "/api/ready", headers=headers).status_code == 200
    workspace.location.ledger_file.unlink()
    assert http.get(url + "/api/ready", headers=headers).status_code == 503


def test_only_the_first_start_prints_a_way_in(workspace):
    secrets = []
    for _ in range(2):
        command = [*COMMAND, "console", "--port", "0", "--format", "json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as console:
            try:
                started = json.loads(console.stdout.readline())
                secrets.append(started["token"])
                assert started["url"].startswith("http://127.0.0.1:")
                me = http.get(started["url"] + "api/me", headers=as_user(secrets[0])).json()
                assert me["rights"] == list(TOKEN_RIGHTS)
            finally:
                console.terminate()
    assert secrets[1] is None


def test_tasks_a_dry_run_and_a_halt_of_one_task(workspace, url, serve, effects):
    agent = serve(guarded_app(effects))
    task_id, everything = start(agent, "steps", "ann"), token(workspace, "a")
    (row,) = http.get(url + "/api/tasks?actor=ann&since=1h", headers=everything).json()["tasks"]
    assert (row["task_id"], row["state"]) == (task_id, "running")
    order = {"actor": f"task://{task_id}", "dry_run": True}
    assert http.post(url + "/api/halt", json=order, headers=everything).json()["total"] == 1
    blind = token(workspace, "b", "halt")
    assert http.post(url + "/api/halt", json=order, headers=blind).status_code == 403
    assert workspace.halts() == []
    http.post(url + "/api/halt", json={**order, "dry_run": False}, headers=blind)
    assert final_status(agent, task_id, "ann")["state"] == "TASK_STATE_CANCELED"


def test_alertmanagers_webhook(workspace, url):
    pager = token(workspace, "pager", "halt")

    def send(status="firing", began="1", **labels):
        labels = {"alertname": "Runaway", "actor": CRAWLER, "duration": "1h"} | labels
        alert = {"status": status, "labels": labels, "fingerprint": "f", "startsAt": began}
        body = {"version": "4", "alerts": [{"status": "firing", "labels": {}}, alert]}
        return http.post(url + "/api/alertmanager", json=body, headers=pager)

    def outcome_of(*words):
        return send(*words).json()["alerts"][1]["status"]

    assert [outcome_of(), outcome_of(), outcome_of("resolved")] == ["halted", "repeat", "ignored"]
    ((halt),) = workspace.halts()
    assert (halt.reason, halt.halted_by, bool(halt.expires_at)) == ("Runaway", "token:pager", True)
    workspace.lift(CRAWLER)
    assert [outcome_of(), outcome_of("firing", "2")] == ["repeat", "halted"]
    assert send(actor="crawler").status_code == 400
    assert send(began="3", duration="2h").json()["alerts"][1]["status"] == "halted"
    assert outcome_of("firing", "4") == "halted"
    workspace.lift(CRAWLER)
    assert (outcome_of("firing", "4"), workspace.halts()) == ("repeat", [])
