"""The record format: a COSE_Sign1 over a deterministic CBOR map. See docs/records.md."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from hashlib import sha256
from operator import itemgetter
from typing import Any, NamedTuple, NoReturn

import cbor2

from treeship_a2a.core.ed25519 import SIGNATURE_SIZE, SigningKey, is_signed_by
from treeship_a2a.core.errors import InvalidInput, InvalidRecord
from treeship_a2a.core.text import from_base64url, to_base64url

RECORD_TYPE = "treeship-a2a/record/v1"
HALT, BLOCKED, KEY, SESSION = "halt.v1", "blocked.v1", "key.v1", "session.v1"
#: The kinds that `prev_order` links together.
ORDER_KINDS = frozenset({HALT, KEY, SESSION})
MAX_RECORD_BYTES = 4 << 20
SIGN1_TAG = b"\xd2"

_MAX_DEPTH = 16
_MAX_HEADER_BYTES = 256
_ALG_LABEL, _CRIT_LABEL, _KID_LABEL, _EDDSA = 1, 2, 4, -8
_CREDENTIALS_LABEL = "treeship-a2a/keys"
_ENVELOPE_TYPES = [bytes, dict, bytes, bytes]
_NESTED = frozenset({dict, list})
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

    def encode(self, credentials: Sequence[bytes] = ()) -> bytes:
        unprotected = {_CREDENTIALS_LABEL: credentials} if credentials else {}
        return SIGN1_TAG + cbor2.dumps([self.protected, unprotected, self.body, self.signature])

    def is_signed_by(self, public: bytes) -> bool:
        return is_signed_by(public, _to_be_signed(self.protected, self.body), self.signature)

    def has_unknown_crit(self, understood: frozenset[str]) -> bool:
        return not understood.issuperset(self.crit)


_signed_fields = itemgetter(*Record._fields[2:13])


def record_id(digest: bytes) -> str:
    return "art_" + digest[:16].hex()


def sign_record(key: SigningKey, fields: dict[str, Any]) -> Record:
    """Sign `fields`, which hold every key of a record but `type` and `kid`."""
    fields = {"type": RECORD_TYPE, "kid": key.id, **fields}
    body = cbor2.dumps(_with_sorted_keys(fields))
    if len(body) > MAX_RECORD_BYTES - _MAX_HEADER_BYTES:
        raise InvalidInput(f"a record holds at most {MAX_RECORD_BYTES >> 20} MiB")
    protected = _protected_header(key.id)
    return _assemble(fields, protected, body, key.sign(_to_be_signed(protected, body)), ())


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
    return _assemble(fields, protected, body, signature, credentials)


def record_length(buffer: bytes, offset: int) -> int | None:
    """The length of the record at `offset` in a package, or None if `buffer` ends first.

    A stored record is a tag, an array, three byte strings and an empty map. Measuring that by
    hand refuses a huge declared length before anything is read or built for it.
    """
    position = offset
    try:
        for fixed in (SIGN1_TAG + b"\x84", b"\xa0", b""):
            head = buffer[position + len(fixed)]
            if not buffer.startswith(fixed, position) or not 0x40 <= head <= 0x5B:
                raise InvalidRecord("it is not a record as a package holds them")
            position += len(fixed) + 1
            size = head - 0x40
            if size >= 24:  # the length follows, in 1, 2, 4 or 8 bytes
                width = 1 << (size - 24)
                size = int.from_bytes(buffer[position : position + width])
                position += width
            if size > MAX_RECORD_BYTES:
                raise InvalidRecord("it is larger than a record may be")
            position += size
    except IndexError:
        return None
    return position - offset if position <= len(buffer) else None


def decode_text(text: str) -> Record:
    if len(text) > MAX_RECORD_BYTES * 2:
        raise InvalidRecord("it is larger than a record may be")
    try:
        data = from_base64url("".join(text.split()))
    except ValueError:
        raise InvalidRecord("it is not unpadded base64url") from None
    return decode_record(data)


def to_json(value: Any) -> Any:
    """A record's field as JSON can hold it: digests and keys become base64url."""
    if isinstance(value, dict):
        return {str(to_json(key)): to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if isinstance(value, bytes):
        return to_base64url(value)
    return value if value is None or isinstance(value, str | int) else repr(value)


def is_list_of(value: object, item_type: type) -> bool:
    return type(value) is list and all(type(item) is item_type for item in value)


def without_empty(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value or value == 0}


class _NoTags(dict[int, Callable[..., NoReturn]]):
    """Refuses every CBOR tag; cbor2 would compile patterns and build huge numbers for some."""

    def __missing__(self, tag: int) -> Callable[..., NoReturn]:
        return self._refuse

    @staticmethod
    def _refuse(*_: object) -> NoReturn:
        raise InvalidRecord("records hold no CBOR tags")


#: Options under which cbor2 is safe on a stranger's bytes.
STRICT_CBOR: dict[str, Any] = {
    "semantic_decoders": _NoTags(),
    "max_depth": _MAX_DEPTH,
    "allow_duplicate_keys": False,
    "allow_indefinite": False,
    "strict_hashable_types": True,
}
_HEADER_CBOR = {**STRICT_CBOR, "strict_hashable_types": False}


def _decode_cbor(data: bytes, options: dict[str, Any] = STRICT_CBOR) -> Any:
    try:
        value = cbor2.loads(data, **options)
    except cbor2.CBORError as error:
        raise InvalidRecord(f"its CBOR is malformed: {error!s:.120}") from None
    # Encoding again shows trailing bytes and padded lengths. Only floats need the slower form.
    if cbor2.dumps(value) != data and cbor2.dumps(value, canonical=True) != data:
        raise InvalidRecord("its CBOR has trailing bytes or is not in the shortest form")
    return value


def _with_sorted_keys(value: Any) -> Any:
    """Deterministic order, in a third of the time of cbor2's canonical mode. We write no floats."""
    if type(value) is list:
        return [_with_sorted_keys(item) for item in value]
    if type(value) is not dict:
        return value
    return {
        key: _with_sorted_keys(item) if type(item := value[key]) in _NESTED else item
        for key in _key_order(tuple(value))
    }


@lru_cache(maxsize=256)
def _key_order(keys: tuple[str, ...]) -> list[str]:
    return sorted(keys, key=cbor2.dumps)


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
    if type(get("seq")) is not int or not 0 <= fields["seq"] < 1 << 63:
        raise InvalidRecord("its `seq` is not a position")
    if type(get("payload")) is not dict or type(get("meta")) is not dict:
        raise InvalidRecord("its `payload` or `meta` is not a map")
    if "crit" in fields and not is_list_of(fields["crit"], str):
        raise InvalidRecord("its `crit` is not a list of names")


def _assemble(
    fields: dict[str, Any],
    protected: bytes,
    body: bytes,
    signature: bytes,
    credentials: Sequence[bytes],
) -> Record:
    digest = sha256(body).digest()
    parts = (fields.get("crit", ()), protected, body, signature, credentials)
    return Record._make((record_id(digest), digest, *_signed_fields(fields), *parts))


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
