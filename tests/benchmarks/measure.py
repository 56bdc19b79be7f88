"""Timing things side by side, and building inputs for them."""

import statistics
import subprocess
import time
from contextlib import contextmanager

from support.commands import COMMAND

from treeship_a2a import Workspace
from treeship_a2a.core.actors import Actors
from treeship_a2a.core.receipts import Refusal, Verdict


def seconds(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def in_turns(rounds, *measurements, summary=statistics.median):
    """The median of each measurement, taken in turns so that drift hits all alike."""
    samples = [[] for _ in measurements]
    for number in range(rounds):
        for index in range(len(measurements))[:: -1 if number % 2 else 1]:
            samples[index].append(measurements[index]())
    return [summary(each) for each in samples]


def process_time(command, codes=(0,)):
    def launch():
        done = subprocess.run(command, input=b"{}", capture_output=True, check=False)
        assert done.returncode in codes, done.stderr

    return seconds(launch)


def command_time(*words, codes=(0,)):
    return process_time([*COMMAND, *map(str, words)], codes)


def percentile(values, share):
    return sorted(values)[min(len(values) - 1, int(len(values) * share))]


def span(duration):
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if duration >= size:
            return f"{duration / size:.3g} {unit}"
    return f"{duration * 1e6:.3g} µs"


def report(what, figure, met=None):
    print(
        f"  {what:<66} {figure}{'' if met is None else '  met' if met else '  MISSED'}", flush=True
    )


def compare(what, ours, theirs, *, faster=None, within=None):
    """Report two times, against a target of so many times `faster` or `within` so many."""
    if within:
        ratio, met = f"{ours / theirs:.2f}x its time", ours / theirs <= within
    else:
        ratio, met = f"{theirs / ours:.2f}x its rate", faster and theirs / ours >= faster
    report(what, f"{span(ours)} against {span(theirs)}: {ratio}", met)


def add_halts(workspace, actors, *, lifted=False):
    """Many real orders in one commit."""
    with workspace.writer.appending("halt") as pen:
        for actor in actors:
            order = {"schema": "halt.v1", "actor": actor, "issued_at": "2027-01-01T00:00:00Z"}
            halt = pen.add("halt.v1", {**order, "action": "halt"}, {"scope": "global", "by": "b"})
            if lifted:
                pen.add("halt.v1", {**order, "action": "lift", "halt": halt.id}, {"by": "b"})
    for halt in workspace.halts():
        if halt.source == "ledger":
            workspace.reader.markers.write(halt.id)


def add_refusals(workspace, count, actors=50):
    """Real receipts as the middleware writes them, past any budget."""
    halt = workspace.halt("agent://flood/*")
    applied = workspace.reader.follower.applied

    def content(number):
        actor = number % actors
        who = Actors((f"agent://flood/{'x' * (actor % 29)}{actor}",))  # names of many lengths
        verdict = Verdict(halt, who.caller[0], "authenticated", who, "task", applied, 0)
        ids = {"message_id": f"{number:036}", "request_digest": f"sha256:{number:064}"}
        refusal = Refusal(verdict, "admission", ids)
        return refusal.payload(), refusal.meta(), time.time()

    for start in range(0, count, 64 * 80):
        with workspace.writer.appending("refuse") as pen:
            for first in range(start, min(count, start + 64 * 80), 64):  # as 64 callers leave them
                pen.add_refusals([content(n) for n in range(first, min(count, first + 64))])
    workspace.lift(halt.actor)


@contextmanager
def postgres_server():
    from throwaway_postgres import ThrowawayPostgres, postgres_binaries

    if postgres_binaries() is None:
        report("PostgreSQL", "not installed, so not measured")
        yield None
    else:
        with ThrowawayPostgres() as server:
            yield server


def shared_workspace(postgres, beside, name):
    """A new workspace with its ledger in a new database."""
    import psycopg

    with psycopg.connect(postgres.url(), autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
    path = beside.path.with_name(name)
    command_time("init", "--workspace", path, "--ledger", postgres.url(name))
    return Workspace(path)


def each_ledger(workspace):
    yield "SQLite", workspace
    with postgres_server() as postgres:
        if postgres:
            yield "PostgreSQL", shared_workspace(postgres, workspace, "shared")
