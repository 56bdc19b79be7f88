"""A running task is stopped by whoever makes the gate's round: the loop, the task or the thread."""

import asyncio
import time

import pytest
from support.agent import Worker, guarded_app
from support.clients import connect, send, state_of
from support.commands import eventually
from support.ledgers import refusals

from treeship_a2a.gate.rounds import ROUND
from treeship_a2a.gate.watch import Watch

pytestmark = pytest.mark.anyio


@pytest.fixture
def no_standby(monkeypatch):
    """As in a busy process, whose thread rests."""
    monkeypatch.setattr(Watch, "_stand_by", lambda _self: time.sleep(ROUND))


async def steps_taken_after_a_halt_in_the_first(text, workspace, url, effects):
    async with connect(url) as client:
        call = asyncio.create_task(send(client, text))
        await asyncio.to_thread(eventually, (effects / "job.1").exists)
        workspace.halt("*")
        await asyncio.sleep(1)
        (effects / "job.go").touch()
        assert state_of((await call)[-1]) == "canceled"
    assert refusals(workspace)[-1].meta["executor"] == "ended"
    return len(list(effects.glob("job.[2-9]")))


@pytest.mark.usefixtures("no_standby")
@pytest.mark.parametrize("text", ["shrug job", "blocking job yes"])
async def test_a_task_is_stopped_without_the_thread(workspace, serve, effects, text):
    url = serve(guarded_app(effects))
    assert await steps_taken_after_a_halt_in_the_first(text, workspace, url, effects) == 0


async def test_blocking_steps_end_at_their_first_await(workspace, serve, effects, monkeypatch):
    async def yields_between_steps(self, name, *_):
        for step in range(1, 6):
            self.mark(f"{name}.{step}")
            eventually((effects / f"{name}.go").exists)
            await asyncio.sleep(0)

    monkeypatch.setattr(Worker, "yielding", yields_between_steps, raising=False)
    url = serve(guarded_app(effects))
    assert await steps_taken_after_a_halt_in_the_first("yielding job", workspace, url, effects) == 0
