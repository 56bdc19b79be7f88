"""`workspace.json`: the root key that a workspace pins, and where its ledger is."""

import json
from pathlib import Path
from typing import NamedTuple

from treeship_a2a.core.ed25519 import format_public_key, parse_public_key
from treeship_a2a.errors import NoWorkspace, WorkspaceError
from treeship_a2a.files import write_atomically
from treeship_a2a.settings import Location

FORMAT_VERSION = 1


class Config(NamedTuple):
    root: bytes
    #: None on a host that pins only the root and learns the id from the ledger.
    workspace_id: str | None = None
    ledger_url: str | None = None

    def __repr__(self) -> str:
        return f"Config({format_public_key(self.root)!r}, {self.workspace_id!r})"


def read_config(location: Location) -> Config:
    """The pinned root and the ledger's place. Raises NoWorkspace where there is none."""
    pinned = parse_public_key(location.root) if location.root else None
    try:
        config = _parse_config(location.config_file.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        if pinned and location.ledger_url:
            return Config(pinned, None, location.ledger_url)
        raise NoWorkspace(
            f"there is no workspace at {location.path}: {_remedy(location)}"
        ) from None
    except (OSError, ValueError) as error:
        raise WorkspaceError(f"{location.config_file} cannot be read: {error}") from None
    if pinned and pinned != config.root:
        raise WorkspaceError(f"{location.path} pins another root key than the one given")
    return config._replace(ledger_url=location.ledger_url or config.ledger_url)


def write_config(file: Path, config: Config) -> None:
    fields = {
        "format": FORMAT_VERSION,
        "root": format_public_key(config.root),
        "id": config.workspace_id,
        "ledger": config.ledger_url,
    }
    # A ledger URL may hold a password.
    mode = 0o600 if config.ledger_url else 0o644
    write_atomically(file, json.dumps(fields, indent=2).encode() + b"\n", mode=mode)


def _remedy(location: Location) -> str:
    if location.root or location.ledger_url:
        missing = "LEDGER" if location.root else "ROOT"
        return f"to do without one, set $TREESHIP_A2A_{missing} too; or run `treeship-a2a init`"
    return (
        "use the one that your gates obey (--workspace or $TREESHIP_A2A_HOME), "
        "or make one with `treeship-a2a init`"
    )


def _parse_config(data: bytes) -> Config:
    match json.loads(data):
        case {"format": 1, "root": str(root), "id": str(workspace_id)} as fields:
            url = fields.get("ledger")
            return Config(parse_public_key(root), workspace_id, str(url) if url else None)
        case {"format": int(version)} if version > FORMAT_VERSION:
            raise ValueError(f"it has format {version}; upgrade treeship-a2a")
        case _:
            raise ValueError("it lacks `format`, `root` or `id`")
