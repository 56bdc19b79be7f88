"""Enforcement inside an A2A server."""
