"""Checking what an operator asks to have signed."""

import getpass
from collections.abc import Iterable
from datetime import datetime, timedelta

from treeship_a2a.core.actors import parse_exemption
from treeship_a2a.core.halts import SCOPES
from treeship_a2a.core.text import LAST_TIME, clip, format_time, parse_duration, parse_time
from treeship_a2a.errors import InvalidInput

MAX_TEXT_LENGTH = 4000
MAX_EXEMPTIONS = 1000


def checked_text(name: str, text: str | None) -> str | None:
    if text and len(text) > MAX_TEXT_LENGTH:
        raise InvalidInput(f"the {name} has {len(text)} characters; the limit is {MAX_TEXT_LENGTH}")
    return clip(text, MAX_TEXT_LENGTH) if text and text.strip() else None


def checked_scope(scope: str) -> str:
    if scope not in SCOPES:
        raise InvalidInput(f"the scope is one of {', '.join(SCOPES)}, not {scope!r:.40}")
    return scope


def checked_exemptions(names: Iterable[str]) -> frozenset[str]:
    exempt = frozenset(map(parse_exemption, [names] if isinstance(names, str) else names))
    if len(exempt) > MAX_EXEMPTIONS:
        raise InvalidInput(f"a halt has at most {MAX_EXEMPTIONS} exemptions")
    return exempt


def checked_expiry(
    expires_at: str | datetime | None, duration: str | float | timedelta | None, now: float
) -> float | None:
    if expires_at is not None and duration is not None:
        raise InvalidInput("give an expiry time or a duration, not both")
    if expires_at is not None:
        expiry = parse_time(expires_at)
        if expiry <= now:
            raise InvalidInput(
                f"the expiry {expires_at} is in the past: it is now {format_time(now, 'seconds')}"
            )
        return round(expiry, 3)
    if duration is None:
        return None
    if isinstance(duration, str):
        duration = parse_duration(duration)
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if not seconds > 0:
        raise InvalidInput("the duration must be more than zero")
    return round(min(now + seconds, LAST_TIME), 3)


def operator_name(given: str | None) -> str:
    """Who is giving an order: `given`, else the OS user."""
    try:
        return checked_text("operator's name", given) or clip(getpass.getuser(), MAX_TEXT_LENGTH)
    except (KeyError, OSError):  # a container's user may have no name
        return "unknown"
