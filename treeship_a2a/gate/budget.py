"""How many bytes callers can make a process write."""

from treeship_a2a.core.actors import MAX_ID_LENGTH, MAX_RECORDED_LENGTH, canonical
from treeship_a2a.core.halts import principal
from treeship_a2a.core.receipts import Refusal

#: What an ordinary receipt takes in a ledger, and how many bytes of names and ids that includes.
RECEIPT, _ORDINARY_TEXT = 1000, 300
#: Each is both the burst and what is regained in a day.
PER_ACTOR, AUTHENTICATED, ANONYMOUS = 10_000_000, 100_000_000, 20_000_000
SUMMARIES, REPORTS = 5_000_000, 10_000_000
ACTIVITY, ANONYMOUS_ACTIVITY = 500_000_000, 10_000_000
#: What one commit adds to a log that cannot start over.
PINNED_COMMIT = 20_000
_ACTORS_KEPT = 200_000
_DAY = 86_400


class Allowance:
    __slots__ = ("_as_of", "_left", "_size")

    def __init__(self, size: int, now: float) -> None:
        self._size, self._left, self._as_of = size, float(size), now

    def has_room(self, now: float) -> bool:
        self._left = min(self._size, self._left + (now - self._as_of) * self._size / _DAY)
        self._as_of = now
        return self._left >= RECEIPT

    def spend(self, size: int) -> None:
        self._left -= size


class Budget:
    """Authenticated callers draw on pools that no claim can empty."""

    def __init__(self, now: float) -> None:
        self._pools = {True: Allowance(AUTHENTICATED, now), False: Allowance(ANONYMOUS, now)}
        self._actors: dict[int, Allowance] = {}

    def spend_on_commit(self, first: Refusal) -> None:
        self._pools[_is_authenticated(first)].spend(PINNED_COMMIT)

    def spend(self, refusal: Refusal, now: float) -> bool:
        verdict = refusal.verdict
        authenticated = _is_authenticated(refusal)
        pool = self._pools[authenticated]
        if not pool.has_room(now):
            return False
        name = verdict.actors.caller[0] if authenticated else verdict.actor
        key = hash((authenticated, canonical(name)))  # names can be long
        if (own := self._actors.get(key)) is None:
            if len(self._actors) >= _ACTORS_KEPT:
                self._actors.clear()
            own = self._actors[key] = Allowance(PER_ACTOR, now)
        if not own.has_room(now):
            return False
        own.spend(cost := cost_of(refusal))
        pool.spend(cost)
        return True


def _is_authenticated(refusal: Refusal) -> bool:
    return refusal.verdict.trust != "claimed" and bool(refusal.verdict.actors.caller)


def cost_of(refusal: Refusal) -> int:
    """Long text counts twice, as a large row can leave half of its page empty."""
    actor, (_, _, service, _) = (
        refusal.verdict.actor[:MAX_RECORDED_LENGTH],
        refusal.verdict.actors,
    )
    texts = [
        actor,
        canonical(actor) if actor.isprintable() else ascii(actor),
        principal(refusal.verdict.actors)[0][:MAX_RECORDED_LENGTH],
        *service[:1],
    ]
    texts += [str(value)[:MAX_ID_LENGTH] for value in refusal.details.values()]
    return RECEIPT + 2 * max(len("".join(texts).encode(errors="replace")) - _ORDINARY_TEXT, 0)
