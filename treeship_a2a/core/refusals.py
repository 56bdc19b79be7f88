"""What a blocked.v1 record says, and verifying one that stands alone."""

from typing import Any, NamedTuple

from treeship_a2a.core.actors import MAX_RECORDED_LENGTH, Actors
from treeship_a2a.core.ed25519 import parse_public_key
from treeship_a2a.core.errors import InvalidRecord
from treeship_a2a.core.halts import Halt, HaltSet
from treeship_a2a.core.keyring import Keyring
from treeship_a2a.core.orders import OrderBook
from treeship_a2a.core.records import BLOCKED, SIGN1_TAG, Record, decode_record, decode_text
from treeship_a2a.core.text import clip, decode_saved_text
from treeship_a2a.core.times import format_expiry

MAX_ID_LENGTH = 256
_DESCRIPTIONS = {
    "admission": "A request was refused before it reached the agent.",
    "receipt": "A task was rejected before its executor started.",
    "running": "A running task was cancelled. Its threads and subprocesses may have gone on.",
    "dispatch": "A task was not sent to another agent.",
    "tool": "A tool call was refused.",
    "check": "Work that asked for permission was refused.",
}
STAGES = tuple(_DESCRIPTIONS)


class Verdict(NamedTuple):
    """A decision to refuse, with all that it rested on."""

    halt: Halt
    actor: str
    trust: str
    actors: Actors
    work: str
    #: The position of the last ledger order that the gate had applied.
    applied: int
    decided_at: float


class Refusal(NamedTuple):
    verdict: Verdict
    stage: str
    #: More for `meta`: task and message ids, a request digest, a count.
    details: dict[str, Any]

    def payload(self) -> dict[str, Any]:
        halt = self.verdict.halt
        payload = {
            "reason_class": "operator_revocation",
            "refused_kind": "action",
            "actor": clip(self.verdict.actor, MAX_RECORDED_LENGTH),
            "evidence_digest": halt.id,
            "description": _DESCRIPTIONS[self.stage],
        }
        if "count" in self.details:
            payload["description"] = "A summary of refusals that carried no receipt."
        if expiry := format_expiry(halt.expires_at):
            payload["reevaluate_when"] = expiry
        return payload

    def meta(self) -> dict[str, Any]:
        halt, _, trust, actors, work, applied, _ = self.verdict
        meta = {
            "stage": self.stage,
            "source": halt.source,
            "trust": trust,
            "work": work,
            "applied": applied,
        }
        if halt.key_id is None:
            meta["unsigned"] = True
        if actors.caller:
            meta["caller"] = clip(actors.caller[0], MAX_RECORDED_LENGTH)
        if actors.service:
            meta["service"] = clip(actors.service[0], MAX_RECORDED_LENGTH)
        for name, value in self.details.items():
            if value is not None:
                meta[name] = clip(value, MAX_ID_LENGTH) if isinstance(value, str) else value
        return meta


def decode_receipt(receipt: str | bytes) -> Record:
    """Decode a receipt given as CBOR, as text, or as the bytes of its text."""
    if isinstance(receipt, str):
        return decode_text(receipt.lstrip("\ufeff"))
    if not isinstance(receipt, bytes | bytearray | memoryview):
        raise InvalidRecord(f"a receipt is text or bytes, not {type(receipt).__name__}")
    data = bytes(receipt)
    if data[:1] == SIGN1_TAG:
        return decode_record(data)
    return decode_text(decode_saved_text(data))


def verify_receipt(receipt: str | bytes, key: str) -> Record:
    """Return the blocked.v1 record in `receipt` if the workspace with root `key` signed it.

    Needs no workspace or network. A receipt alone cannot show that its signer was never
    retired, nor what its halt said: a sealed session shows both.

    Raises InvalidRecord for a forged or malformed receipt, InvalidInput for a malformed key.
    """
    book = OrderBook(Keyring(parse_public_key(key)), HaltSet())
    try:
        record = decode_receipt(receipt)
        if record.kind != BLOCKED:
            raise InvalidRecord(f"it is a {record.kind!r:.40} record, not a {BLOCKED}")
        book.accept_credentials(record)
        book.keyring.signer_of(record)
    except InvalidRecord as error:
        raise InvalidRecord(f"the receipt does not verify: {error}") from None
    return record
