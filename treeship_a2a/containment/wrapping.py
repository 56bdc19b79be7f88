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
    streams,
    task_groups,
    threads,
)


@cache
def install(_kind_of_loop: str) -> None:
    """Before the first task on each kind of event loop, when the app has made its imports."""
    origins.find_app_packages()
    for module in (asyncio_tasks, task_groups, threads, processes, sockets):
        module.install()
    for module in (queues, handovers, streams, pipes, scheduler):  # which hand work to others
        module.install()
