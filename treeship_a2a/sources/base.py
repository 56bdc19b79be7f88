"""What every source of halts provides."""

from typing import NamedTuple, Protocol

from treeship_a2a.core.halts import Halt


class Sighting(NamedTuple):
    """A halt as a gate first met it, which may be after its end."""

    halt: Halt
    #: The time at which it ends or ended, if there is one.
    until: float | None
    #: The position of a ledger order as of which it stood.
    applied: int | None = None


class Reading(NamedTuple):
    halts: tuple[Halt, ...] = ()
    #: Every halt so far that was both given and lifted between two polls.
    missed: tuple[Sighting, ...] = ()
    #: The position and id of the ledger's last order.
    applied: int = -1
    last_order: str | None = None
    #: The standing halts that the ledger lacks, and those of other sources that it has lifted.
    loose: tuple[str, ...] = ()
    set_aside: frozenset[str] = frozenset()
    #: `last_order`, unless a lift is known that the chain has lost.
    vouched_order: str | None = None


class Source(Protocol):
    name: str
    #: Replaced whole, so that any thread may take it.
    reading: Reading

    def poll(self) -> None:
        """Bring `reading` up to date. If that raises, what is known stays in it."""
