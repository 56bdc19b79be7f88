"""A stop travels down a chain of agents with plain SDK clients, and a refusal travels up."""

import asyncio
import threading
from contextlib import suppress
from types import SimpleNamespace

import pytest
from starlette.responses import Response
from support.agent import Worker, make_app
from support.clients import as_user, connect, send, state_of
from support.commands import eventually, old_sdk_python
from support.ledgers import refusals
from support.traces import (
    app_doing,
    assert_grows,
    assert_still,
    final_status,
    halt,
    keep_marking,
    kinds_in,
    start,
)

from treeship_a2a import Halted, Workspace, guard_client
from treeship_a2a.integrations import executor

MODES = {
    "streaming": {"streaming": True},
    "blocking": {"streaming": False},
    "returned at once": {"streaming": False, "polling": True},
    "streaming over REST": {"binding": "HTTP+JSON"},
    "streaming in 0.3": {"version": "0.3"},
}


def relaying(url, text="do", *, equip=False, then_waits=True, **config):
    async def work(name):
        async with connect(url, headers=as_user("relay"), **config) as client:
            await send(guard_client(client) if equip else client, f"{text} {name}")
        await asyncio.sleep(600 * then_waits)

    return work


@pytest.fixture
def last(serve, effects, tmp_path):
    """The last agent of a chain, which works in a thread and belongs to someone else."""
    own, headers = Workspace(tmp_path / "theirs"), []
    work = lambda name: asyncio.to_thread(keep_marking, effects / name)  # noqa: E731
    app = app_doing(effects, work, workspace=own)

    async def listening(scope, receive, send):
        headers.extend(scope.get("headers", ()))
        await app(scope, receive, send)

    yield SimpleNamespace(url=serve(listening), workspace=own, headers=headers)
    halt(own, "*")


@pytest.mark.parametrize("mode", MODES)
def test_a_stop_reaches_the_end_of_a_chain(workspace, serve, effects, tmp_path, last, mode):
    middle = app_doing(effects, relaying(last.url, **MODES[mode]), workspace=tmp_path / "middle")
    url = serve(app_doing(effects, relaying(serve(middle), **MODES[mode])))
    for name in ("ann", "bob"):
        start(url, "do", name)
        assert_grows(effects / name)
    assert halt(workspace, "ann")["survivors"] == []
    assert_still(effects / "ann")
    assert_grows(effects / "bob")
    assert refusals(workspace)[-1].meta["ended"] == {"executor": 1, "delegated task": 1}
    assert b"ann" not in b" ".join(value for _, value in last.headers)


def test_what_a_finished_task_delegated_is_recalled(workspace, serve, effects, last):
    work = relaying(last.url, then_waits=False, **MODES["returned at once"])
    url = serve(app_doing(effects, work))
    assert final_status(url, start(url, "do", "ann"), "ann")["state"] == "TASK_STATE_COMPLETED"
    assert_grows(effects / "ann")
    assert halt(workspace, "ann")["confirmed"]
    assert_still(effects / "ann")


def test_an_unguarded_agent_is_sent_an_ordinary_cancel(workspace, serve, effects):
    start(serve(app_doing(effects, relaying(serve(make_app(effects)), "steps"))), "do", "ann")
    eventually((effects / "ann.2").exists)
    assert halt(workspace, "ann")["confirmed"]
    assert len(list(effects.glob("cancel.*"))) == 2


def test_a_task_out_of_reach_counts_against_one_halt(workspace, serve, effects, last):
    work = relaying(last.url, streaming=False, version="0.3")  # which cannot list tasks
    task_id = start(serve(app_doing(effects, work)), "do", "ann")
    assert_grows(effects / "ann")
    state = halt(workspace, "ann", timeout=3)
    assert (kinds_in(state), state["survivors"][0]["task_id"]) == (["delegated task"], task_id)
    assert last.url.removeprefix("http://") in state["survivors"][0]["what"]
    assert eventually(lambda: refusals(workspace))[0].meta["survivors"] == {"delegated task": 1}
    assert halt(workspace, "*")["confirmed"]


def test_a_blocking_call_to_an_agent_under_the_same_halt_is_no_survivor(workspace, serve, effects):
    second = serve(app_doing(effects, lambda n: asyncio.to_thread(keep_marking, effects / n)))
    start(serve(app_doing(effects, relaying(second, streaming=False, version="0.3"))), "do", "ann")
    assert_grows(effects / "ann")
    state = halt(workspace, "*")
    assert (state["confirmed"], state["tasks"]["stopped"]) == (True, 2)


def test_a_chain_on_the_old_sdk(workspace, spawn, effects, tmp_path):
    python = old_sdk_python()
    second = spawn(executable=python, TREESHIP_A2A_HOME=tmp_path / "theirs").url
    first = spawn(executable=python).url

    async def ask():
        async with connect(
            first, version="0.3", headers=as_user("ann"), polling=True, streaming=False
        ) as client:
            await send(client, f"delegate a {second} steps b")

    asyncio.run(ask())
    eventually((effects / "b.2").exists)
    assert halt(workspace, "ann")["confirmed"]
    assert len(list(effects.glob("cancel.*"))) == 2


@pytest.mark.anyio
@pytest.mark.parametrize(("equip", "when"), [(False, "before"), (True, "before"), (True, "during")])
async def test_a_refusal_that_nobody_catches_goes_up(workspace, serve, effects, last, equip, when):
    middle = serve(app_doing(effects, relaying(last.url, equip=equip)))
    url = serve(app_doing(effects, relaying(middle, equip=True)))
    given = last.workspace.halt("*") if when == "before" else None
    async with connect(url, headers=as_user("ann")) as client:
        call = asyncio.create_task(send(guard_client(client, key=workspace.root_key), "do ann"))
        if not given:
            await asyncio.to_thread(assert_grows, effects / "ann")
            given = last.workspace.halt("*")
        with pytest.raises(Halted) as caught:
            await call
    last.workspace.lift("*")
    assert (caught.value.halt, caught.value.verified) == (given.id, False)
    assert caught.value.receipt_id == refusals(last.workspace)[0].id
    assert state_of(caught.value.task) == "canceled"


def test_a_halt_with_exemptions_names_the_services_to_exempt_too(workspace, serve, effects, cli):
    for name in ("front", "billing"):
        serve(app_doing(effects, None, agent=f"agent://{name}"))
    eventually(lambda: len(cli.json("status")["gates"][0]["points"]) == 2)
    output = cli("halt", "*", "--exempt-agents", "agent://pager", "--wait").stdout
    assert "exempt it too: agent://billing, agent://front" in output


def answering_with(status, body, app):
    """A gateway that lets each send through to `app`, and gives its own answer."""

    async def gateway(scope, receive, send):
        if scope.get("method") != "POST":
            return await app(scope, receive, send)
        request = await receive()

        async def again():
            return request

        if b"SendMessage" not in request["body"]:
            return await app(scope, again, send)
        await app(scope, again, lambda _: asyncio.sleep(0))
        return await Response(body, status, media_type="application/json")(scope, again, send)

    return gateway


@pytest.mark.parametrize(
    ("status", "body"),
    [(504, ""), (503, ""), (408, ""), (200, "{"), (200, '{"jsonrpc":"2.0","result":{"task":1}}')],
)
def test_a_task_whose_answer_was_lost_is_recalled(
    workspace, serve, effects, tmp_path, status, body
):
    work = lambda name: asyncio.to_thread(keep_marking, effects / name)  # noqa: E731
    last = answering_with(status, body, app_doing(effects, work, workspace=tmp_path / "theirs"))
    url = serve(app_doing(effects, relaying(serve(last), **MODES["returned at once"])))
    try:
        assert final_status(url, start(url, "do", "ann"), "ann")["state"] == "TASK_STATE_FAILED"
        assert_grows(effects / "ann")
        assert halt(workspace, "ann")["confirmed"]
        assert_still(effects / "ann")
    finally:
        halt(Workspace(tmp_path / "theirs"), "*")


def test_a_refused_message_gives_no_hold_on_anothers_task(workspace, serve, effects, last):
    bobs = start(last.url, "do", "bob", user="relay")
    last.workspace.halt("agent://mallory")

    async def work(name):
        async with connect(last.url, headers=as_user("mallory"), streaming=False) as client:
            with suppress(Exception):
                await send(client, "do x", SimpleNamespace(id=bobs, context_id=""))
        await asyncio.to_thread(keep_marking, effects / name)

    start(serve(app_doing(effects, work)), "do", "ann")
    assert_grows(effects / "ann")
    assert halt(workspace, "ann", timeout=3)["confirmed"]
    assert_grows(effects / "bob")


def test_a_task_that_works_while_it_waits_for_input_is_recalled(
    workspace, serve, effects, last, monkeypatch
):
    async def ask(_self, name, _context, updater):
        threading.Thread(target=keep_marking, args=[effects / name], daemon=True).start()
        await updater.requires_input()
        updater.complete = lambda: asyncio.sleep(0)

    monkeypatch.setattr(Worker, "ask_back", ask, raising=False)
    start(serve(app_doing(effects, relaying(last.url, "ask_back", streaming=False))), "do", "ann")
    assert_grows(effects / "ann")
    assert halt(workspace, "ann")["confirmed"]
    assert_still(effects / "ann")


def test_a_worker_does_not_vouch_for_a_task_that_another_runs(
    workspace, serve, effects, last, monkeypatch
):
    start(serve(app_doing(effects, relaying(last.url))), "do", "ann")
    assert_grows(effects / "ann")
    monkeypatch.setattr(executor, "runs_of", lambda _task_id: [])
    (survivor,) = halt(workspace, "ann", timeout=1)["survivors"]
    assert "has survivors there" in survivor["what"]
