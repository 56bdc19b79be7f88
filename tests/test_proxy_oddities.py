"""Agents behind the proxy that are not built on an SDK, and do things in their own way."""

import asyncio
import json
import threading
import time
from types import SimpleNamespace
from uuid import uuid4

import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from support.clients import as_user, claiming, http, refusal_in, rpc_body
from support.commands import eventually
from support.traces import halt, kinds_in

PADDING = "x" * (2 << 20)


@pytest.fixture
def agent(workspace, serve, proxy):
    """It wants `?key=k`, lists two tasks to a page, and does as a message's first word says."""
    tasks = {}

    async def events(task, *first):
        for each in first:
            yield each
        yield f"data: {json.dumps({'result': {'task': task}})}\n\n"
        await asyncio.sleep(60)

    async def take(message):
        word = message["parts"][0]["text"][:10].split()[0]
        task = {
            "id": message.get("taskId") or uuid4().hex,
            "contextId": message.get("contextId", "c"),
        }
        task |= {"status": {"state": "TASK_STATE_WORKING"}, "history": [message]}
        tasks[task["id"]] = task
        if word in ("auth", "input"):
            return JSONResponse(
                {
                    "result": {
                        "task": {**task, "status": {"state": f"TASK_STATE_{word.upper()}_REQUIRED"}}
                    }
                }
            )
        if word in ("ping", "stream"):
            first = ["event: ping\ndata: {}\n\n"] * (word == "ping")
            return StreamingResponse(events(task, *first), media_type="text/event-stream")
        if word in ("resume", "retry"):  # its store still has how an earlier attempt ended
            state = "INPUT_REQUIRED" if word == "resume" else "FAILED"
            year = 2090 if task["id"] == "on-a-fast-clock" else 2020
            task["status"] = {
                "state": f"TASK_STATE_{state}",
                "timestamp": f"{year}-01-01T00:00:00Z",
            }
            if task["id"] == "on-a-fast-clock":
                return JSONResponse({"result": {"task": task}})
        await asyncio.sleep(60 * (word == "block"))
        return Response(status_code=int(word) if word.isdigit() else 504)

    async def answer(request):
        if request.query_params.get("key") != "k" or "x-gateway-secret" in request.headers:
            return Response(status_code=401)
        call = await request.json()
        method, params = call.get("method", ""), call.get("params", {})
        if "Send" in method:
            return await take(params["message"])
        if method == "ListTasks":
            at = int(params.get("pageToken") or 0)
            page = [t if params.get("historyLength") else {"id": t["id"]} for t in tasks.values()]
            return JSONResponse(
                {
                    "result": {
                        "tasks": page[at : at + 2],
                        "nextPageToken": str(at + 2) * (at + 2 < len(page)),
                    }
                }
            )
        if not method:
            return Response(status_code=204)
        if params["id"] not in tasks:
            return JSONResponse({"message": "Task not found"}, 404)
        if method == "CancelTask":
            tasks[params["id"]]["status"] = {"state": "TASK_STATE_CANCELED"}
        return JSONResponse({"result": tasks[params["id"]]})

    url = (
        proxy(serve(Starlette(routes=[Route("/", answer, methods=["POST", "PUT"])]))).url
        + "/?key=k"
    )

    def send(text, actor="ann", headers=(), **message):
        body, before = rpc_body(text, returnImmediately=text != "resume a"), len(tasks)
        body["params"]["message"] |= message
        body["id"] = body.pop("id")  # last, as the JavaScript client has it
        headers = {"A2A-Version": "1.0", "X-Gateway-Secret": "s", **dict(headers)}
        headers |= claiming(f"agent://{actor}")
        answers = []
        threading.Thread(
            target=lambda: answers.append(http.post(url, json=body, headers=headers)), daemon=True
        ).start()
        eventually(lambda: len(tasks) > before or answers)
        return answers

    def states():
        return [task["status"]["state"][11:] for task in tasks.values()]

    return SimpleNamespace(url=url, send=send, tasks=tasks, states=states)


def test_whatever_it_answers_its_tasks_are_cancelled(workspace, agent):
    for text in ("auth", "ping", "408", "503", "504", "524", "block", "block", f"block {PADDING}"):
        agent.send(text)
    agent.send("input", taskId="an-earlier-one")
    eventually(agent.send("resume a", taskId="a-paused-one").copy)
    time.sleep(0.5)  # in which the proxy asks after it
    answers = agent.send(f"stream {PADDING}")
    assert halt(workspace, "ann")["confirmed"]
    assert agent.states() == ["CANCELED"] * 12
    last = json.loads(eventually(lambda: answers)[0].text.split("data: ")[-1])
    assert (last["id"], "treeship_receipt" in str(last)) == (7, True)


def test_a_message_id_that_two_callers_share_names_neither_task(workspace, agent):
    agent.send("block", "bob", messageId="m" * 20)
    agent.send("block", "ann", messageId="m" * 20)
    agent.tasks.popitem()  # as if it were still queued
    assert kinds_in(halt(workspace, "ann", timeout=3)) == ["delegated task"]
    assert agent.states() == ["WORKING"]


def test_a_pause_from_before_a_follow_up_is_no_news_whatever_the_clocks(workspace, agent):
    for text in ("resume a", "resume at once"):
        eventually(agent.send(text, taskId="on-a-fast-clock").copy)
    assert halt(workspace, "ann")["confirmed"]
    assert agent.states() == ["CANCELED"]


def test_an_earlier_attempts_end_is_not_taken_for_a_retrys(workspace, agent):
    eventually(agent.send("retry").copy)
    assert kinds_in(halt(workspace, "ann", timeout=3)) == ["delegated task"]


def test_a_task_that_a_lapsed_token_no_longer_finds_may_go_on(workspace, agent):
    eventually(agent.send("auth", headers=as_user("ann")).copy)
    agent.tasks.clear()
    assert kinds_in(halt(workspace, "ann", timeout=2)) == ["delegated task"]


def test_no_false_alarm_for_an_upload_or_a_task_lost_in_a_restart(workspace, agent):
    assert http.post(agent.url, json={"file": PADDING}).status_code == 204
    agent.send("auth")
    agent.tasks.clear()
    assert halt(workspace, "*")["confirmed"]


def test_nothing_that_a_lenient_server_would_take_gets_past(workspace, agent):
    agent.send("stream", contextId="talk")
    assert halt(workspace, "context://talk")["confirmed"]
    answers = agent.send(f"stream {PADDING}", contextId="talk")
    assert refusal_in(answers[0])["treeship_receipt"]
    workspace.halt("*")
    body = json.dumps(rpc_body("stream"))
    for method, text in (
        ("PUT", body),
        ("POST", f"/* a */{body}"),
        ("POST", body.replace('"', "'")),
    ):
        assert refusal_in(http.request(method, agent.url, content=text))["treeship_receipt"]
    assert len(agent.tasks) == 1
