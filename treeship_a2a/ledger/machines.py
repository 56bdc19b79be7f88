"""Keeping a second machine off a SQLite ledger, whose locks do not hold across a network."""

import json
import os
import time
from contextlib import suppress
from pathlib import Path

lazy import psutil

from treeship_a2a.errors import WorkspaceError
from treeship_a2a.files import write_atomically

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_NETWORKED = ("nfs", "cifs", "smb", "ceph", "afs", "lustre", "gpfs", "fuse.sshfs", "fuse.gluster")
#: Seconds within which a gate's report shows that the workspace is in use.
_IN_USE_FOR = 7.0


def claim(workspace: Path) -> None:
    """Note that this machine uses the workspace, or raise if another does. Linux only."""
    file = workspace / "machine"
    with suppress(OSError):
        here = {"boot": _BOOT_ID.read_text().strip(), "host": os.uname().nodename}
        with suppress(FileNotFoundError, ValueError, LookupError, TypeError):
            other = json.loads(file.read_bytes())
            if other["boot"] == here["boot"]:  # containers share a kernel, and its locks
                return
            # Otherwise it has restarted, or the workspace was moved or restored.
            if other["host"] != here["host"] and _is_shared(workspace):
                raise WorkspaceError(
                    f"the machine {other['host']} uses {workspace} too, and sharing would corrupt "
                    "its SQLite ledger. Put the ledger on PostgreSQL, or give each machine its own "
                    f"$TREESHIP_A2A_HOME. If that machine has gone for good, remove {file}"
                )
        write_atomically(file, json.dumps(here).encode(), durable=False)


def _is_shared(workspace: Path) -> bool:
    reports = (workspace / "gates").glob("gate_*")
    if any(abs(time.time() - each.stat().st_mtime) < _IN_USE_FOR for each in reports):
        return True
    path, partitions = workspace.resolve(), psutil.disk_partitions(all=True)
    mounts = [each for each in partitions if path.is_relative_to(each.mountpoint)]
    nearest = max(mounts, key=lambda each: len(each.mountpoint), default=None)
    return nearest is not None and nearest.fstype.startswith(_NETWORKED)
