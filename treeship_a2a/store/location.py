"""Where a workspace is, and the root key that it pins."""

import json
import os
from pathlib import Path
from typing import NamedTuple

from treeship_a2a.core.ed25519 import format_public_key, parse_public_key
from treeship_a2a.core.errors import InvalidInput, NoWorkspace, WorkspaceError
from treeship_a2a.store.files import write_atomically

FORMAT_VERSION = 1
PathArgument = str | os.PathLike[str]


class Location(NamedTuple):
    """A workspace's directory, and the settings that override what it holds."""

    path: Path
    key_file: Path
    key_text: str | None = None
    ledger_url: str | None = None
    root: str | None = None

    def __repr__(self) -> str:
        # The default would put a private key and a database password in tracebacks.
        return f"Location({str(self.path)!r})"

    @property
    def config_file(self) -> Path:
        return self.path / "workspace.json"

    @property
    def ledger_file(self) -> Path:
        return self.path / "ledger.db"

    @property
    def markers(self) -> Path:
        return self.path / "halts"

    @property
    def halt_file(self) -> Path:
        return self.path / "HALT"


class Config(NamedTuple):
    root: bytes
    #: None on a host that pins only the root and learns the id from the ledger.
    workspace_id: str | None = None
    ledger_url: str | None = None

    def __repr__(self) -> str:
        return f"Config({format_public_key(self.root)!r}, {self.workspace_id!r})"


def locate(
    workspace: PathArgument | Location | None = None, key_file: PathArgument | None = None
) -> Location:
    """Resolve the arguments and the environment once, so that a later chdir changes nothing."""
    known = getattr(workspace, "location", workspace)  # a Workspace has resolved its own
    if isinstance(known, Location):
        return known._replace(key_file=_absolute(key_file), key_text=None) if key_file else known
    path = _absolute(known) if known else _default_directory()
    named_key = key_file or os.environ.get("TREESHIP_A2A_KEY_FILE")
    if "PRIVATE KEY" in str(named_key):
        raise InvalidInput("a key file is named by its path; PEM text goes in $TREESHIP_A2A_KEY")
    return Location(
        path=path,
        key_file=_absolute(named_key) if named_key else path / "key.pem",
        key_text=None if named_key else os.environ.get("TREESHIP_A2A_KEY") or None,
        ledger_url=setting("TREESHIP_A2A_LEDGER"),
        root=setting("TREESHIP_A2A_ROOT"),
    )


def setting(name: str) -> str | None:
    """An environment variable, or the mounted secret that `<name>_FILE` names."""
    if value := os.environ.get(name, "").strip():
        return value
    if file := os.environ.get(name + "_FILE"):
        try:
            value = Path(file).read_text(encoding="utf-8-sig").strip()
        except (OSError, UnicodeError) as error:
            # Not quoted: it may hold the secret itself by mistake.
            cause = getattr(error, "strerror", "it is not UTF-8")
            raise InvalidInput(f"the file in ${name}_FILE cannot be read: {cause}") from None
        if not value:
            raise InvalidInput(f"${name}_FILE names an empty file, {file}")
    return value or None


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


def _absolute(path: PathArgument) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def _default_directory() -> Path:
    named = os.environ.get("TREESHIP_A2A_HOME", "").strip()
    if named and not os.path.isabs(os.path.expanduser(named)):
        # Two processes started in different directories would obey different workspaces.
        raise InvalidInput(f"$TREESHIP_A2A_HOME must be an absolute path, not {named!r}")
    return _absolute(named or "~/.treeship-a2a")
