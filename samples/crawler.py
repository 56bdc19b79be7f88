"""An agent that works as many do, in a thread and with a shell tool. It never checks for a halt."""

import asyncio
import subprocess
import sys
from itertools import count

import uvicorn
from a2a.helpers import new_text_message
from a2a.server.agent_execution import RequestContext
from a2a.server.events import EventQueue
from agent import Echo, build_app

from treeship_a2a import HaltMiddleware


def shell_tool(page: int) -> None:
    script = f"for part in 1 2 3 4 5; do echo {page}.$part >> ~/fetched; sleep 0.05; done"
    subprocess.run(["/bin/sh", "-c", script], check=False)


def crawl(request: str) -> str:
    for page in count(1) if "every" in request else [1]:
        shell_tool(page)
    return f"done: {request}"


class Crawler(Echo):
    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        answer = await asyncio.to_thread(crawl, context.get_user_input())
        await event_queue.enqueue_event(new_text_message(answer))


if __name__ == "__main__":
    port = int(sys.argv[1])
    app = build_app(f"http://127.0.0.1:{port}/", Crawler())
    app.add_middleware(HaltMiddleware)  # the one line
    uvicorn.run(app, port=port, log_level="warning")
