"""A workspace's own files: `workspace.json`, which pins its root, and its private key.

Only a command that uses the key waits for cryptography to load.
"""

import json
from pathlib import Path
from typing import NamedTuple

lazy from cryptography.exceptions import UnsupportedAlgorithm
lazy from cryptography.hazmat.primitives import serialization
lazy from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from treeship_a2a.core.ed25519 import SigningKey, format_public_key, parse_public_key
from treeship_a2a.errors import NoWorkspace, WorkspaceError
from treeship_a2a.files import write_atomically
from treeship_a2a.settings import Location, key_passphrase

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
    except FileNotFoundError, NotADirectoryError:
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


def create_key(file: Path, passphrase: str | None = None) -> SigningKey:
    key = Ed25519PrivateKey.generate()
    protection: serialization.KeySerializationEncryption = (
        serialization.BestAvailableEncryption(passphrase.encode())
        if passphrase
        else serialization.NoEncryption()
    )
    pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, protection
    )
    write_atomically(file, pem, mode=0o600)
    return SigningKey(key.private_bytes_raw())


def successor_file(location: Location) -> Path:
    """Where a rotation keeps the new key until the ledger has enrolled it."""
    return location.key_file.with_name(location.key_file.name + ".next")


def enrolment_file(location: Location) -> Path:
    """The records that enrol a rotated key, which an older backup of the ledger lacks."""
    return location.key_file.with_name(location.key_file.name + ".enrolment")


class KeyFile:
    """The private key of a location, read anew on each `load`."""

    def __init__(self, location: Location, passphrase: str | None = None) -> None:
        self.location = location
        self.passphrase = key_passphrase(passphrase)

    def has_passphrase(self) -> bool:
        return b"ENCRYPTED PRIVATE KEY" in self._read(None)

    def load(self, file: Path | None = None) -> SigningKey:
        pem = self._read(file)
        name = "$TREESHIP_A2A_KEY" if self.location.key_text else self.location.key_file
        locked = b"ENCRYPTED PRIVATE KEY" in pem
        if locked and not self.passphrase:
            raise WorkspaceError(f"the key {name} needs its passphrase ($TREESHIP_A2A_PASSPHRASE)")
        password = self.passphrase.encode() if locked and self.passphrase else None
        try:
            key = serialization.load_pem_private_key(pem, password)
        except ValueError, TypeError, UnsupportedAlgorithm:
            cause = "the passphrase is wrong" if locked else "it is not a PEM private key"
            raise WorkspaceError(f"the key {name} cannot be used: {cause}") from None
        if not isinstance(key, Ed25519PrivateKey):
            raise WorkspaceError(f"the key {name} is not an Ed25519 key")
        return SigningKey(key.private_bytes_raw())

    def _read(self, file: Path | None) -> bytes:
        if self.location.key_text and not file:
            return self.location.key_text.encode()
        try:
            return (file or self.location.key_file).read_bytes()
        except OSError as error:
            raise WorkspaceError(f"the private key cannot be read: {error}") from None
