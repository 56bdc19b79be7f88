"""Help for the tests of programs that use this package."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from treeship_a2a.admin.public import Workspace
from treeship_a2a.gate.monitor import monitors


@contextmanager
def temporary_workspace() -> Iterator[Workspace]:
    """A throwaway workspace that gates, commands and subprocesses started in the block obey.

    The real one is out of reach, as are the real Treeship and Demerzel halts: inside the block,
    HOME is temporary and no other `TREESHIP_*` variable is set.
    """
    with tempfile.TemporaryDirectory(prefix="treeship-a2a-") as directory, patch.dict(os.environ):
        home = Path(directory).resolve()
        for name in [name for name in os.environ if name.startswith("TREESHIP_")]:
            del os.environ[name]
        os.environ.update(
            HOME=str(home),
            USERPROFILE=str(home),
            TREESHIP_A2A_HOME=str(home / ".treeship-a2a"),
            # Otherwise a project's own Treeship workspace would be found from the directory.
            TREESHIP_CONFIG=str(home / ".treeship" / "config.json"),
        )
        workspace = Workspace()
        try:
            yield workspace
        finally:
            for setup, monitor in list(monitors.items()):
                if setup.location.path.is_relative_to(home):
                    monitor.close()
            workspace.close()
