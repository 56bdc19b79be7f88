"""Check the package as users get it, in fresh environments outside the checkout.

python3 tests/installs.py [PYTHON...]

It installs from a git URL and from a built wheel, with no extra and with each one. It then runs
the tests with the lowest versions that pyproject.toml allows, and on each interpreter named.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]

EVERY_PART = """
import treeship_a2a
from treeship_a2a.cli.main import command
from treeship_a2a.console.app import page_files
from treeship_a2a.testing import temporary_workspace
assert all(getattr(treeship_a2a, name) for name in treeship_a2a.__all__) and page_files()
with temporary_workspace():
    for words in ("hook install codex", "drill --hook", "report --out report.html"):
        try:
            command(words.split())
        except SystemExit as end:
            assert not end.code, words
"""
MCP = """
import asyncio
from mcp import Client
from mcp.server.mcpserver import MCPServer
from treeship_a2a import Halted
from treeship_a2a.testing import temporary_workspace
from treeship_a2a.tools.mcp import guard_session
async def is_refused():
    async with Client(MCPServer("empty")) as client:
        try:
            await guard_session(client).call_tool("any")
        except Halted:
            return True
with temporary_workspace() as workspace:
    workspace.halt("*")
    assert asyncio.run(is_refused())
"""
NOTIFY = """
import subprocess, sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from treeship_a2a.testing import temporary_workspace
class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        assert b"treeship-a2a: test" in self.rfile.read(int(self.headers["content-length"]))
        self.send_response_only(200)
        self.end_headers()
with temporary_workspace(), HTTPServer(("127.0.0.1", 0), Receiver) as server:
    words = f"-m treeship_a2a watch --test --notify json://127.0.0.1:{server.server_port}"
    watch = subprocess.Popen([sys.executable, *words.split()])
    server.timeout = 30
    server.handle_request()
    assert watch.wait() == 0
"""


def run(*command, **options):
    env = {name: value for name, value in os.environ.items() if name != "CODEX_HOME"}
    subprocess.run(command, check=True, env=env | options.pop("env", {}), **options)


def fresh(name, *requirements, python=sys.executable):
    print(f"== {name}", flush=True)
    run(python, "-m", "venv", "--without-pip", name)
    installed = Path(name, "Scripts" if os.name == "nt" else "bin", "python").absolute()
    run(sys.executable, "-m", "pip", "--python", installed, "install", "-q", *requirements)
    return installed


def check_installs(wheel):
    samples = Path(shutil.copytree(ROOT / "samples", "samples"))
    quiet = {"stdout": subprocess.DEVNULL}
    run(fresh("git", f"git+{ROOT.as_uri()}"), samples / "incident.py", **quiet)
    python = fresh("wheel", wheel)
    run(python, samples / "incident.py", **quiet)
    run(python, "-c", EVERY_PART, **quiet)
    run(fresh("postgres", f"{wheel}[postgres]"), samples / "fleet.py", **quiet)
    run(fresh("proxy", f"{wheel}[proxy]"), samples / "proxy.py", **quiet)
    run(fresh("jwt", f"{wheel}[jwt]"), samples / "identity.py", **quiet)
    run(fresh("mcp", f"{wheel}[mcp]"), "-c", MCP, **quiet)
    run(fresh("notify", f"{wheel}[notify]"), "-c", NOTIFY, **quiet)


def check_versions(wheel, interpreters):
    def test(python, *arguments, **env):
        pytest = Path(python).with_name("pytest")  # unlike -m, it leaves the checkout off the path
        run(pytest, "-q", "-n", "4", "--dist", "loadfile", *arguments, cwd=ROOT, env=env)

    declared = (
        PROJECT["dependencies"]
        + EXTRAS["mcp"]
        + EXTRAS["postgres"]
        + EXTRAS["proxy"]
        + EXTRAS["notify"]
    )
    lowest = [requirement.replace(">=", "==") for requirement in declared]
    # The tests' own client is 1.x, so the lowest a2a-sdk serves and calls from its own processes.
    old_sdk = fresh("lowest-sdk", wheel, *lowest, "a2a-sdk[grpc]")
    tools = [tool for tool in EXTRAS["test"] if not tool.startswith("google-adk")]
    python = fresh("lowest", wheel, *(r for r in lowest if not r.startswith("a2a-sdk")), *tools)
    test(python, "--ignore", "tests/test_adk.py", TESTS_OLD_SDK_PYTHON=str(old_sdk))
    for number, interpreter in enumerate(interpreters):
        test(
            fresh(
                f"python-{number}", f"{wheel}[test,mcp,notify,postgres,proxy]", python=interpreter
            )
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", ROOT)
        (built,) = Path(directory).glob("*.whl")
        check_installs(built)
        check_versions(built, sys.argv[1:])
