"""Throughput under uvicorn, beside the same app without the middleware."""

import statistics
from functools import partial
from itertools import count

from benchmarks.agents import per_request, request, serving
from benchmarks.measure import add_halts, each_ledger, in_turns, report, span

#: Two processes of the very same server differ by up to 5%, so many pairs are started.
PAIRS = 9
_names = count()


def refused(port):
    return per_request(
        port, request(f"agent://halted/{next(_names)}"), 1600, b'treeship_receipt"', 64
    )


def one_pair(workspace):
    times = {}
    with serving(workspace) as guarded, serving(workspace, guarded=False) as bare:
        # A full collection comes every 200 requests, and one more or less must not decide it.
        for size, total, rounds in ((200, 64, 45), (1_000_000, 16, 3)):
            for method in ("SendMessage", "SendStreamingMessage"):
                data = request("agent://caller", size, method)
                loads = (
                    partial(per_request, s.port, data, total, b"done") for s in (guarded, bare)
                )
                # Averaged, so that the garbage collector's rare pauses count.
                times[f"admitted {method}, {size:,} B"] = in_turns(
                    rounds, *loads, summary=statistics.mean
                )
        served = partial(per_request, bare.port, request("agent://caller"), 256, b"done", 64)
        times["refused SendMessage"] = in_turns(1, partial(refused, guarded.port), served)
    return times


def run(workspace):
    for ledger, each in each_ledger(workspace):
        add_halts(each, ["agent://halted/*", *(f"agent://other-{n}" for n in range(20))])
        pairs = [one_pair(each) for _ in range(PAIRS)]
        for name in pairs[0]:
            ratios = sorted(pair[name][1] / pair[name][0] for pair in pairs)
            ratio, bare = statistics.median(ratios), statistics.median(p[name][1] for p in pairs)
            figure = f"{ratio:.3f}x ({ratios[0]:.2f} to {ratios[-1]:.2f}) its rate, of {span(bare)}"
            report(f"{ledger}, {name}", figure, ratio >= (3 if "refused" in name else 0.95))
