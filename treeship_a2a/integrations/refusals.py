"""Finding a refusal in whatever an A2A or MCP client raised or returned."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from treeship_a2a.core.actors import MAX_ID_LENGTH
from treeship_a2a.core.receipts import verify_receipt
from treeship_a2a.core.text import clip, printable
from treeship_a2a.errors import Halted, InvalidRecord, Refused, Unavailable
from treeship_a2a.integrations.sdk_client_internals import carrier_of

#: On a stopped task: how much of it has not ended. On one that failed of another's refusal: "true".
SURVIVORS_KEY, RELAYED_KEY = "treeship_survivors", "treeship_relayed"
_MAX_DEPTH = 6
_MAX_MESSAGE_LENGTH = 100_000
#: The attributes and keys under which the SDKs keep an error's details.
_TOWARDS_DETAILS = ("data", "error", "details", "metadata")
_MESSAGE = re.compile(
    r"halted \(do not retry\):.{,200}?\(halt (\S{,100}), (?:receipt (art_\w+)|no receipt)\)"
    r"(?: treeship_receipt=([\w-]+))?"
)


def refusal_from(
    outcome: object,
    *,
    key: str | None = None,
    message_id: str | None = None,
    task_id: str | None = None,
) -> Refused | None:
    """The Halted or Unavailable in an exception, task or stream event; None if it holds neither.

    With `key`, the receipt must verify under that root key; with `message_id` or `task_id`, it
    must answer that request. Raises InvalidRecord when it does not.
    """
    if isinstance(outcome, Refused):
        return outcome
    carrier = None if isinstance(outcome, BaseException) else carrier_of(outcome)
    metadata = _in_error(outcome) if isinstance(outcome, BaseException) else keys_in_status(carrier)
    refused: Refused
    if metadata.get("treeship_refusal") == Unavailable.label:
        refused = Unavailable("the agent's halt check cannot run")
    elif metadata.get("treeship_refusal") == Halted.label:
        halt, receipt_id = (
            printable(clip(metadata[name], MAX_ID_LENGTH)) if name in metadata else None
            for name in ("treeship_halt", "treeship_receipt_id")
        )
        refused = Halted(halt, receipt_id, metadata.get("treeship_receipt"))
        if key and refused.receipt and RELAYED_KEY not in metadata:  # that is another agent's
            expected = {"message_id": message_id, "task_id": task_id}
            refused.verified = _check(refused, refused.receipt, key, expected)
    else:
        return None
    refused.task = carrier
    return refused


def _check(halted: Halted, text: str, key: str, expected: dict[str, str | None]) -> bool:
    """Raise for a false receipt. One that names no request is genuine but proves nothing here."""
    receipt = verify_receipt(text, key)
    if (receipt.id, receipt.payload.get("evidence_digest")) != (halted.receipt_id, halted.halt):
        raise InvalidRecord(f"the receipt {receipt.id} is not the one that the refusal names")
    wanted = {name: clip(value, MAX_ID_LENGTH) for name, value in expected.items() if value}
    named = {name: receipt.meta[name] for name in expected if name in receipt.meta}
    # A stop answers every message of its task; any other refusal answers one message.
    if "message_id" in wanted and receipt.meta.get("stage") != "running":
        wanted.pop("task_id", None)
    if wanted and named and not wanted.items() & named.items():
        raise InvalidRecord(f"the receipt {receipt.id} is genuine but answers another request")
    return bool(named) or not wanted


def _in_error(error: BaseException) -> dict[str, str]:
    causes = list(causes_of(error))
    for cause in causes:
        found = cause.metadata() if isinstance(cause, Refused) else _search(cause, _MAX_DEPTH)
        if not found and (response := getattr(cause, "response", None)) is not None:
            headers = getattr(response, "headers", {}).items()
            found = _search({name.lower().replace("-", "_"): value for name, value in headers}, 1)
            with suppress(Exception):  # an unread stream, or a body that is not JSON
                found = _search(response.json(), _MAX_DEPTH) or found
        if found:
            return found
    # Some clients keep nothing but the message.
    for text in map(str, causes):
        if match := _MESSAGE.search(text[:_MAX_MESSAGE_LENGTH]):
            return Halted(*match.groups()).metadata()
        if Unavailable.prefix in text:
            return Unavailable().metadata()
    return {}


def causes_of(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(_MAX_DEPTH):
        if error is None:
            return
        yield error
        error = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__


def _search(value: Any, depth: int) -> dict[str, str]:
    if value is None or isinstance(value, str | bytes) or not depth:
        return {}
    if isinstance(value, Mapping) and "treeship_refusal" in value:
        return {name: text for name, text in value.items() if isinstance(text, str)}
    if isinstance(value, list):
        inside = value[:8]
    elif isinstance(value, Mapping):
        inside = [value.get(name) for name in _TOWARDS_DETAILS]
    else:
        inside = [getattr(value, name, None) for name in _TOWARDS_DETAILS]
    return next(filter(None, (_search(each, depth - 1) for each in inside)), {})


def keys_in_status(carrier: Any) -> dict[str, str]:
    message = getattr(getattr(carrier, "status", None), "message", None)
    metadata = getattr(message, "metadata", None)
    if not metadata or not ("treeship_refusal" in metadata or SURVIVORS_KEY in metadata):
        return {}
    return {name: text for name, text in metadata.items() if isinstance(text, str)}
