"""`check`, `hook` and `drill`."""

import sys
from pathlib import Path
from typing import Any

import click

from treeship_a2a.cli.common import FAILED, Invocation, fields, invoked, shared_options
from treeship_a2a.core.actors import Actors, parse_exemption, uris_of
from treeship_a2a.core.halts import WORK_KINDS
from treeship_a2a.core.receipts import Verdict
from treeship_a2a.core.text import printable
from treeship_a2a.errors import Halted, TreeshipError
from treeship_a2a.gate.once import SingleCheck, explain
from treeship_a2a.integrations.hook import run_hook
from treeship_a2a.settings import is_strict, own_actor
lazy from treeship_a2a.admin.drill import drill_agent, drill_hook
lazy from treeship_a2a.integrations import hook_install

_HOSTS = ("claude-code", "codex")
_HOOK_OPTIONS = ("actor", "workspace", "key_file")
_project_option = click.option(
    "--project",
    type=click.Path(file_okay=False, exists=True, path_type=Path),
    is_flag=False,
    flag_value=".",
    help="Use this project's settings (default: .), not the user's.",
)


@click.command()
@click.argument("actor", required=False)
@click.option("--work", type=click.Choice(WORK_KINDS), default="loop", show_default=True)
@invoked
def check(invocation: Invocation, actor: str | None, work: str) -> None:
    """Exit 0 to go on; exit 1 when halted, or when the check cannot run.

    For scripts, cron and CI. ACTOR defaults to $TREESHIP_ACTOR.
    """
    service = uris_of(own_actor())
    single = SingleCheck(invocation.location, Actors(uris_of(actor) or service, (), service), work)
    result: dict[str, Any] = {"status": "clear"}
    message = None
    if isinstance(verdict := single.decide(), Verdict):
        try:
            halted = single.refuse(verdict, "check", {})
            evidence = f"receipt {halted.receipt_id}"
        except TreeshipError as error:
            halted, evidence = Halted(verdict.halt.id), f"no receipt: {error}"
        receipt = {"receipt_id": halted.receipt_id, "receipt": halted.receipt}
        result = {"status": "halted", **verdict.halt.to_json(), **receipt}
        message = f"{explain(verdict.halt, verdict.actor)}; {evidence}"
    elif verdict:
        outage = verdict.args[0]
        result = {"status": "unavailable" if is_strict() else "unchecked", "error": outage}
        unchecked = f"going ahead unchecked (TREESHIP_STRICT=0): {outage}"
        message = str(verdict) if is_strict() else unchecked
    if invocation.as_json:
        invocation.report(result, ())
    if message:
        click.echo(printable(message), err=True)
    sys.exit(FAILED if result["status"] in ("halted", "unavailable") else 0)


@click.group(invoke_without_command=True)
@click.option("--actor", help="Default: $TREESHIP_ACTOR, else agent://claude-code.")
@shared_options
@click.pass_context
def hook(context: click.Context, /, **_: object) -> None:
    """The PreToolUse gate for Claude Code and Codex.

    Prints nothing and exits 0 to let a tool call through. Exits 2, with the reason on stderr,
    when the actor is halted or the check cannot run.
    """
    if context.invoked_subcommand is None:
        outer = context.find_root().params
        given = {name: context.params[name] or outer.get(name) for name in _HOOK_OPTIONS}
        run_hook([f"--{name.replace('_', '-')}={value}" for name, value in given.items() if value])


@hook.command()
@click.argument("host", type=click.Choice(_HOSTS), default=_HOSTS[0])
@click.option("--actor", help="Default: agent://claude-code or agent://codex.")
@_project_option
@invoked
def install(invocation: Invocation, host: str, actor: str | None, project: Path | None) -> None:
    """Add the hook, for every tool, to a host's settings."""
    target = hook_install.HOSTS[host]
    actor, file = parse_exemption(actor or target.actor), target.settings_file(project)
    command = hook_install.hook_command(target, invocation.open().location, actor)
    changed = hook_install.install(target, file, command)
    notes = [f"fire it on purpose: treeship-a2a drill --hook --host {host}"]
    if host == "codex":
        notes.append("Codex skips a new or changed hook until you trust it with /hooks")
    if cause := hook_install.why_it_is_skipped(target, file, project):
        notes.append(f"the hook will NOT run: {cause}")
    result = {"settings": str(file), "actor": actor, "command": command}
    heading = "hook installed" if changed else "the hook was installed already"
    invocation.report(
        {"status": "installed", "changed": changed, **result, "notes": notes},
        [heading, *fields(**result), *(f"note: {note}" for note in notes)],
    )


@hook.command()
@click.argument("host", type=click.Choice(_HOSTS), default=_HOSTS[0])
@_project_option
@invoked
def uninstall(invocation: Invocation, host: str, project: Path | None) -> None:
    """Take the hook out of a host's settings."""
    target = hook_install.HOSTS[host]
    changed = hook_install.uninstall(target, file := target.settings_file(project))
    heading = "hook removed" if changed else "the hook was not installed"
    result = {"status": "uninstalled", "changed": changed, "settings": str(file)}
    invocation.report(result, [heading, *fields(settings=file)])


@click.command()
@click.argument("url", required=False)
@click.option("--header", "-H", "headers", multiple=True, help="'Name: value', for credentials.")
@click.option("--hook", "via_hook", is_flag=True, help="Drill the installed hook, not an agent.")
@click.option("--host", type=click.Choice(_HOSTS), help="With --hook. Default: each that has it.")
@_project_option
@invoked
def drill(invocation: Invocation, url: str | None, via_hook: bool, **options: Any) -> None:
    """Fire the switch on purpose, at a throwaway actor.

    Halts it, checks that the agent at URL or the hook refuses it with a receipt of this
    workspace, and lifts. An unguarded agent will run the drill's harmless message.
    """
    if bool(url) == via_hook:
        raise click.UsageError("give either the agent's URL or --hook")
    workspace = invocation.open(signing=True)
    if url:
        result = drill_agent(workspace, url, options["headers"])
    else:
        result = drill_hook(workspace, options["host"], options["project"])
    lines = [f"drill passed: refused {result['seconds'] * 1000:.0f} ms after the halt was given"]
    lines += fields(**{name: result[name] for name in ("target", "actor", "halt", "receipt_id")})
    invocation.report(
        result, [*lines, "not proven", *(f"  - {each}" for each in result["unproven"])]
    )
