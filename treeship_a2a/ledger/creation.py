"""Making a workspace, safely when many processes try at once."""

import logging
import shutil
from contextlib import closing
from pathlib import Path

lazy from filelock import FileLock, Timeout

from treeship_a2a.core.ed25519 import parse_public_key
from treeship_a2a.errors import InvalidInput, NoWorkspace, WorkspaceError
from treeship_a2a.files import ensure_directory, give_to_directory_owner, sync_directory
from treeship_a2a.ledger.reader import Reader, open_ledger
from treeship_a2a.ledger.workspace import Config, KeyFile, create_key, read_config, write_config
from treeship_a2a.ledger.writer import genesis, new_id
from treeship_a2a.settings import Location

_LOCK_PATIENCE = 30


def ensure_workspace(location: Location, passphrase: str | None = None) -> bool:
    """Create the workspace unless it exists, and say whether this call did."""
    try:
        read_config(location)
    except NoWorkspace:
        return create_workspace(location, passphrase)
    return False


def create_if_local(location: Location) -> None:
    """What a starting gate does. A replica that made a shared ledger would hold its only key."""
    if not location.ledger_url and not location.root and ensure_workspace(location):
        logging.getLogger("treeship_a2a").warning(
            "created a new workspace at %s: only halts given there reach this gate", location.path
        )


def create_workspace(location: Location, passphrase: str | None = None) -> bool:
    """Build it aside, then move it in with the config last: a crash leaves all or nothing."""
    staging = location.path / ".creating"
    lock_file = location.path / ".creating.lock"
    try:
        location.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(lock_file, timeout=_LOCK_PATIENCE):
            if location.config_file.exists():
                return False
            if not (staging / location.config_file.name).exists():
                _refuse_to_replace_remains(location)
                shutil.rmtree(staging, ignore_errors=True)
                ensure_directory(staging)
                _build(location, staging, passphrase)
            ensure_directory(location.markers)
            for name in ("key.pem", location.ledger_file.name, location.config_file.name):
                if (staging / name).exists():
                    (staging / name).replace(location.path / name)
                    sync_directory(location.path)
            shutil.rmtree(staging)
            give_to_directory_owner(lock_file)
    except (OSError, Timeout) as error:
        raise WorkspaceError(f"no workspace can be made at {location.path}: {error}") from None
    return True


def _refuse_to_replace_remains(location: Location) -> None:
    remains = (location.ledger_file, location.path / "key.pem", *location.markers.glob("*.json"))
    for file in remains:
        if file.exists():
            raise WorkspaceError(
                f"{location.path} holds {file.name} but has lost {location.config_file.name}, "
                "and will not be recreated: restore that file"
            )


def _build(location: Location, staging: Path, passphrase: str | None) -> None:
    if location.key_text or location.key_file != location.path / "key.pem":
        key = KeyFile(location, passphrase).load()
    else:
        key = create_key(staging / "key.pem", passphrase)
    if location.root:
        config = _join(location, parse_public_key(location.root))
    else:
        config = Config(key.public, new_id("wsp"), location.ledger_url)
        with closing(open_ledger(location._replace(path=staging), config)) as ledger:
            ledger.create(genesis(key, str(config.workspace_id)))
    write_config(staging / location.config_file.name, config)


def _join(location: Location, root: bytes) -> Config:
    """Check that the shared ledger really starts from `root`, and learn its id."""
    if not location.ledger_url:
        raise InvalidInput("joining by a root key needs the shared ledger's URL too")
    reader = Reader(location, Config(root, None, location.ledger_url))
    with closing(reader.ledger):
        reader.read_ledger()
    return reader.config._replace(workspace_id=reader.keyring.workspace)
