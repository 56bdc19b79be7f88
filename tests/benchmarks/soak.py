"""The long version of the soak in the tests."""

from support.soak import soak

from benchmarks.measure import report

MUST_BE_ZERO = ("admitted inside a halt", "receipts not stored", "chain faults")


def run(workspace):
    effects = workspace.path.with_name("effects")
    effects.mkdir()
    counts = soak(workspace, effects, seed=2, rounds=14, steady_rounds=70, workers=4)
    memory = counts.pop("memory")
    for name, value in counts.items():
        report(name, f"{value:,}", value == 0 if name in MUST_BE_ZERO else None)
    for phase, sizes in memory.items():
        figures = " ".join(f"{size / 1e6:.1f}" for size in sizes)
        report(f"a worker's MB after each round {phase}", figures)
