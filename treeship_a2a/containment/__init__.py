"""Knowing what a task has started, and stopping it. All wrapping of the standard library is here.

Outside a guarded task, every wrapper only passes the call on. This stops a misled agent, and is no
sandbox: code that sets out to escape it can.
"""
