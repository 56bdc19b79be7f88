"""The gates' OpenTelemetry instruments. All are read on collection, so requests pay nothing."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from math import isfinite
from typing import Any

from treeship_a2a.core.halts import LEDGER
from treeship_a2a.core.receipts import STAGES
from treeship_a2a.gate.monitor import Monitor, monitors
from treeship_a2a.gate.recorder import WITHOUT_RECEIPT, totals

Readings = Iterator[tuple[float, dict[str, str]]]


@cache
def register_metrics() -> None:
    try:
        from opentelemetry.metrics import Observation, get_meter
    except ImportError:  # then nothing in this process could export them
        return

    def callback(read: Callable[[list[Monitor]], Readings]) -> list[Any]:
        return [lambda _options: [Observation(*reading) for reading in read([*monitors.values()])]]

    meter = get_meter("treeship_a2a")
    counter, gauge = meter.create_observable_counter, meter.create_observable_gauge
    counter("treeship_a2a.refusals", callback(_refusals), "{refusal}", "Refusals under a halt")
    counter(
        "treeship_a2a.receipts.unrecorded",
        callback(_unrecorded),
        "{refusal}",
        "Refusals that carried no receipt",
    )
    gauge("treeship_a2a.halts.standing", callback(_standing), "{halt}", "Halts in force")
    gauge("treeship_a2a.view.age", callback(_age), "s", "Time since the ledger was last read")
    gauge("treeship_a2a.ready", callback(_ready), "1", "1 if the halt check can run")


def _refusals(_live: list[Monitor]) -> Readings:
    for stage in STAGES:
        yield totals[stage], {"stage": stage}


def _unrecorded(_live: list[Monitor]) -> Readings:
    yield totals[WITHOUT_RECEIPT], {}


def _standing(live: list[Monitor]) -> Readings:
    halts = {halt for monitor in live for halt in monitor.snapshot.halts.standing(time.time())}
    by_source = Counter({LEDGER: 0})
    by_source.update(halt.source for halt in halts)
    for source, number in by_source.items():
        yield number, {"source": source}


def _age(live: list[Monitor]) -> Readings:
    ages = [time.monotonic() - monitor.read_at[LEDGER] for monitor in live]
    if ages and isfinite(max(ages)):
        yield max(ages), {}


def _ready(live: list[Monitor]) -> Readings:
    yield int(not any(monitor.snapshot.outage for monitor in live)), {}
