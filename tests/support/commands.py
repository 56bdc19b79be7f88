import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import click
import pytest

ROOT = Path(__file__).resolve().parents[2]
COMMAND = [sys.executable, "-m", "treeship_a2a"]


def environment(**extra):
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(str(ROOT / name) for name in ("tests", "samples")),
        **{k: str(v) for k, v in extra.items()},
    }


def run(*arguments, stdin="", env=None):
    """Run the real command in a process of its own."""
    command = [*COMMAND, *map(str, arguments)]
    options = {"capture_output": True, "text": True, "env": environment(**(env or {}))}
    return subprocess.run(command, input=stdin, timeout=120, check=False, **options)


def python(source, *arguments, executable=sys.executable, **env):
    """Start a script, with its output piped."""
    command = [executable, "-c", textwrap.dedent(source), *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, text=True, env=environment(**env), **pipes)


def output_of(process):
    output, _ = process.communicate(timeout=120)
    assert process.returncode == 0, output
    return output


def old_sdk_python():
    """The interpreter of the environment with a2a-sdk 0.3.26 that tests/run.py makes."""
    if named := os.environ.get("TESTS_OLD_SDK_PYTHON"):
        return named
    executable = ROOT / ".venv-sdk03" / ("Scripts" if os.name == "nt" else "bin") / "python"
    if not executable.parent.exists():
        pytest.skip("there is no a2a-sdk 0.3 environment: tests/run.py makes one")
    return str(executable)


def eventually(condition, timeout=20):
    """Wait for a true value and return it. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


def commands(group=None, path=()):
    from treeship_a2a.cli.main import command

    for name, each in (group or command).commands.items():
        yield (*path, name), each
        if isinstance(each, click.Group):
            yield from commands(each, (*path, name))
