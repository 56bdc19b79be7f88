"""Treeship's files: finding its workspace, its keys, and its DSSE envelopes."""

import json
import os
import re
from base64 import urlsafe_b64decode
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from treeship_a2a.core.ed25519 import is_signed_by
from treeship_a2a.core.records import HALT, record_id
from treeship_a2a.errors import InvalidRecord, NoWorkspace, WorkspaceError
from treeship_a2a.files import read_limited, read_tail, stamp_of
from treeship_a2a.settings import Surroundings

RECEIPT_TYPE = "application/vnd.treeship.receipt.v1+json"
MAX_FILE_BYTES = 16 << 20
_MAX_HOPS = 5
_RECORD_ID = "art_[0-9a-f]{32}"
_INDEX_TAIL_BYTES = 2048


class Layout(NamedTuple):
    #: The config that was found, and each one that it extends.
    configs: tuple[Path, ...]
    storage: Path
    keys: Path


class Envelope(NamedTuple):
    payload_type: str
    payload: bytes
    signatures: tuple[bytes, ...]

    @property
    def signed_bytes(self) -> bytes:
        kind = self.payload_type.encode()
        return b"DSSEv1 %d %b %d %b" % (len(kind), kind, len(self.payload), self.payload)

    @property
    def id(self) -> str:
        return record_id(sha256(self.signed_bytes).digest())

    def signer_among(self, keys: dict[str, bytes]) -> str | None:
        message = self.signed_bytes
        for key_id, public in keys.items():
            if any(is_signed_by(public, message, signature) for signature in self.signatures):
                return key_id
        return None

    def order(self) -> dict[str, Any] | None:
        """The statement, if it is a halt or a lift."""
        if self.payload_type != RECEIPT_TYPE or HALT.encode() not in self.payload:
            return None
        match _load_json(self.payload):
            case {"kind": "halt.v1", "payload": {"action": str(), "actor": str()}} as statement:
                return dict(statement)
        return None


def config_candidates(surroundings: Surroundings) -> list[list[Path]]:
    """Lists of places; the first config that exists in each list is obeyed."""
    (home, here, named), config = surroundings, Path(".treeship", "config.json")
    own = [home / config] if home else []
    if named:
        return [[named], own]
    directories = [here, *here.parents] if here else []
    if home and home.resolve() in directories:
        directories = directories[: directories.index(home.resolve())]
    return [[directory / config for directory in directories], own]


def read_layout(config: Path) -> Layout:
    configs = [config]
    for _ in range(_MAX_HOPS + 1):
        base = configs[-1].parent
        match _read_json(configs[-1]):
            case {"extends": str(parent)}:
                target = _resolve(base, parent)
                configs.append(target / "config.json" if target.is_dir() else target)
                if stamp_of(str(configs[-1])) is None:
                    raise _dead_end(configs)
            case {"storage_dir": str(storage), "keys_dir": str(keys)}:
                return Layout(tuple(configs), _resolve(base, storage), _resolve(base, keys))
            case _:
                raise WorkspaceError(f"Treeship's {configs[-1]} has no storage_dir and keys_dir")
    raise WorkspaceError(f"Treeship's {config} extends more than {_MAX_HOPS} others")


def _dead_end(configs: list[Path]) -> WorkspaceError:
    cause = f"Treeship's {configs[-2]} extends {configs[-1]}, which does not exist"
    if any(any((config.parent / "halts").glob("*.json")) for config in configs):
        return WorkspaceError(f"{cause}, and has halt markers beside it")
    return NoWorkspace(cause)


def read_trusted_keys(directory: Path) -> dict[str, bytes]:
    """The default key and those that it succeeded. Agents' keys lie beside them."""
    try:
        manifest = _read_json(directory / "manifest.json")
        lineage = [manifest["default_key_id"]]
        files = {lineage[0]: _read_json(directory / f"{lineage[0]}.json")}
        for key_id in manifest["key_ids"]:
            if key_id not in files and (directory / f"{key_id}.json").exists():
                files[key_id] = _read_json(directory / f"{key_id}.json")
        for successor in lineage:
            lineage += [
                key_id
                for key_id, fields in files.items()
                if fields.get("successor_key_id") == successor and key_id not in lineage
            ]
        return {key_id: bytes(list(files[key_id]["public_key"])) for key_id in lineage}
    except KeyError, TypeError, ValueError, AttributeError:
        raise WorkspaceError(f"Treeship's keys in {directory} are not in a known format") from None


def marked_halt_ids(directory: Path) -> set[str]:
    """The halts that the markers in `directory` name."""
    ids = set()
    for file in directory.glob("*.json"):
        with suppress(OSError, InvalidRecord, LookupError, TypeError):
            halt_id = _load_json(read_limited(file, MAX_FILE_BYTES))["halt"]
            if re.fullmatch(_RECORD_ID, halt_id):
                ids.add(halt_id)
    return ids


def latest_record_ids(storage: Path) -> set[str]:
    """The records named at the end of `index.json`, which lists them oldest first."""
    try:
        tail = read_tail(storage / "index.json", _INDEX_TAIL_BYTES)
    except OSError:
        return set()
    return set(re.findall(_RECORD_ID, tail.decode(errors="replace")))


def read_record(file: str) -> dict[str, Any]:
    """The envelope of a record file, as JSON. Raises OSError or InvalidRecord."""
    match _load_json(read_limited(file, MAX_FILE_BYTES)):
        case {"envelope": dict(envelope)}:
            return envelope
    raise InvalidRecord("it holds no envelope")


def parse_envelope(fields: dict[str, Any]) -> Envelope:
    try:
        signatures = tuple(_unbase64(entry["sig"]) for entry in fields["signatures"][:8])
        return Envelope(str(fields["payloadType"]), _unbase64(fields["payload"]), signatures)
    except KeyError, TypeError, ValueError, AttributeError:
        raise InvalidRecord("it is not a DSSE envelope") from None


def _unbase64(text: str) -> bytes:
    return urlsafe_b64decode(text + "==")


def _load_json(data: bytes) -> Any:
    try:
        return json.loads(data)
    except ValueError, RecursionError:
        # The parser's message is left out: a config can hold a secret.
        raise InvalidRecord("it is not valid JSON") from None


def _read_json(file: Path) -> Any:
    try:
        return _load_json(read_limited(file, MAX_FILE_BYTES))
    except (OSError, InvalidRecord) as error:
        raise WorkspaceError(f"Treeship's {file} cannot be read: {error}") from None


def _resolve(base: Path, path: str) -> Path:
    return Path(os.path.realpath(base / os.path.expanduser(path)))
