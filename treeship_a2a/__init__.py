"""A kill switch for A2A services. An independent implementation, compatible with Treeship."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from treeship_a2a.admin.public import Workspace as Workspace
    from treeship_a2a.containment.owner import detached as detached
    from treeship_a2a.core.receipts import verify_receipt as verify_receipt
    from treeship_a2a.errors import Halted as Halted
    from treeship_a2a.errors import InvalidRecord as InvalidRecord
    from treeship_a2a.errors import TreeshipError as TreeshipError
    from treeship_a2a.errors import Unavailable as Unavailable
    from treeship_a2a.gate.gate import Gate as Gate
    from treeship_a2a.gate.gate import ready as ready
    from treeship_a2a.gate.tasks import checkpoint as checkpoint
    from treeship_a2a.integrations.asgi import HaltMiddleware as HaltMiddleware
    from treeship_a2a.integrations.client import card_extension as card_extension
    from treeship_a2a.integrations.client import guard_client as guard_client
    from treeship_a2a.integrations.executor import guard_executor as guard_executor
    from treeship_a2a.integrations.jwt_caller import JWTCaller as JWTCaller
    from treeship_a2a.integrations.refusals import refusal_from as refusal_from

# Imported on first use, so that the hook and the command never load starlette or a2a-sdk.
_MODULES = {
    "Gate": "gate.gate",
    "HaltMiddleware": "integrations.asgi",
    "Halted": "errors",
    "InvalidRecord": "errors",
    "JWTCaller": "integrations.jwt_caller",
    "TreeshipError": "errors",
    "Unavailable": "errors",
    "Workspace": "admin.public",
    "card_extension": "integrations.client",
    "checkpoint": "gate.tasks",
    "detached": "containment.owner",
    "guard_client": "integrations.client",
    "guard_executor": "integrations.executor",
    "ready": "gate.gate",
    "refusal_from": "integrations.refusals",
    "verify_receipt": "core.receipts",
}

if not TYPE_CHECKING:
    __all__ = [name for name in _MODULES if name != "JWTCaller"]  # which needs an extra

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib import import_module

        value = globals()[name] = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
