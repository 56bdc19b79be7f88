"""`tasks`, and the text of a list of tasks."""

from collections.abc import Iterator
from itertools import chain

import click

from treeship_a2a.admin.fleet import Report
from treeship_a2a.admin.history import time_bound
from treeship_a2a.admin.tasks import list_tasks
from treeship_a2a.admin.terms import actor_filter
from treeship_a2a.cli.common import Invocation, invoked, table
from treeship_a2a.cli.status_text import doubt
from treeship_a2a.core.text import count, parse_time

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
    yield from filter(None, [result["notice"]])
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
    headings = ("task", "state", "started", "time", "host", "owns", "service", "context", "caller")
    if listing["tasks"]:
        yield from ("", *table(headings, map(_task_row, listing["tasks"])))


def _task_row(row: Report) -> tuple[object, ...]:
    seconds = (
        parse_time(row["ended_at"]) - parse_time(row["started_at"])
        if row["ended_at"] and row["started_at"]
        else row["age"]
    )
    owns = [
        count(row[name], noun)
        for name, noun in (("threads", "thread"), ("processes", "process"))
        if row[name]
    ]
    behalf = f" for {' '.join(row['acting_for'])}" if row["acting_for"] else ""
    return (
        row["task_id"] and f"task://{row['task_id']}",
        row["state"],
        row["started_at"] and row["started_at"][:19] + "Z",
        None if seconds is None else f"{seconds:,.1f} s",
        row["host"],
        ", ".join(owns) or None,
        row["agent"],
        row["context_id"],
        row["actor"] and f"{row['actor']} ({row['trust']}){behalf}",
    )
