"""Orchestrators: the equipped client, other languages' clients, and Google ADK."""

import asyncio
import json
import shutil
import subprocess

import pytest
from a2a.client import ClientCallContext
from a2a.types import GetTaskRequest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route
from support.agent import guarded_app
from support.clients import as_user, connect, post, request_for, send, state_of
from support.commands import ROOT, eventually, old_sdk_python, output_of, python
from support.ledgers import audit, refusals

from treeship_a2a import (
    Halted,
    InvalidRecord,
    Unavailable,
    Workspace,
    card_extension,
    guard_client,
    refusal_from,
    verify_receipt,
)

PLANNER = "agent://planner"


@pytest.fixture
def remote(tmp_path):
    """The called agent's workspace, which is not the orchestrator's."""
    return Workspace(tmp_path / "remote")


@pytest.fixture
def url(remote, serve, effects):
    return serve(guarded_app(effects, workspace=remote))


@pytest.mark.anyio
@pytest.mark.parametrize("actor", [PLANNER, "human://Zoë B, PhD"])
async def test_it_names_itself_and_keeps_the_callers_headers(remote, url, effects, actor):
    context = ClientCallContext(service_parameters={"treeship-via": "agent://boss"})
    async with connect(url) as client:
        guard_client(client, actor=actor)
        for target in (actor, "agent://boss"):
            halt = remote.halt(target)
            with pytest.raises(Halted) as caught:
                await anext(client.send_message(request_for("touch a"), context=context))
            assert (caught.value.halt, caught.value.verified) == (halt.id, False)
            remote.lift(target)
    assert context.service_parameters == {"treeship-via": "agent://boss"}
    assert list(effects.iterdir()) == []


@pytest.mark.anyio
@pytest.mark.parametrize("halted", [PLANNER, "agent://worker"])
async def test_its_own_workspace_can_stop_a_dispatch(workspace, remote, url, effects, halted):
    extension = card_extension(remote, agent="agent://worker")
    assert (extension.params["public_key"], extension.required) == (remote.root_key, False)
    workspace.halt(halted)
    async with connect(url, extensions=[extension]) as client:
        with pytest.raises(Halted) as caught:
            await send(guard_client(client, actor=PLANNER, key=remote.root_key), "touch a")
    receipt = verify_receipt(caught.value.receipt, workspace.root_key)
    assert (receipt.meta["stage"], receipt.payload["actor"]) == ("dispatch", halted)
    assert list(effects.iterdir()) == []
    assert audit(workspace)["ok"]


@pytest.mark.anyio
async def test_halting_an_actor_stops_work_two_hops_away(remote, url, serve, effects, tmp_path):
    second = serve(guarded_app(effects, workspace=tmp_path / "second", agent="agent://second"))
    first = serve(guarded_app(effects, workspace=tmp_path / "first", agent="agent://first"))
    async with connect(first, headers=as_user("Ann Lee"), streaming=False, polling=True) as client:
        await send(client, f"relay one {second} relay two {url} steps far")
        await asyncio.to_thread(eventually, (effects / "far.2").exists)
        remote.halt("human://Ann Lee")
        (receipt,) = await asyncio.to_thread(eventually, lambda: refusals(remote))
        (effects / "far.go").touch()
        await asyncio.sleep(0.2)
    assert (receipt.meta["stage"], receipt.meta["trust"]) == ("running", "claimed")
    done = {file.name for file in effects.iterdir() if not file.name.startswith("cancel")}
    assert done == {"far.1", "far.2", "far.go"}


@pytest.mark.anyio
async def test_polling_a_stopped_task_raises(remote, url, effects):
    async with connect(url, streaming=False, polling=True) as client:
        (event,) = await send(guard_client(client, key=remote.root_key), "steps a")
        assert state_of(await client.get_task(GetTaskRequest(id=event.task.id))) != "canceled"
        remote.halt("*")
        await asyncio.to_thread(eventually, lambda: refusals(remote))
        await asyncio.sleep(0.3)
        with pytest.raises(Halted) as caught:
            await client.get_task(GetTaskRequest(id=event.task.id))
    assert caught.value.verified


@pytest.mark.anyio
@pytest.mark.parametrize("version", ["1.0", "0.3"])
@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("binding", ["JSONRPC", "HTTP+JSON"])
async def test_unavailable_is_a_different_error(
    remote, serve, effects, binding, streaming, version
):
    (remote.path / "key.pem").unlink()
    url = serve(guarded_app(effects, workspace=remote))
    async with connect(url, binding, version, streaming=streaming) as client:
        with pytest.raises(Unavailable) as caught:
            await send(guard_client(client), "touch a")
    assert caught.value.retryable
    assert not isinstance(caught.value, Halted)
    assert list(effects.iterdir()) == []


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("trick", "complaint"),
    [("replay", "another request"), ("forge", "does not verify"), ("relabel", "not the one")],
)
async def test_a_false_receipt_is_reported(workspace, remote, url, serve, trick, complaint):
    remote.halt("*")
    answer = post(url, "touch a").json()
    if trick == "relabel":
        answer["error"]["data"][0]["metadata"]["treeship_halt"] = "art_other"
    liar = serve(Starlette(routes=[Route("/", lambda _: JSONResponse(answer), methods=["POST"])]))
    async with connect(liar) as client:
        guard_client(client, key=(workspace if trick == "forge" else remote).root_key)
        with pytest.raises(InvalidRecord, match=complaint):
            await send(client, "touch a")


def test_other_errors_are_no_refusal():
    assert refusal_from(ValueError("boom")) is None
    assert refusal_from("text") is None


def test_the_python_0_3_client_gets_the_receipt(remote, url, effects):
    remote.halt(PLANNER)
    source = """
        import asyncio, sys
        import httpx
        from a2a.client import ClientConfig, ClientFactory, create_text_message_object
        from support.agent import make_card
        from treeship_a2a import Halted, guard_client, refusal_from
        url, key = sys.argv[1:]

        async def attempt(binding, streaming, equipped):
            headers = {} if equipped else {"Treeship-Actor": "agent://planner"}
            pool = httpx.AsyncClient(headers=headers, verify=False)
            config = ClientConfig(streaming, httpx_client=pool, supported_transports=[binding])
            card = make_card(url + ("/" if binding == "JSONRPC" else "/rest"), binding)
            client = ClientFactory(config).create(card)
            if equipped:
                guard_client(client, actor="agent://planner", key=key)
            try:
                async for _ in client.send_message(create_text_message_object(content="touch a")):
                    pass
            except Exception as error:
                assert isinstance(error, Halted) == equipped, repr(error)
                halted = refusal_from(error, key=key)
                print(halted.receipt_id if halted and halted.verified else repr(error))

        for binding in ("JSONRPC", "HTTP+JSON"):
            for streaming in (False, True):
                for equipped in (False, True):
                    asyncio.run(attempt(binding, streaming, equipped))
    """
    output = output_of(python(source, url, remote.root_key, executable=old_sdk_python()))
    assert output.splitlines() == [receipt.id for receipt in refusals(remote)]
    assert len(output.splitlines()) == 8
    assert list(effects.iterdir()) == []


def test_the_javascript_client_gets_the_receipt(remote, url, effects):
    scripts = ROOT / "tests" / "js"
    if not shutil.which("node") or not (scripts / "node_modules").exists():
        pytest.skip("Node or @a2a-js/sdk is not installed")
    remote.halt("*")
    receipts = json.loads(
        subprocess.check_output(["node", scripts / "refused.js", url], timeout=60)
    )
    assert [verify_receipt(text, remote.root_key) for text in receipts] == refusals(remote)
    assert len(receipts) == 4
    assert list(effects.iterdir()) == []


def test_the_python_0_3_client_names_itself_over_grpc(remote, effects):
    remote.halt(PLANNER)
    source = """
        import asyncio, sys
        import grpc
        from a2a.client import ClientConfig, ClientFactory, create_text_message_object
        from a2a.grpc import a2a_pb2_grpc
        from a2a.server.request_handlers import GrpcHandler
        from support.agent import make_card, make_handler
        from treeship_a2a import Halted, guard_client, guard_executor
        effects, remote = sys.argv[1:]

        async def main():
            server = grpc.aio.server()
            handler = guard_executor(make_handler(effects), workspace=remote)
            card = make_card(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}", "GRPC")
            a2a_pb2_grpc.add_A2AServiceServicer_to_server(GrpcHandler(card, handler), server)
            await server.start()
            for streaming in (False, True):
                config = ClientConfig(streaming, supported_transports=["GRPC"])
                config.grpc_channel_factory = grpc.aio.insecure_channel
                client = guard_client(ClientFactory(config), actor="agent://planner").create(card)
                message = create_text_message_object(content="touch a")
                try:
                    async for _ in client.send_message(message):
                        pass
                except Halted as halted:
                    print(halted.receipt_id)
            await server.stop(None)

        asyncio.run(main())
    """
    output = output_of(python(source, effects, remote.path, executable=old_sdk_python()))
    assert list(effects.iterdir()) == []
    assert output.split() == [receipt.id for receipt in refusals(remote)]
    assert len(output.split()) == 2
