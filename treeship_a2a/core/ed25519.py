"""Ed25519, which PyNaCl does in 60% of cryptography's time, and public keys as text."""

from hashlib import sha256

from nacl.bindings.crypto_sign import crypto_sign, crypto_sign_open, crypto_sign_seed_keypair
from nacl.exceptions import BadSignatureError

from treeship_a2a.core.text import from_base64url, to_base64url
from treeship_a2a.errors import InvalidInput

KEY_SIZE = 32
SIGNATURE_SIZE = 64
_PREFIX = "ed25519:"


class SigningKey:
    def __init__(self, seed: bytes) -> None:
        self.public, self._secret = crypto_sign_seed_keypair(seed)
        self.id = key_id(self.public)

    def sign(self, message: bytes) -> bytes:
        return crypto_sign(message, self._secret)[:SIGNATURE_SIZE]


def is_signed_by(public: bytes, message: bytes, signature: bytes) -> bool:
    if len(public) != KEY_SIZE or len(signature) != SIGNATURE_SIZE:
        return False
    try:
        crypto_sign_open(signature + message, public)
    except BadSignatureError:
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
