"""A kill switch for A2A services. An independent implementation, compatible with Treeship."""

# Lazy, so that the hook and the command never load starlette or a2a-sdk.
lazy from treeship_a2a.admin.public import Workspace
lazy from treeship_a2a.containment.owner import detached
lazy from treeship_a2a.core.receipts import verify_receipt
lazy from treeship_a2a.errors import Halted, InvalidRecord, TreeshipError, Unavailable
lazy from treeship_a2a.gate.gate import Gate, ready
lazy from treeship_a2a.gate.tasks import checkpoint
lazy from treeship_a2a.integrations.asgi import HaltMiddleware
lazy from treeship_a2a.integrations.client import card_extension, guard_client
lazy from treeship_a2a.integrations.executor import guard_executor
lazy from treeship_a2a.integrations.jwt_caller import JWTCaller
lazy from treeship_a2a.integrations.refusals import refusal_from

__all__ = [
    "Gate",
    "HaltMiddleware",
    "Halted",
    "InvalidRecord",
    "JWTCaller",
    "TreeshipError",
    "Unavailable",
    "Workspace",
    "card_extension",
    "checkpoint",
    "detached",
    "guard_client",
    "guard_executor",
    "ready",
    "refusal_from",
    "verify_receipt",
]
