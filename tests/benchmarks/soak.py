"""The long version of the soak in the tests."""

from support.postgres_soak import PostgresSoak
from support.soak import MUST_BE_ZERO, Soak, soak

from benchmarks.measure import report


def run(workspace):
    effects = workspace.path.with_name("effects")
    effects.mkdir()
    print_counts("SQLite", soak(Soak(workspace, effects, 2, 4), rounds=6, steady_rounds=8))
    state = PostgresSoak(workspace.path.with_name("shared"), effects, seed=2, workers=4)
    print_counts("PostgreSQL", soak(state, rounds=3, steady_rounds=3))


def print_counts(ledger, counts):
    report(ledger, "")
    memory = counts.pop("memory")
    for name, value in counts.items():
        report(name, f"{value:,}", value == 0 if name in MUST_BE_ZERO else None)
    for phase, sizes in memory.items():
        figures = " ".join(f"{size / 1e6:.1f}/{threads}/{files}" for size, threads, files in sizes)
        report(f"a worker's MB/threads/descriptors after each round {phase}", figures)
