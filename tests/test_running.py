"""A halt from another process stops running tasks, on servers of a2a-sdk 1.x and 0.3."""

import asyncio
import sys
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

import pytest
from a2a.types import CancelTaskRequest, TaskPushNotificationConfig
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route
from support import isolation
from support.clients import as_user, connect, request_for, send, state_of, stored
from support.commands import eventually, old_sdk_python
from support.ledgers import refusals
from support.servers import serve_in_process

from treeship_a2a import Halted, Workspace, guard_client, refusal_from, verify_receipt
from treeship_a2a.admin.status import give_halt

pytestmark = pytest.mark.anyio


@dataclass
class Agent:
    url: str
    version: str
    workspace: Workspace
    effects: Path

    def connect(self, user, binding="JSONRPC", **config):
        return connect(self.url, binding, self.version, as_user(user), **config)

    async def reaches(self, effect):
        await asyncio.to_thread(eventually, (self.effects / effect).exists)

    async def halt(self, name, patience=30, **terms):
        """Halt, wait for the gate as the command does, and return its count of tasks."""
        arguments = (self.workspace, f"agent://{name}", patience, 0)
        return (await asyncio.to_thread(give_halt, *arguments, **terms))["enforcement"]["tasks"]

    def release(self, name):
        (self.effects / f"{name}.go").touch()

    def steps(self, name):
        files = self.effects.glob(f"{name}.*")
        return sorted(file.suffix[1:] for file in files if file.suffix != ".go")

    def receipt_of(self, carrier):
        halted = refusal_from(carrier, key=self.workspace.root_key)
        return verify_receipt(halted.receipt, self.workspace.root_key)


@pytest.fixture(scope="module", params=["1.0", "0.3"])
def agent(request, tmp_path_factory):
    executable = old_sdk_python() if request.param == "0.3" else sys.executable
    directory = tmp_path_factory.mktemp("agent")
    with pytest.MonkeyPatch.context() as patch:
        isolation.isolate(directory, patch)
        workspace = Workspace()
        with serve_in_process(directory, executable) as served:
            yield Agent(served.url, request.param, workspace, directory)


@pytest.fixture
def name():
    """Both the caller and its task's effects."""
    return uuid4().hex


async def until_final(client, events):
    for _ in range(1000):
        task = await stored(client, events)
        if state_of(task) not in ("submitted", "working"):
            return task
        await asyncio.sleep(0.02)
    raise AssertionError("the task never ended")


@pytest.mark.parametrize("mode", ["blocking", "streaming", "return-immediately", "follow-up"])
async def test_a_five_step_task_stops_between_steps(agent, name, mode, serve):
    pushed, other = [], name + "-other"

    async def webhook(request):
        pushed.append(await request.body())
        return Response()

    hook = serve(Starlette(routes=[Route("/", webhook, methods=["POST"])]))
    config = {
        "streaming": mode == "streaming",
        "polling": mode == "return-immediately",
        "push_notification_config": TaskPushNotificationConfig(url=hook),
    }
    async with agent.connect(name, **config) as client, agent.connect(other) as bystander:
        earlier = (await send(client, f"ask {name}"))[-1].task if mode == "follow-up" else None
        call = asyncio.create_task(send(client, f"steps {name}", earlier))
        other_call = asyncio.create_task(send(bystander, f"steps {other}"))
        await agent.reaches(f"{name}.2")
        await agent.reaches(f"{other}.2")

        assert await agent.halt(name) == {"stopped": 1, "stopping": 0, "ignored": 0}
        agent.release(name)
        agent.release(other)
        events = await call
        task = await until_final(client, events)
        assert state_of((await other_call)[-1]) == "completed"

    assert (agent.steps(name), agent.steps(other)) == (["1", "2"], list("12345"))
    receipt = agent.receipt_of(task)
    assert state_of(task) == "canceled"
    assert task.status.message.parts[0].text.startswith("halted (do not retry):")
    expected = {"stage": "running", "executor": "ended", "task_id": task.id}
    assert receipt.meta.items() >= expected.items()
    assert (agent.effects / f"cancel.{task.id}").exists()
    if mode != "return-immediately":
        assert agent.receipt_of(events[-1]) == receipt
    await asyncio.to_thread(eventually, lambda: any(receipt.id.encode() in each for each in pushed))


@pytest.mark.parametrize(
    ("behaviour", "outcome", "streaming"),
    [
        ("silent", "ended", False),
        ("shrug", "ended", True),
        ("stubborn", "ignored_cancellation", False),
    ],
)
async def test_the_receipt_says_how_the_executor_took_it(
    agent, name, behaviour, outcome, streaming
):
    async with agent.connect(name, streaming=streaming) as client:
        call = asyncio.create_task(send(client, f"{behaviour} {name}"))
        await agent.reaches(f"{name}.1")
        counts = await agent.halt(name, patience=6.5)
        events = await call
        agent.release(name)
        await asyncio.sleep(0.1)
        assert state_of(await stored(client, events)) == state_of(events[-1]) == "canceled"
    assert agent.receipt_of(events[-1]).meta["executor"] == outcome
    assert counts["ignored"] == (outcome != "ended") == 1 - counts["stopped"]
    assert agent.steps(name) == ["1"]


@pytest.mark.parametrize("publishes", ["yes", "no"])
async def test_an_executor_that_blocks_the_loop(agent, name, publishes):
    async with agent.connect(name) as client:
        call = asyncio.create_task(send(client, f"blocking {name} {publishes}"))
        await agent.reaches(f"{name}.1")
        assert (await agent.halt(name, patience=0.5))["stopping"] == 1
        agent.release(name)
        assert agent.receipt_of((await call)[-1]).meta["executor"] == "ended"
    assert agent.steps(name) == ["1"]


async def test_cancelling_a_halted_task_does_not_call_off_the_stop(agent, name):
    async with agent.connect(name, streaming=False, polling=True) as client:
        (event,) = await send(client, f"stubborn {name}")
        await agent.reaches(f"{name}.1")
        halting = asyncio.create_task(agent.halt(name, patience=6.5))
        await agent.reaches(f"cancel.{event.task.id}")
        await client.cancel_task(CancelTaskRequest(id=event.task.id))
        assert (await halting)["ignored"] == 1
    agent.release(name)
    eventually(lambda: refusals(agent.workspace)[-1].meta.get("task_id") == event.task.id)


@pytest.mark.parametrize("how", ["to_thread", "pool"])
async def test_a_checkpoint_stops_a_thread_even_after_the_lift(agent, name, how):
    async with agent.connect(name) as client:
        call = asyncio.create_task(send(client, f"thread {name} {how}"))
        await agent.reaches(f"{name}.1")
        assert (await agent.halt(name, patience=0.3))["stopping"] == 1
        agent.workspace.lift(f"agent://{name}")
        agent.release(name)
        assert state_of((await call)[-1]) == "canceled"
    await agent.reaches(f"{name}.halted")
    assert agent.steps(name) == ["1", "halted"]


async def test_a_task_is_stopped_after_its_client_has_gone(agent, name):
    async with agent.connect(name) as client:
        stream = client.send_message(request_for(f"steps {name}"))
        events = [await anext(stream)]
        await stream.aclose()
    await agent.reaches(f"{name}.2")
    assert (await agent.halt(name))["stopped"] == 1
    agent.release(name)
    async with agent.connect(name) as client:
        assert state_of(await until_final(client, events)) == "canceled"
    assert agent.steps(name) == ["1", "2"]


async def test_claims_and_exemptions_count_as_at_admission(agent, name):
    claims = [("Treeship-Actor", f"agent://{name}"), ("Treeship-Actor", "agent://decoy")]

    async def work(user):
        headers = [*claims, *as_user(user).items()]
        async with connect(agent.url, version=agent.version, headers=headers) as client:
            return state_of((await send(client, f"steps {user}"))[-1])

    users = [f"{name}-ops", f"{name}-guest"]
    calls = asyncio.gather(*map(work, users))
    for user in users:
        await agent.reaches(f"{user}.2")
    await agent.halt(name, exempt_agents=users[:1])
    for user in users:
        agent.release(user)
    assert await calls == ["completed", "canceled"]


async def test_an_ordinary_cancel_still_works_and_signs_nothing(agent, name):
    async with agent.connect(name, streaming=False, polling=True) as client:
        (event,) = await send(client, f"steps {name}")
        await agent.reaches(f"{name}.2")
        task = await client.cancel_task(CancelTaskRequest(id=event.task.id))
    assert (state_of(task), refusal_from(task)) == ("canceled", None)
    agent.release(name)
    await asyncio.sleep(0.1)
    assert agent.steps(name) == ["1", "2"]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("binding", ["JSONRPC", "HTTP+JSON"])
async def test_an_equipped_client_gets_a_typed_error_either_way(agent, name, binding, streaming):
    async with agent.connect(name, binding, streaming=streaming) as client:
        guard_client(client, key=agent.workspace.root_key)
        call = asyncio.create_task(send(client, f"steps {name}"))
        await agent.reaches(f"{name}.2")
        await agent.halt(name)
        with pytest.raises(Halted) as stopped:
            await call
        with pytest.raises(Halted) as refused:
            await send(client, f"touch {name}.late")
    assert state_of(stopped.value.task) == "canceled"
    for caught, stage in ((stopped, "running"), (refused, "admission")):
        assert caught.value.verified
        assert agent.receipt_of(caught.value).meta["stage"] == stage
    assert agent.steps(name) == ["1", "2"]
