"""Throughput over REST, gRPC and MCP, beside the same server without the middleware."""

import asyncio
import os
import statistics
import time
from contextlib import asynccontextmanager
from functools import partial
from itertools import count

import grpc
from a2a.helpers import new_text_message
from a2a.server.request_handlers import DefaultRequestHandler, GrpcHandler
from a2a.server.routes import create_rest_routes
from a2a.server.tasks import InMemoryTaskStore
from a2a.types import SendMessageRequest, a2a_pb2_grpc
from agent import Echo, card_for
from google.protobuf.json_format import ParseDict
from mcp.server.mcpserver import MCPServer
from starlette.applications import Starlette
from starlette.routing import Mount

from benchmarks.agents import params_of, per_request, posting, rpc, serving
from benchmarks.measure import add_halts, each_ledger, in_turns, report, span
from treeship_a2a import HaltMiddleware

PAIRS = 3
#: The size of a message, and how many requests make a round, of how many rounds.
LOADS = ((200, 96, 12), (300_000, 32, 3), (3_000_000, 16, 2))
_names = count()


class Done(Echo):
    async def execute(self, _context, queue):
        await queue.enqueue_event(new_text_message("done"))


def make_app():
    handler = DefaultRequestHandler(Done(), InMemoryTaskStore(), card_for("http://127.0.0.1/"))
    tools = MCPServer(log_level="WARNING")

    @tools.tool()
    async def say(text: str) -> str:
        return "done"

    tools_app = tools.streamable_http_app(stateless_http=True, json_response=True)

    @asynccontextmanager
    async def lifespan(_app):
        server = grpc.aio.server()
        a2a_pb2_grpc.add_A2AServiceServicer_to_server(GrpcHandler(handler), server)
        server.add_insecure_port(f"127.0.0.1:{os.environ['SECOND_PORT']}")
        await server.start()
        async with tools.session_manager.run():
            yield
        await server.stop(None)

    routes = [Mount("/tools", tools_app), *create_rest_routes(handler)]
    app = Starlette(routes=routes, lifespan=lifespan)
    if os.environ["GUARDED"] == "True":
        app.add_middleware(HaltMiddleware)
    return app


def over_rest(server, actor, size, total, expected):
    data = posting("/message:send", actor, params_of(size))
    return per_request(server.port, data, total, expected.encode())


def over_mcp(server, actor, size, total, expected):
    data = rpc(
        "/tools/mcp", actor, "tools/call", {"name": "say", "arguments": {"text": "x" * size}}
    )
    return per_request(server.port, data, total, expected.encode())


def over_grpc(server, actor, size, total, expected):
    message = ParseDict(params_of(size), SendMessageRequest())
    metadata = [("a2a-version", "1.0"), ("treeship-actor", actor)]

    async def converse(stub):
        for _ in range(total // 16):
            answer = await stub.SendMessage(message, metadata=metadata)
            assert expected.encode() in answer.SerializeToString(), answer

    async def load():
        async with grpc.aio.insecure_channel(f"127.0.0.1:{server.second_port}") as channel:
            await channel.channel_ready()
            stub, began = a2a_pb2_grpc.A2AServiceStub(channel), time.perf_counter()
            await asyncio.gather(*(converse(stub) for _ in range(16)))
            return (time.perf_counter() - began) / total

    return asyncio.run(load())


def one_pair(workspace):
    times, start = {}, partial(serving, workspace, factory="bindings:make_app")
    with start() as guarded, start(guarded=False) as bare:
        for name, send in (("REST", over_rest), ("gRPC", over_grpc), ("MCP", over_mcp)):
            for size, total, rounds in LOADS:
                loads = (
                    partial(send, s, "agent://a", size, total, "done") for s in (guarded, bare)
                )
                times[f"{name}, admitted, {size:,} B"] = in_turns(
                    rounds, *loads, summary=statistics.mean
                )
            halted = f"agent://halted/{next(_names)}"
            times[f"{name}, refused"] = (
                send(guarded, halted, 200, 640, "treeship_receipt"),
                send(bare, halted, 200, 640, "done"),
            )
    return times


def run(workspace):
    for ledger, each in each_ledger(workspace):
        add_halts(each, ["agent://halted/*", *(f"agent://other-{n}" for n in range(20))])
        pairs = [one_pair(each) for _ in range(PAIRS)]
        for name in pairs[0]:
            ratio = statistics.median(pair[name][1] / pair[name][0] for pair in pairs)
            bare = statistics.median(pair[name][1] for pair in pairs)
            report(f"{ledger}, {name}", f"{ratio:.2f}x its rate, of {span(bare)}")
