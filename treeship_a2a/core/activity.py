"""What an activity.v1 record says: a batch of the tasks that one process admitted."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import cbor2

from treeship_a2a.core.actors import Actors
from treeship_a2a.core.records import Record, decode_signed_cbor
from treeship_a2a.core.text import is_list_of
from treeship_a2a.errors import InvalidRecord

_MALFORMED = "it is not a well-formed batch of activity"
_TEXT, _NUMBER = (str, type(None)), (int, type(None))
_ENTRY_TYPES: tuple[Any, ...] = (_TEXT, _TEXT, list, int, _NUMBER, _TEXT)


class Entry(NamedTuple):
    """One task. Times are in milliseconds since the epoch."""

    task_id: str | None
    context_id: str | None
    #: The keys of the tasks and conversations that it was delegated by.
    parents: list[str]
    started_at: int
    ended_at: int | None
    outcome: str | None


class Group(NamedTuple):
    """Tasks that were admitted alike. They stay encoded, as most readers want few of them."""

    actors: Actors
    work: str
    #: The id of the last order that the gate had applied, unless it was unsure of the chain.
    applied: str | None
    #: Whether an earlier batch told of their start, and this one of their end.
    is_update: bool
    size: int
    tasks: bytes

    def entries(self) -> Iterator[Entry]:
        rows = decode_signed_cbor(self.tasks)
        if not is_list_of(rows, list) or len(rows) != self.size:
            raise InvalidRecord(_MALFORMED)
        for row in rows:
            is_whole = len(row) == len(_ENTRY_TYPES) and all(
                map(isinstance, row, _ENTRY_TYPES, strict=True)
            )
            if not is_whole or (row[2] and not is_list_of(row[2], str)):
                raise InvalidRecord(_MALFORMED)
            yield Entry._make(row)


class Batch(NamedTuple):
    gate: str
    host: str
    #: A gate numbers its batches from 0.
    number: int
    #: Whether the gate was shutting down, and had no more to tell.
    is_last: bool
    groups: list[Group]
    #: When the gate applied each halt that was new to it, by the halt's id.
    applied_at: dict[str, int]
    #: How many tasks it left out, by the cause, and how many writes failed since the last batch.
    unlogged: dict[str, int]
    failures: int

    def payload(self) -> dict[str, Any]:
        groups = [[*map(list, group.actors), *group[1:]] for group in self.groups]
        return {**self._asdict(), "groups": groups}


def encode_entries(rows: Iterable[Any]) -> bytes:
    return cbor2.dumps([*rows])


def batch_in(record: Record) -> Batch:
    try:
        batch = Batch._make(record.payload[name] for name in Batch._fields)
        counts = [
            batch.number,
            batch.failures,
            *batch.applied_at.values(),
            *batch.unlogged.values(),
        ]
        texts = [batch.gate, batch.host, *batch.applied_at, *batch.unlogged]
        groups = [_group(*fields) for fields in record.payload["groups"]]
    except LookupError, TypeError, AttributeError:
        raise InvalidRecord(_MALFORMED) from None
    if not is_list_of(counts, int) or not is_list_of(texts, str):
        raise InvalidRecord(_MALFORMED)
    return batch._replace(groups=groups)


def _group(caller: Any, claimed: Any, service: Any, agents: Any, *rest: Any) -> Group:
    group = Group(Actors(tuple(caller), tuple(claimed), tuple(service), tuple(agents)), *rest)
    names = [*caller, *claimed, *service, *agents, group.work, group.applied or ""]
    if not is_list_of(names, str) or (type(group.size), type(group.tasks)) != (int, bytes):
        raise TypeError
    return group
