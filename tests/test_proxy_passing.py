"""With nothing halted, the proxy passes all on as it is, and only to its upstream."""

import asyncio
import gzip
import socket
import threading
from types import SimpleNamespace

import httpx
import psutil
import pytest
from stage import free_port
from starlette.applications import Starlette
from starlette.responses import JSONResponse, RedirectResponse, Response, StreamingResponse
from starlette.routing import Route
from support.clients import http, post, rpc_body
from support.traces import halt

PACKED = gzip.compress(b"as it was")


@pytest.fixture
def agent(serve, proxy, workspace):
    state = SimpleNamespace(go=threading.Event(), gone=threading.Event(), card={})

    async def mirror(request):
        size = sum([len(chunk) async for chunk in request.stream()])
        target = request.scope["raw_path"].decode() + "?" + request.url.query
        return JSONResponse({"target": target, "headers": request.headers.items(), "size": size})

    async def odd(_request):
        response = Response(
            PACKED, 418, {"content-encoding": "gzip", "connection": "x-hop", "x-hop": "1"}
        )
        response.set_cookie("a", "1")
        response.set_cookie("b", "2")
        return response

    async def events():
        try:
            yield b": ping\r\n\r\ndata: {}\r\n\r\n"
            await asyncio.to_thread(state.go.wait, 20)
            yield b"data: ["
            for _ in range(150):
                yield b" " * (1 << 20)
            yield b"]\n\n"
        finally:
            state.gone.set()

    async def broken():
        yield b"half"
        raise RuntimeError

    routes = [
        Route("/in/odd", odd),
        Route("/in/moved", lambda request: RedirectResponse(f"{request.base_url}in/there")),
        Route(
            "/in/events",
            lambda _: StreamingResponse(events(), media_type="text/event-stream"),
            methods=["GET", "POST"],
        ),
        Route("/in/broken", lambda _: StreamingResponse(broken())),
        Route("/in/.well-known/agent-card.json", lambda _: JSONResponse(state.card)),
        Route("/in/{rest:path}", mirror, methods=["GET", "POST", "PUT"]),
    ]
    state.upstream = serve(Starlette(routes=routes))
    state.proxy = proxy(state.upstream + "/in")
    state.url = state.proxy.url
    yield state
    state.go.set()


def test_requests_and_answers_pass_as_they_are(agent):
    headers = [
        ("X-A", "1"),
        ("X-A", "2"),
        ("Connection", "X-Hop"),
        ("X-Hop", "1"),
        ("TE", "trailers"),
    ]
    seen = http.put(agent.url + "/a%2Fb//c?x=%26&y", content=b"123", headers=headers).json()
    assert (seen["target"], seen["size"]) == ("/in/a%2Fb//c?x=%26&y", 3)
    names = [name for name, _ in seen["headers"]]
    assert (names.count("x-a"), {"x-hop", "te", "content-type"} & {*names}) == (2, set())
    assert dict(seen["headers"])["x-forwarded-for"] == "127.0.0.1"
    with httpx.stream("GET", agent.url + "/odd") as odd:
        assert (odd.status_code, b"".join(odd.iter_raw()), "x-hop" in odd.headers) == (
            418,
            PACKED,
            False,
        )
    assert [len(odd.headers.get_list(name)) for name in ("set-cookie", "date")] == [2, 1]
    assert "cookie" not in dict(http.get(agent.url + "/a").json()["headers"])
    assert http.get(agent.url + "/moved").headers["location"] == agent.url + "/there"
    with pytest.raises(httpx.RemoteProtocolError):
        http.get(agent.url + "/broken")


def test_it_talks_only_to_its_upstream(agent):
    with socket.create_server(("127.0.0.1", 0)) as other:
        there, port = f"127.0.0.1:{other.getsockname()[1]}", int(agent.url.rpartition(":")[2])
        for target in (
            f"http://{there}/a",
            f"//{there}/a",
            f"@{there}/a",
            "/../out",
            "/%2e%2e/out",
        ):
            with socket.create_connection(("127.0.0.1", port)) as client:
                client.sendall(
                    f"GET {target} HTTP/1.1\r\nHost: {there}\r\nConnection: close\r\n\r\n".encode()
                )
                answer = client.makefile("rb").read()
            assert b" 400 " in answer[:20] or b'"target":"/in/' in answer
        other.settimeout(0.1)
        with pytest.raises(TimeoutError):
            other.accept()


@pytest.mark.parametrize("is_task", [False, True])
def test_streams_and_large_bodies_take_no_memory(agent, is_task):
    body = rpc_body("a", "SendStreamingMessage") if is_task else None
    proxy, upload = psutil.Process(agent.proxy.process.pid), (b" " * (1 << 20) for _ in range(150))
    before = proxy.memory_info().rss
    with http.stream("POST", agent.url + "/events", json=body) as response:
        chunks = response.iter_raw()
        assert next(chunks).endswith(b"data: {}\r\n\r\n")  # before the rest exists
        agent.go.set()
        assert sum(map(len, chunks)) == (150 << 20) + 10
    path = "/message:send" if is_task else "/a"
    assert http.post(agent.url + path, content=upload).json()["size"] == 150 << 20
    assert proxy.memory_info().rss < before + 40e6


def test_a_client_that_goes_takes_its_upstream_request_along(agent):
    with http.stream("GET", agent.url + "/events") as response:
        next(response.iter_raw())
    assert agent.gone.wait(10)


def test_a_halt_during_an_upload_keeps_it_from_the_agent(agent, workspace):
    def upload():
        yield b'{"message": "' + b"x" * (3 << 20)
        workspace.halt("*")
        yield b'"}'

    assert "halted" in http.post(agent.url + "/message:send", content=upload()).text
    assert halt(workspace, "agent://a")["confirmed"]


def test_the_card_lists_the_proxy_and_nothing_past_it(agent, proxy):
    def card(url=agent.url):
        return http.get(url + "/.well-known/agent-card.json")

    own, public = (
        agent.upstream.replace("127.0.0.1", "0.0.0.0") + "/in",
        "https://example.test/billing",
    )
    listed = [(own + "/rpc", "JSONRPC"), ("http://host:1/rest", "HTTP+JSON"), ("host:2", "GRPC")]
    agent.card = {"supportedInterfaces": [{"url": url, "protocolBinding": b} for url, b in listed]}
    assert [each["url"] for each in card().json()["supportedInterfaces"]] == [agent.url + "/rpc"]
    agent.card = {"url": "host:2", "preferredTransport": "GRPC"}
    agent.card["additionalInterfaces"] = [{"url": url, "transport": b} for url, b in listed]
    fixed = proxy(agent.upstream + "/in", "--public-url", public).url
    old = card(fixed).json()
    assert (old["url"], old["preferredTransport"], len(old["additionalInterfaces"])) == (
        public + "/rpc",
        "JSONRPC",
        1,
    )
    agent.card["signatures"] = [{"protected": "a", "signature": "b"}]
    assert (card(fixed).status_code, "it is signed" in card(fixed).text) == (502, True)
    agent.card = {"url": public + "/rpc", "signatures": agent.card["signatures"]}
    assert card(fixed).json() == agent.card


def test_a_dead_upstream_is_no_outage(workspace, proxy, cli):
    url = proxy(f"http://127.0.0.1:{free_port()}").url
    assert post(url, "touch a").status_code == 502
    assert cli.json("status")["gates"][0]["outage"] is None
    cli("halt", "*", "--wait")
    assert "treeship_receipt" in post(url, "touch a").text
    assert "URL like" in cli("proxy", "localhost:9000", "--port", 0, code=1).stderr
