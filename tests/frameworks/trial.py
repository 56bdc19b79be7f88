"""Halting one framework's agent, and counting its calls to a fake model and to its tool."""

import asyncio
import json
import threading
import time
from contextlib import suppress
from itertools import count
from typing import NamedTuple
from uuid import uuid4

import httpx
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from support.clients import http, rpc_body
from support.servers import serve_in_process, serve_in_thread
from support.traces import assert_grows, halt, length, mark

#: Nothing may leave this machine.
QUIET = {
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
    "OTEL_SDK_DISABLED": "true",
    "AGNO_TELEMETRY": "false",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "AWS_EC2_METADATA_DISABLED": "true",
    "DO_NOT_TRACK": "1",
}
_PATHS = {"agno": "/a2a/agents/a"}
_SPEAK_0_3 = ("strands", "fasta2a")


class Result(NamedTuple):
    confirmed: bool
    model_calls: int
    tool_writes: int


def model_app(effects):
    """OpenAI's chat completions, which always ask for the tool."""
    numbers = count()

    async def complete(request):
        mark(effects / "model")
        asked, number = await request.json(), next(numbers)
        await asyncio.sleep(0.05)
        function = {"name": "work", "arguments": json.dumps({"step": str(number)})}
        call = {"index": 0, "id": f"call_{number}", "type": "function", "function": function}
        message = {"role": "assistant", "content": None, "tool_calls": [call]}
        usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        answer = {"id": "a", "created": 1, "model": "fake", "usage": usage}
        choice = {"index": 0, "finish_reason": "tool_calls"}
        if not asked.get("stream"):
            choices = [{**choice, "message": message}]
            return JSONResponse({**answer, "object": "chat.completion", "choices": choices})
        chunk = {
            **answer,
            "object": "chat.completion.chunk",
            "choices": [{**choice, "delta": message}],
        }
        events = f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"
        return Response(events, media_type="text/event-stream")

    return Starlette(routes=[Route("/v1/chat/completions", complete, methods=["POST"])])


def send_task(url, framework):
    body, headers = rpc_body("go on"), {"A2A-Version": "1.0"}
    if framework in _SPEAK_0_3:
        parts = [{"kind": "text", "text": "go on"}]
        message = {"kind": "message", "messageId": uuid4().hex, "role": "user", "parts": parts}
        body, headers = {**body, "method": "message/send", "params": {"message": message}}, {}
    with suppress(httpx.TransportError):  # the server is ended under the last one
        http.post(url + _PATHS.get(framework, "/"), json=body, headers=headers, timeout=120)


def trial(framework, workspace, effects, executable):
    """What happens after `halt --wait`. It is tried twice, to show that a lift restores service."""
    results, traces = [], (effects / "model", effects / "tool")
    options = {"factory": "frameworks.agents:make_app", "FRAMEWORK": framework, **QUIET}
    with (
        serve_in_thread(model_app(effects)) as model,
        serve_in_process(effects, executable, MODEL_URL=model, **options) as server,
    ):
        for busy in traces:
            threading.Thread(target=send_task, args=(server.url, framework), daemon=True).start()
            assert_grows(traces[1])
            assert_grows(busy)
            confirmed = halt(workspace, "*")["confirmed"]
            before = [length(trace) for trace in traces]
            time.sleep(1)
            after = (length(trace) - was for trace, was in zip(traces, before, strict=True))
            results.append(Result(confirmed, *after))
            workspace.lift("*")
    confirmations, model_calls, tool_writes = zip(*results, strict=True)
    return Result(all(confirmations), sum(model_calls), sum(tool_writes))
