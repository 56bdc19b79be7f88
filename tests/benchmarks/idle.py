"""What a process with a gate and 40 guarded clients costs while nothing happens."""

import time

import psutil
from support.commands import python

from benchmarks.measure import each_ledger, report

PROCESS = """
    from a2a.client import ClientConfig, ClientFactory
    from treeship_a2a import Gate, guard_client
    gate = Gate()
    clients = [guard_client(ClientFactory(ClientConfig()), actor=f"a{n}") for n in range(40)]
    print(flush=True)
    input()
"""
SECONDS = 20


def run(workspace):
    for ledger, each in each_ledger(workspace):
        process = python(PROCESS, TREESHIP_A2A_HOME=each.path)
        process.stdout.readline()
        time.sleep(3)
        watched = psutil.Process(process.pid)
        before = sum(watched.cpu_times()[:2])
        time.sleep(SECONDS)
        share = (sum(watched.cpu_times()[:2]) - before) / SECONDS
        figure = f"{watched.num_threads() - 1} threads, {share:.2%} of a core"
        report(f"{ledger}, 40 guarded clients", figure, share <= 0.01)
        process.communicate("\n")
