"""Holding the activity log against the rules. It has no clock, so a replay is the same code."""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from treeship_a2a.core.activity import Batch
from treeship_a2a.core.actors import (
    ANONYMOUS,
    ID_SCHEMES,
    TASK,
    Actors,
    caller_key,
    canonical,
    parse_target,
)
from treeship_a2a.core.halts import Halt, HaltSet, principal
from treeship_a2a.core.text import count
from treeship_a2a.errors import InvalidInput
from treeship_a2a.watch.rules import AGE, STARTED, Rule

#: A task: its gate, when it began, and its id.
Key = tuple[str, float, str | None]
#: Seconds by which one gate's log may lag behind another's.
_LAG = 30.0


class Subject(NamedTuple):
    actor: str
    #: Whether nobody else can have started a task in its name.
    is_proven: bool


class Trip(NamedTuple):
    rule: Rule
    actor: str
    #: What may be halted for it, if anything.
    target: str | None
    figures: str
    #: The task that took it past the limit, which tells this trip from any other.
    cause: Key


class Tripwire:
    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self._pattern = HaltSet([Halt("", rule.actor)])
        self._started: dict[Subject, list[Key]] = defaultdict(list)
        self._running: dict[Subject, set[Key]] = defaultdict(set)
        #: Those with new tasks since the last check, and those that have stayed past the limit.
        self._busy: set[Subject] = set()
        self._over: set[Subject] = set()
        #: By `caller_key`: tasks that began earlier do not count.
        self._fresh_from: dict[str, float] = {}
        #: The same after a trip, unless a lift ends that early.
        self._resting_until: dict[str, float] = {}
        #: By prefix, from the lifts of prefixes and of everyone.
        self._fresh_under: dict[str, float] = {}
        #: By `caller_key`, how proven callers spell it. A halt of one spelling binds them all.
        self._spellings: dict[str, set[str]] = defaultdict(set)

    def take(self, batch: Batch) -> None:
        for group in batch.groups:
            for name in group.actors.caller[:1]:
                self._spellings[caller_key(name)].add(name.partition("://")[2])
            if (subject := self._subject_among(group.actors)) is None:
                continue
            for entry in group.entries():
                self._take_task(
                    subject,
                    (batch.gate, entry.started_at / 1000, entry.task_id),
                    group.is_update,
                    bool(entry.ended_at),
                )
        if batch.is_last:
            self.forget_gate(batch.gate)

    def _take_task(self, subject: Subject, key: Key, is_update: bool, has_ended: bool) -> None:
        if self.rule.measure == STARTED:
            if not is_update:
                insort(self._started[subject], key, key=_began)
        elif has_ended:
            self._running[subject] -= {key, (*key[:2], None)}
        else:
            self._running[subject].add(key)
        self._busy.add(subject)

    def forget_gate(self, gate: str) -> None:
        for subject, keys in self._running.items():
            keys.difference_update([key for key in keys if key[0] == gate])
            self._busy.add(subject)

    def gates(self) -> set[str]:
        return {key[0] for keys in self._running.values() for key in keys}

    def count_afresh(self, actor: str, at: float) -> None:
        name = caller_key(actor)
        floors = self._fresh_under if name.endswith("*") else self._fresh_from
        floors[name.rstrip("*")] = max(at, floors.get(name.rstrip("*"), 0))
        self._resting_until.pop(name, None)

    def note_halt(self, halt: Halt) -> None:
        """Its own halts tell it, after a restart, which tasks have been answered for."""
        if halt.halted_by == self.rule.signature and halt.expires_at:
            self._resting_until[caller_key(halt.actor)] = halt.expires_at

    def trips(self, now: float) -> Iterator[Trip]:
        busy, self._busy = self._busy, set()
        self._resting_until = {
            name: at
            for name, at in self._resting_until.items()
            if at > now - self.rule.window - _LAG
        }
        if self.rule.measure == AGE:
            yield from self._too_old(now)
        else:
            yield from self._too_many(busy, now)
        for subject, started in [*self._started.items()]:
            if not started or _began(started[-1]) < now - self.rule.window - _LAG:
                del self._started[subject]
        for subject in [each for each, keys in self._running.items() if not keys]:
            del self._running[subject]

    def _too_many(self, subjects: set[Subject], now: float) -> Iterator[Trip]:
        check = self._too_many_started if self.rule.measure == STARTED else self._too_many_running
        for subject in subjects:
            if found := check(subject, now):
                yield Trip(self.rule, subject.actor, self._target_for(subject), *found)

    def _too_many_started(self, subject: Subject, now: float) -> tuple[str, Key] | None:
        keys, limit, window = self._started[subject], int(self.rule.limit), self.rule.window
        del keys[: bisect_left(keys, max(self._floor(subject), now - window - _LAG), key=_began)]
        # Only a window that has just ended: an older one was judged then, or no watch was running.
        for last in range(max(limit, bisect_left(keys, now - _LAG, key=_began)), len(keys)):
            first = last - limit
            if _began(keys[last]) - _began(keys[first]) <= window:
                total = bisect_right(keys, _began(keys[first]) + window, key=_began) - first
                # A rule that only tells does so once a window.
                rest = (self._target_for(subject) and self.rule.halts_for) or window
                self._resting_until[self._name(subject)] = _began(keys[last]) + rest
                figures = f"started {count(total, 'task')} in {window:g} s"
                return f"{figures}, over its limit of {limit}", keys[last]
        return None

    def _too_many_running(self, subject: Subject, _now: float) -> tuple[str, Key] | None:
        floor, limit = self._floor(subject), int(self.rule.limit)
        keys = [key for key in self._running[subject] if key[1] >= floor]
        if len(keys) <= limit:
            self._over.discard(subject)
        elif subject not in self._over:
            self._over.add(subject)
            figures = f"ran {count(len(keys), 'task')} at once, over its limit of {limit}"
            return figures, sorted(keys, key=_began)[limit]
        return None

    def _too_old(self, now: float) -> Iterator[Trip]:
        for subject, keys in self._running.items():
            for key in [key for key in keys if now - key[1] > self.rule.limit]:
                keys.discard(key)
                figures = (
                    f"ran a task for {now - key[1]:.0f} s, over its limit of {self.rule.limit:g} s"
                )
                yield Trip(self.rule, subject.actor, key[2] and TASK + key[2], figures, key)

    def _floor(self, subject: Subject) -> float:
        name = caller_key(subject.actor)
        under = (at for prefix, at in self._fresh_under.items() if name.startswith(prefix))
        rest = self._resting_until.get(self._name(subject), 0)
        return max(rest, self._fresh_from.get(name, 0), *under)

    def _target_for(self, subject: Subject) -> str | None:
        """A caller may choose a name that, as a halt's target, would mean others too."""
        name = canonical(subject.actor)
        is_its_own = (
            name == subject.actor.casefold()
            and len(self._spellings.get(caller_key(name), ())) < 2
            and "*" not in name
            and name != ANONYMOUS
            and not name.startswith(ID_SCHEMES)
        )
        is_named = subject.actor == self.rule.actor and "*" not in name
        if subject.is_proven and (is_its_own or is_named):
            with suppress(InvalidInput):
                return parse_target(subject.actor)
        return None

    def _name(self, subject: Subject) -> str:
        """A claim that trips the rule must not give the real caller a rest."""
        return caller_key(subject.actor) + (" (claimed)" if not subject.is_proven else "")

    def _subject_among(self, actors: Actors) -> Subject | None:
        for name in actors.caller:
            if self._pattern.covering(name, 0):
                return Subject(name, is_proven=True)
        for name in actors.agents:  # many users share one, so no prefix takes it in
            if canonical(name) == canonical(self.rule.actor):
                return Subject(self.rule.actor, is_proven=True)
        name = principal(actors)[0]
        return (
            Subject(name, is_proven=False)
            if not actors.caller and self._pattern.covering(name, 0)
            else None
        )


def _began(key: Key) -> float:
    return key[1]
