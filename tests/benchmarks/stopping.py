"""From calling `halt` in one process to a running task's last effect in another."""

import random
import subprocess
import time

import psutil
from support.commands import eventually

from benchmarks.agents import per_request, request, serving
from benchmarks.measure import each_ledger, percentile, report, span
from treeship_a2a.admin.status import give_halt

TARGETS = {"coroutine": 0.05, "thread": 0.05, "processes": 0.25}


def stop_tasks(workspace, port, name, **tasks):
    """Seconds from calling `halt` to the last effect, and to the confirmation."""
    actor, traces = f"agent://{name}", workspace.path / name
    traces.mkdir()
    for kind, number in tasks.items():
        data = request(actor, message_id=f"{kind} {name}", returnImmediately=True)
        per_request(port, data, number, b"WORKING", connections=min(number, 10))
    eventually(lambda: len(list(traces.iterdir())) == sum(tasks.values()))
    time.sleep(random.uniform(0.01, 0.04))
    began = time.time()
    state = give_halt(workspace, actor, 20, 0)["enforcement"]
    confirmed = time.time() - began
    assert (state["confirmed"], state["tasks"]["stopped"]) == (True, sum(tasks.values())), state
    time.sleep(0.02)
    last = max(trace.stat().st_mtime for trace in traces.iterdir())
    return max(last - began, 0), confirmed


def run(workspace):
    for ledger, each in each_ledger(workspace):
        with serving(each, stderr=subprocess.DEVNULL) as server:
            for kind, limit in TARGETS.items():
                stops = [
                    stop_tasks(each, server.port, f"{kind}{n}", **{kind: 1}) for n in range(200)
                ]
                delays, waits = zip(*stops, strict=True)
                median, worst = percentile(delays, 0.5), percentile(delays, 0.99)
                figure = f"last effect: median {span(median)}, p99 {span(worst)}"
                figure += f"; confirmed: median {span(percentile(waits, 0.5))}"
                report(f"{ledger}, one task's {kind}", figure, worst <= limit)
            last, confirmed = stop_tasks(each, server.port, "many", thread=1000, processes=100)
            figure = f"last effect after {span(last)}, confirmed after {span(confirmed)}"
            report(f"{ledger}, 1,000 threads and 100 process trees", figure, confirmed <= 2)
    for guarded in (True, False):
        with serving(workspace, guarded=guarded) as server:
            sizes = []
            for total in (3000, 10_000):
                per_request(server.port, request("agent://caller"), total, b"done")
                sizes.append(psutil.Process(server.pid).memory_info().rss)
            what = f"memory kept for each finished task, {'guarded' if guarded else 'bare'}"
            report(what, f"{(sizes[1] - sizes[0]) / 10_000:.0f} B")
