"""The public home of `guard_session`."""

from treeship_a2a.integrations.mcp import guard_session

__all__ = ["guard_session"]
