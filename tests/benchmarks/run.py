"""Set up the benchmarks' environment and run them. Name some groups to run only those."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

if __name__ == "__main__":
    sys.path[0] = str(ROOT / "tests")
    from run import environment

    python = environment(".venv-bench", "-e", ".[bench,mcp,postgres,proxy]")
    paths = os.pathsep.join(str(ROOT / name) for name in ("tests", "samples"))
    command = [python, "-m", "benchmarks", *sys.argv[1:]]
    sys.exit(
        subprocess.run(command, env={**os.environ, "PYTHONPATH": paths}, check=False).returncode
    )
