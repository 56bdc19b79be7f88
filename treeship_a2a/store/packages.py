"""Package files: records one after another, as a CBOR sequence."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from treeship_a2a.core.errors import InvalidInput, InvalidRecord
from treeship_a2a.core.records import MAX_RECORD_BYTES, record_length
from treeship_a2a.store.files import sync_directory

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


@contextmanager
def new_file(path: Path, *, overwrite: bool) -> Iterator[BinaryIO]:
    """A file that takes `path` only once it is whole. Opening it first shows a bad path early."""
    if os.path.isdir(path):
        raise InvalidInput(f"{path} is a directory: name a file")
    unfinished = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        if path.exists() and path.stat().st_size and not overwrite:
            raise InvalidInput(f"{path} exists, and may be evidence: choose another name")
        with unfinished.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
        sync_directory(path.parent)
    except OSError as error:
        raise InvalidInput(f"{path} cannot be written: {error.strerror}") from None
    finally:
        if os.path.exists(unfinished):
            unfinished.unlink()
