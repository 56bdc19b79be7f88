"""Ed25519 operations, and public keys as text.

PyNaCl signs and verifies in about 60% of cryptography's time. It is imported on first use,
which the hook avoids when nothing is halted.
"""

from functools import cache
from hashlib import sha256
from typing import Any

from treeship_a2a.core.text import from_base64url, to_base64url
from treeship_a2a.errors import InvalidInput

KEY_SIZE = 32
SIGNATURE_SIZE = 64
_PREFIX = "ed25519:"


@cache
def _nacl() -> Any:
    import nacl.bindings
    import nacl.exceptions

    return nacl


class SigningKey:
    def __init__(self, seed: bytes) -> None:
        self.public: bytes
        self.public, self._secret = _nacl().bindings.crypto_sign_seed_keypair(seed)
        self.id = key_id(self.public)

    def sign(self, message: bytes) -> bytes:
        signed: bytes = _nacl().bindings.crypto_sign(message, self._secret)
        return signed[:SIGNATURE_SIZE]


def is_signed_by(public: bytes, message: bytes, signature: bytes) -> bool:
    if len(public) != KEY_SIZE or len(signature) != SIGNATURE_SIZE:
        return False
    try:
        _nacl().bindings.crypto_sign_open(signature + message, public)
    except _nacl().exceptions.BadSignatureError:
        return False
    return True


def key_id(public: bytes) -> str:
    return "key_" + sha256(public).hexdigest()[:16]


def format_public_key(public: bytes) -> str:
    return _PREFIX + to_base64url(public)


def parse_public_key(text: str) -> bytes:
    text = text.strip()
    try:
        public = from_base64url(text.removeprefix(_PREFIX))
    except ValueError:
        public = b""
    if not text.startswith(_PREFIX) or len(public) != KEY_SIZE:
        # Not echoed: it may be a private key pasted by mistake.
        raise InvalidInput(
            "that is not a public key: expected 'ed25519:' and 43 characters, "
            "as `treeship-a2a keys show` prints"
        )
    return public
