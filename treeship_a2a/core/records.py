"""The record format: a COSE_Sign1 over a deterministic CBOR map. See docs/records.md."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from hashlib import sha256
from itertools import chain
from operator import itemgetter
from typing import Any, BinaryIO, NamedTuple, NoReturn

import cbor2

from treeship_a2a.core.ed25519 import SIGNATURE_SIZE, SigningKey, is_signed_by
from treeship_a2a.core.text import from_base64url, is_list_of
from treeship_a2a.errors import InvalidInput, InvalidRecord

RECORD_TYPE = "treeship-a2a/record/v1"
HALT, BLOCKED, KEY, SESSION = "halt.v1", "blocked.v1", "key.v1", "session.v1"
ACTIVITY = "activity.v1"
#: The kinds that `prev_order` links together.
ORDER_KINDS = frozenset({HALT, KEY, SESSION})
MAX_RECORD_BYTES = 4 << 20
#: How many digests a record can list and still fit into a recovery.
MAX_DIGESTS = 120_000
SEQ_LIMIT = 1 << 63
SIGN1_TAG = b"\xd2"

_BEFORE_HEADER, _BEFORE_BODY = SIGN1_TAG + b"\x84", b"\xa0"
_READ_SIZE = 1 << 20
_MAX_DEPTH = 16
_MAX_HEADER_BYTES = 256
_ALG_LABEL, _CRIT_LABEL, _KID_LABEL, _EDDSA = 1, 2, 4, -8
_CREDENTIALS_LABEL = "treeship-a2a/keys"
_ENVELOPE_TYPES = [bytes, dict, bytes, bytes]
_TEXT_FIELDS = ("kind", "workspace", "kid", "session", "timestamp", "system")


class Record(NamedTuple):
    """A decoded record. Decoding proves nothing: a `Keyring` says whether to believe it."""

    id: str
    digest: bytes
    kind: str
    workspace: str
    kid: str
    seq: int
    parent: bytes | None
    prev_order: bytes | None
    session: str
    timestamp: str
    system: str
    payload: dict[str, Any]
    meta: dict[str, Any]
    crit: Sequence[str]
    protected: bytes
    body: bytes
    signature: bytes
    #: The key.v1 records that it carries, unsigned, to lead from the root to its signer.
    credentials: Sequence[bytes]

    @property
    def action(self) -> object:
        return self.payload.get("action")

    @property
    def lifted_halt(self) -> str:
        """Of a lift: the id of the halt that it names."""
        return str(self.payload.get("halt"))

    def encode(self, credentials: Sequence[bytes] = ()) -> bytes:
        return _envelope(self.protected, self.body, self.signature, credentials)

    def is_signed_by(self, public: bytes) -> bool:
        return is_signed_by(public, _to_be_signed(self.protected, self.body), self.signature)

    def has_unknown_crit(self, understood: frozenset[str]) -> bool:
        return not understood.issuperset(self.crit)


_signed_fields = itemgetter(*Record._fields[2:13])


def record_id(digest: bytes) -> str:
    return "art_" + digest[:16].hex()


def encode_body(kid: str, fields: dict[str, Any]) -> bytes:
    """The bytes to sign for `fields`, which hold every key of a record but `type` and `kid`."""
    body = cbor2.dumps({"type": RECORD_TYPE, "kid": kid, **fields}, canonical=True)
    if len(body) > MAX_RECORD_BYTES - _MAX_HEADER_BYTES:
        raise InvalidInput(f"a record holds at most {MAX_RECORD_BYTES >> 20} MiB")
    return body


def sign_body(key: SigningKey, body: bytes) -> bytes:
    """The whole record, as the ledger holds it."""
    protected = _protected_header(key.id)
    return _envelope(protected, body, key.sign(_to_be_signed(protected, body)))


def with_credentials(data: bytes, credentials: Sequence[bytes]) -> bytes:
    """A record that we signed or decoded, made to carry the grants that lead to its key."""
    if not credentials:
        return data
    protected, _, body, signature = cbor2.loads(data[1:])
    return _envelope(protected, body, signature, credentials)


def decode_record(data: bytes) -> Record:
    """Decode one record strictly, or raise InvalidRecord."""
    if len(data) > MAX_RECORD_BYTES:
        raise InvalidRecord(f"it is larger than a record may be ({MAX_RECORD_BYTES >> 20} MiB)")
    if data[:1] != SIGN1_TAG:
        raise InvalidRecord("it is not a tagged COSE_Sign1")
    envelope = _decode_cbor(data[1:])
    if type(envelope) is not list or [*map(type, envelope)] != _ENVELOPE_TYPES:
        raise InvalidRecord("it is not a COSE_Sign1 with an attached payload")
    protected, unprotected, body, signature = envelope
    if len(signature) != SIGNATURE_SIZE or len(protected) > _MAX_HEADER_BYTES:
        raise InvalidRecord("it is not signed with Ed25519")
    fields = _decode_cbor(body)
    _check_fields(fields)
    if fields["kid"] != _kid_in(protected):
        raise InvalidRecord("its header and its payload name different keys")
    credentials = unprotected.get(_CREDENTIALS_LABEL, ())
    if unprotected and not is_list_of(credentials, bytes):
        raise InvalidRecord("its unprotected header holds something other than key records")
    digest = sha256(body).digest()
    parts = (fields.get("crit", ()), protected, body, signature, credentials)
    return Record._make((record_id(digest), digest, *_signed_fields(fields), *parts))


def read_records(file: BinaryIO, head: bytes = b"") -> Iterator[bytes]:
    """Each record of a package, in bounded memory. `head` is what was already read from `file`."""
    buffer = b""
    for chunk in chain([head], iter(partial(file.read, _READ_SIZE), b"")):
        buffer, offset = buffer + chunk, 0
        while (length := record_length(buffer, offset)) is not None:
            yield buffer[offset : offset + length]
            offset += length
        buffer = buffer[offset:]
        if len(buffer) > MAX_RECORD_BYTES:
            raise InvalidRecord("it is larger than a record may be")
    if buffer:
        raise InvalidRecord("the file ends in the middle of it")


def record_length(buffer: bytes, offset: int) -> int | None:
    """The length of the record at `offset` in a package, or None if `buffer` ends first.

    A stored record is a tag, an array, two byte strings around an empty map, and a signature.
    Measuring that by hand refuses a huge declared length before anything is read for it.
    """
    try:
        after_header = _end_of_string(buffer, offset, _BEFORE_HEADER)
        end = _end_of_string(buffer, after_header, _BEFORE_BODY) + 2 + SIGNATURE_SIZE
    except IndexError:
        return None
    return end - offset if end <= len(buffer) else None


def _end_of_string(buffer: bytes, position: int, before: bytes) -> int:
    start = position + len(before) + 1
    size = buffer[start - 1] - 0x40
    if not (0 <= size <= 27 and buffer.startswith(before, position)):
        raise InvalidRecord("it is not a record as a package holds them")
    if size >= 24:  # the length follows, in 1, 2, 4 or 8 bytes
        length_at, start = start, start + (1 << (size - 24))
        size = int.from_bytes(buffer[length_at:start])
    if size > MAX_RECORD_BYTES:
        raise InvalidRecord("it is larger than a record may be")
    return start + size


def decode_text(text: str) -> Record:
    if len(text) > MAX_RECORD_BYTES * 2:
        raise InvalidRecord("it is larger than a record may be")
    try:
        data = from_base64url("".join(text.split()))
    except ValueError:
        raise InvalidRecord("it is not unpadded base64url") from None
    return decode_record(data)


class _NoTags(dict[int, Callable[..., NoReturn]]):
    """Refuses every CBOR tag; cbor2 would compile patterns and build huge numbers for some."""

    def __missing__(self, _tag: int) -> Callable[..., NoReturn]:
        return _refuse_tag


def _refuse_tag(*_: object) -> NoReturn:
    raise InvalidRecord("records hold no CBOR tags")


#: Options under which cbor2 is safe on a stranger's bytes.
_STRICT_CBOR: dict[str, Any] = {
    "semantic_decoders": _NoTags(),
    "max_depth": _MAX_DEPTH,
    "allow_duplicate_keys": False,
    "allow_indefinite": False,
    "strict_hashable_types": True,
}
_HEADER_CBOR = {**_STRICT_CBOR, "strict_hashable_types": False}


def decode_signed_cbor(data: bytes, options: dict[str, Any] = _STRICT_CBOR) -> Any:
    """For a part of a record that is CBOR in its turn, whose bytes the signature fixes."""
    try:
        return cbor2.loads(data, **options)
    except cbor2.CBORError as error:
        raise InvalidRecord(f"its CBOR is malformed: {error!s:.120}") from None


def _decode_cbor(data: bytes, options: dict[str, Any] = _STRICT_CBOR) -> Any:
    value = decode_signed_cbor(data, options)
    # Encoding again shows trailing bytes and padded lengths. Only floats need the slower form.
    if cbor2.dumps(value) != data and cbor2.dumps(value, canonical=True) != data:
        raise InvalidRecord("its CBOR has trailing bytes or is not in the shortest form")
    return value


def _check_fields(fields: Any) -> None:
    if type(fields) is not dict or fields.get("type") != RECORD_TYPE:
        raise InvalidRecord(f"it is not a {RECORD_TYPE}")
    get = fields.get
    for name in _TEXT_FIELDS:
        if type(get(name)) is not str:
            raise InvalidRecord(f"its `{name}` is not text")
    for name in ("parent", "prev_order"):
        link = get(name, b"")
        if link is not None and (type(link) is not bytes or len(link) != 32):
            raise InvalidRecord(f"its `{name}` is not a digest")
    if type(get("seq")) is not int or not 0 <= fields["seq"] < SEQ_LIMIT:
        raise InvalidRecord("its `seq` is not a position")
    if type(get("payload")) is not dict or type(get("meta")) is not dict:
        raise InvalidRecord("its `payload` or `meta` is not a map")
    if "crit" in fields and not is_list_of(fields["crit"], str):
        raise InvalidRecord("its `crit` is not a list of names")


def _envelope(
    protected: bytes, body: bytes, signature: bytes, credentials: Sequence[bytes] = ()
) -> bytes:
    unprotected = {_CREDENTIALS_LABEL: credentials} if credentials else {}
    return SIGN1_TAG + cbor2.dumps([protected, unprotected, body, signature])


@lru_cache(maxsize=64)
def _protected_header(kid: str) -> bytes:
    return cbor2.dumps({_ALG_LABEL: _EDDSA, _KID_LABEL: kid.encode()})


@lru_cache(maxsize=1024)
def _kid_in(protected: bytes) -> str:
    header = _decode_cbor(protected, _HEADER_CBOR)
    if type(header) is not dict or header.get(_ALG_LABEL) != _EDDSA or _CRIT_LABEL in header:
        raise InvalidRecord("its protected header does not name Ed25519 alone")
    kid = header.get(_KID_LABEL)
    if type(kid) is not bytes:
        raise InvalidRecord("its protected header names no key")
    return kid.decode(errors="replace")


def _to_be_signed(protected: bytes, body: bytes) -> bytes:
    return cbor2.dumps(["Signature1", protected, b"", body])
