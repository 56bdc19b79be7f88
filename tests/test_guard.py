"""Attaching the executor guard, and the tasks that only it can catch."""

import asyncio
import copy
import gc
import json
import time
from dataclasses import dataclass
from types import SimpleNamespace

import grpc
import pytest
from a2a.client import ClientConfig, ClientFactory
from a2a.server.agent_execution import RequestContext
from a2a.server.context import ServerCallContext
from a2a.server.request_handlers import GrpcHandler
from a2a.types import SendMessageRequest, a2a_pb2_grpc
from google.protobuf.json_format import ParseDict
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.responses import JSONResponse
from starlette.routing import Mount, Route
from support.agent import Worker, guarded_app, make_card, make_handler, make_routes
from support.clients import as_user, claiming, connect, outcome, post, send, state_of, stored
from support.commands import eventually
from support.ledgers import audit, overwrite_ledger, refusals

from treeship_a2a import (
    Halted,
    HaltMiddleware,
    Unavailable,
    Workspace,
    checkpoint,
    guard_client,
    guard_executor,
)
from treeship_a2a.gate.tasks import Run

CRAWLER = "agent://crawler"


def app_for(handler, **options):
    return Starlette(
        routes=make_routes(handler), middleware=[Middleware(HaltMiddleware, **options)]
    )


async def reaches(file):
    await asyncio.to_thread(eventually, file.exists)


def stages(workspace):
    return [receipt.meta["stage"] for receipt in refusals(workspace)]


@pytest.mark.anyio
async def test_a_task_admitted_and_then_queued_is_rejected_on_receipt(workspace, serve, effects):
    url = serve(guarded_app(effects))
    async with (
        connect(url, streaming=False, polling=True) as first,
        connect(url, headers=claiming(CRAWLER), streaming=False) as second,
    ):

        async def asks_after_waiting(self, name, _context, updater):
            await self.released(name)
            await updater.requires_input()
            updater.complete = updater.start_work = lambda: asyncio.sleep(0)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Worker, "wait", asks_after_waiting, raising=False)
            events = await send(first, "wait first")
            queued = asyncio.create_task(send(second, "touch queued", events[0].task))
            await asyncio.sleep(0.5)
            workspace.halt(CRAWLER)
            (effects / "first.go").touch()
            await queued
        await asyncio.to_thread(eventually, lambda: stages(workspace))
        await asyncio.sleep(0.2)
        task = await stored(first, events)
    assert (state_of(task), stages(workspace)) == ("rejected", ["receipt"])
    assert task.status.message.metadata["treeship_receipt_id"] == refusals(workspace)[0].id
    assert not (effects / "queued").exists()


@pytest.mark.anyio
@pytest.mark.parametrize("streaming", [False, True])
async def test_a_grpc_only_server(workspace, effects, streaming, tmp_path):
    server = grpc.aio.server()
    a2a_pb2_grpc.add_A2AServiceServicer_to_server(
        GrpcHandler(guard_executor(make_handler(effects))), server
    )
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    config = ClientConfig(
        streaming=streaming,
        supported_protocol_bindings=["GRPC"],
        grpc_channel_factory=grpc.aio.insecure_channel,
    )
    async with ClientFactory(config).create(make_card(address, "GRPC")) as client:
        guard_client(client, actor=CRAWLER, key=workspace.root_key, workspace=tmp_path / "own")
        running = asyncio.create_task(send(client, "steps a"))
        await reaches(effects / "a.2")
        workspace.halt(CRAWLER)
        with pytest.raises(Halted):
            await running
        with pytest.raises(Halted) as rejected:
            await send(client, "touch b")
    await server.stop(None)
    assert (state_of(rejected.value.task), rejected.value.verified) == ("rejected", True)
    assert stages(workspace) == ["running", "receipt"]
    assert not (effects / "b").exists()
    assert audit(workspace)["ok"]


@pytest.mark.parametrize("explicit", [False, True])
def test_an_executor_that_no_handler_runs_is_admission_only_until_guarded(
    workspace, serve, effects, caplog, cli, explicit
):
    executor, running = Worker(effects), []

    async def endpoint(request):
        params = ParseDict((await request.json())["params"], SendMessageRequest())
        context = RequestContext(ServerCallContext(), params)
        queue = SimpleNamespace(enqueue_event=lambda _event: asyncio.sleep(0))
        running.append(asyncio.create_task(executor.execute(context, queue)))
        return JSONResponse({"result": {}})

    if explicit:
        guard_executor(executor)
    app = Starlette(routes=[Route("/", endpoint, methods=["POST"])])
    app.add_middleware(HaltMiddleware)
    url = serve(app)
    for name in "ab":
        post(url, f"steps {name}", claiming(CRAWLER), returnImmediately=True)
        eventually((effects / f"{name}.2").exists)
    state = cli.json("halt", CRAWLER, "--timeout", 2)["enforcement"]
    assert state["confirmed"] == explicit
    assert outcome(url, effects, claiming(CRAWLER)) == "halted"
    assert state["tasks"]["stopped"] == 2 * explicit
    time.sleep(0.3)
    assert caplog.text.count("guard_executor") == (not explicit)
    assert any("admission only" in note for note in state["notes"]) != explicit


@pytest.mark.anyio
async def test_guarding_twice_signs_one_receipt(workspace, serve, effects):
    handler = guard_executor(guard_executor(make_handler(effects)))
    async with connect(serve(app_for(handler))) as client:
        running = asyncio.create_task(send(client, "steps a"))
        await reaches(effects / "a.2")
        workspace.halt("*")
        assert state_of((await running)[-1]) == "canceled"
    assert stages(workspace) == ["running"]


@pytest.mark.parametrize("actor", ["agent://billing", "agent://inner-caller", "agent://host"])
def test_a_running_task_obeys_each_of_two_middlewares(workspace, serve, effects, actor):
    inner = app_for(make_handler(effects), agent="agent://billing", actor=lambda _: "inner-caller")
    host = Starlette(routes=[Mount("/a", inner)])
    host.add_middleware(HaltMiddleware, agent="agent://host")
    post(serve(host) + "/a", "thread a to_thread", returnImmediately=True)
    eventually((effects / "a.1").exists)
    workspace.halt(actor)
    (effects / "a.go").touch()
    assert eventually(lambda: stages(workspace)) == ["running"]
    eventually((effects / "a.halted").exists)


@pytest.mark.anyio
async def test_with_no_middleware_long_claims_count_and_an_outage_ends_no_task(
    workspace, serve, effects
):
    url = serve(Starlette(routes=make_routes(guard_executor(make_handler(effects)))))
    workspace.halt(CRAWLER)
    assert outcome(url, effects, {"Treeship-Via": "agent://x " * 3400 + CRAWLER}) == "halted"
    ledger = workspace.location.ledger_file
    async with connect(url, streaming=False) as client:
        (asked,) = await send(guard_client(client, workspace=effects / "own"), "ask a")
        ledger.rename(ledger.with_name("aside"))
        await asyncio.sleep(0.1)
        with pytest.raises(Unavailable):
            await send(client, "touch refused", asked.task)
        ledger.with_name("aside").rename(ledger)
        await asyncio.sleep(0.1)
        assert state_of((await send(client, "touch retried", asked.task))[-1]) == "completed"
    assert not (effects / "refused").exists()


def test_an_executor_shared_by_two_apps_obeys_the_one_that_admitted(serve, effects, tmp_path):
    one, other = Workspace(tmp_path / "one"), Workspace(tmp_path / "other")
    executor = Worker(effects)
    urls = [serve(app_for(make_handler(effects, executor), workspace=w)) for w in (one, other)]
    other.halt("*")
    assert [outcome(url, effects) for url in urls] == ["served", "halted"]


def test_a_frozen_executor_and_a_call_context_that_the_app_logs(workspace, serve, effects):
    @dataclass(frozen=True)
    class Frozen:
        inner: Worker

        async def execute(self, context, event_queue):
            assert json.dumps(copy.deepcopy(context.call_context.state))
            await self.inner.execute(context, event_queue)

    url = serve(app_for(make_handler(effects, Frozen(Worker(effects)))))
    post(url, "steps a", returnImmediately=True)
    eventually((effects / "a.2").exists)
    workspace.halt("*")
    assert eventually(lambda: stages(workspace)) == ["running"]


@pytest.mark.anyio
async def test_an_outage_refuses_new_work_and_leaves_running_work(
    workspace, spawn, effects, tmp_path
):
    url = spawn().url
    async with connect(url) as client:
        running = asyncio.create_task(send(client, "steps a"))
        await reaches(effects / "a.2")
        (tmp_path / "garbage").write_bytes(b"garbage" * 1000)
        overwrite_ledger(workspace, tmp_path / "garbage")
        assert outcome(url, effects) == "unavailable"
        await asyncio.sleep(0.2)
        (effects / "a.go").touch()
        assert state_of((await running)[-1]) == "completed"


@pytest.mark.anyio
async def test_an_executors_own_failure_passes_through(workspace, serve, effects):
    async with connect(serve(guarded_app(effects)), streaming=False, polling=True) as client:
        events = await send(client, "no_such_behaviour a")
        await asyncio.sleep(0.3)
        assert state_of(await stored(client, events)) == "failed"


def test_nothing_is_kept_for_a_finished_task(workspace, serve, effects):
    def runs():
        gc.collect()
        return sum(type(each) is Run for each in gc.get_objects())

    url, before = serve(guarded_app(effects)), runs()
    for number in range(30):
        assert outcome(url, effects, as_user(number)) == "served"
    eventually(lambda: runs() <= before + 1)


def test_a_checkpoint_outside_a_guarded_task_is_an_error_not_permission():
    with pytest.raises(RuntimeError, match="no guarded task"):
        checkpoint()


@pytest.mark.parametrize(("guard", "middleware"), [(True, False), (False, True)])
def test_the_stricter_of_two_gates_decides_an_outage(workspace, serve, effects, guard, middleware):
    handler = guard_executor(make_handler(effects), strict=guard)
    url = serve(app_for(handler, strict=middleware))
    assert outcome(url, effects) == "served"
    workspace.location.ledger_file.unlink()
    assert outcome(url, effects) == "unavailable"
