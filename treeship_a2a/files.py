"""Writing files whole, and noticing cheaply that one has changed."""

import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import BinaryIO

from treeship_a2a.errors import InvalidInput

Stamp = tuple[int, int, int, int]

#: Seconds. File times tick coarsely, so a second change can hide behind the stamp of the first.
COARSEST_TICK = 2.0
#: A changed path is read again after each of these delays.
SETTLING_DELAYS = (0.02, COARSEST_TICK)


def stamp_of(path: str, *, counts_dead_links: bool = False) -> Stamp | None:
    """What changes when a file or directory does; None when there is none."""
    try:
        status = os.stat(path, follow_symlinks=not counts_dead_links)
    except FileNotFoundError, NotADirectoryError:
        return None
    if stat.S_ISLNK(status.st_mode):
        with suppress(OSError):
            status = os.stat(path)
    # On Windows, ctime is when it was created.
    return status.st_ino, status.st_size, status.st_ctime_ns, status.st_mtime_ns


class WatchedPath:
    def __init__(self, path: Path, *, counts_dead_links: bool = False) -> None:
        self.path, self._counts_dead_links = path, counts_dead_links
        self._name = str(path)
        self.stamp: Stamp | None = None
        self._reread_at = [0.0]

    def needs_reading(self) -> bool:
        stamp = stamp_of(self._name, counts_dead_links=self._counts_dead_links)
        if stamp != self.stamp:
            self.stamp = stamp
            age = time.time() - stamp[2] / 1e9 if stamp else SETTLING_DELAYS[-1]
            self._reread_at = [time.monotonic() + d for d in SETTLING_DELAYS if age < d]
            return True
        if self._reread_at and time.monotonic() >= self._reread_at[0]:
            del self._reread_at[0]
            return True
        return False

    def assume_read(self, stamp: Stamp) -> None:
        self.stamp, self._reread_at = stamp, []

    def forget(self) -> None:
        """Have the path read again, after a reading that failed."""
        self._reread_at = [0.0]


def read_limited(path: Path | str, limit: int) -> bytes:
    """A regular file's bytes. Raises OSError for anything else, or past `limit`."""
    with FileIO(path, opener=_open_at_once) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise OSError("it is not a regular file")
        if status.st_size > limit:
            raise OSError(f"it is larger than {limit} bytes")
        return file.readall()


def read_tail(path: Path, size: int) -> bytes:
    with FileIO(path, opener=_open_at_once) as file:
        file.seek(max(file.seek(0, os.SEEK_END) - size, 0))
        return file.read(size)


def _open_at_once(name: str, flags: int) -> int:
    # Without O_NONBLOCK, opening a named pipe would hang the reader.
    return os.open(name, flags | getattr(os, "O_NONBLOCK", 0))


def write_atomically(path: Path, data: bytes, *, mode: int = 0o644, durable: bool = True) -> None:
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(data)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        # Set apart from the umask: a strict one must not hide a halt from the service.
        temporary.chmod(mode)
        give_to_directory_owner(temporary)
        temporary.replace(path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise
    if durable:
        sync_directory(path.parent)


def sync_directory(directory: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def ensure_directory(path: Path) -> None:
    """Make a subdirectory with its parent's owner and mode."""
    with suppress(FileExistsError):
        path.mkdir()
        path.chmod(stat.S_IMODE(path.parent.stat().st_mode))
        give_to_directory_owner(path)


def give_to_directory_owner(path: Path) -> None:
    """Under `sudo`, leave nothing that the service's own user cannot use."""
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        owner = path.parent.stat()
        with suppress(PermissionError):  # root in a container may lack the capability
            os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)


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
