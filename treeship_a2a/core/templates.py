"""Decoding a flood of refusals, which differ from one another in only a few values.

A record that has the bytes of a decoded example everywhere but inside those values has the
example's structure too. Filling them in takes a quarter of the time of decoding it afresh.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from hashlib import sha256
from itertools import chain, pairwise
from operator import itemgetter
from struct import Struct

import cbor2

from treeship_a2a.core.ed25519 import SIGNATURE_SIZE
from treeship_a2a.core.errors import InvalidRecord
from treeship_a2a.core.records import AFTER_BODY_BYTES, SEQ_LIMIT, Record, decode_record, record_id

_VARYING_META = ("caller", "task_id", "message_id", "request_digest")
#: So that making templates stays cheap among records that are all unlike.
_TEMPLATES_PER_BATCH = 64
#: Enough of a record's start to hold its signer's id.
_HEADER_BYTES = 32


def decode_batch(batch: Sequence[bytes]) -> Iterator[Record | None]:
    """What `decode_record` returns for each, or None where it raises."""
    templates: dict[tuple[int, bytes], _Template] = {}
    decoded_afresh = 0
    for data in batch:
        likeness = len(data), data[:_HEADER_BYTES]
        template = templates.get(likeness)
        record = template.fill(data) if template else None
        if record is None:
            decoded_afresh += 1
            with suppress(InvalidRecord, _NoTemplate):
                record = decode_record(data)
                if decoded_afresh <= _TEMPLATES_PER_BATCH:
                    templates[likeness] = _Template(record, data)
        yield record


class _NoTemplate(Exception):
    """The example lacks a value that varies, or its place is not certain."""


class _Template:
    def __init__(self, example: Record, data: bytes) -> None:
        self._example = example
        spans = [
            _span_of(data, "seq", example.seq, int),
            _span_of(data, "parent", example.parent, bytes),
            (len(data) - SIGNATURE_SIZE, len(data)),
            _span_of(data, "timestamp", example.timestamp, str),
            _span_of(data, "actor", example.payload.get("actor"), str),
        ]
        in_meta = {
            name: _span_of(data, name, example.meta[name], str)
            for name in _VARYING_META
            if name in example.meta
        }
        # Cut at these edges, a record falls into fixed pieces and values by turns.
        edges = [0, *sorted(chain(*spans, *in_meta.values()))]
        self._cut = Struct("".join(f"{end - start}s" for start, end in pairwise(edges))).unpack
        self._fixed = self._cut(data)[::2]
        self._values = itemgetter(*(edges.index(start) for start, _ in spans))
        self._meta_places = [(name, edges.index(start)) for name, (start, _) in in_meta.items()]
        self._body = slice(-AFTER_BODY_BYTES - len(example.body), -AFTER_BODY_BYTES)

    def fill(self, data: bytes) -> Record | None:
        """The record in `data`, which is as long as the example; None if it is not like it."""
        pieces, like = self._cut(data), self._example
        number, parent, signature, timestamp, actor = self._values(pieces)
        seq = int.from_bytes(number)
        # A smaller number might be padded to this width.
        if pieces[::2] != self._fixed or not like.seq <= seq < SEQ_LIMIT:
            return None
        payload, meta = like.payload.copy(), like.meta.copy()
        try:
            timestamp, payload["actor"] = timestamp.decode(), actor.decode()
            for name, place in self._meta_places:
                meta[name] = pieces[place].decode()
        except UnicodeDecodeError:
            return None
        body = data[self._body]
        digest = sha256(body).digest()
        # Record's fields in order. Calling the class would take a fifth of our time.
        chained = (record_id(digest), digest, like.kind, like.workspace, like.kid, seq, parent)
        said = (like.prev_order, like.session, timestamp, like.system, payload, meta, like.crit)
        signed = (like.protected, body, signature, like.credentials)
        return tuple.__new__(Record, chained + said + signed)


def _span_of(data: bytes, name: str, value: object, wanted: type) -> tuple[int, int]:
    """Where a value's own bytes are, after its key and its CBOR head."""
    encoded = cbor2.dumps(value)
    entry = cbor2.dumps(name) + encoded
    start = data.find(entry)
    if isinstance(value, str | bytes):
        size = len(value.encode() if isinstance(value, str) else value)
    else:
        size = len(encoded) - 1
    # Decoding insisted on the shortest form, so a sole occurrence is the entry itself.
    if type(value) is not wanted or not size or start < 0 or start != data.rfind(entry):
        raise _NoTemplate
    return start + len(entry) - size, start + len(entry)
