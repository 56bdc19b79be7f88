"""Times and durations as text."""

import re
from datetime import UTC, datetime
from functools import lru_cache

from treeship_a2a.errors import InvalidInput

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_DURATION_PART = r"(\d{1,9}(?:\.\d+)?)\s*([smhdw])\s*"
#: 9999-12-31T23:59:59Z, the last time that RFC 3339 can spell.
LAST_TIME = 253402300799.0


def format_time(seconds: float, timespec: str = "milliseconds") -> str:
    """RFC 3339 in UTC. Texts of one `timespec` sort as their times do."""
    whole, millisecond = divmod(round(seconds * 1e6) // 1000, 1000)
    fraction = f".{millisecond:03}" if timespec == "milliseconds" else ""
    return f"{_format_second(whole)}{fraction}Z"


@lru_cache(maxsize=8)  # a flood asks for the same second many thousand times
def _format_second(seconds: int) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()[:-6]


def format_expiry(seconds: float | None) -> str | None:
    return None if seconds is None else format_time(seconds).replace(".000Z", "Z")


def parse_time(value: str | datetime) -> float:
    """Seconds since the epoch, for a time that names its zone."""
    try:
        moment = datetime.fromisoformat(value.strip().upper()) if isinstance(value, str) else value
    except ValueError:
        raise InvalidInput(f"{value!r:.60} is not a time like 2030-01-31T18:00:00Z") from None
    if moment.tzinfo is None:
        raise InvalidInput(f"'{value}' has no time zone: end it with Z or an offset like +02:00")
    return min(moment.timestamp(), LAST_TIME)


def parse_duration(text: str) -> float:
    """Seconds in a text like `30m` or `1h30m`."""
    spelled = text.strip().lower()
    if not re.fullmatch(f"(?:{_DURATION_PART})+", spelled):
        raise InvalidInput(f"{text!r:.60} is not a duration like 90s, 30m, 2h or 1d")
    parts = re.findall(_DURATION_PART, spelled)
    return sum(float(number) * _UNIT_SECONDS[unit] for number, unit in parts)
