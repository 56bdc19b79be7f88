"""Set up the test environments and run the tests. Arguments go to pytest."""

import hashlib
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def environment(name, *requirements):
    """The Python of a virtual environment, installed anew whenever its requirements change."""
    directory = ROOT / name
    python = directory / ("Scripts" if os.name == "nt" else "bin") / "python"
    wanted = (ROOT / "pyproject.toml").read_bytes() + repr((ROOT, requirements)).encode()
    stamp = directory / f"installed-{hashlib.sha256(wanted).hexdigest()[:16]}"
    if not stamp.exists():
        print(f"installing {name}", flush=True)
        venv.create(directory, with_pip=True, symlinks=os.name != "nt")
        subprocess.run([python, "-m", "pip", "install", "-q", *requirements], cwd=ROOT, check=True)
        stamp.touch()
    return python


def main():
    python = environment(".venv-test", "-e", ".[test,lint,mcp,notify,postgres,proxy]")
    environment(".venv-sdk03", "-e", ".", "a2a-sdk[http-server,grpc]==0.3.26")
    npm, scripts = shutil.which("npm"), ROOT / "tests" / "js"
    if npm and not (scripts / "node_modules" / "express").exists():
        options = ["--no-package-lock", "--no-audit", "--no-fund", "--ignore-scripts", "--silent"]
        subprocess.run([npm, "install", *options], cwd=scripts, check=False)
    workers = str(min(2 * (os.cpu_count() or 1), 8))
    command = [python, "-m", "pytest", "-n", workers, "--dist", "loadfile", *sys.argv[1:]]
    return subprocess.run(command, cwd=ROOT, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
