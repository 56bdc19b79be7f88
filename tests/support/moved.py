"""The test agent, on libraries whose insides are not where they were."""

import os
import sys

import fastapi.routing
from a2a.server.request_handlers import DefaultRequestHandler
from starlette.routing import Route

from support.agent import guarded_app


def _app():
    return guarded_app(os.environ["EFFECTS"])


def _handler_of(app):
    return next(r for r in app.routes if r.path == "/").endpoint.__self__.request_handler


def route_handle_never_called():
    app = _app()
    for route in app.routes:
        route.handle = route.handle  # bound before we wrap the class
    return app


def no_route_handle():
    app = route_handle_never_called()
    Route.handle = None
    return app


def no_solve_dependencies():
    del fastapi.routing.solve_dependencies
    return _app()


def set_up_renamed():
    app = _app()
    handler = _handler_of(app)
    handler._setup_active_task = handler._setup_active_task
    del DefaultRequestHandler._setup_active_task
    return app


def executor_hidden():
    app = _app()
    handler = _handler_of(app)
    registry = handler._active_task_registry
    executor = handler.__dict__.pop("agent_executor")
    registry._agent_executor = type("Runner", (), {"__slots__": (), "execute": executor.execute})()
    return app


def executor_bound_early():
    app = _app()
    registry = _handler_of(app)._active_task_registry
    runner = type("Runner", (), {"execute": registry._agent_executor.execute})()
    del registry._agent_executor
    type(registry).__getattr__ = lambda self, name: _only_for_the_sdk(runner, name)
    return app


def _only_for_the_sdk(runner, name):
    if name == "_agent_executor" and sys._getframe(2).f_globals["__name__"].startswith("a2a."):
        return runner
    raise AttributeError(name)
