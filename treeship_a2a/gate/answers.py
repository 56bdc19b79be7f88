"""Answering an operator's question about running tasks. No list is written unless one asks."""

import json
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from treeship_a2a.containment.owner import DELEGATION, EXECUTOR, POOL_WORK, PROCESS, THREAD
from treeship_a2a.core.actors import MAX_ID_LENGTH, Actors, Ids
from treeship_a2a.core.halts import HaltSet, principal
from treeship_a2a.core.listing import MAX_LISTED, describe_task, halt_asked_about
from treeship_a2a.core.reports import ANSWER, QUESTION, encode_report
from treeship_a2a.core.text import clip
from treeship_a2a.errors import TreeshipError
from treeship_a2a.gate.reporter import Reporter, describe_key
from treeship_a2a.gate.roster import Roster
from treeship_a2a.gate.tasks import Run
from treeship_a2a.ledger.writer import Writer

#: Seconds for which a question is answered, and its answer kept.
_OPEN_FOR = 10.0
_QUESTIONS_AT_ONCE = 8
#: Both together fit into a row.
_TASK_BYTES, _CALLERS_NAMED = 800_000, 100


class Answers:
    def __init__(self, reporter: Reporter, roster: Roster, writer: Callable[[], Writer]) -> None:
        self._reporter, self._roster, self._writer = reporter, roster, writer
        #: When each was given, by its row.
        self._given: dict[str, float] = {}

    def give(self) -> None:
        with suppress(TreeshipError):  # the operator is told which gates did not answer
            ledger = self._writer().reader.ledger
            questions = {
                f"{ANSWER}{row.id}{self._reporter.id}": row
                for row in ledger.gate_reports(_OPEN_FOR, QUESTION)
            }
            for row in [row for row in questions if row not in self._given][:_QUESTIONS_AT_ONCE]:
                self._given[row] = time.monotonic()
                key, about = describe_key(self._writer())
                answer = self._answer(HaltSet([halt_asked_about(questions[row].report)]))
                ledger.report_gate(
                    row, encode_report({**answer, "row": row, "key_id": about["key_id"]}, key)
                )
            for row in [
                row for row, at in self._given.items() if at < time.monotonic() - 2 * _OPEN_FOR
            ]:
                ledger.remove_gate(row)
                del self._given[row]

    def _answer(self, halts: HaltSet) -> dict[str, Any]:
        found = sorted(self._covered(halts), key=lambda each: each[2])
        rows, room = [], _TASK_BYTES
        for actors, ids, began, state, owned in found[:MAX_LISTED]:
            row = describe_task(actors, ids, began, state)
            row |= {"threads": owned[THREAD] + owned[POOL_WORK], "processes": owned[PROCESS]}
            if (room := room - len(json.dumps(row, separators=(",", ":")))) < 0:
                break
            rows.append(row)
        callers = Counter(
            (*principal(actors), *(actors.service[:1] or [""])) for actors, *_ in found
        )
        named = [
            [*(clip(name, MAX_ID_LENGTH) for name in caller), number]
            for caller, number in callers.most_common(_CALLERS_NAMED)
        ]
        return {"tasks": rows, "total": len(found), "callers": named}

    def _covered(self, halts: HaltSet) -> Iterator[tuple[Actors, Ids, float, str, Counter[str]]]:
        for run in self._roster.runs.copy():
            duties = (duty for duty in run.duties if duty.roster is self._roster)
            if duty := next(
                (d for d in duties if halts.match(d.actors, d.gate.work, 0, run.ids)), None
            ):
                owned = Counter(kind for kind, _ in run.remains() if kind != EXECUTOR)
                owned[PROCESS] = max(len(run.processes) - len(run.ended_processes()), 0)
                if state := _state_of(run, owned):
                    yield duty.actors, run.ids, run.started_at, state, owned
        for point in self._reporter.listed_points():
            for actors, work, task_id, _ in point.unguarded_work():
                if halts.match(actors or Actors(), work, 0, (task_id, None)):
                    yield actors or Actors(), (task_id, None), 0, "unguarded", Counter()


def _state_of(run: Run, owned: Counter[str]) -> str | None:
    if run.stopped_at:
        return "stopping" if not run.is_settled else "survivor" if run.remains() else None
    if run.is_finished:
        return "left work behind" if owned.total() > owned[DELEGATION] else None
    return "running" if run.has_begun else None
