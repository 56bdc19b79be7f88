"""The gates' OpenTelemetry instruments. All are read on collection, so requests pay nothing."""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache
from math import inf
from typing import Any

from treeship_a2a.core.halts import LEDGER
from treeship_a2a.core.receipts import STAGES
from treeship_a2a.gate.monitor import Monitor, monitors
from treeship_a2a.gate.recorder import WITHOUT_RECEIPT, totals

Reading = tuple[float, dict[str, str]]


@cache
def register_metrics() -> None:
    try:
        from opentelemetry.metrics import Observation, get_meter
    except ImportError:  # then nothing in this process could export them
        return

    def reading(read: Callable[[list[Monitor]], Iterable[Reading]]) -> list[Any]:
        return [lambda _options: [Observation(*each) for each in read([*monitors.values()])]]

    refusals = reading(lambda _: [(totals[stage], {"stage": stage}) for stage in STAGES])
    unrecorded = reading(lambda _: [(totals[WITHOUT_RECEIPT], {})])
    ready = reading(lambda live: [(int(not any(each.snapshot.outage for each in live)), {})])
    meter = get_meter("treeship_a2a")
    counter, gauge = meter.create_observable_counter, meter.create_observable_gauge
    counter("treeship_a2a.refusals", refusals, "{refusal}", "Refusals under a halt")
    counter("treeship_a2a.receipts.unrecorded", unrecorded, "{refusal}", "Those with no receipt")
    gauge("treeship_a2a.halts.standing", reading(_standing), "{halt}", "Halts in force")
    gauge("treeship_a2a.view.age", reading(_age), "s", "Time since the ledger was last read")
    gauge("treeship_a2a.ready", ready, "1", "1 if the halt check can run")


def _standing(live: list[Monitor]) -> list[Reading]:
    halts = {halt for monitor in live for halt in monitor.snapshot.halts.standing(time.time())}
    by_source = {LEDGER: 0, **Counter(halt.source for halt in halts)}
    return [(number, {"source": source}) for source, number in by_source.items()]


def _age(live: list[Monitor]) -> list[Reading]:
    age = max((time.monotonic() - monitor.ledger_read_at for monitor in live), default=inf)
    return [(age, {})] if age < inf else []
