"""What a blocked.v1 record says, and verifying one that stands alone."""

from collections.abc import Sequence
from hashlib import sha256
from typing import Any, NamedTuple

from treeship_a2a.core.actors import (
    ANONYMOUS,
    ID_SCHEMES,
    MAX_ID_LENGTH,
    MAX_RECORDED_LENGTH,
    Actors,
)
from treeship_a2a.core.ed25519 import parse_public_key
from treeship_a2a.core.halts import Halt, principal
from treeship_a2a.core.keys import Keyring
from treeship_a2a.core.records import BLOCKED, SIGN1_TAG, Record, decode_record, decode_text
from treeship_a2a.core.state import OrderBook
from treeship_a2a.core.text import clip, decode_saved_text, format_expiry, format_time
from treeship_a2a.errors import InvalidRecord

#: The most refusals in one commit, and the key under which the last vouches for the others.
MAX_COMMIT, VOUCHES = 512, "vouches"
_DESCRIPTIONS = {
    "admission": "A request was refused before it reached the agent.",
    "receipt": "A task was rejected before its executor started.",
    "running": "A running task was told to stop. This record says what ended and what survived.",
    "dispatch": "A task was not sent to another agent.",
    "tool": "A tool call was refused.",
    "check": "Work that asked for permission was refused.",
}
STAGES = tuple(_DESCRIPTIONS)
#: What people are shown for each. To them a receipt is a record, and never a stage.
STAGE_NAMES = {stage: stage for stage in STAGES} | {"receipt": "start"}
#: The stages that only a guard around the executor covers.
GUARD_STAGES = frozenset({"receipt", "running"})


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
    #: When the gate learnt of the halt, if that had ended by then.
    noticed_at: float | None = None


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
        halt, _, trust, actors, work, applied, _, noticed_at = self.verdict
        meta = {
            "stage": self.stage,
            "source": halt.source,
            "trust": trust,
            "work": work,
            "applied": applied,
        }
        if halt.key_id is None:
            meta["unsigned"] = True
        if noticed_at:
            meta["noticed_at"] = format_time(noticed_at)
        if actors.caller:
            meta["caller"] = clip(actors.caller[0], MAX_RECORDED_LENGTH)
        elif trust == "configured" or halt.names_an_id:
            meta["claimant"] = clip(principal(actors)[0], MAX_RECORDED_LENGTH)
        if actors.service:
            meta["service"] = clip(actors.service[0], MAX_RECORDED_LENGTH)
        for name, value in self.details.items():
            if value is not None:
                meta[name] = clip(value, MAX_ID_LENGTH) if isinstance(value, str) else value
        return meta


def who_was_refused(actor: Any, trust: Any, caller: Any, claimant: Any) -> tuple[Any, Any]:
    """The caller, and how it is known. A receipt's own `actor` may be the service or a task."""
    if trust != "configured" and not str(actor).startswith(ID_SCHEMES):
        return actor, trust
    if caller and caller != actor:
        return caller, "authenticated"
    if claimant:
        return claimant, "anonymous" if claimant == ANONYMOUS else "claimed"
    return actor, trust


def refused_in(payload: dict[str, Any], meta: dict[str, Any]) -> tuple[Any, Any]:
    return who_was_refused(payload.get("actor"), *map(meta.get, ("trust", "caller", "claimant")))


def voucher_for(records: Sequence[bytes]) -> dict[str, Any]:
    """What a commit's last refusal says, under `VOUCHES`, of the ones directly before it."""
    return {"count": len(records), "digest": sha256(b"".join(records)).digest()}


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
    book = OrderBook(Keyring(parse_public_key(key)))
    try:
        record = decode_receipt(receipt)
        if record.kind != BLOCKED:
            raise InvalidRecord(f"it is a {record.kind!r:.40} record, not a {BLOCKED}")
        book.accept_credentials(record)
        book.keyring.signer_of(record)
    except InvalidRecord as error:
        raise InvalidRecord(f"the receipt does not verify: {error}") from None
    return record
