"""How many receipts a process signs, so that a flood cannot fill the disk."""

from treeship_a2a.core.actors import canonical
from treeship_a2a.core.receipts import Verdict

#: Each is both the burst and what is regained in a day.
PER_ACTOR = 10_000
PER_PROCESS = 100_000
SUMMARIES = 10_000
_DAY = 86_400


class Allowance:
    __slots__ = ("_as_of", "_left", "_size")

    def __init__(self, size: int, now: float) -> None:
        self._size, self._left, self._as_of = size, float(size), now

    def has_room(self, now: float) -> bool:
        self._left = min(self._size, self._left + (now - self._as_of) * self._size / _DAY)
        self._as_of = now
        return self._left >= 1

    def spend(self, number: int = 1) -> None:
        self._left -= number


class Budget:
    """Authenticated callers draw on pools that no claim can empty."""

    def __init__(self, now: float) -> None:
        self._pools = {True: Allowance(PER_PROCESS, now), False: Allowance(PER_PROCESS, now)}
        self._actors: dict[int, Allowance] = {}

    def spend(self, verdict: Verdict, now: float) -> bool:
        authenticated = verdict.trust != "claimed" and bool(verdict.actors.caller)
        pool = self._pools[authenticated]
        if not pool.has_room(now):
            return False
        name = verdict.actors.caller[0] if authenticated else verdict.actor
        key = hash((authenticated, canonical(name)))  # names can be long
        if (own := self._actors.get(key)) is None:
            if len(self._actors) >= 2 * PER_PROCESS:
                self._actors.clear()
            own = self._actors[key] = Allowance(PER_ACTOR, now)
        if not own.has_room(now):
            return False
        own.spend()
        pool.spend()
        return True
