"""A Treeship store of 100,000 records, and the checks on a client's side."""

import asyncio
import logging
import random
import shutil
import time
from functools import partial
from pathlib import Path

from a2a.client import ClientConfig, ClientFactory
from mcp import Client
from support.agent import make_card
from support.clients import send
from support.mcp_server import make_server
from support.treeship import Ship

from benchmarks.agents import serving
from benchmarks.hook import beside_baseline
from benchmarks.measure import compare, in_turns, report, seconds, span
from treeship_a2a import Gate, guard_client
from treeship_a2a.tools.mcp import guard_session


def until(condition):
    def wait():
        while not condition():
            time.sleep(0.001)

    return seconds(wait)


def treeship(workspace):
    ship = Ship(Path.home())
    for _ in range(100_000):
        ship.record("note.v1", {})
    time.sleep(2.1)
    report("Treeship, the first reading of 100,000 records", span(seconds(lambda: Gate().close())))
    compare("Treeship, the hook from then on", *beside_baseline(workspace), within=2.5)
    time_orders(ship, "")
    ship.index.unlink()
    time_orders(ship, ", without its index.json")
    ship.record("note.v1", {})
    compare("Treeship, the hook while the store is changing", *beside_baseline(workspace))


def time_orders(ship, variant):
    gate, halts, lifts = Gate(), [], []
    for _ in range(20):
        time.sleep(random.uniform(0.3, 0.4))
        halt_id = ship.halt("agent://a")
        halts.append(until(lambda: gate.check("agent://a")))
        time.sleep(random.uniform(0.3, 0.4))
        ship.lift("agent://a", halt_id)
        lifts.append(until(lambda: not gate.check("agent://a")))
    for name, delays in (("halt", halts), ("lift", lifts)):
        figure = f"median {span(sorted(delays)[10])}, worst of 20 {span(max(delays))}"
        report(f"Treeship, a {name} takes effect{variant}", figure, max(delays) <= 0.1)
    gate.close()


async def per_call(call):
    began = time.perf_counter()
    for _ in range(50):
        await call()
    return (time.perf_counter() - began) / 50


def clients(workspace):
    with serving(workspace, guarded=False) as server, asyncio.Runner() as runner:
        card = make_card(f"http://127.0.0.1:{server.port}/")
        guarded, plain = (ClientFactory(ClientConfig(streaming=False)).create(card) for _ in "ab")
        guard_client(guarded, actor="agent://planner", key=workspace.root_key)
        loads = (lambda c=c: runner.run(per_call(partial(send, c, "hi"))) for c in (guarded, plain))
        compare("guard_client, beside a plain client", *in_turns(21, *loads))

    async def tool_calls(*, is_guarded):
        async with Client(make_server(Path.home())) as client:
            session = guard_session(client) if is_guarded else client
            return await per_call(partial(session.call_tool, "touch", {"name": "a"}))

    loads = (lambda g=g: asyncio.run(tool_calls(is_guarded=g)) for g in (True, False))
    compare("guard_session, beside a plain in-memory MCP session", *in_turns(21, *loads))


def run(workspace):
    logging.disable(logging.INFO)  # which the MCP server turns on
    treeship(workspace)
    shutil.rmtree(Path.home() / ".treeship")
    clients(workspace)
