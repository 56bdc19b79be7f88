"""The hook, beside a Python script that tests for one file."""

import shlex
import sys
from functools import partial
from pathlib import Path

from benchmarks.measure import add_halts, compare, each_ledger, in_turns, process_time
from treeship_a2a.integrations.hook_install import HOSTS, hook_command

BASELINE = """\
import pathlib, sys
sys.exit(2 if pathlib.Path(__file__).resolve().with_name("HALT").exists() else 0)
"""


def beside_baseline(workspace, codes=(0,), *, as_installed=False):
    script = Path.home() / "baseline.py"
    script.write_text(BASELINE)
    hook = [Path(sys.executable).with_name("treeship-a2a"), "hook", "--workspace", workspace.path]
    if as_installed:
        host = HOSTS["claude-code"]
        hook = shlex.split(hook_command(host, workspace.location, host.actor))
    return in_turns(
        25, partial(process_time, hook, codes), partial(process_time, [sys.executable, script])
    )


def run(workspace):
    for ledger, each in each_ledger(workspace):
        actors = ["agent://claude-code", "*", "agent://other", "agent://acme/*"]
        add_halts(each, actors * 50, lifted=True)
        compare(f"{ledger}, nothing halted, 400 past orders", *beside_baseline(each), within=2.5)
        times = beside_baseline(each, as_installed=True)
        compare(f"{ledger}, the same, as `hook install` writes it", *times, within=2.5)
        add_halts(each, actors * 450, lifted=True)
        compare(f"{ledger}, nothing halted, 4,000 past orders", *beside_baseline(each))
        each.halt("*")
        compare(
            f"{ledger}, halted, with a receipt, 4,000 past orders", *beside_baseline(each, (2,))
        )
