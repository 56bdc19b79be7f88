"""Enforcement on tool calls."""
