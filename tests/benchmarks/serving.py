"""Throughput under uvicorn, beside the same app without the middleware."""

import statistics
from functools import partial
from itertools import count

from benchmarks.agents import per_request, request, serving
from benchmarks.measure import add_halts, compare, each_ledger, in_turns

#: Two runs of the very same server differ by a few percent, so several pairs are started.
PAIRS = 2
_names = count()


def refused(port):
    return per_request(
        port, request(f"agent://halted/{next(_names)}"), 1600, b'treeship_receipt"', 64
    )


def one_pair(workspace):
    times = {}
    with serving(workspace) as guarded, serving(workspace, guarded=False) as bare:
        for size, total in ((200, 128), (1_000_000, 16)):
            for method in ("SendMessage", "SendStreamingMessage"):
                data = request("agent://caller", size, method)
                loads = (
                    partial(per_request, s.port, data, total, b"done") for s in (guarded, bare)
                )
                times[f"admitted {method}, {size:,} B"] = in_turns(14, *loads)
        served = partial(per_request, bare.port, request("agent://caller"), 448, b"done", 64)
        times["refused SendMessage"] = in_turns(3, partial(refused, guarded.port), served)
    return times


def run(workspace):
    for ledger, each in each_ledger(workspace):
        add_halts(each, ["agent://halted/*", *(f"agent://other-{n}" for n in range(20))])
        pairs = [one_pair(each) for _ in range(PAIRS)]
        for name in pairs[0]:
            means = (statistics.mean(pair[name][side] for pair in pairs) for side in (0, 1))
            compare(f"{ledger}, {name}", *means, faster=3 if "refused" in name else 0.95)
