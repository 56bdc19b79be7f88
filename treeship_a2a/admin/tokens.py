"""The console's tokens: a file each, named by the token's hash, and never in the ledger."""

import json
import secrets
import time
from collections.abc import Iterable
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from treeship_a2a.admin.terms import checked_expiry
from treeship_a2a.core.text import format_time, without_empty
from treeship_a2a.errors import InvalidInput, WorkspaceError
from treeship_a2a.files import ensure_directory, sync_directory, write_atomically

TOKEN_RIGHTS = ("view", "halt", "lift")
MAX_NAME_LENGTH = 100


class Token(NamedTuple):
    name: str
    rights: list[str]
    created_at: str
    expires_at: str | None = None

    def has_expired(self) -> bool:
        return self.expires_at is not None and format_time(time.time()) >= self.expires_at


class Tokens:
    def __init__(self, workspace: Path) -> None:
        self._directory = workspace / "tokens"

    def were_ever_made(self) -> bool:
        return self._directory.exists()

    def add(self, name: str, rights: Iterable[str], duration: str | None = None) -> str:
        """Make a token and return it. It cannot be shown again."""
        name, wanted = name.strip(), set(rights)
        if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
            raise InvalidInput(f"a token's name is 1 to {MAX_NAME_LENGTH} printable characters")
        if not wanted or not wanted <= set(TOKEN_RIGHTS):
            raise InvalidInput(f"a token's rights are one or more of {', '.join(TOKEN_RIGHTS)}")
        if any(token.name == name for token in self.all()):
            raise InvalidInput(f"there is a token named {name!r} already: revoke it first")
        secret = "tsa_" + secrets.token_urlsafe(32)
        held = [right for right in TOKEN_RIGHTS if right in wanted]
        expiry = checked_expiry(None, duration, time.time())
        token = Token(
            name, held, format_time(time.time(), "seconds"), format_time(expiry) if expiry else None
        )
        try:
            self._directory.parent.mkdir(mode=0o700, exist_ok=True)
            ensure_directory(self._directory)
            write_atomically(
                self._file(secret), json.dumps(without_empty(token._asdict())).encode(), mode=0o600
            )
        except OSError as error:
            raise WorkspaceError(f"the token cannot be stored: {error}") from None
        return secret

    def find(self, secret: str) -> Token | None:
        token = _read(self._file(secret))
        return None if token is None or token.has_expired() else token

    def all(self) -> list[Token]:
        return sorted(
            filter(None, map(_read, self._directory.glob("*.json"))), key=lambda token: token.name
        )

    def revoke(self, name: str) -> None:
        found = {file: _read(file) for file in self._directory.glob("*.json")}
        files = [file for file, token in found.items() if token and token.name == name]
        if not files:
            raise InvalidInput(f"there is no token named {name!r:.120}: see `tokens list`")
        try:
            for file in files:
                file.unlink()
            sync_directory(self._directory)
        except OSError as error:
            raise WorkspaceError(f"the token cannot be revoked: {error}") from None

    def _file(self, secret: str) -> Path:
        # 256 random bits need no slow hash.
        return self._directory / f"{sha256(secret.encode()).hexdigest()}.json"


def _read(file: Path) -> Token | None:
    try:
        return Token(**json.loads(file.read_bytes()))
    except OSError, ValueError, TypeError:
        return None
