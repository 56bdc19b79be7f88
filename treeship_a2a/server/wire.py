"""Refusals as HTTP responses, in the shapes that every A2A client keeps. See docs/refusals.md."""

from __future__ import annotations

import json

from starlette.types import Send

from treeship_a2a.core.errors import Refused
from treeship_a2a.server.classify import Work
from treeship_a2a.server.identity import MAX_CLAIM_BYTES

#: UnsupportedOperation. Clients drop the data of a code that they do not know.
JSONRPC_CODE = -32004
_JSON = (b"content-type", b"application/json")


async def send_refusal(send: Send, work: Work, refused: Refused) -> None:
    info = {
        "@type": "type.googleapis.com/google.rpc.ErrorInfo",
        "reason": "UNSUPPORTED_OPERATION",
        "domain": "a2a-protocol.org",
        "metadata": refused.metadata(),
    }
    document: dict[str, object]
    if work.binding == "rest":
        status, name = (503, "UNAVAILABLE") if refused.retryable else (403, "PERMISSION_DENIED")
        error = {"code": status, "status": name, "message": str(refused), "details": [info]}
        document = {"error": error}
    else:
        status = 503 if refused.retryable else 200
        error = {"code": JSONRPC_CODE, "message": str(refused), "data": [info]}
        document = {"jsonrpc": "2.0", "id": work.request_id, "error": error}
    body = json.dumps(document).encode()
    if refused.retryable:
        await _respond(send, status, body, _JSON, (b"retry-after", b"1"))
    elif work.binding == "sse":
        await _respond(
            send, status, b"data: %b\n\n" % body, (b"content-type", b"text/event-stream")
        )
    else:
        await _respond(send, status, body, _JSON)


async def send_claims_too_large(send: Send) -> None:
    message = f"Treeship-Actor and Treeship-Via may hold {MAX_CLAIM_BYTES} bytes together"
    error = {"code": 431, "status": "INVALID_ARGUMENT", "message": message}
    await _respond(send, 431, json.dumps({"error": error}).encode(), _JSON)


async def _respond(send: Send, status: int, body: bytes, *headers: tuple[bytes, bytes]) -> None:
    fixed = [(b"content-length", b"%d" % len(body)), (b"cache-control", b"no-store")]
    await send({"type": "http.response.start", "status": status, "headers": [*headers, *fixed]})
    await send({"type": "http.response.body", "body": body})
