"""`watch`."""

import os
import signal
from pathlib import Path
from threading import Event

import click

from treeship_a2a import settings
from treeship_a2a.admin.history import time_bound
from treeship_a2a.cli.common import Invocation, invoked
from treeship_a2a.core.text import count
lazy from treeship_a2a.watch import events, watcher
lazy from treeship_a2a.watch.outbox import Outbox
lazy from treeship_a2a.watch.receivers import Receiver
lazy from treeship_a2a.watch.rules import read_rules


@click.command()
@click.argument("files", metavar="[RULES.toml]", nargs=-1)
@click.option(
    "--notify", multiple=True, metavar="URL", help="A webhook, or one of Apprise's. Repeatable."
)
@click.option(
    "--state", type=click.Path(path_type=Path), metavar="FILE", help="Where it keeps its position."
)
@click.option(
    "--test", "is_test", is_flag=True, help="Send each receiver a test message, and exit."
)
@click.option(
    "--replay", "is_replay", is_flag=True, help="Show what the rules would have done, and exit."
)
@click.option("--since", metavar="TIME", help="With --replay: a time, or so long ago, as 7d.")
@invoked
def watch(
    invocation: Invocation,
    files: tuple[str, ...],
    notify: tuple[str, ...],
    state: Path | None,
    since: str | None,
    *,
    is_test: bool,
    is_replay: bool,
) -> None:
    """Announce halts, lifts and trouble, and trip halts by the rules in RULES.toml."""

    def show(event: events.Event) -> None:
        invocation.report(event, [f"{event['timestamp']}  {event['text']}"])

    if len(files) > 1 or any("://" in each for each in files):  # a URL is never shown
        raise click.UsageError("it takes one file of rules, and a --notify before each URL")
    if (is_replay and not files) or (since and not is_replay):
        raise click.UsageError("--replay takes a file of rules, and --since goes only with it")
    rules = read_rules(Path(files[0])) if files else []
    urls = dict.fromkeys((*notify, *settings.receiver_urls()))
    receivers = [
        Receiver(number, url, settings.webhook_secret()) for number, url in enumerate(urls, 1)
    ]
    if is_test:
        if not receivers:
            raise click.UsageError("--test needs a --notify URL")
        message = events.event(
            "test", os.urandom(8).hex(), "This is a test of `treeship-a2a watch`"
        )
        problems = {each.name: each.send(message) for each in receivers}
        invocation.report(
            {"receivers": problems}, [f"{name}: {problems[name] or 'sent'}" for name in problems]
        )
        if any(problems.values()):
            invocation.fail("the test message did not reach every receiver")
        return
    may_halt = not is_replay and any(rule.halts_for for rule in rules)
    workspace = invocation.open(signing=may_halt)
    if is_replay:
        trips = [*watcher.replay(workspace, rules, time_bound(since))]
        for trip in trips:
            show(trip)
        click.echo(f"{count(len(trips), 'trip')}; no halt was given", err=True)
        return
    if may_halt:
        workspace.reader.refresh()
        workspace.writer.signing_key("halt")
    outbox = Outbox(state or workspace.path / "watch.db", [each.key for each in receivers])
    following, stopping = watcher.Watcher(workspace, rules, outbox, show), Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopping.set())
    click.echo(
        f"watching, with {count(len(rules), 'rule')} and {count(len(receivers), 'receiver')}",
        err=True,
    )
    following.run(receivers, stopping)
