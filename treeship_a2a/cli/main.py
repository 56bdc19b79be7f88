"""The command's top level."""

import io
import sys
from typing import Any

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
from treeship_a2a.cli.examples import help_for

#: What people type for a command that has another name.
_MEANT = {
    **dict.fromkeys(["stop", "kill", "block", "pause"], "halt"),
    **dict.fromkeys(["unhalt", "unblock", "unpause", "release", "start"], "lift"),
    **dict.fromkeys(["list", "ls"], "halt list"),
    "ps": "tasks",
}


class _Commands(click.Group):
    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        if meant := _MEANT.get(args[0]):
            raise click.UsageError(f"there is no command {args[0]!r}: did you mean `{meant}`?")
        return super().resolve_command(ctx, args)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="treeship-a2a")
@shared_options
def command(**_: object) -> None:
    """A kill switch for A2A services, compatible with Treeship.

    `halt ACTOR` stops an actor's work, and `lift ACTOR` lets it go on.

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


def _add_examples(each: click.Command, path: str) -> None:
    each.epilog = help_for(path)
    for name, below in getattr(each, "commands", {}).items():
        _add_examples(below, f"{path} {name}".lstrip())


_add_examples(command, "")
