"""Private keys, as PKCS#8 PEM. Only a command that uses one waits for cryptography to load."""

from pathlib import Path

from treeship_a2a.core.ed25519 import SigningKey
from treeship_a2a.errors import WorkspaceError
from treeship_a2a.files import write_atomically
from treeship_a2a.settings import Location, key_passphrase


def create_key(file: Path, passphrase: str | None = None) -> SigningKey:
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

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


class KeyFile:
    """The private key of a location, read anew on each `load`."""

    def __init__(self, location: Location, passphrase: str | None = None) -> None:
        self.location = location
        self.passphrase = key_passphrase(passphrase)

    def has_passphrase(self) -> bool:
        return b"ENCRYPTED PRIVATE KEY" in self._read(None)

    def load(self, file: Path | None = None) -> SigningKey:
        from cryptography.exceptions import UnsupportedAlgorithm
        from cryptography.hazmat.primitives import serialization
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

        pem = self._read(file)
        name = "$TREESHIP_A2A_KEY" if self.location.key_text else self.location.key_file
        locked = b"ENCRYPTED PRIVATE KEY" in pem
        if locked and not self.passphrase:
            raise WorkspaceError(f"the key {name} needs its passphrase ($TREESHIP_A2A_PASSPHRASE)")
        password = self.passphrase.encode() if locked and self.passphrase else None
        try:
            key = serialization.load_pem_private_key(pem, password)
        except (ValueError, TypeError, UnsupportedAlgorithm):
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
