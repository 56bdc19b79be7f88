"""Real a2a-sdk clients, and raw HTTP for what no client would send."""

from contextlib import asynccontextmanager
from uuid import uuid4

import httpx
from a2a.client import ClientConfig, ClientFactory
from a2a.helpers import new_text_message
from a2a.types import GetTaskRequest, Role, SendMessageRequest, TaskState

from support.agent import make_card

#: Making an SSL context for each request would be most of the test run. Nothing here uses TLS.
http = httpx.Client(verify=False, timeout=30, limits=httpx.Limits(max_keepalive_connections=0))


def as_user(name):
    return {"Authorization": f"Bearer {name}"}


def claiming(actor):
    return {"Treeship-Actor": actor}


@asynccontextmanager
async def connect(url, binding="JSONRPC", version="1.0", headers=None, extensions=(), **config):
    address = url + ("/rest" if binding == "HTTP+JSON" else "/")
    async with httpx.AsyncClient(headers=headers, timeout=30, verify=False) as pool:
        config = ClientConfig(httpx_client=pool, supported_protocol_bindings=[binding], **config)
        yield ClientFactory(config).create(make_card(address, binding, version, extensions))


def request_for(text, task=None):
    message = new_text_message(text, role=Role.ROLE_USER)
    if task:
        message.task_id, message.context_id = task.id, task.context_id
    return SendMessageRequest(message=message)


async def send(client, text, task=None):
    return [event async for event in client.send_message(request_for(text, task))]


async def stored(client, events):
    """The task of these events, as the server's store now has it."""
    first = events[0]
    return await client.get_task(GetTaskRequest(id=first.task.id or first.status_update.task_id))


def state_of(task_or_event):
    carrier = task_or_event
    if not hasattr(carrier, "status"):
        carrier = carrier.task if carrier.HasField("task") else carrier.status_update
    return TaskState.Name(carrier.status.state).removeprefix("TASK_STATE_").lower()


def rpc_body(text, method="SendMessage", **configuration):
    message = {"messageId": uuid4().hex, "role": "ROLE_USER", "parts": [{"text": text}]}
    params = {"message": message, **({"configuration": configuration} if configuration else {})}
    return {"jsonrpc": "2.0", "id": 7, "method": method, "params": params}


def post(url, text, headers=(), **configuration):
    headers = httpx.Headers(headers or {})
    headers["A2A-Version"] = "1.0"
    return http.post(url + "/", json=rpc_body(text, **configuration), headers=headers)


def refusal_in(response):
    """The `treeship_*` keys of a response, or {} if it is no refusal."""
    document = response.json()
    if error := document.get("error"):
        details = error.get("data") or error.get("details") or [{}]
        return details[0].get("metadata", {})
    status = document.get("result", document).get("task", {}).get("status", {})
    return status.get("message", {}).get("metadata", {})


def outcome(url, effects, headers=()):
    """Send a task, and return `served`, `halted` or `unavailable` once its effect agrees."""
    name = uuid4().hex
    verdict = refusal_in(post(url, f"touch {name}", headers)).get("treeship_refusal", "served")
    assert (effects / name).exists() == (verdict == "served")
    return verdict
