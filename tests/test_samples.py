"""The samples, as the README runs them."""

import subprocess
import sys

from support.commands import ROOT


def sample(name, home):
    done = subprocess.run(
        [sys.executable, ROOT / "samples" / name], capture_output=True, text=True, check=False
    )
    logged = [line for line in done.stderr.splitlines() if not line.startswith("ending ")]
    assert (done.returncode, logged) == (0, [])
    assert not (home / ".treeship-a2a").exists()
    return done.stdout


def test_the_incident(home):
    output = sample("incident.py", home)
    story = [
        "served: done",
        "1 running task stopped",
        "All of its work has ended",
        "fetches since the halt: 0",
        "refused: halted",
        "receipt verified",
        "served again",
        "verified: ledger",
    ]
    assert [output.index(part) for part in story] == sorted(output.index(part) for part in story)


def test_the_orchestrator(home):
    output = sample("orchestrator.py", home)
    assert "writer: done" in output
    assert "scraper: halted on attempt 1, verified receipt art_" in output


def test_the_fleet(home, postgres):
    output = sample("fleet.py", home)
    assert (output.count(": done: work"), output.count("halted (do not retry)")) == (6, 3)
    assert "gates: 3 enforcing, 0 lagging" in output


def test_the_proxy(home, proxy):
    output = sample("proxy.py", home)
    assert "1 running task stopped" in output
    assert "Its end is reported by the agent, not observed" in output
