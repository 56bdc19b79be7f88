"""Ways in which frameworks run a tool without awaiting it. Tests install this as a library."""

import asyncio
import subprocess
import threading


async def run_and_report(command, events):
    await asyncio.to_thread(subprocess.run, ["sh", "-c", command])
    events.put_nowait("done")


async def through_a_queue(command):
    events = asyncio.Queue()
    events.task = asyncio.create_task(run_and_report(command, events))
    await events.get()


def call_and_signal(tools, done):
    tools["tool"]()
    done.set()


def through_an_event(tool):
    done = threading.Event()
    threading.Thread(target=call_and_signal, args=({"tool": tool}, done), daemon=True).start()
    return done


class Runtime:
    """Delivers each message in an asyncio task of its own, which nobody awaits."""

    def __init__(self):
        self.messages, self.deliveries = [], set()
        self.service = asyncio.create_task(self.serve())

    async def serve(self):
        while True:
            if self.messages:
                self.deliveries.add(asyncio.create_task(self.deliver(self.messages.pop())))
            await asyncio.sleep(0.01)

    async def deliver(self, handler):
        await handler()
