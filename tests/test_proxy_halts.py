"""A halt reaches an agent behind the proxy, in any language."""

import asyncio
import json
import subprocess
from contextlib import suppress

import httpx
import pytest
from starlette.responses import Response
from support.agent import make_app
from support.clients import (
    as_user,
    claiming,
    connect,
    http,
    outcome,
    post,
    refusal_in,
    rpc_body,
    send,
    state_of,
)
from support.commands import eventually, old_sdk_python
from support.ledgers import audit, refusals
from support.servers import JS, serve_in_node
from support.traces import assert_grows, assert_still, halt, kinds_in

from treeship_a2a import refusal_from, verify_receipt

HEARSAY = "reported by the agent, not observed"
MODES = {
    "streaming": {},
    "blocking": {"streaming": False},
    "at once": {"streaming": False, "polling": True},
}


@pytest.fixture
def node(stack, effects):
    return stack.enter_context(serve_in_node(effects))


def named(name):
    return as_user(name) | claiming(f"agent://{name}")


async def ask(url, name, text, **config):
    """The last event, or what was raised."""
    async with connect(url, headers=named(name), **config) as client:
        try:
            return (await send(client, text))[-1]
        except Exception as error:
            return error


@pytest.mark.anyio
async def test_a_javascript_agents_tasks_are_cancelled(workspace, node, proxy, effects, cli):
    url = proxy(node.url, "--agent", "agent://js").url
    await ask(url, "bob", "work bob", **MODES["at once"])
    ways = {
        f"{binding}-{mode[0]}": {"binding": binding, **MODES[mode]}
        for binding in ("JSONRPC", "HTTP+JSON")
        for mode in MODES
    }
    calls = {
        name: asyncio.create_task(ask(url, "ann", f"work {name}", **way))
        for name, way in ways.items()
    }
    for name in ways:
        await asyncio.to_thread(assert_grows, effects / name)
    assert {row["agent"] for row in cli.json("tasks")["tasks"]} == {"agent://js"}
    output = (await asyncio.to_thread(cli, "halt", "agent://ann", "--wait")).stdout
    assert ("6 running tasks stopped" in output, HEARSAY in output) == (True, True)
    for name, call in calls.items():
        assert_still(effects / name)
        if not name.endswith("-a"):
            assert state_of(last := await call) == "canceled"
            assert refusal_from(last, key=workspace.root_key).verified
    assert_grows(effects / "bob")
    assert {
        (each.meta["executor"], HEARSAY in each.meta["note"]) for each in refusals(workspace)
    } == {("reported", True)}
    for way in ways.values():
        assert refusal_from(await ask(url, "ann", "touch late", **way)).receipt
    assert not (effects / "late").exists()
    assert any(HEARSAY in line for line in audit(workspace)["unproven"])


def test_the_javascript_client_finds_the_proxy_and_hears_of_the_stop(
    workspace, node, proxy, effects
):
    url = proxy(node.url).url
    with subprocess.Popen(
        ["node", JS / "stopped.js", url, "work a"], stdout=subprocess.PIPE
    ) as client:
        assert_grows(effects / "a")
        assert halt(workspace, "*")["confirmed"]
        status = json.loads(client.communicate(timeout=60)[0])
    assert_still(effects / "a")
    assert status["state"] == "TASK_STATE_CANCELED"
    assert verify_receipt(status["message"]["metadata"]["treeship_receipt"], workspace.root_key)
    receipts = json.loads(subprocess.check_output(["node", JS / "refused.js", url], timeout=60))
    assert [bool(verify_receipt(each, workspace.root_key)) for each in receipts] == [True] * 4


def test_a_task_that_will_not_cancel_is_a_survivor_until_it_ends(
    workspace, node, proxy, effects, cli
):
    url = proxy(node.url).url
    task_id = post(url, "deaf a", named("ann"), returnImmediately=True).json()["result"]["task"][
        "id"
    ]
    for target in (f"task://{task_id}", "*"):
        (survivor,) = halt(workspace, target, timeout=1)["survivors"]
        assert (survivor["task_id"], survivor["kind"]) == (task_id, "agent's task")
    (effects / "a.go").touch()
    assert halt(workspace, "ann")["confirmed"]


def test_finished_tasks_are_forgotten_and_logged(workspace, node, proxy, effects, cli):
    url = proxy(node.url).url
    task_id = post(url, "work a", named("ann"), returnImmediately=True).json()["result"]["task"][
        "id"
    ]
    assert [row["task_id"] for row in cli.json("tasks")["tasks"]] == [task_id]
    (effects / "a.go").touch()
    eventually(lambda: not cli.json("tasks")["tasks"])
    history = eventually(
        lambda: [r for r in cli.json("tasks", "--since", "1h")["tasks"] if r["ended_at"]]
    )
    assert [(row["task_id"], row["state"]) for row in history] == [(task_id, "completed")]
    assert halt(workspace, "*")["tasks"]["stopped"] == 0


def test_a_task_whose_client_has_gone_is_still_stopped(workspace, node, proxy, effects):
    url = proxy(node.url).url
    for name, method in (("a", "SendMessage"), ("b", "SendStreamingMessage")):
        with suppress(httpx.TimeoutException):
            body, headers = rpc_body(f"work {name}", method), {"A2A-Version": "1.0", **named("ann")}
            http.post(url, json=body, headers=headers, timeout=0.5)
        assert_grows(effects / name)
    assert halt(workspace, "ann")["tasks"]["stopped"] == 2
    for name in "ab":
        assert_still(effects / name)


@pytest.mark.anyio
@pytest.mark.parametrize("binding", ["JSONRPC", "HTTP+JSON"])
async def test_an_agent_of_protocol_0_3(workspace, spawn, proxy, effects, binding):
    bare = {"executable": old_sdk_python(), "factory": "support.agent:unguarded_from_environment"}
    url = proxy(spawn(**bare).url).url
    way = {"version": "0.3", "binding": binding}
    calls = {
        m: asyncio.create_task(ask(url, m[0], f"steps {m[0]}", **way, **MODES[m])) for m in MODES
    }
    await asyncio.to_thread(eventually, lambda: len([*effects.glob("*.2")]) == 3)
    for name in "sa":
        assert (await asyncio.to_thread(halt, workspace, name))["confirmed"]
    assert len([*effects.glob("cancel.*")]) == 2
    assert refusal_from(await calls["streaming"], key=workspace.root_key).verified
    state = await asyncio.to_thread(halt, workspace, "b", timeout=3)  # whose id is never told
    assert kinds_in(state) == ["delegated task"]
    assert refusal_from(await calls["blocking"]).receipt


def test_no_spelling_that_an_agent_might_take_gets_past(workspace, serve, proxy):
    arrived = []

    async def lenient(scope, receive, send):
        if scope.get("method") == "POST" and not (await receive()).get("more_body"):
            arrived.append(scope["path"])
        await Response()(scope, receive, send)

    url = proxy(serve(lenient, lifespan="off")).url
    workspace.halt("*")
    tries = [("/rest/MESSAGE:Send/", b"{}"), ("/message%3Astream;a", b"{}")]
    tries += [
        ("/", body) for body in (b'{"Method": "SendMessage"}', b'{"method": "message/send"} junk')
    ]
    tries += [("/", b'{"method": "SendMessage", "method": "GetTask"}')]
    for path, body in tries:
        assert refusal_in(http.post(url + path, content=body))["treeship_receipt"]
    assert http.post(url + "/a", json={"jsonrpc": "2.0", "method": "GetTask"}).status_code == 200
    assert arrived == ["/a"]


def test_callers_from_a_gateways_header(workspace, serve, proxy, effects, cli):
    upstream, header = serve(make_app(effects)), ["--caller-header", "X-User"]
    assert "TREESHIP_A2A_GATEWAY_SECRET" in cli("proxy", upstream, *header, code=1).stderr
    url = proxy(upstream, *header, TREESHIP_A2A_GATEWAY_SECRET="shared").url
    workspace.halt("*", exempt_agents=["ops"])
    for secret, expected in (("shared", "served"), ("guess", "halted")):
        assert outcome(url, effects, {"X-User": "ops", "X-Gateway-Secret": secret}) == expected
