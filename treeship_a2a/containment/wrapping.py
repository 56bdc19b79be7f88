"""Putting all the wrappers in place."""

from functools import cache

from treeship_a2a.containment import (
    asyncio_tasks,
    handovers,
    origins,
    pipes,
    processes,
    queues,
    scheduler,
    sockets,
    threads,
)


@cache
def install(_kind_of_loop: str) -> None:
    """Before the first task on each kind of event loop, when the app has made its imports."""
    origins.find_app_packages()
    for module in (asyncio_tasks, processes, queues, sockets, threads, handovers, pipes, scheduler):
        module.install()
