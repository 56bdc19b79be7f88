"""A kill switch for A2A services. An independent implementation, compatible with Treeship."""

TYPE_CHECKING = False  # importing `typing` would slow the hook's start
if TYPE_CHECKING:
    from treeship_a2a.client.extension import card_extension
    from treeship_a2a.client.guard import guard_client
    from treeship_a2a.client.refusals import refusal_from
    from treeship_a2a.control.workspace import Workspace
    from treeship_a2a.core.errors import Halted, InvalidRecord, TreeshipError, Unavailable
    from treeship_a2a.core.refusals import verify_receipt
    from treeship_a2a.gate.gate import Gate, ready
    from treeship_a2a.gate.runs import checkpoint
    from treeship_a2a.server.guard import guard_executor
    from treeship_a2a.server.middleware import HaltMiddleware

__all__ = [
    "Gate",
    "HaltMiddleware",
    "Halted",
    "InvalidRecord",
    "TreeshipError",
    "Unavailable",
    "Workspace",
    "card_extension",
    "checkpoint",
    "guard_client",
    "guard_executor",
    "ready",
    "refusal_from",
    "verify_receipt",
]

# Imported on first use, so that the hook and the command never load starlette or a2a-sdk.
_MODULES = {
    "Gate": "gate.gate",
    "HaltMiddleware": "server.middleware",
    "Halted": "core.errors",
    "InvalidRecord": "core.errors",
    "TreeshipError": "core.errors",
    "Unavailable": "core.errors",
    "Workspace": "control.workspace",
    "card_extension": "client.extension",
    "checkpoint": "gate.runs",
    "guard_client": "client.guard",
    "guard_executor": "server.guard",
    "ready": "gate.gate",
    "refusal_from": "client.refusals",
    "verify_receipt": "core.refusals",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib import import_module

        value = globals()[name] = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
