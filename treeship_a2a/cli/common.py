"""What every command shares: its options, its output and its exit codes."""

import json
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial, wraps
from typing import Any, NamedTuple, NoReturn

import click

from treeship_a2a.admin.workspace import Workspace
from treeship_a2a.core.text import printable
from treeship_a2a.errors import NoWorkspace, TreeshipError
from treeship_a2a.settings import Location, key_passphrase, locate, wants_colour

FAILED, NO_WORKSPACE = 1, 3

#: By how a line begins. click leaves colour out where the output is no terminal.
_COLOURS = {
    "red": ("NOT STOPPED", "NOT VERIFIED", "NO APPROVALS", "survivors,"),
    "yellow": ("NOT KNOWN", "warning:", "approved, and STILL"),
    "green": ("Stopped:", "verified:"),
}
_WIDEST_COLUMN = 48

Command = Callable[..., None]
_SHARED_OPTIONS = (
    click.option("--key-file", metavar="FILE", help="Sign with this key, not the workspace's."),
    click.option(
        "--workspace", metavar="DIR", help="Default: $TREESHIP_A2A_HOME, else ~/.treeship-a2a."
    ),
    click.option("--format", "output", type=click.Choice(["text", "json"]), help="Default: text."),
)


class Invocation(NamedTuple):
    workspace_path: str | None
    key_file: str | None
    as_json: bool

    @property
    def location(self) -> Location:
        return locate(self.workspace_path, self.key_file)

    def open(self, *, signing: bool = False) -> Workspace:
        """The workspace, which must exist. With `signing`, ask for a passphrase if one is due."""
        workspace = Workspace(self.location, create=False)
        if signing:
            ask = partial(click.prompt, "Passphrase", hide_input=True, err=True)
            workspace.prepare_to_sign(ask if sys.stdin.isatty() else None)
        return workspace

    def report(self, data: dict[str, Any], lines: Iterable[str]) -> None:
        """Print `data` as JSON, or else `lines`, in which nobody's text can move the cursor."""
        if self.as_json:
            click.echo(json.dumps(data))
        else:
            click.echo("\n".join(map(_shown, lines)))

    def fail(self, message: object, code: int = FAILED) -> NoReturn:
        if self.as_json:
            click.echo(json.dumps({"status": "error", "error": str(message)}), err=True)
        else:
            click.echo(f"error: {printable(message)}", err=True)
        sys.exit(code)


def shared_options(function: Command) -> Command:
    for option in _SHARED_OPTIONS:
        function = option(function)
    return function


def invoked(function: Command) -> Command:
    """Give a command the shared options, here or before its name, as its first argument."""

    @wraps(function)
    def run(**options: Any) -> None:
        context: click.Context | None = click.get_current_context()
        shared = {name: options.pop(name) for name in ("workspace", "key_file", "output")}
        while context := context and context.parent:
            shared = {name: value or context.params.get(name) for name, value in shared.items()}
        invocation = Invocation(shared["workspace"], shared["key_file"], shared["output"] == "json")
        try:
            function(invocation, **options)
        except NoWorkspace as error:
            invocation.fail(error, NO_WORKSPACE)
        except TreeshipError as error:
            invocation.fail(error)

    return shared_options(run)


def _shown(line: str) -> str:
    colour = next((name for name, starts in _COLOURS.items() if line.startswith(starts)), None)
    return (
        click.style(printable(line), fg=colour, bold=True)
        if colour and wants_colour()
        else printable(line)
    )


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], indent: str = "") -> list[str]:
    """Aligned lines, or none. A very long value pushes its own row aside, and is never cut."""
    cells = [["-" if each is None else printable(each) for each in row] for row in rows]
    lines = [[*map(str.upper, headings)], *cells] if cells else []
    widths = [
        max(len(each) for each in column if len(each) <= _WIDEST_COLUMN)
        for column in zip(*lines, strict=True)
    ]
    return [
        indent + "  ".join(map(str.ljust, line, widths, strict=False)).rstrip() for line in lines
    ]


def fields(**values: object) -> list[str]:
    """Indented `name: value` lines, for the values that are set."""
    return [f"  {name + ':':<12}{value}" for name, value in values.items() if value or value == 0]


def new_passphrase(wanted: bool) -> str | None:
    if not wanted:
        return None
    return key_passphrase() or str(
        click.prompt("New passphrase", hide_input=True, confirmation_prompt=True, err=True)
    )
