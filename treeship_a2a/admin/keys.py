"""Enrolling, retiring and rotating keys."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from treeship_a2a.admin.terms import checked_text, operator_name
from treeship_a2a.admin.workspace import Workspace
from treeship_a2a.core.ed25519 import format_public_key, key_id, parse_public_key
from treeship_a2a.core.keys import RIGHTS, Key, Keyring
from treeship_a2a.core.records import KEY, MAX_DIGESTS, decode_record
from treeship_a2a.errors import InvalidInput, OrderRejected, WorkspaceError
from treeship_a2a.files import sync_directory, write_atomically
from treeship_a2a.ledger.workspace import create_key, enrolment_file, successor_file
from treeship_a2a.ledger.writer import Pen

ROLES = {
    "gate": ("refuse",),
    "alert": ("halt",),
    "operator": ("halt", "lift", "refuse"),
    "admin": RIGHTS,
}


def describe_key(key: Key) -> dict[str, Any]:
    return {
        "key_id": key.id,
        "name": key.name,
        "public_key": format_public_key(key.public),
        "rights": _in_order(key.rights),
        "granted_by": key.grant.id if key.grant else None,
        "retired_by": key.retirement.id if key.retirement else None,
    }


def own_key(workspace: Workspace) -> dict[str, Any]:
    """The key that this process signs with. One that is not enrolled has no rights."""
    # The root is worth showing even when the ledger is dead.
    workspace.sources.poll(workspace.sources.ledger)
    key, enrolled = workspace.writer.own_key()
    described = describe_key(enrolled or Key(key.id, key.public, "not enrolled", frozenset()))
    place = {"workspace": str(workspace.path), "ledger": workspace.reader.ledger.name}
    return {**described, "root": workspace.root_key, **place}


def list_keys(workspace: Workspace) -> list[dict[str, Any]]:
    workspace.reader.read_ledger()
    return [describe_key(key) for key in workspace.reader.keyring.keys.values()]


def make_key(file: Path, passphrase: str | None) -> dict[str, Any]:
    try:
        key = create_key(file, passphrase)
    except OSError as error:
        raise InvalidInput(f"{file} cannot be written: {error.strerror}") from None
    return {"key_id": key.id, "public_key": format_public_key(key.public), "file": str(file)}


def add_key(workspace: Workspace, public_key: str, name: str, rights: Iterable[str]) -> Key:
    public, wanted = parse_public_key(public_key), frozenset(rights)
    if not wanted or not wanted <= set(RIGHTS):
        raise InvalidInput(f"a key's rights are one or more of {', '.join(RIGHTS)}")
    checked_name = checked_text("key's name", name)
    if checked_name is None:
        raise InvalidInput("a key needs a name, which the timeline will show")
    keyring = workspace.reader.keyring
    with workspace.writer.appending("enrol") as pen:
        if known := keyring.keys.get(key_id(public)):
            state = "was retired" if known.retirement else "is already enrolled"
            raise OrderRejected(f"the key {known.id} ({known.name}) {state}: make a new one")
        if lacking := wanted - keyring.keys[pen.key.id].rights:
            raise OrderRejected(f"this key cannot grant rights that it lacks: {_in_order(lacking)}")
        pen.grant(public, checked_name, _in_order(wanted), operator_name(None))
    return keyring.keys[key_id(public)]


def retire_key(workspace: Workspace, name: str) -> Key:
    keyring = workspace.reader.keyring
    with workspace.writer.appending("enrol") as pen:
        key = _find(keyring, name)
        if not key.rights <= keyring.keys[pen.key.id].rights:
            raise OrderRejected(f"this key cannot retire {key.id}, which has more rights")
        for right in ("enrol", "halt", "lift"):
            if list(keyring.holding(right)) == [key]:
                raise OrderRejected(f"{key.id} is the last key that can {right}: rotate it instead")
        _retire(workspace, pen, key)
    return keyring.keys[key.id]


def rotate_key(workspace: Workspace) -> tuple[Key, Key]:
    """Replace this process's key by a new one with its name and rights. Returns (old, new)."""
    location, keyring = workspace.location, workspace.reader.keyring
    if location.key_text:
        raise InvalidInput(
            "a key in $TREESHIP_A2A_KEY cannot be rewritten: add one, then retire it"
        )
    key_file, successor = workspace.writer.key_file, successor_file(location)
    try:
        with workspace.writer.appending("enrol") as pen:
            if key_file.load().id != pen.key.id:  # an earlier rotation was cut short
                successor.replace(location.key_file)
            old = keyring.keys[pen.key.id]
            new = create_key(successor, key_file.passphrase if key_file.has_passphrase() else None)
            pen.grant(
                new.public, old.name, _in_order(old.rights), operator_name(None), replaces=old.id
            )
            _retire(workspace, pen, old)
        write_atomically(enrolment_file(location), _enrolment_of(workspace, new.id))
        successor.replace(location.key_file)
        sync_directory(location.key_file.parent)
    except OSError as error:
        raise WorkspaceError(f"the new key cannot be stored: {error}") from None
    return keyring.keys[old.id], keyring.keys[new.id]


def _enrolment_of(workspace: Workspace, kid: str) -> bytes:
    """The grants that lead to a key, and their signers' retirements. Other keys may yet change."""
    credentials = map(decode_record, workspace.reader.keyring.credentials(kid))
    signers = {grant.id: grant.kid for grant in credentials}
    return b"".join(
        order.encode()
        for order in workspace.reader.book.orders.copy().values()
        if order.kind == KEY
        and (order.id in signers or order.payload.get("key_id") in signers.values())
    )


def _retire(workspace: Workspace, pen: Pen, key: Key) -> None:
    book, meta = workspace.reader.book, {"by": operator_name(None)}
    signed = [order for order in (*book.orders.copy().values(), *pen.orders) if order.kid == key.id]
    # Version 0.1.0 reads the retirement's own list alone, so lifted halts come last.
    digests = [order.digest for order in sorted(signed, key=lambda order: order.id in book.lifts)]
    own, *rest = [digests[at : at + MAX_DIGESTS] for at in range(0, len(digests) or 1, MAX_DIGESTS)]
    more = [
        pen.add(KEY, {"action": "keep", "key_id": key.id, "orders": part}, meta) for part in rest
    ]
    payload: dict[str, Any] = {"action": "retire", "key_id": key.id, "orders": own}
    if more:  # a key that retires itself has signed these too
        payload["more"] = [record.digest for record in more]
        payload["orders"] = own + payload["more"]
    pen.add(KEY, payload, meta)


def _find(keyring: Keyring, name: str) -> Key:
    name = name.strip()
    named = [
        k for k in keyring.keys.values() if name in (k.id, k.name, format_public_key(k.public))
    ]
    match [key for key in named if not key.retirement]:
        case [key]:
            return key
        case []:
            cause = "is already retired" if named else "is not a key here: see `keys list`"
            raise OrderRejected(f"{name!r:.80} {cause}")
        case several:
            raise InvalidInput(f"{name!r} names {', '.join(key.id for key in several)}: give an id")


def _in_order(rights: frozenset[str]) -> list[str]:
    return [right for right in RIGHTS if right in rights]
