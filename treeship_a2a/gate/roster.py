"""The runs that one monitor watches: stopping those that a halt covers, and accounting for them."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cache
from typing import Any
from weakref import WeakSet

from treeship_a2a.containment.asyncio_tasks import adopt_strays
from treeship_a2a.containment.owner import DELEGATION, Remain
from treeship_a2a.core.actors import MAX_ID_LENGTH, Actors, Ids
from treeship_a2a.core.halts import HaltSet, principal
from treeship_a2a.core.reports import OUTCOMES, UNGUARDED
from treeship_a2a.core.text import clip
from treeship_a2a.gate.snapshot import Snapshot
from treeship_a2a.gate.tasks import Run, Unguarded, stop_runs

#: How many halts' stopped tasks are remembered, and how many survivors a report names.
_HALTS_KEPT, _SURVIVORS_NAMED = 32, 200


class Roster:
    def __init__(self) -> None:
        #: Also those that have finished or were stopped, while anything of theirs lives.
        self.runs: set[Run] = set()
        #: Every loop that a run has been on.
        self.loops: WeakSet[asyncio.AbstractEventLoop] = WeakSet()
        #: Whether the last account is about to change.
        self.is_stopping = False
        self._ended: Counter[str] = Counter()

    def apply(self, earlier: Snapshot, later: Snapshot) -> None:
        """Stop the runs that began before `later`, and that one of its new halts covers."""
        for run in adopt_strays(self.loops.copy()):
            if isinstance(run, Run) and not run.stopped_at:  # it may have seemed to have ended
                self.runs.update(run for duty in run.duties if duty.roster is self)
        if runs := [run for run in self.runs.copy() if not run.stopped_by]:
            judge = later.news_since(earlier)
            stop_runs(
                (run, (duty, verdict))
                for run in runs
                for duty in run.duties
                if duty.roster is self and duty.since < later.serial
                if (verdict := judge(duty.actors, duty.gate.work, run.started_at, run.ids))
            )

    def account(self, halts: HaltSet, unguarded: Iterable[Unguarded]) -> dict[str, Any]:
        """Drop the runs of which nothing is left, and say what each halt has and has not ended."""
        now, account = time.time(), _Account()

        @cache
        def covering(actors: Actors | None, work: str, ids: Ids | None = None) -> frozenset[str]:
            found = halts.matching(actors, work, now, ids) if actors else halts.standing(now)
            return frozenset(halt.id for halt in found)

        for run in sorted(self.runs.copy(), key=lambda run: -(run.stopped_at or 0)):
            if run.stopped_at:
                duties = [duty for duty in run.duties if duty.roster is self]
                own = run.ids if halts.by_id else None
                ids = frozenset().union(*(covering(d.actors, d.gate.work, own) for d in duties))
                self._account_for(run, ids, account)
            else:
                if run.has_returned:
                    run.review()
                if not run.is_finished:
                    account.running.append(run)
        for actors, work, task_id, what in unguarded:
            if ids := covering(actors, work, (task_id, None)):
                account.add("ignored", task_id, [(Remain(UNGUARDED, what), ids)])
        for halt_id, number in self._ended.items():
            account.tasks[halt_id]["stopped"] += number
        self.is_stopping = any(counts["stopping"] for counts in account.tasks.values())
        return {
            "running": Counter(principal(run.duties[0].actors) for run in account.running),
            "tasks": {**account.tasks},
            "survivors": account.survivors,
        }

    def _account_for(self, run: Run, covering: frozenset[str], account: _Account) -> None:
        is_settled = run.is_settled  # first, as no more can remain after it than before
        own = frozenset([run.stopped_by[1].halt.id] if run.stopped_by else [])
        # Nothing will show that a delegated task has ended, so it is held against one halt only.
        remains = [
            (each, own & covering if each.kind == DELEGATION and is_settled else own | covering)
            for each in run.remains()
        ]
        remains = [(each, ids) for each, ids in remains if ids or each.kind != DELEGATION]
        if not is_settled:
            account.running.append(run)
            receipt = [(Remain("receipt", "being signed"), own | covering)]
            account.add("stopping", run.task_id, (remains or receipt) if own | covering else [])
        elif remains:
            account.running.append(run)
            account.add("ignored", run.task_id, remains)
        else:
            self.runs.discard(run)
            self._ended.update(own if run.found or not run.is_finished else ())
            if len(self._ended) > _HALTS_KEPT:
                del self._ended[next(iter(self._ended))]


class _Account:
    def __init__(self) -> None:
        self.running: list[Run] = []
        self.tasks: dict[str, dict[str, int]] = defaultdict(lambda: dict.fromkeys(OUTCOMES, 0))
        self.survivors: list[dict[str, Any]] = []

    def add(
        self, outcome: str, task_id: str | None, remains: list[tuple[Remain, frozenset[str]]]
    ) -> None:
        for halt_id in frozenset().union(*(ids for _, ids in remains)):
            self.tasks[halt_id][outcome] += 1
        name = task_id and clip(task_id, MAX_ID_LENGTH)
        self.survivors += [
            {"task_id": name, "kind": kind, "what": clip(what, MAX_ID_LENGTH), "halts": sorted(ids)}
            for (kind, what), ids in sorted(remains)[: _SURVIVORS_NAMED - len(self.survivors)]
        ]
