"""`init` and `keys`."""

from pathlib import Path
from typing import Any

import click

from treeship_a2a.admin import keys as admin
from treeship_a2a.admin.setup import initialise, upgrade
from treeship_a2a.admin.workspace import Workspace
from treeship_a2a.cli.common import (
    Invocation,
    fields,
    invoked,
    new_passphrase,
    shared_options,
    table,
)
from treeship_a2a.core.keys import RIGHTS
from treeship_a2a.errors import InvalidInput

_INIT_HEADINGS = {
    "created": "workspace created",
    "joined": "joined the shared ledger",
    "moved": "ledger moved; running gates on this workspace follow it",
    "exists": "the workspace exists already",
}
_passphrase_option = click.option(
    "--passphrase",
    "protect",
    is_flag=True,
    help="Protect the new key. Asks, unless $TREESHIP_A2A_PASSPHRASE is set.",
)


@click.command()
@click.option("--ledger", metavar="URL", help="A PostgreSQL URL. Default: $TREESHIP_A2A_LEDGER.")
@click.option("--root", metavar="KEY", help="Join the ledger that has this root public key.")
@_passphrase_option
@invoked
def init(invocation: Invocation, ledger: str | None, root: str | None, protect: bool) -> None:
    """Make a workspace, join a shared ledger, or move a local one to PostgreSQL.

    It also upgrades a PostgreSQL ledger's schema, and is safe to repeat while gates run.
    """
    location = invocation.location
    location = location._replace(
        ledger_url=ledger or location.ledger_url, root=root or location.root
    )
    passphrase = new_passphrase(protect)
    outcome = initialise(location, passphrase)
    workspace = Workspace(location, passphrase=passphrase)
    is_upgraded, warnings = upgrade(workspace)
    result = {
        "status": outcome,
        "upgraded": is_upgraded,
        "warnings": warnings,
        **admin.own_key(workspace),
    }
    lines = [_INIT_HEADINGS[outcome], *_key_fields(result), *fields(ledger=result["ledger"])]
    if is_upgraded:
        lines.append("the database's schema was upgraded")
    lines += [f"warning: {each}" for each in warnings]
    invocation.report(result, lines + _enrolment_hint(result))


@click.group()
@shared_options
def keys(**_: object) -> None:
    """Show, make, enrol, retire and rotate keys."""


@keys.command()
@invoked
def show(invocation: Invocation) -> None:
    """Show this host's key and the root public key."""
    result = admin.own_key(invocation.open(signing=True))
    invocation.report(result, _key_fields(result) + _enrolment_hint(result))


@keys.command(name="list")
@invoked
def list_(invocation: Invocation) -> None:
    """List every key, with its rights."""
    workspace = invocation.open()
    listed = admin.list_keys(workspace)
    rows = [
        (k["key_id"], "retired" if k["retired_by"] else "active", ",".join(k["rights"]), k["name"])
        for k in listed
    ]
    lines = table(("key", "state", "rights", "name"), rows)
    invocation.report({"keys": listed, "root": workspace.root_key}, lines)


@keys.command()
@click.option("--out", type=click.Path(path_type=Path), required=True, help="The file to make.")
@_passphrase_option
@invoked
def new(invocation: Invocation, out: Path, protect: bool) -> None:
    """Make a private key where it will be used. Needs no workspace."""
    if out.exists():
        raise InvalidInput(f"{out} exists, and a key is never overwritten")
    result = admin.make_key(out, new_passphrase(protect))
    invocation.report(result, ["key made", *fields(**result), *_enrolment_hint(result)])


@keys.command()
@click.argument("public_key")
@click.option("--name", required=True, help="Whose it is, as the timeline will show.")
@click.option(
    "--role",
    type=click.Choice(list(admin.ROLES)),
    help="; ".join(f"{role}: {', '.join(rights)}" for role, rights in admin.ROLES.items()) + ".",
)
@click.option("--rights", help=f"Instead of a role, some of {','.join(RIGHTS)}.")
@invoked
def add(
    invocation: Invocation, public_key: str, name: str, role: str | None, rights: str | None
) -> None:
    """Enrol a public key that `init` or `keys new` printed."""
    if bool(role) == bool(rights):
        raise click.UsageError("give either --role or --rights")
    granted = admin.ROLES[role] if role else str(rights).replace(",", " ").split()
    result = admin.describe_key(
        admin.add_key(invocation.open(signing=True), public_key, name, granted)
    )
    invocation.report(result, ["key enrolled", *_key_fields(result)])


@keys.command()
@click.argument("key")
@invoked
def retire(invocation: Invocation, key: str) -> None:
    """Retire a key, by id or name. Its halts stand and its receipts stay valid."""
    result = admin.describe_key(admin.retire_key(invocation.open(signing=True), key))
    invocation.report(result, ["key retired", *_key_fields(result)])


@keys.command()
@invoked
def rotate(invocation: Invocation) -> None:
    """Replace this host's key by a new one with the same rights.

    The root key stays pinned. It takes the `enrol` right; replace any other key with `new`,
    `add` and `retire`.
    """
    workspace = invocation.open(signing=True)
    old, successor = admin.rotate_key(workspace)
    result = {**admin.describe_key(successor), "retired": old.id, "root": workspace.root_key}
    invocation.report(result, ["key rotated", *_key_fields(result), *fields(retired=old.id)])


def _key_fields(key: dict[str, Any]) -> list[str]:
    shown = {name: key.get(name) for name in ("key_id", "name", "public_key", "root", "workspace")}
    return fields(**shown, rights=", ".join(key["rights"]), retired_by=key["retired_by"])


def _enrolment_hint(key: dict[str, Any]) -> list[str]:
    command = f"treeship-a2a keys add {key['public_key']} --name NAME --role operator|gate"
    return [] if key.get("rights") else [f"to enrol it, have an administrator run: {command}"]
