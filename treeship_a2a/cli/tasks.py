"""`tasks`, and the text of a list of tasks."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import click

from treeship_a2a.admin.fleet import Report
from treeship_a2a.admin.history import time_bound
from treeship_a2a.admin.tasks import list_tasks
from treeship_a2a.admin.terms import actor_filter
from treeship_a2a.cli.common import Invocation, invoked
from treeship_a2a.cli.status_text import doubt
from treeship_a2a.core.text import count

_CALLERS_SHOWN = 50


@click.command()
@click.option("--actor", help="Only the tasks that a halt of this URI or prefix would cover.")
@click.option("--since", metavar="TIME", help="Also what ran: a time, or so long ago, as 2h.")
@click.option("--until", metavar="TIME", help="As --since.")
@invoked
def tasks(invocation: Invocation, actor: str | None, since: str | None, until: str | None) -> None:
    """List what runs now on every gate, or what ran."""
    bounds = time_bound(since), time_bound(until)
    listing = list_tasks(invocation.open().reader, actor_filter(actor), *bounds)
    heading = count(listing["total"], "task")
    if not any(bounds):
        heading += f" on {count(listing['gates'], 'gate')}"
    invocation.report(listing, chain(doubt(listing), [heading], _task_lines(listing)))


def dry_run_lines(result: Report) -> Iterator[str]:
    yield from doubt(result)
    yield f"a halt of {result['actor']} would stop {count(result['total'], 'task')}; none was given"
    if result["callers"]:
        yield from ("", "it would refuse")
    for caller in result["callers"][:_CALLERS_SHOWN]:
        yield f"  {caller['actor']} ({caller['trust']}), {caller['running']:,} running"
    if (more := len(result["callers"]) - _CALLERS_SHOWN) > 0:
        yield f"  and {more:,} more: see --format json"
    if result["services"]:
        yield f"at {', '.join(result['services'])}"
    yield from _task_lines(result)


def _task_lines(listing: Report) -> Iterator[str]:
    yield from (f"note: {note}" for note in listing["notes"])
    for row in listing["tasks"]:
        behalf = f" for {' '.join(row['acting_for'])}" if row["acting_for"] else ""
        when: list[Any] = [
            row["started_at"] and f"from {row['started_at']}",
            row["ended_at"] and f"to {row['ended_at']}",
            row["age"] is not None and f"({row['age']:,.0f} s)",
        ]
        facts: list[Any] = [
            " ".join(filter(None, when)),
            f"at {row['agent']}" if row["agent"] else "",
            f"on {row['host']}" + (f" pid {row['pid']}" if row["pid"] else ""),
            row["threads"] and count(row["threads"], "thread"),
            row["processes"] and count(row["processes"], "process"),
        ]
        lineage = [
            row["context_id"] and f"in context://{row['context_id']}",
            row["parent_task_id"] and f"given by task://{row['parent_task_id']}",
        ]
        name = f"task://{row['task_id']}" if row["task_id"] else "a task with no known id"
        caller = f"  {row['actor']} ({row['trust']}){behalf}" if row["actor"] else ""
        yield from ("", f"{name}  {row['state']}{caller}")
        yield from (f"  {', '.join(filter(None, each))}" for each in (facts, lineage) if any(each))
