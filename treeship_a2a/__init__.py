"""A kill switch for A2A services. An independent implementation, compatible with Treeship."""

TYPE_CHECKING = False  # importing `typing` would slow the hook's start
if TYPE_CHECKING:
    from treeship_a2a.admin.workspace import Workspace
    from treeship_a2a.core.receipts import verify_receipt
    from treeship_a2a.errors import Halted, InvalidRecord, TreeshipError, Unavailable
    from treeship_a2a.gate.gate import Gate, ready
    from treeship_a2a.gate.tasks import checkpoint
    from treeship_a2a.integrations.asgi import HaltMiddleware
    from treeship_a2a.integrations.card import card_extension
    from treeship_a2a.integrations.client import guard_client
    from treeship_a2a.integrations.executor import guard_executor
    from treeship_a2a.integrations.refusals import refusal_from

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
    "HaltMiddleware": "integrations.asgi",
    "Halted": "errors",
    "InvalidRecord": "errors",
    "TreeshipError": "errors",
    "Unavailable": "errors",
    "Workspace": "admin.workspace",
    "card_extension": "integrations.card",
    "checkpoint": "gate.tasks",
    "guard_client": "integrations.client",
    "guard_executor": "integrations.executor",
    "ready": "gate.gate",
    "refusal_from": "integrations.refusals",
    "verify_receipt": "core.receipts",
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
