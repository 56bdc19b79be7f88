"""Enforcement in an orchestrator, and reading the refusals that it gets."""
