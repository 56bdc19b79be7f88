"""How a stop reaches an executor that blocks, cleans up or outlives its server."""

import asyncio

import pytest
import uvicorn
from stage import free_port
from starlette.applications import Starlette
from support.agent import Worker, guarded_app, make_handler, make_routes
from support.clients import connect, post, send, state_of
from support.commands import eventually
from support.ledgers import refusals
from support.treeship import Ship

from treeship_a2a import HaltMiddleware, checkpoint, guard_executor
from treeship_a2a.admin.fleet import read_gates

pytestmark = pytest.mark.anyio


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


@pytest.mark.parametrize("text", ["shrug job", "blocking job yes"])
async def test_a_task_that_shrugs_or_blocks_is_stopped(workspace, serve, effects, text):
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


@pytest.mark.parametrize("gates", [1, 2])
@pytest.mark.parametrize("how", ["publishing", "checkpoint", "waiting"])
async def test_a_halt_reaches_the_executor_once_so_that_it_can_clean_up(
    workspace, serve, effects, how, gates
):
    class Tidy(Worker):
        async def tidy(self, name, _context, updater):
            try:
                self.mark(f"{name}.1")
                if how == "waiting":
                    await self.released(name)
                eventually((effects / f"{name}.go").exists)
                checkpoint() if how == "checkpoint" else await updater.start_work()
                self.mark(f"{name}.2")
            finally:
                for _ in range(20):
                    await asyncio.sleep(0)
                self.mark("tidied")

    handler = make_handler(effects, Tidy(effects))
    if gates == 2:
        guard_executor(handler, agent="agent://inner")
    app = Starlette(routes=make_routes(handler))
    app.add_middleware(HaltMiddleware)
    url = serve(app)
    assert await steps_taken_after_a_halt_in_the_first("tidy job", workspace, url, effects) == 0
    assert (effects / "tidied").exists()


@pytest.mark.parametrize("source", ["ledger", "treeship"])
async def test_a_task_that_outlives_its_server_still_obeys(any_workspace, home, effects, source):
    ship, port = Ship(home), free_port()
    server = uvicorn.Server(uvicorn.Config(guarded_app(effects), port=port, log_config=None))
    serving = asyncio.create_task(server.serve())
    await asyncio.to_thread(eventually, lambda: server.started)
    await asyncio.to_thread(post, f"http://127.0.0.1:{port}", "steps job", returnImmediately=True)
    await asyncio.to_thread(eventually, (effects / "job.2").exists)
    server.should_exit = True
    await serving
    assert [gate["running"] for gate in read_gates(any_workspace.reader)[0]] == [1]

    (ship if source == "treeship" else any_workspace).halt("*")
    (receipt,) = await asyncio.to_thread(eventually, lambda: refusals(any_workspace))
    assert (receipt.meta["stage"], receipt.meta["executor"]) == ("running", "ended")
    (effects / "job.go").touch()
    await asyncio.sleep(0.1)
    assert not (effects / "job.3").exists()


def test_a_server_that_exits_amid_a_task_is_not_left_as_vanished(any_workspace, spawn, effects):
    server = spawn()
    post(server.url, "steps job", returnImmediately=True)
    eventually((effects / "job.2").exists)
    server.process.terminate()
    server.process.wait(20)
    assert read_gates(any_workspace.reader) == ([], [])
