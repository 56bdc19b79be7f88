"""Refusals as HTTP responses, in the shapes that every A2A client keeps. See docs/refusals.md."""

import json

from starlette.types import Send

from treeship_a2a.core.errors import Halted, Refused
from treeship_a2a.server.classify import Work
from treeship_a2a.server.identity import MAX_CLAIM_BYTES

#: UnsupportedOperation. Clients drop the data of a code that they do not know.
JSONRPC_CODE = -32004
#: Proxies commonly turn a response with 4 KiB of headers into an error of their own.
_MAX_HEADER_LENGTH = 3000
_JSON = (b"content-type", b"application/json")


async def send_refusal(send: Send, work: Work, refused: Refused) -> None:
    info = {
        "@type": "type.googleapis.com/google.rpc.ErrorInfo",
        "reason": "UNSUPPORTED_OPERATION",
        "domain": "a2a-protocol.org",
        "metadata": refused.metadata(),
    }
    document: dict[str, object]
    if work.binding.startswith("rest"):
        status, name = (503, "UNAVAILABLE") if refused.retryable else (403, "PERMISSION_DENIED")
        error = {"code": status, "status": name, "message": str(refused), "details": [info]}
        document = {"error": error}
    else:
        status = 503 if refused.retryable else 200
        message = str(refused)
        if work.binding.endswith("0.3") and isinstance(refused, Halted) and refused.receipt:
            # The 1.x Python client drops an error's data when it speaks 0.3.
            message += f" treeship_receipt={refused.receipt}"
        error = {"code": JSONRPC_CODE, "message": message, "data": [info]}
        document = {"jsonrpc": "2.0", "id": work.request_id, "error": error}
    body, media = json.dumps(document).encode(), _JSON
    if work.binding == "stream-0.3" and not refused.retryable:
        body, media = b"data: %b\n\n" % body, (b"content-type", b"text/event-stream")
    await _respond(send, status, body, media, *_headers(work, refused))


def _headers(work: Work, refused: Refused) -> list[tuple[bytes, bytes]]:
    """The 0.3 Python client never reads the body of a stream that failed, only its headers."""
    if refused.retryable:
        keys = {**refused.metadata(), "retry-after": "1"}
    else:
        keys = refused.metadata() if work.binding == "rest-stream-0.3" else {}
    fitting = ((name, value) for name, value in keys.items() if len(value) <= _MAX_HEADER_LENGTH)
    return [(name.replace("_", "-").encode(), value.encode()) for name, value in fitting]


async def send_claims_too_large(send: Send) -> None:
    message = f"Treeship-Actor and Treeship-Via may hold {MAX_CLAIM_BYTES} bytes together"
    error = {"code": 431, "status": "INVALID_ARGUMENT", "message": message}
    await _respond(send, 431, json.dumps({"error": error}).encode(), _JSON)


async def _respond(send: Send, status: int, body: bytes, *headers: tuple[bytes, bytes]) -> None:
    fixed = [(b"content-length", b"%d" % len(body)), (b"cache-control", b"no-store")]
    await send({"type": "http.response.start", "status": status, "headers": [*headers, *fixed]})
    await send({"type": "http.response.body", "body": body})
