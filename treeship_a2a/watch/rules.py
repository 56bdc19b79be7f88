"""Reading a file of rules."""

import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from treeship_a2a.core.actors import ID_SCHEMES, parse_target
from treeship_a2a.core.text import decode_saved_text, parse_duration
from treeship_a2a.errors import InvalidInput
from treeship_a2a.files import read_limited

STARTED, RUNNING, AGE = LIMITS = "started", "running", "age"
_FIELDS = ("name", "actor", *LIMITS, "window", "action", "for")
_MAX_FILE_BYTES, _MAX_NAME_LENGTH, _MAX_SECONDS = 1 << 20, 100, 366 * 86_400


class Rule(NamedTuple):
    name: str
    actor: str
    #: One of `LIMITS`, and the most that is allowed of it: tasks, or seconds.
    measure: str
    limit: float
    #: Seconds over which starts are counted.
    window: float
    #: Seconds that its halt lasts, or None if it only notifies.
    halts_for: float | None

    @property
    def signature(self) -> str:
        """Who its halts say that they are by."""
        return f"rule:{self.name}"


def read_rules(file: Path) -> list[Rule]:
    try:
        document = tomllib.loads(decode_saved_text(read_limited(file, _MAX_FILE_BYTES)))
    except (OSError, ValueError) as error:
        raise InvalidInput(f"{file} cannot be read: {error}") from None
    tables = document.pop("rule", None)
    if (
        document
        or not tables
        or type(tables) is not list
        or any(type(t) is not dict for t in tables)
    ):
        stray = f", and {next(iter(document))!r} is not one" if document else ""
        raise InvalidInput(f"{file} must hold only [[rule]] tables{stray}")
    rules: dict[str, Rule] = {}
    for number, table in enumerate(tables, 1):
        name = repr(table["name"]) if isinstance(table.get("name"), str) else number
        try:
            rule = _rule(table)
            if rules.setdefault(rule.name, rule) is not rule:
                raise InvalidInput("`name` is that of an earlier rule")
        except InvalidInput as error:
            raise InvalidInput(f"in {file}, rule {name}: {error}") from None
    return [*rules.values()]


def _rule(table: dict[str, Any]) -> Rule:
    def field(name: str, read: Callable[[Any], Any]) -> Any:
        if name not in table:
            raise InvalidInput(f"`{name}` is missing")
        try:
            return read(table[name])
        except InvalidInput as error:
            raise InvalidInput(f"`{name}` is wrong: {error}") from None

    if unknown := sorted(table.keys() - {*_FIELDS}):
        raise InvalidInput(f"`{unknown[0]}` is not one of {', '.join(_FIELDS)}")
    if len(measures := [each for each in LIMITS if each in table]) != 1:
        raise InvalidInput("it needs exactly one of `started`, `running` and `age`")
    measure, action = measures[0], table.get("action", "notify")
    if action not in ("notify", "halt"):
        raise InvalidInput('`action` is "notify" or "halt"')
    if "window" in table and measure != STARTED:
        raise InvalidInput("`window` goes only with `started`")
    if "for" in table and action != "halt":
        raise InvalidInput('`for` goes only with action = "halt"')
    return Rule(
        field("name", _name),
        field("actor", _actor),
        measure,
        field(measure, _seconds if measure == AGE else _count),
        field("window", _seconds) if measure == STARTED else 0,
        field("for", _seconds) if action == "halt" else None,
    )


def _name(value: Any) -> str:
    if not isinstance(value, str) or not 0 < len(value.strip()) <= _MAX_NAME_LENGTH:
        raise InvalidInput(f"it is text of at most {_MAX_NAME_LENGTH} characters")
    return value.strip()


def _actor(value: Any) -> str:
    if not isinstance(value, str) or parse_target(value).startswith(ID_SCHEMES):
        raise InvalidInput("it is a URI, a prefix or *")
    return parse_target(value)


def _count(value: Any) -> int:
    if type(value) is not int or value < 0:
        raise InvalidInput("it is a number of tasks, without quotes")
    return value


def _seconds(value: Any) -> float:
    if not isinstance(value, str) or not (seconds := parse_duration(value)):
        raise InvalidInput('it is a duration in quotes, like "90s" or "30m"')
    if seconds > _MAX_SECONDS:
        raise InvalidInput("it is at most 366 days")
    return seconds
