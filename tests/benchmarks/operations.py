"""What an operator or an auditor does now and then, on a ledger of 100,000 refusals."""

import json
import os
import statistics
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

from support.ledgers import refuse

from benchmarks.agents import serving
from benchmarks.measure import (
    add_refusals,
    command_time,
    each_ledger,
    in_turns,
    report,
    seconds,
    span,
)
from treeship_a2a import Gate, verify_receipt
from treeship_a2a.core.ed25519 import SigningKey, format_public_key
from treeship_a2a.ledger.reader import REUSE_WINDOW


def commands(number, url, project):
    """One turn of each, in an order in which all succeed."""
    name, key = f"n{number}", format_public_key(SigningKey(os.urandom(32)).public)
    return {
        "drill URL": ("drill", url),
        "hook install": ("hook", "install", "--project", project),
        "drill --hook": ("drill", "--hook", "--project", project),
        "hook uninstall": ("hook", "uninstall", "--project", project),
        "keys add": ("keys", "add", key, "--name", name, "--role", "gate"),
        "keys list": ("keys", "list"),
        "keys retire": ("keys", "retire", name),
        "keys rotate": ("keys", "rotate"),
        "tokens add": ("tokens", "add", name, "--rights", "view"),
        "tokens revoke": ("tokens", "revoke", name),
        "verify of the ledger": ("verify",),
        "session export": ("session", "export", "flood", "--out", project / f"{name}.cbor"),
    }


def time_commands(ledger, workspace):
    project, where = Path(ledger).absolute(), ("--workspace", workspace.path)
    project.mkdir()
    command_time("session", "start", "--name", "flood", *where)
    add_refusals(workspace, 100_000)
    command_time("session", "start", *where)
    times = defaultdict(list)
    with serving(workspace) as server:
        for number in range(5):
            for name, words in commands(number, f"http://127.0.0.1:{server.port}", project).items():
                times[name].append(command_time(*words, *where))
    for name, samples in times.items():
        report(f"{ledger}, {name}", span(statistics.median(samples)))


def time_a_receipt(workspace):
    workspace.halt("agent://a")
    (halted,) = refuse("agent://a")
    Path("receipt.txt").write_text(halted.receipt)
    call = partial(verify_receipt, halted.receipt, workspace.root_key)
    report("verify_receipt", span(*in_turns(201, partial(seconds, call))))
    report(
        "verify of a receipt", span(*in_turns(9, partial(command_time, "verify", "receipt.txt")))
    )


def time_halt_files(workspace):
    gate, demerzel = Gate(), Path.home() / ".demerzel" / "HALT-ALL"
    demerzel.parent.mkdir()

    def first_check(file):
        file.write_text(json.dumps({"schema_version": 1, "reason": "r", "scope": "global"}))
        time.sleep(REUSE_WINDOW)
        found = []
        elapsed = seconds(lambda: found.append(gate.check("agent://b")))
        file.unlink()
        assert found[0]
        while gate.check("agent://b"):
            pass
        return elapsed

    for file in (workspace.location.halt_file, demerzel):
        report(
            f"the first check after {file.name}", span(*in_turns(51, partial(first_check, file)))
        )
    gate.close()


def run(workspace):
    time_a_receipt(workspace)
    time_halt_files(workspace)
    for ledger, each in each_ledger(workspace):
        time_commands(ledger, each)
