"""The middleware, under uvicorn: what it refuses, how it says so, and what it leaves alone."""

import json
import socket

import pytest
from a2a.types import CancelTaskRequest, ListTasksRequest, TaskPushNotificationConfig
from a2a.utils.errors import A2AError, UnsupportedOperationError
from starlette.responses import StreamingResponse
from starlette.routing import Route, WebSocketRoute
from starlette.testclient import TestClient
from support.agent import guarded_app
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
    stored,
)
from support.commands import eventually, run
from support.ledgers import audit, refusals

from treeship_a2a import Halted, refusal_from, verify_receipt
from treeship_a2a.integrations.protocol import MAX_BODY_BYTES

CRAWLER = "agent://crawler"
V1 = {"A2A-Version": "1.0"}


@pytest.fixture
def url(workspace, serve, effects):
    return serve(guarded_app(effects))


@pytest.mark.anyio
@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("version", ["1.0", "0.3"])
@pytest.mark.parametrize("binding", ["JSONRPC", "HTTP+JSON"])
async def test_served_refused_and_served_again(
    workspace, url, effects, binding, version, streaming
):
    async with connect(url, binding, version, as_user("crawler"), streaming=streaming) as client:
        assert state_of((await send(client, "touch before"))[-1]) == "completed"
        halt = workspace.halt(CRAWLER, reason="the secret reason")
        with pytest.raises(A2AError) as caught:
            await send(client, "touch during")
        workspace.lift(CRAWLER)
        await send(client, "touch after")

    assert {file.name for file in effects.iterdir()} == {"before", "after"}
    halted = refusal_from(caught.value, key=workspace.root_key)
    assert isinstance(halted, Halted)
    assert (halted.halt, halted.verified) == (halt.id, True)
    (receipt,) = refusals(workspace)
    assert (receipt.id, receipt.meta["stage"]) == (halted.receipt_id, "admission")
    assert receipt.meta["message_id"]
    assert b"during" not in receipt.encode()
    assert audit(workspace)["ok"]


def test_the_shapes_on_the_wire(workspace, url):
    halt = workspace.halt("*", reason="the secret reason")
    rpc = post(url, "touch a")
    rest = http.post(url + "/rest/message:send", json=rpc_body("touch a")["params"], headers=V1)
    assert (rpc.status_code, rpc.json()["id"], rpc.json()["error"]["code"]) == (200, 7, -32004)
    assert rest.status_code == 403
    for response, name in ((rpc, "data"), (rest, "details")):
        error = response.json()["error"]
        info, keys = error[name][0], refusal_in(response)
        assert info["@type"] == "type.googleapis.com/google.rpc.ErrorInfo"
        assert (info["reason"], info["domain"]) == ("UNSUPPORTED_OPERATION", "a2a-protocol.org")
        receipt = verify_receipt(keys["treeship_receipt"], workspace.root_key)
        assert (keys["treeship_halt"], keys["treeship_receipt_id"]) == (halt.id, receipt.id)
        assert receipt.payload["actor"] == "unknown://anonymous"
        assert error["message"].startswith("halted (do not retry):")
        assert halt.id in error["message"]
        assert receipt.id in error["message"]
        assert "secret" not in response.text


def spellings():
    call = rpc_body("touch effect")
    text, rest = json.dumps(call), json.dumps(call["params"])
    return {
        "no content type": ("/", text.encode()),
        "UTF-16": ("/", text.encode("utf-16")),
        "a BOM": ("/", text.encode("utf-8-sig")),
        "no id": ("/", json.dumps({k: v for k, v in call.items() if k != "id"})),
        "an escaped method": ("/", text.replace("SendMessage", "Send\\u004dessage")),
        "a decoy method": ("/", '{"method": "GetTask", ' + text[1:]),
        "padding first": ("/", " " * 2_000_000 + text),
        "a body past the limit": ("/", " " * MAX_BODY_BYTES + text),
        "a percent-encoded path": ("/rest/%6dessage%3Asend", rest),
        "a tenant": ("/rest/.well-known/message:send", rest),
        "a decoy in a REST body": ("/rest/message:send", '{"method": "GetTask", ' + rest[1:]),
    }


@pytest.mark.parametrize("name", spellings())
def test_every_spelling_that_the_sdk_runs_is_refused(workspace, url, effects, name):
    path, body = spellings()[name]
    http.post(url + path, content=body, headers=V1)
    eventually((effects / "effect").exists)
    (effects / "effect").unlink()

    workspace.halt("*")
    assert refusal_in(http.post(url + path, content=body, headers=V1))["treeship_receipt"]
    assert [receipt.meta["stage"] for receipt in refusals(workspace)] == ["admission"]
    assert not (effects / "effect").exists()


@pytest.mark.parametrize(
    ("body", "refused"),
    [
        (b'{"jsonrpc": "2.0", "id": 1, "method": "SomethingNew"}', True),
        (b'[{"jsonrpc": "2.0", "method": "GetTask"}, {"jsonrpc": "2.0", "method": "x"}]', True),
        (b'{"method": "message/send"}', True),
        (b"[" * 100_000, True),
        (b'{"jsonrpc": "2.0", "method": "x", "id": 1' + b"0" * 5000 + b"}", True),
        (
            b'{"jsonrpc": "2.0", "method": "x", "params": {"message": {"messageId": "\\ud800"}}}',
            True,
        ),
        (b'{"jsonrpc": "2.0", "method": "x", "id": "\\ud800", "params": {"message": 3}}', True),
        (b'{"method": "card", "amount": 3}', False),
        (b'{"jsonrpc": "2.0", "method": ["x"]}', False),
        (b"\xff\xfe\x00", False),
        (b"null", False),
        (b"", False),
        (bytes(range(256)) * 4000, False),
    ],
    ids=lambda value: str(value)[:40],
)
def test_odd_bodies_are_refused_or_passed_on_whole(workspace, url, body, refused):
    workspace.halt("*")
    response = http.post(url + "/echo", content=body)
    assert response.status_code == 200
    assert refusal_in(response)["treeship_receipt"] if refused else response.content == body


def test_a_newline_after_a_rest_path_is_refused(workspace, url):
    workspace.halt("*")
    assert (
        http.post(url + "/message:send%0A", json=rpc_body("touch a")["params"]).status_code == 403
    )


@pytest.mark.anyio
@pytest.mark.parametrize("binding", ["JSONRPC", "HTTP+JSON"])
async def test_reading_and_cancelling_work_under_a_halt(workspace, url, effects, binding):
    async with connect(url, binding, headers=as_user("crawler")) as client:
        events = await send(client, "ask question")
        workspace.halt(CRAWLER)
        task = await stored(client, events)
        assert [each.id for each in (await client.list_tasks(ListTasksRequest())).tasks] == [
            task.id
        ]
        with pytest.raises(UnsupportedOperationError, match="halted"):
            await send(client, "touch answer", task)
        with pytest.raises(UnsupportedOperationError, match="halted"):
            await client.create_task_push_notification_config(
                TaskPushNotificationConfig(task_id=task.id, url=url + "/echo")
            )
        assert state_of(await client.cancel_task(CancelTaskRequest(id=task.id))) == "canceled"
    assert http.get(url + "/.well-known/agent-card.json").json()["name"] == "worker"
    assert [receipt.meta["task_id"] for receipt in refusals(workspace)] == [task.id] * 2
    assert not (effects / "answer").exists()


def test_long_headers_never_get_a_halted_caller_in(workspace, serve, effects):
    url = serve(guarded_app(effects), h11_max_incomplete_event_size=1 << 20)
    workspace.halt(CRAWLER)
    many = " ".join(f"agent://padding/{number:070}" for number in range(250))
    assert outcome(url, effects, {"Treeship-Via": many}) == "served"
    assert outcome(url, effects, {"Treeship-Via": f"{many} {CRAWLER}"}) == "halted"
    assert outcome(url, effects, claiming(CRAWLER + "/" * 9000)) == "halted"
    assert outcome(url, effects, {"Treeship-Via": many * 3, **as_user("crawler")}) == "halted"
    hidden = post(url, "touch hidden", {"Treeship-Via": f"{many} {many} {CRAWLER}"})
    assert hidden.status_code == 431
    assert "32768 bytes" in hidden.text
    assert not (effects / "hidden").exists()
    assert audit(workspace)["ok"]


def test_a_callers_text_stays_text_in_the_terminal(workspace, url, effects):
    workspace.halt("*")
    name = "agent://x\u009b2J\u202e".encode()
    assert outcome(url, effects, [(b"Treeship-Actor", name)]) == "halted"
    eventually(lambda: "agent://x" in run("status").stdout)
    for command in (["log"], ["show", refusals(workspace)[0].id], ["status"]):
        assert "agent://x\\x9b2J\\u202e" in run(*command).stdout


def test_an_admitted_body_is_not_read_and_a_stream_is_not_buffered(workspace, serve, effects):
    async def answer_at_once(_request):
        return StreamingResponse(iter([b"first"]))

    app = guarded_app(effects)
    app.routes.append(Route("/early", answer_at_once, methods=["POST"]))
    workspace.halt(CRAWLER)
    with socket.create_connection(("127.0.0.1", serve(app).rpartition(":")[2]), 10) as raw:
        raw.sendall(b"POST /early HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n")
        assert raw.recv(100).startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize("halted", [False, True])
def test_the_app_sees_a_real_disconnect_and_no_other(workspace, serve, effects, halted):
    seen = []

    class Listener:
        async def __call__(self, _scope, receive, _send):
            while not seen or seen[-1] != "http.disconnect":
                message = await receive()
                seen.append(message.get("body") or message["type"])

    app = guarded_app(effects)
    app.routes.append(Route("/listen", Listener()))
    workspace.halt("*" if halted else CRAWLER)
    with socket.create_connection(("127.0.0.1", serve(app).rpartition(":")[2])) as raw:
        raw.sendall(b"POST /listen HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\n\r\nhi")
        assert eventually(lambda: seen) == [b"hi"]
    eventually(lambda: seen == [b"hi", "http.disconnect"])


def test_it_works_beside_websockets_and_across_lifespans(workspace, effects):
    async def greet(websocket):
        await websocket.accept()
        await websocket.send_text("hello")
        await websocket.close()

    app = guarded_app(effects)
    app.routes.append(WebSocketRoute("/ws", greet))
    workspace.halt("*")
    for _ in range(2):
        with TestClient(app) as client, client.websocket_connect("/ws") as websocket:
            assert websocket.receive_text() == "hello"
            assert refusal_in(client.post("/", json=rpc_body("touch a")))["treeship_receipt"]
