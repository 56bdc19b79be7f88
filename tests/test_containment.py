"""A halt ends every kind of work, in a server of its own, and leaves another caller's alone."""

import os
from types import SimpleNamespace
from uuid import uuid4

import pytest
from support import isolation
from support.indirect_work import KINDS
from support.ledgers import refusals
from support.servers import serve_in_process, serve_in_thread
from support.traces import assert_grows, assert_still, halt, start, tally_app

from treeship_a2a import Workspace

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the work uses sh and fork")
SET_UPS = {
    "asyncio": {"UVICORN_LOOP": "asyncio"},
    "uvloop under Sentry and OpenTelemetry": {"UVICORN_LOOP": "uvloop", "TRACED": "1"},
}


@pytest.fixture(scope="module", params=SET_UPS)
def agent(request, tmp_path_factory):
    effects = tmp_path_factory.mktemp("agent")
    with pytest.MonkeyPatch.context() as patch, serve_in_thread(tally_app(effects)) as tally:
        isolation.isolate(effects, patch)
        workspace, factory = Workspace(), "support.indirect_work:make_app"
        with serve_in_process(effects, factory=factory, TALLY=tally, **SET_UPS[request.param]) as s:
            yield SimpleNamespace(url=s.url, workspace=workspace, effects=effects)
            halt(workspace, "*", 2)


@pytest.mark.parametrize("kind", KINDS)
def test_a_halt_ends_the_work_of_its_actor_alone(agent, kind):
    first, other = uuid4().hex, uuid4().hex
    task_id = start(agent.url, kind, first)
    assert_grows(agent.effects / first)
    start(agent.url, kind, other)
    assert_grows(agent.effects / other)

    state = halt(agent.workspace, first)
    assert (state["survivors"], state["confirmed"], state["tasks"]["stopped"]) == ([], True, 1)
    assert_still(agent.effects / first)
    assert_grows(agent.effects / other)
    receipt = refusals(agent.workspace)[-1].meta
    assert (receipt["task_id"], receipt["executor"], receipt["survivors"]) == (task_id, "ended", {})

    agent.workspace.lift(f"agent://{first}")
    start(agent.url, kind, first)
    assert_grows(agent.effects / first)
    assert halt(agent.workspace, "*")["survivors"] == []
    agent.workspace.lift("*")
    assert_still(agent.effects / other)
