"""An agent for a2a-sdk 1.x or 0.3 that leaves a file for each thing it does.

Its messages are `<behaviour> <name> [argument]`; see `Worker`.
"""

import asyncio
import os
import time
from contextlib import suppress
from pathlib import Path

import httpx
from a2a import types
from a2a.server import tasks
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from starlette.applications import Starlette
from starlette.authentication import AuthCredentials, AuthenticationBackend, SimpleUser
from starlette.middleware.authentication import AuthenticationMiddleware
from starlette.responses import Response
from starlette.routing import Mount, Route

from treeship_a2a import Halted, HaltMiddleware, checkpoint, guard_client

IS_OLD_SDK = not hasattr(types.Task, "DESCRIPTOR")


class Worker(AgentExecutor):
    def __init__(self, effects):
        self.effects = Path(effects)

    def mark(self, name):
        (self.effects / name).touch()

    async def released(self, name):
        while not (self.effects / f"{name}.go").exists():
            await asyncio.sleep(0.005)

    async def execute(self, context, event_queue):
        behaviour, name, *rest = context.get_user_input().split(maxsplit=2)
        updater = tasks.TaskUpdater(event_queue, context.task_id, context.context_id)
        if behaviour != "silent" and not context.current_task:
            await event_queue.enqueue_event(_new_task(context))
        if behaviour == "ask":
            await updater.requires_input(**({"final": True} if IS_OLD_SDK else {}))
            return
        await getattr(self, behaviour)(name, context, updater, *rest)
        if behaviour != "blocking":
            await updater.complete()

    async def cancel(self, context, event_queue):
        self.mark(f"cancel.{context.task_id}")
        await tasks.TaskUpdater(event_queue, context.task_id, context.context_id).cancel()

    async def touch(self, name, *_):
        self.mark(name)

    async def steps(self, name, _context, updater):
        """Five steps, which wait after the second until the test lets them go on."""
        for step in range(1, 6):
            self.mark(f"{name}.{step}")
            await updater.start_work()
            if step == 2:
                await self.released(name)

    async def blocking(self, name, _context, updater, publishes):
        """Steps that never give the event loop a turn, as around a synchronous model call."""
        for step in range(1, 6):
            self.mark(f"{name}.{step}")
            while not (self.effects / f"{name}.go").exists():
                time.sleep(0.005)
            if publishes == "yes":
                await updater.start_work()

    async def silent(self, name, *_):
        self.mark(f"{name}.1")
        await self.released(name)

    async def shrug(self, name, _context, updater):
        """Swallows one cancellation, and tries to answer."""
        self.mark(f"{name}.1")
        with suppress(asyncio.CancelledError):
            await self.released(name)
        await updater.complete()
        await self.released(name)
        self.mark(f"{name}.2")

    async def stubborn(self, name, *_):
        self.mark(f"{name}.1")
        while not (self.effects / f"{name}.go").exists():
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(0.005)

    async def thread(self, name, context, _updater, how):
        def work(*known):
            self.mark(f"{name}.1")
            while not (self.effects / f"{name}.go").exists():
                time.sleep(0.005)
            try:
                checkpoint(*known)
            except Halted:
                self.mark(f"{name}.halted")
            else:
                self.mark(f"{name}.2")

        if how == "to_thread":
            await asyncio.to_thread(work)
        else:
            await asyncio.get_running_loop().run_in_executor(None, work, context)

    async def delegate(self, _name, _context, _updater, route):
        """As `relay`, with a plain client of a2a-sdk 0.3."""
        from a2a.client import ClientConfig, ClientFactory, create_text_message_object

        url, text = route.split(maxsplit=1)
        async with httpx.AsyncClient(verify=False, timeout=None) as pool:
            client = ClientFactory(ClientConfig(httpx_client=pool)).create(make_card(url + "/"))
            async for _ in client.send_message(create_text_message_object(content=text)):
                pass

    async def relay(self, name, _context, _updater, route):
        """Pass the work on: `relay NAME URL <message for that agent>`."""
        from support.clients import connect, send

        url, text = route.split(maxsplit=1)
        async with connect(url) as client:
            await send(guard_client(client), text)
        self.mark(f"{name}.relayed")


def _new_task(context):
    state = "submitted" if IS_OLD_SDK else "TASK_STATE_SUBMITTED"
    status = types.TaskStatus(state=state)
    ids = {"id": context.task_id, "context_id": context.context_id}
    return types.Task(**ids, status=status, history=[context.message])


def make_card(url="http://127.0.0.1", binding="JSONRPC", version="1.0", extensions=()):
    fields = {
        "name": "worker",
        "description": "Leaves files.",
        "version": "1",
        "default_input_modes": ["text/plain"],
        "default_output_modes": ["text/plain"],
        "skills": [types.AgentSkill(id="work", name="work", description="work", tags=["test"])],
        "capabilities": types.AgentCapabilities(
            streaming=True, push_notifications=True, extensions=list(extensions)
        ),
    }
    if IS_OLD_SDK:
        return types.AgentCard(url=url, preferred_transport=binding, **fields)
    interface = types.AgentInterface(url=url, protocol_binding=binding, protocol_version=version)
    return types.AgentCard(supported_interfaces=[interface], **fields)


def make_handler(effects, executor=None):
    configs = tasks.InMemoryPushNotificationConfigStore()
    options = {
        "agent_executor": executor or Worker(effects),
        "task_store": tasks.InMemoryTaskStore(),
        "push_config_store": configs,
        "push_sender": tasks.BasePushNotificationSender(httpx.AsyncClient(verify=False), configs),
    }
    return DefaultRequestHandler(**options, **({} if IS_OLD_SDK else {"agent_card": make_card()}))


def make_routes(handler):
    """JSON-RPC at `/`, REST under `/rest`, both in every version that the SDK speaks."""
    if IS_OLD_SDK:
        from a2a.server.apps import A2ARESTFastAPIApplication, A2AStarletteApplication

        rest = A2ARESTFastAPIApplication(make_card(), handler).build()
        return [*A2AStarletteApplication(make_card(), handler).routes(), Mount("/rest", rest)]
    from a2a.server import routes

    return [
        *routes.create_agent_card_routes(make_card()),
        *routes.create_jsonrpc_routes(handler, "/", enable_v0_3_compat=True),
        Mount("/rest", routes=routes.create_rest_routes(handler, enable_v0_3_compat=True)),
    ]


async def echo(request):
    return Response(await request.body())


def make_app(effects):
    """The agent, unguarded, with one route of the app's own."""
    own = Route("/echo", echo, methods=["POST"])
    return Starlette(routes=[own, *make_routes(make_handler(effects))])


class BearerIsName(AuthenticationBackend):
    async def authenticate(self, connection):
        name = connection.headers.get("authorization", "").removeprefix("Bearer ")
        return (AuthCredentials(), SimpleUser(name)) if name else None


def guarded_app(effects, **options):
    app = make_app(effects)
    app.add_middleware(AuthenticationMiddleware, backend=BearerIsName())
    app.add_middleware(HaltMiddleware, **options)
    return app


def from_environment():
    return guarded_app(os.environ["EFFECTS"])


def unguarded_from_environment():
    return make_app(os.environ["EFFECTS"])
