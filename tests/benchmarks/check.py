"""`Gate.check` beside cmcp-runtime's kill switch, with every source present."""

import json
import time
from functools import partial
from pathlib import Path

from cmcp_runtime.kill_switch import KillSwitchBlockStore
from support.treeship import Ship

from benchmarks.measure import add_halts, compare, each_ledger, in_turns, seconds
from treeship_a2a import Gate


def per_call(check, actors):
    def loop():
        for actor in actors:
            check(actor)

    return seconds(loop) / len(actors)


def after_a_pause(check):
    time.sleep(0.013)
    return seconds(lambda: check("agent://team-7/worker"))


def run(workspace):
    home = Path.home()
    Ship(home).halt("agent://by-treeship")
    (home / ".demerzel").mkdir()
    (home / ".demerzel" / "HALT-ALL").write_text(json.dumps({"schema_version": 1, "reason": "r"}))
    callers = {
        "one caller": ["agent://team-7/worker"] * 20_000,
        "20,000 callers": [f"agent://org-{n % 97}/team-{n % 13}/worker-{n}" for n in range(20_000)],
    }
    for ledger, each in each_ledger(workspace):
        peer = KillSwitchBlockStore(home / f"{ledger}.db")
        for first, last in ((0, 1), (1, 10_000)):
            halted = [f"agent://halted-{n}" + "/*" * (n % 10 == 0) for n in range(first, last)]
            add_halts(each, halted)
            for actor in halted:
                peer.block(actor, reason="r")
            gate = Gate(each)
            assert gate.check("agent://halted-0/a")
            time.sleep(2.1)
            checks = (gate.check, peer.is_blocked)
            for name, actors in callers.items():
                times = in_turns(15, *(partial(per_call, check, actors) for check in checks))
                compare(f"{ledger}, {last:,} halts, {name}", *times, faster=3)
            times = in_turns(101, *(partial(after_a_pause, check) for check in checks))
            compare(f"{ledger}, {last:,} halts, after an idle pause", *times)
            gate.close()
