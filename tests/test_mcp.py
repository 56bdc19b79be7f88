"""MCP tool calls, with the official client and server."""

import asyncio
import sys
from uuid import uuid4

import anyio
import mcp
import pytest
from mcp import Client, ClientSession, MCPError, StdioServerParameters, stdio_client, types
from mcp.server.auth.provider import AccessToken
from mcp.server.auth.settings import AuthSettings
from support import mcp_server
from support.clients import as_user, http
from support.commands import eventually
from support.ledgers import refusals
from support.traces import assert_grows, assert_still, halt

from treeship_a2a import Halted, HaltMiddleware, refusal_from
from treeship_a2a.tools.mcp import guard_session

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_an_http_server_behind_the_middleware(workspace, serve, effects, tmp_path, mode):
    app = mcp_server.make_server(effects).streamable_http_app()
    app.add_middleware(HaltMiddleware)
    workspace.halt("*")
    async with Client(serve(app) + "/mcp", mode=mode) as client:
        assert [tool.name for tool in (await client.list_tools()).tools] == ["touch", "mark"]
        with pytest.raises(MCPError, match="halted") as plain:
            await client.call_tool("touch", {"name": "a"})
        guard_session(client, key=workspace.root_key, workspace=tmp_path / "own")
        with pytest.raises(Halted) as typed:
            await client.call_tool("touch", {"name": "b"})
        workspace.lift("*")
        await client.call_tool("touch", {"name": "c"})
    receipts = refusals(workspace)
    assert [r.id for r in receipts] == [
        refusal_from(plain.value).receipt_id,
        typed.value.receipt_id,
    ]
    assert (receipts[0].meta["stage"], receipts[0].meta["tool"]) == ("tool", "touch")
    assert [file.name for file in effects.iterdir()] == ["c"]


async def test_a_stdio_server_behind_a_guarded_session(workspace, effects):
    server = StdioServerParameters(command=sys.executable, args=[mcp_server.__file__, str(effects)])
    workspace.halt("agent://coder")
    async with stdio_client(server, sys.__stderr__) as streams, ClientSession(*streams) as session:
        await guard_session(session, actor="agent://coder").initialize()
        assert (await session.list_tools()).tools
        with pytest.raises(Halted) as caught:
            await session.call_tool("touch", {"name": "a"})
        workspace.lift("agent://coder")
        await session.call_tool("touch", {"name": "b"})
    assert [caught.value.receipt_id] == [receipt.id for receipt in refusals(workspace)]
    assert [file.name for file in effects.iterdir()] == ["b"]


@pytest.mark.parametrize("way", ["call_tool", "request", "send_request"])
async def test_every_way_to_call_a_tool_is_guarded(workspace, effects, way):
    if way == "request" and not hasattr(Client, "request"):
        way = "call_tool"  # before mcp 2.4
    params = types.CallToolRequestParams(name="touch", arguments={"name": "a"})
    server = StdioServerParameters(command=sys.executable, args=[mcp_server.__file__, str(effects)])
    workspace.halt("*")
    async with Client(stdio_client(server, sys.__stderr__)) as client:
        guard_session(client)
        calls = {
            "call_tool": lambda: client.call_tool("touch", {"name": "a"}),
            "request": lambda: client.request(
                mcp.Method("tools/call", type(params), types.Result), params
            ),
            "send_request": lambda: client.session.send_request(
                types.CallToolRequest(params=params), types.CallToolResult
            ),
        }
        with pytest.raises(Halted):
            await calls[way]()
    assert [receipt.meta["tool"] for receipt in refusals(workspace)] == ["touch"]
    assert list(effects.iterdir()) == []


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_tool_call_in_progress_is_stopped(workspace, serve, effects, mode):
    app = mcp_server.make_server(effects).streamable_http_app()
    app.add_middleware(HaltMiddleware)
    async with Client(serve(app) + "/mcp", mode=mode) as client:
        call = asyncio.create_task(client.call_tool("mark", {"name": "a", "times": 10_000}))
        await asyncio.to_thread(assert_grows, effects / "a")
        state = await asyncio.to_thread(halt, workspace, "*")
        assert (state["confirmed"], state["tasks"]["stopped"]) == (True, 1)
        assert_still(effects / "a")
        with pytest.raises(MCPError, match="All of its work has ended") as stopped:
            await call
        workspace.lift("*")
        await client.call_tool("touch", {"name": "b"})
    (receipt,) = refusals(workspace)
    assert refusal_from(stopped.value).receipt_id == receipt.id
    assert (receipt.meta["stage"], receipt.meta["tool"]) == ("running", "mark")
    assert (effects / "b").exists()


async def test_a_client_that_cancels_a_call_cuts_no_shield_short(workspace, serve, effects):
    server = mcp_server.make_server(effects)

    @server.tool()
    async def tidy() -> str:
        try:
            (effects / "began").touch()
            await anyio.sleep(600)
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.sleep(0.2)
                (effects / "tidied").touch()

    app = server.streamable_http_app()
    app.add_middleware(HaltMiddleware)
    async with Client(serve(app) + "/mcp", mode="legacy") as client:
        call = asyncio.create_task(client.call_tool("tidy"))
        await asyncio.to_thread(eventually, (effects / "began").exists)
        call.cancel()
        await asyncio.to_thread(eventually, (effects / "tidied").exists)
    assert refusals(workspace) == []


async def test_with_oauth_the_caller_is_the_person_and_the_client_its_agent(
    workspace, serve, effects
):
    class Verifier:
        async def verify_token(self, token):
            return AccessToken(token=token, client_id="desktop", subject=token, scopes=[])

    auth = AuthSettings(issuer_url="http://127.0.0.1", resource_server_url=None)
    server = mcp_server.make_server(effects, token_verifier=Verifier(), auth=auth)
    app = server.streamable_http_app(stateless_http=True, json_response=True)
    app.add_middleware(HaltMiddleware)
    url = serve(app) + "/mcp"

    def is_served(person):
        params = {"name": "touch", "arguments": {"name": (name := uuid4().hex)}}
        call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
        http.post(url, json=call, headers={"Accept": "application/json", **as_user(person)})
        return (effects / name).exists()

    workspace.halt("human://ann")
    assert (is_served("ann"), is_served("bob")) == (False, True)
    workspace.halt("agent://desktop", exempt_agents=["human://cy"])
    assert (is_served("bob"), is_served("cy")) == (False, True)
