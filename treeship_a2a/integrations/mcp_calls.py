"""Supervising the calls that reach an MCP server. All use of its insides is here."""

import sys
from typing import Any
from uuid import uuid4

from treeship_a2a.integrations.admission import ADMISSION_KEY
from treeship_a2a.integrations.executor import subjects_for, take_over
from treeship_a2a.integrations.protocol import JSONRPC_CODE, error_info, is_harmless
from treeship_a2a.integrations.supervisor import Ending, ScopedJob, supervise
from treeship_a2a.patching import patch


def install() -> None:
    """If this finds nothing to wrap, calls are counted as unguarded."""
    if runner := getattr(sys.modules.get("mcp.server.runner"), "ServerRunner", None):
        patch(runner, "_compose_server_middleware", _supervising)


class _Call(ScopedJob):
    def __init__(self, handle: Any, request: Any) -> None:
        super().__init__(handle, request)
        self._tool = (request.params or {}).get("name") if request.method == "tools/call" else None
        # A request's own id is unique only within its session.
        self.name, self.task_id = str(self._tool or request.method), f"call-{uuid4()}"
        self.conversation = object()
        self.ending: Ending | None = None

    @property
    def details(self) -> dict[str, Any]:
        return {"tool": self._tool and str(self._tool), "task_id": self.task_id}

    async def end(self, ending: Ending) -> None:
        self.ending = ending


def _supervising(compose: Any) -> Any:
    def composing(runner: Any, *arguments: Any, **keywords: Any) -> Any:
        handle = compose(runner, *arguments, **keywords)

        async def supervised(request: Any) -> Any:
            # Not from a context variable: a session's calls all run in its first request's context.
            admissions = getattr(request.request, "scope", {}).get(ADMISSION_KEY)
            if not admissions or request.request_id is None or is_harmless(request.method):
                return await handle(request)
            tickets = await take_over(admissions)
            call = _Call(handle, request)
            result = await supervise(subjects_for(tickets, None), call)
            if call.ending:
                from mcp import MCPError

                raise MCPError(JSONRPC_CODE, call.ending.text, [error_info(call.ending.metadata)])
            return result

        return supervised

    return composing
