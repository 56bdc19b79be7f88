"""A task as `tasks` shows it, and the question that gates are asked for theirs."""

import json
from typing import Any

from treeship_a2a.core.actors import MAX_ID_LENGTH, Actors, Ids, acted_for, parent_among, short_id
from treeship_a2a.core.halts import SCOPES, Halt, principal
from treeship_a2a.core.text import LAST_TIME, clip, format_time, text_or_none
from treeship_a2a.errors import InvalidRecord

#: The most tasks that one gate lists, oldest first. It counts the rest.
MAX_LISTED = 2000
_ACTED_FOR_SHOWN = 16


def describe_task(actors: Actors, ids: Ids, began: float, state: str) -> dict[str, Any]:
    task_id, context_id = (each and short_id(each) for each in ids)
    return {
        "task_id": task_id,
        "context_id": context_id,
        **describe_actors(actors),
        "parent_task_id": parent_among(actors.claimed),
        "started_at": time_or_none(began),
        "state": state,
    }


def describe_actors(actors: Actors) -> dict[str, Any]:
    actor, trust = principal(actors)
    others = [each for each in acted_for(actors) if each != actor][:_ACTED_FOR_SHOWN]
    return {
        "actor": clip(actor, MAX_ID_LENGTH),
        "trust": trust,
        "acting_for": [clip(each, MAX_ID_LENGTH) for each in others],
        "agent": next(iter(actors.service), None),
    }


def time_or_none(seconds: float) -> str | None:
    return format_time(seconds) if 0 < seconds <= LAST_TIME else None


def question_about(halt: Halt) -> bytes:
    """Asks for the tasks that `halt` would cover."""
    return json.dumps([halt.actor, halt.scope, sorted(halt.exempt), halt.caller]).encode()


def halt_asked_about(question: bytes) -> Halt:
    try:
        actor, scope, exempt, caller = json.loads(question)
        if scope not in SCOPES:
            raise KeyError(scope)
        terms: dict[str, Any] = {
            "scope": scope,
            "exempt": frozenset(exempt),
            "caller": text_or_none(caller),
        }
        return Halt("", str(actor), **terms)
    except ValueError, TypeError, KeyError, RecursionError:
        raise InvalidRecord("it is not a question") from None
