"""How soon `log --follow` and the console's stream tell of a halt, and keep up with a flood."""

import random
import subprocess
import time
from contextlib import contextmanager
from itertools import count

import httpx
from support.commands import COMMAND
from support.servers import serve_in_thread

from benchmarks.measure import add_refusals, each_ledger, percentile, report, seconds, span
from treeship_a2a.admin.tokens import Tokens
from treeship_a2a.console import create_app

_names = (f"agent://new/{number}/end" for number in count())


@contextmanager
def the_log(workspace):
    command = [*COMMAND, "log", "--follow", "--tail", "1", "--workspace", workspace.path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        process.stdout.readline()
        yield process.stdout
        process.terminate()


@contextmanager
def the_console(workspace):
    token = Tokens(workspace.path).add(f"t{time.time_ns()}", ["view"])
    headers = {"Authorization": f"Bearer {token}"}
    with (
        serve_in_thread(create_app(workspace.path)) as url,
        httpx.stream("GET", f"{url}/api/events", headers=headers, timeout=60) as response,
    ):
        yield response.iter_lines()


def delay(workspace, lines):
    """From a halt's return until a line tells of it."""
    time.sleep(random.uniform(0, 0.25))
    actor = workspace.halt(next(_names), timeout=0).actor
    return seconds(lambda: next(line for line in lines if actor in line))


def run(workspace):
    for ledger, each in each_ledger(workspace):
        for name, follow in (("log --follow", the_log), ("the console's stream", the_console)):
            with follow(each) as lines:
                delays = [delay(each, lines) for _ in range(20)]
                figure = f"median {span(percentile(delays, 0.5))}, worst {span(max(delays))}"
                report(f"{ledger}, {name}, a halt", figure)
                for flood in (10_000, 100_000):
                    add_refusals(each, flood)
                    what = f"{ledger}, {name}, behind {flood:,} unread refusals"
                    report(what, span(delay(each, lines)))
