"""Google ADK on both sides: an app from `to_a2a`, and `RemoteA2aAgent` as its caller."""

import asyncio

import pytest
from a2a.client import ClientFactory
from support.agent import make_card
from support.commands import eventually
from support.ledgers import refusals

from treeship_a2a import HaltMiddleware, guard_client

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def url(workspace, serve, effects):
    from google.adk.a2a.utils.agent_to_a2a import to_a2a
    from google.adk.agents import BaseAgent
    from google.adk.events import Event
    from google.genai.types import Content, Part

    class Stepper(BaseAgent):
        async def _run_async_impl(self, ctx):
            (effects / "1").touch()
            while not (effects / "go").exists():
                await asyncio.sleep(0.005)
            (effects / "2").touch()
            content = Content(role="model", parts=[Part(text="the answer")])
            yield Event(author=self.name, invocation_id=ctx.invocation_id, content=content)

    app = to_a2a(Stepper(name="stepper"))
    app.add_middleware(HaltMiddleware)
    return serve(app)


async def ask(url, workspace, own_workspace):
    from google.adk.agents.remote_a2a_agent import RemoteA2aAgent
    from google.adk.runners import InMemoryRunner

    factory = guard_client(
        ClientFactory(), actor="agent://planner", key=workspace.root_key, workspace=own_workspace
    )
    remote = RemoteA2aAgent("remote", make_card(url + "/"), a2a_client_factory=factory)
    events = await InMemoryRunner(remote).run_debug("work", quiet=True)
    await remote.cleanup()
    texts = [part.text for event in events if event.content for part in event.content.parts]
    return [text for text in texts if text != "work"], events[-1].error_message


async def test_a_halt_surfaces_as_an_error_and_never_as_the_answer(
    workspace, url, effects, tmp_path
):
    running = asyncio.create_task(ask(url, workspace, tmp_path / "own"))
    await asyncio.to_thread(eventually, lambda: (effects / "1").exists() or running.done())
    workspace.halt("agent://planner")
    stopped = await running
    (effects / "go").touch()
    refused = await ask(url, workspace, tmp_path / "own")
    assert not (effects / "2").exists()
    assert [receipt.meta["stage"] for receipt in refusals(workspace)] == ["running", "admission"]
    for (texts, error), receipt in zip((stopped, refused), refusals(workspace), strict=True):
        assert texts == []
        assert "halted (do not retry)" in error
        assert receipt.id in error

    workspace.lift("agent://planner")
    texts, error = await ask(url, workspace, tmp_path / "own")
    assert (texts[-1], error) == ("the answer", None)
