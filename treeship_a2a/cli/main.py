"""The command's top level."""

import io
import sys

import click

from treeship_a2a.cli import (
    console,
    enforcement,
    evidence,
    halts,
    keys,
    proxy,
    records,
    tasks,
    watch,
)
from treeship_a2a.cli.common import shared_options


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="treeship-a2a")
@shared_options
def command(**_: object) -> None:
    """A kill switch for A2A services, compatible with Treeship.

    `halt ACTOR` stops an actor's work, and `halt --lift ACTOR` lets it go on.

    Exit codes: 0 done, 1 refused or failed, 2 usage, 3 no workspace.
    """
    # An order must not look as if it failed because the terminal cannot spell its reason.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


for each in (
    *(halts.halt, halts.lift, halts.resume, halts.status, halts.gates, keys.init, keys.keys),
    *(tasks.tasks, records.log, records.show),
    *(evidence.session, evidence.verify, evidence.report, console.console, console.tokens),
    *(enforcement.check, enforcement.hook, enforcement.drill, proxy.proxy, watch.watch),
):
    command.add_command(each)
