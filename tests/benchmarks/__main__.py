import os
import sys
from importlib import import_module

from treeship_a2a.testing import temporary_workspace

GROUPS = (
    "check",
    "refusals",
    "serving",
    "bindings",
    "following",
    "stopping",
    "hook",
    "idle",
    "verify",
    "toolkit",
    "activity",
    "proxy",
    "scale",
    "sources",
    "operations",
    "fleet",
    "soak",
)

# Measure with compiled modules, as an installed package has them.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
for group in sys.argv[1:] or GROUPS:
    if group not in GROUPS:
        sys.exit(f"the groups are {', '.join(GROUPS)}")
    print(f"\n{group}", flush=True)
    with temporary_workspace() as workspace:
        os.chdir(workspace.path.parent)
        import_module(f"benchmarks.{group}").run(workspace)
        os.chdir("/")
