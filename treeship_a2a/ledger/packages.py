"""Package files: records one after another, as a CBOR sequence."""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import BinaryIO

from treeship_a2a.core.records import MAX_RECORD_BYTES, record_length
from treeship_a2a.errors import InvalidRecord

_READ_SIZE = 1 << 20


def read_records(file: BinaryIO, head: bytes = b"") -> Iterator[bytes]:
    """Each record's bytes, in bounded memory. `head` is what was already read from `file`."""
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
