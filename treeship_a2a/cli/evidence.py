"""`session`, `verify` and `report`."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

import click

from treeship_a2a.admin import archive as archiving
from treeship_a2a.admin import sessions as admin
from treeship_a2a.admin.outcome import Outcome
from treeship_a2a.admin.report import describe_delay, describe_event, headline, render_report
from treeship_a2a.admin.setup import pinned_root
from treeship_a2a.admin.verify import verify_file, verify_ledger
from treeship_a2a.admin.workspace import Workspace
from treeship_a2a.cli.common import FAILED, Invocation, fields, invoked, shared_options, table
from treeship_a2a.core.ed25519 import parse_public_key
from treeship_a2a.core.receipts import STAGE_NAMES
from treeship_a2a.core.records import Record
from treeship_a2a.core.text import count, parse_duration
from treeship_a2a.errors import InvalidInput
from treeship_a2a.files import new_file

_out_option = click.option(
    "--out", type=click.Path(path_type=Path), required=True, help="The file to write."
)
_force_option = click.option("--force", is_flag=True, help="Replace the file if it exists.")
_key_option = click.option("--key", help="The root public key. Default: the workspace's.")
_every_option = click.option(
    "--every-signature",
    "every",
    is_flag=True,
    help="Also check the refusals that the last of their commit vouches for. Slower.",
)
#: How a record begins as text.
_RECEIPT_TEXT = "0oR"


@click.group()
@shared_options
def session(**_: object) -> None:
    """Seal and export sessions. One is always open."""


@session.command()
@invoked
def status(invocation: Invocation) -> None:
    """Show the open session."""
    for current in admin.list_sessions(invocation.open())[-1:]:
        shown = {name: current[name] for name in ("session", "name", "started_at", "records")}
        invocation.report(current, ["open session", *fields(**shown)])


@session.command(name="list")
@invoked
def list_(invocation: Invocation) -> None:
    """List the sessions, oldest first."""
    sessions = admin.list_sessions(invocation.open())
    rows = [
        (e["session"], e["started_at"], _state_of(e), e["records"], e["name"]) for e in sessions
    ]
    lines = table(("session", "started", "state", "records", "name"), rows)
    invocation.report({"sessions": sessions}, lines)


@session.command()
@click.option("--name", help="What to call the new session.")
@invoked
def start(invocation: Invocation, name: str | None) -> None:
    """Seal the open session and start a new one."""
    seal, started = admin.seal_session(invocation.open(signing=True), name)
    result = {"session": started.session, "name": name, "sealed": seal.session}
    invocation.report(result, ["session started", *fields(**result)])


@session.command()
@_out_option
@_force_option
@click.option("--accept-loss", is_flag=True, help="Write off missing or damaged orders.")
@invoked
def close(invocation: Invocation, out: Path, force: bool, accept_loss: bool) -> None:
    """Seal the open session and write its package. Gates keep refusing meanwhile."""
    workspace = invocation.open(signing=True)
    with new_file(out, overwrite=force) as file:
        seal, _ = admin.seal_session(workspace, accept_loss=accept_loss)
        try:
            file.writelines(admin.package_records(workspace, seal))
        except OSError as error:
            retry = f"run `session export {seal.session} --out FILE`"
            raise InvalidInput(f"sealed, but not written ({error.strerror}): {retry}") from None
    _report_package(invocation, "session sealed", workspace, seal, out)


@session.command()
@click.argument("name", metavar="SESSION")
@_out_option
@_force_option
@invoked
def export(invocation: Invocation, name: str, out: Path, force: bool) -> None:
    """Write a sealed session's package again, by its id or name."""
    workspace = invocation.open()
    seal = admin.find_seal(workspace, name)
    with new_file(out, overwrite=force) as file:
        file.writelines(admin.package_records(workspace, seal))
    _report_package(invocation, "session exported", workspace, seal, out)


@session.command()
@click.option("--older-than", required=True, metavar="DURATION", help="Say 90d, or 0s for all.")
@click.option(
    "--archive",
    type=click.Path(path_type=Path),
    required=True,
    metavar="DIR",
    help="Where the packages go.",
)
@invoked
def prune(invocation: Invocation, older_than: str, archive: Path) -> None:
    """Archive the sessions sealed that long ago, then drop their refusals and activity.

    Orders and keys stay. It is safe while gates run, and to repeat after it was cut short.
    """
    age = parse_duration(older_than)
    with _progress() as progress:
        result = archiving.prune(invocation.open(signing=True), age, archive.absolute(), progress)
    lines = [
        f"  {each['package']}  {count(each['records'], 'record')}" for each in result["pruned"]
    ]
    none = "no session was sealed that long ago and is left to prune: see `session list`"
    kept = [
        f"kept {each['session']}, which does not verify: {each['problem']}"
        for each in result["kept"]
    ]
    head = f"pruned {count(len(lines), 'session')}" if lines or kept else none
    invocation.report(result, [*kept, head, *lines])
    sys.exit(FAILED if kept else 0)


@click.command()
@click.argument("file", required=False)
@_key_option
@_every_option
@click.option(
    "--archive",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Also check the pruned sessions' packages.",
)
@click.option(
    "--against",
    multiple=True,
    metavar="FILE",
    help="A receipt, seal or package kept elsewhere, which the ledger must still hold.",
)
@invoked
def verify(
    invocation: Invocation,
    file: str | None,
    key: str | None,
    against: list[str],
    every: bool,
    archive: Path | None,
) -> None:
    """Check the signatures, and every link and right.

    FILE is a package or a receipt (or the receipt's text, or - for stdin), and needs only --key.
    Without FILE, checks the workspace's whole ledger.
    """
    if file and (against or archive):
        raise click.UsageError("--against and --archive test the ledger, so they go without FILE")
    outcome = _verify(invocation, file, key, against, every)
    if archive and outcome["ok"]:
        with _progress() as progress, closing(invocation.open()) as workspace:
            workspace.reader.refresh()
            archiving.check_archive(workspace, outcome, archive, progress)
    invocation.report(outcome, _outcome_lines(outcome))
    sys.exit(0 if outcome["ok"] else FAILED)


@click.command()
@click.argument("file", required=False)
@_key_option
@_every_option
@_out_option
@invoked
def report(
    invocation: Invocation, file: str | None, key: str | None, out: Path, every: bool
) -> None:
    """Write an incident report as one HTML page. Exits as `verify` does."""
    if file and out.exists() and os.path.exists(file) and out.samefile(file):
        raise InvalidInput("--out names the evidence itself")
    with new_file(out, overwrite=out.suffix.lower() in (".html", ".htm")) as page:
        outcome = _verify(invocation, file, key, [], every)
        page.write(render_report(outcome).encode())
    result = {"ok": outcome["ok"], "fault": outcome["fault"], "report": str(out.absolute())}
    invocation.report(result, [headline(outcome), *fields(report=result["report"])])
    sys.exit(0 if outcome["ok"] else FAILED)


def _state_of(session: dict[str, Any]) -> str:
    return "open" if session["open"] else "pruned" if session["pruned"] else "sealed"


def _report_package(
    invocation: Invocation, heading: str, workspace: Workspace, seal: Record, out: Path
) -> None:
    result = {
        "session": seal.session,
        "package": str(out.absolute()),
        "records": len(seal.payload.get("context", ())) + seal.payload["count"] + 1,
        "seal": seal.id,
    }
    as_text = admin.seal_as_text(workspace, seal)
    invocation.report({**result, "seal_record": as_text}, [heading, *fields(**result)])


def _verify(
    invocation: Invocation, file: str | None, key: str | None, kept: list[str], every: bool
) -> Outcome:
    root = parse_public_key(key) if key is not None else None
    with ExitStack() as stack:
        progress = partial(stack.enter_context(_progress()), "checked")
        if file is None:
            workspace = invocation.open()
            files = [stack.enter_context(_opened(name)) for name in kept]
            return verify_ledger(workspace, root, files, progress, every_signature=every)
        root = root or pinned_root(invocation.location)
        return verify_file(
            stack.enter_context(_opened(file)), root, progress, every_signature=every
        )


@contextmanager
def _opened(name: str) -> Iterator[BinaryIO]:
    if name.startswith(_RECEIPT_TEXT) and len(name) > 255:
        yield BytesIO(name.encode(errors="replace"))
        return
    try:
        with click.open_file(name, "rb") as file:
            yield file  # type: ignore[misc]
    except OSError as error:
        raise InvalidInput(f"{name:.200} cannot be read: {error.strerror}") from None


@contextmanager
def _progress() -> Iterator[archiving.Progress]:
    """Count records on stderr once the work has taken a while: in place on a terminal."""
    on_terminal = sys.stderr.isatty()
    due = time.monotonic() + 1

    def show(done: str, records: int) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + (0.2 if on_terminal else 5)
            click.echo(
                f"{done} {records:,} records" + ("\x1b[K\r" if on_terminal else ""),
                err=True,
                nl=not on_terminal,
            )

    yield show
    if on_terminal:
        click.echo("\x1b[K", err=True, nl=False)


def _outcome_lines(outcome: dict[str, Any]) -> Iterator[str]:
    yield headline(outcome)
    if receipt := outcome.get("receipt"):
        payload = receipt["payload"]
        yield from fields(
            receipt=receipt["id"],
            actor=payload.get("actor"),
            halt=payload.get("evidence_digest"),
            stage=STAGE_NAMES.get(str(receipt["meta"].get("stage"))),
            timestamp=receipt["timestamp"],
        )
    if outcome.get("timeline"):
        yield from ("", "timeline" if outcome["ok"] else "timeline (NOT PROVEN)")
        for event in outcome["timeline"]:
            yield f"  {event['timestamp']}  {describe_event(event)}"
    if stages := outcome.get("refusals", {}).get("by_stage"):
        by_stage = ", ".join(
            f"{number:,} at {STAGE_NAMES.get(stage, stage)}" for stage, number in stages.items()
        )
        yield from ("", f"{count(outcome['refusals']['total'], 'refusal')}: {by_stage}")
    if delays := outcome.get("activity", {}).get("delays"):
        yield from ("", "from each halt until a gate had applied it")
        yield from (f"  {describe_delay(each)}" for each in delays)
    for heading, name in (("proven", "proven"), ("not proven", "unproven")):
        if outcome[name]:
            yield from ("", heading, *(f"  - {claim}" for claim in outcome[name]))
