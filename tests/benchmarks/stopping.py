"""From calling `halt` in one process to a running task's cancellation in another."""

import random
import time

import httpx
import psutil
from support.commands import eventually

from benchmarks.agents import per_request, request, serving
from benchmarks.measure import each_ledger, percentile, report, span
from treeship_a2a.ledger.base import Search

_http = httpx.Client()


def stop_tasks(workspace, port, actor, tasks):
    """Seconds until the last executor was cancelled, and until its receipt was in the ledger."""

    def state():
        return _http.get(f"http://127.0.0.1:{port}/state").json()

    data = request(actor, message_id="wait", returnImmediately=True)
    per_request(port, data, tasks, b"WORKING", connections=min(tasks, 10))
    eventually(lambda: state()["waiting"] == tasks)
    time.sleep(random.uniform(0.01, 0.04))
    began = time.monotonic()
    halt = workspace.reader.book.orders[workspace.halt(actor, timeout=0).id]
    last = Search(after_seq=halt.seq + tasks - 1)
    eventually(lambda: workspace.reader.ledger.page(last, 1))
    recorded = time.monotonic() - began
    assert state()["waiting"] == 0
    return state()["cancelled_at"][0] - began, recorded


def run(workspace):
    for ledger, each in each_ledger(workspace):
        limit = 0.05 if ledger == "SQLite" else 0.1
        with serving(each) as server:
            delays = [stop_tasks(each, server.port, f"agent://one/{n}", 1)[0] for n in range(200)]
            median, worst = percentile(delays, 0.5), percentile(delays, 0.99)
            report(
                f"{ledger}, one task", f"median {span(median)}, p99 {span(worst)}", worst <= limit
            )
            cancelled, recorded = stop_tasks(each, server.port, "agent://many", 1000)
            figure = f"all cancelled in {span(cancelled)}, all receipts in {span(recorded)}"
            report(f"{ledger}, 1,000 tasks", figure, cancelled <= 1)
    for guarded in (True, False):
        with serving(workspace, guarded=guarded) as server:
            sizes = []
            for total in (3000, 10_000):
                per_request(server.port, request("agent://caller"), total, b"done")
                sizes.append(psutil.Process(server.pid).memory_info().rss)
            what = f"memory kept for each finished task, {'guarded' if guarded else 'bare'}"
            report(what, f"{(sizes[1] - sizes[0]) / 10_000:.0f} B")
