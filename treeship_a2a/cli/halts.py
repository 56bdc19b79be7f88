"""`halt`, `resume`, `status` and `gates`."""

import os
from typing import Any

import click

from treeship_a2a.admin.confirmation import BRIEF_WAIT
from treeship_a2a.admin.fleet import Report, forget_gates
from treeship_a2a.admin.status import give_halt, give_lift, list_halts, read_status
from treeship_a2a.admin.tasks import dry_run
from treeship_a2a.cli.common import FAILED, Command, Invocation, fields, invoked, shared_options
from treeship_a2a.cli.status_text import (
    approvals_text,
    doubt,
    enforcement_lines,
    halt_fields,
    listing_lines,
    status_lines,
)
from treeship_a2a.cli.tasks import dry_run_lines
from treeship_a2a.core.actors import EVERYONE
from treeship_a2a.core.halts import SCOPES
from treeship_a2a.core.text import count
from treeship_a2a.errors import InvalidInput, NoRight, NoWorkspace, OutcomeUnknown, WorkspaceError
from treeship_a2a.sources.demerzel import marker_path

_LONG_WAIT = 10.0
_EXEMPT = "--exempt-agents"
#: Words typed after `halt` by someone who wants another command.
_MEANT = {"lift": "lift ACTOR", "ls": "halt list", "resume": "resume", "status": "status"}


class _HaltCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Let --exempt-agents take several words, as Demerzel's does."""
        spread: list[str] = []
        for word in args:
            is_another = spread[-2:-1] == [_EXEMPT] and not word.startswith("-") and "*" not in word
            spread += [_EXEMPT, word] if is_another else [word]
        return super().parse_args(ctx, spread)


_override_option = click.option(
    "--override-approvals",
    "override",
    is_flag=True,
    help="As the root key, lift it alone. The timeline flags this.",
)


def _wait_options(function: Command) -> Command:
    for option in (
        click.option(
            "--timeout", type=click.FloatRange(0, 3600), help="Seconds to wait for gates."
        ),
        click.option(
            "--expect-hosts",
            type=click.IntRange(1),
            metavar="N",
            help="As --wait, and at least N hosts must confirm.",
        ),
        click.option("--wait", is_flag=True, help="Exit 1 unless all covered work has ended."),
    ):
        function = option(function)
    return function


@click.command(cls=_HaltCommand)
@click.argument("actors", nargs=-1, metavar="ACTOR | list")
@click.option("--lift", is_flag=True, help="End ACTOR's halts instead.")
@click.option("--reason", help="Signed into the order. Remote callers never see it.")
@click.option("--for", "duration", metavar="DURATION", help="Expire after, say, 30m or 2h.")
@click.option("--expires-at", metavar="TIME", help="Expire at, say, 2030-01-31T18:00:00Z.")
@click.option(
    _EXEMPT, multiple=True, metavar="ACTOR...", help="Authenticated actors who may go on."
)
@click.option("--scope", type=click.Choice(list(SCOPES)), help="Default: global.")
@click.option("--halted-by", metavar="NAME", help="Who gives the order. Default: the OS user.")
@click.option("--issue-ref", metavar="REF", help="A ticket to sign into the order.")
@click.option("--incident-url", metavar="URL", help="A link to sign into the order.")
@click.option("--demerzel", is_flag=True, help="With '*', also write ~/.demerzel/HALT-ALL.")
@click.option("--caller", metavar="ACTOR", help="With context://ID, whose conversation it is.")
@click.option(
    "--approvals",
    type=click.IntRange(1, 100),
    metavar="N",
    help="Lifting it takes N different keys.",
)
@click.option("--replace", "replaces", metavar="HALT_ID", help="Then lift that halt, with no gap.")
@click.option("--dry-run", is_flag=True, help="Show what it would hit, and give no order.")
@_override_option
@_wait_options
@invoked
def halt(invocation: Invocation, actors: tuple[str, ...], lift: bool, **options: Any) -> None:
    """Halt an actor, lift its halt, or list the halts.

    ACTOR is a URI, a prefix, '*', task://ID or context://ID. Quote the star.

    \b
      treeship-a2a halt agent://crawler --reason "off-task network calls"
      treeship-a2a halt 'agent://acme/*' --for 30m
      treeship-a2a halt '*' --exempt-agents agent://pager --wait
      treeship-a2a halt --lift agent://crawler
      treeship-a2a halt list
    """
    waiting = _waiting(options)
    override = options.pop("override")
    if override and not lift:
        raise click.UsageError("--override-approvals goes with --lift")
    terms = {name: value for name, value in options.items() if value not in (None, False, ())}
    if actors == ("list",) and not lift and not terms:
        _list(invocation)
    elif lift:
        if extra := terms.keys() - {"reason", "halted_by"}:
            names = ", ".join(sorted(extra)).replace("duration", "for").replace("_", "-")
            raise click.UsageError(f"--lift takes no {names}")
        _lift(
            invocation,
            _one_actor(actors),
            waiting,
            terms.get("reason"),
            terms.get("halted_by"),
            override,
        )
    else:
        _halt(invocation, _one_actor(actors), waiting, terms)


@click.command()
@click.argument("actors", nargs=-1, metavar="ACTOR | HALT_ID")
@click.option("--reason", help="Signed into the order.")
@click.option(
    "--halted-by", "by", metavar="NAME", help="Who gives the order. Default: the OS user."
)
@_override_option
@_wait_options
@invoked
def lift(
    invocation: Invocation,
    actors: tuple[str, ...],
    reason: str | None,
    by: str | None,
    **options: Any,
) -> None:
    """End every halt that names ACTOR, or the one halt with that id.

    By its id, a halt of Treeship's is set aside for this workspace's gates.
    """
    _lift(invocation, _one_actor(actors), _waiting(options), reason, by, options["override"])


@click.command(context_settings={"allow_extra_args": True})
@click.option("--reason", help="Signed into the order.")
@_override_option
@_wait_options
@invoked
def resume(invocation: Invocation, reason: str | None, **options: Any) -> None:
    """Lift '*', and archive Demerzel's marker. For one actor, use `halt --lift ACTOR`."""
    if click.get_current_context().args:
        raise click.UsageError("`resume` lifts '*' alone: for one actor, use `halt --lift ACTOR`")
    _lift(invocation, EVERYONE, _waiting(options), reason, None, options["override"])


@click.command()
@invoked
def status(invocation: Invocation) -> None:
    """Show the halts, the live gates and their recent callers."""
    state = read_status(invocation.open())
    invocation.report(state, status_lines(state))
    _fail_on_outage(invocation, state)


@click.group()
@shared_options
def gates(**_: object) -> None:
    """The list of gates that `status` shows and a halt waits for."""


@gates.command()
@click.argument("host")
@invoked
def forget(invocation: Invocation, host: str) -> None:
    """Drop HOST's silent gates, once you know that they are gone.

    Until then, each keeps a halt from being confirmed, as it may be cut off and working.
    """
    forgotten = forget_gates(invocation.open().reader, host)
    heading = f"forgot {count(len(forgotten), 'silent gate')} on {host}"
    lines = [f"  pid {gate['pid']}, silent for {gate['age']:.0f} s" for gate in forgotten]
    invocation.report({"forgotten": forgotten}, [heading, *lines])


def _waiting(options: dict[str, Any]) -> dict[str, Any]:
    timeout, hosts = options.pop("timeout"), options.pop("expect_hosts") or 0
    required = options.pop("wait") or hosts > 0
    if timeout is None:
        timeout = _LONG_WAIT if required else BRIEF_WAIT
    return {"timeout": timeout, "hosts": hosts, "required": required}


def _one_actor(words: tuple[str, ...]) -> str:
    if not words:
        raise click.UsageError("name an ACTOR first (a URI, a prefix or '*'), or say `list`")
    if all("://" not in word and word != EVERYONE and os.path.lexists(word) for word in words):
        hint = f" For an actor, write agent://{words[0]}." if len(words) == 1 else ""
        raise InvalidInput(
            f"the shell seems to have expanded * to file names: quote it, as '*'.{hint}"
        )
    if meant := _MEANT.get(words[0]):
        raise click.UsageError(f"{words[0]!r} is not an actor URI: did you mean `{meant}`?")
    if len(words) > 1:
        raise click.UsageError(f"give one ACTOR, not {len(words)}; quote a '*' and a --reason")
    return words[0]


def _halt(invocation: Invocation, actor: str, waiting: dict[str, Any], terms: Any) -> None:
    exempt = [name for word in terms.pop("exempt_agents", ()) for name in word.split(",") if name]
    if terms.pop("dry_run", False):
        result = dry_run(invocation.open().reader, actor, exempt_agents=exempt, **terms)
        invocation.report(result, dry_run_lines(result))
        return
    try:
        workspace = invocation.open(signing=True)
        result = give_halt(
            workspace, actor, waiting["timeout"], waiting["hosts"], exempt_agents=exempt, **terms
        )
    except NoWorkspace:
        raise
    except (WorkspaceError, NoRight) as error:
        stop_all = (
            f"To stop everyone on this host without it: touch {invocation.location.halt_file}"
        )
        check = ". See `halt list`, or give it again" if isinstance(error, OutcomeUnknown) else ""
        raise WorkspaceError(f"{error}{check}. {stop_all}") from None
    lines = ["actor halted", *halt_fields(result), *fields(workspace=result["workspace"])]
    lines[:0] = filter(None, [result["notice"]])
    if old := result.get("replaced"):
        lines += fields(lifted=f"{old['halt']}, the halt of {old['actor']}")
    lines += fields(demerzel=marker_path() if terms.get("demerzel") else None)
    _finish(invocation, result, lines, required=waiting["required"])
    if result["approvals"] < terms.get("approvals", 1):
        invocation.fail("the halt stands, but without the approvals asked for")


def _lift(
    invocation: Invocation,
    actor: str,
    waiting: dict[str, Any],
    reason: str | None,
    by: str | None,
    override: bool,
) -> None:
    workspace = invocation.open(signing=True)
    result = give_lift(
        workspace, actor, waiting["timeout"], waiting["hosts"], reason, by, override=override
    )
    heading = "approved, and STILL HALTED" if result["pending"] else "halt lifted"
    lines = [heading, *fields(actor=result["actor"])]
    for each in result["pending"]:
        lines += fields(approvals=approvals_text(each))
    for each in result["lifts"]:
        lines += fields(**each)
    lines += fields(**{name: result[name] for name in ("issued_at", "archived", "workspace")})
    for other in result["still_halted_by"]:
        lines.append(f"still halted by {other['halt']} on {other['actor']}: {other['to_end']}")
    if actor == EVERYONE and (others := result["halts_standing"] - len(result["still_halted_by"])):
        lines.append(f"still standing: {count(others, 'halt')} of named actors; see `halt list`")
    _finish(invocation, result, lines, required=waiting["required"])


def _finish(invocation: Invocation, result: Report, lines: list[str], *, required: bool) -> None:
    state = result["enforcement"]
    if state:
        lines = [*doubt(state), *lines]
        lines += enforcement_lines(
            state, "enforcing" if result["status"] == "halted" else "applied"
        )
    invocation.report(result, lines + [f"warning: {each}" for each in result["warnings"]])
    if required and state and not state["confirmed"]:
        has_survivors = any(each["kind"] != "gate" for each in state["survivors"])
        why = "some work has not ended" if has_survivors else "not by every gate expected"
        invocation.fail(f"the order stands, but it is not confirmed: {why}")


def _list(invocation: Invocation) -> None:
    listing = list_halts(invocation.open())
    invocation.report(listing, listing_lines(listing))
    _fail_on_outage(invocation, listing)


def _fail_on_outage(invocation: Invocation, listing: Report) -> None:
    if listing["outage"]:
        invocation.fail(f"the list may be short: {listing['outage']}", FAILED)
