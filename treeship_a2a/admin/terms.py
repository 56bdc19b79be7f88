"""Checking what an operator asks to have signed."""

import getpass
import time
from collections.abc import Iterable
from datetime import datetime, timedelta

from treeship_a2a.core.actors import (
    CONTEXT,
    ID_SCHEMES,
    exempt_uri,
    parse_exemption,
    parse_target,
    uris_of,
)
from treeship_a2a.core.halts import SCOPES, Halt
from treeship_a2a.core.text import LAST_TIME, clip, format_time, parse_duration, parse_time
from treeship_a2a.errors import InvalidInput

MAX_TEXT_LENGTH = 4000
MAX_EXEMPTIONS = 1000
_ID_HALT_LASTS = timedelta(days=1)


def wanted_halt(
    actor: str,
    reason: str | None = None,
    *,
    expires_at: str | datetime | None = None,
    duration: str | float | timedelta | None = None,
    exempt_agents: Iterable[str] = (),
    scope: str = "global",
    halted_by: str | None = None,
    caller: str | None = None,
    approvals: int = 1,
) -> Halt:
    now, target = time.time(), parse_target(actor)
    if caller and not target.startswith(CONTEXT):
        raise InvalidInput(
            "--caller says whose conversation it is, so it goes only with context://ID"
        )
    if type(approvals) is not int or approvals < 1:
        raise InvalidInput("the number of approvals is 1 or more")
    if target.startswith(ID_SCHEMES) and expires_at is None and duration is None:
        duration = _ID_HALT_LASTS
    return Halt(
        id="",
        approvals=approvals,
        actor=target,
        issued_at=format_time(now, "seconds"),
        reason=checked_text("reason", reason),
        halted_by=operator_name(halted_by),
        scope=checked_scope(scope),
        expires_at=checked_expiry(expires_at, duration, now),
        exempt=checked_exemptions(exempt_agents),
        caller=parse_target(exempt_uri(caller)) if caller and caller.strip() else None,
    )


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
    except KeyError, OSError:  # a container's user may have no name
        return "unknown"


def actor_filter(text: str | None) -> str | None:
    """A bare name finds its caller, as that stands for an agent too."""
    return (
        parse_target(text if text.strip() == "*" else uris_of(text)[0])
        if text and text.strip()
        else None
    )
