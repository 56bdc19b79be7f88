"""A gRPC server beside the middleware is guarded before any HTTP request has come."""

import grpc
import pytest
from a2a.client import ClientConfig, ClientFactory
from a2a.server.context import ServerCallContext
from a2a.server.request_handlers import GrpcHandler
from a2a.server.request_handlers.grpc_handler import GrpcServerCallContextBuilder
from a2a.types import a2a_pb2_grpc
from starlette.applications import Starlette
from starlette.routing import Mount, Route
from support.agent import make_card, make_handler
from support.clients import send, state_of
from support.wiring import HALT, in_a_closure, sdk_endpoint


class OwnBuilder(GrpcServerCallContextBuilder):
    def build(self, context):
        return ServerCallContext()


class DuckBuilder:
    def build(self, context):
        return ServerCallContext(state={"grpc_context": context})


@pytest.mark.anyio
@pytest.mark.parametrize("endpoint_for", [sdk_endpoint, in_a_closure])
@pytest.mark.parametrize("builder", [None, OwnBuilder(), DuckBuilder()])
@pytest.mark.parametrize("is_mounted", [False, True])
async def test_a_handler_shared_with_a_grpc_server(
    workspace, serve, effects, endpoint_for, builder, is_mounted
):
    handler, server = make_handler(effects), grpc.aio.server()
    route = Route("/", endpoint_for(handler), methods=["POST"])
    app = Starlette(routes=[route], middleware=[HALT])
    serve(Starlette(routes=[Mount("/a2a", app)]) if is_mounted else app)
    a2a_pb2_grpc.add_A2AServiceServicer_to_server(GrpcHandler(handler, builder), server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    config = ClientConfig(
        supported_protocol_bindings=["GRPC"], grpc_channel_factory=grpc.aio.insecure_channel
    )
    workspace.halt("*")
    async with ClientFactory(config).create(make_card(address, "GRPC")) as client:
        assert state_of((await send(client, "touch a"))[-1]) == "rejected"
    await server.stop(None)
    assert not (effects / "a").exists()
