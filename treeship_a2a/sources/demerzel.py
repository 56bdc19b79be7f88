"""Demerzel's `~/.demerzel/HALT-ALL` marker: reading, writing and archiving it."""

import json
import os
import time
from itertools import count
from math import ceil
from pathlib import Path
from typing import Any

from treeship_a2a.core.actors import exempt_uri
from treeship_a2a.core.halts import SCOPES, Halt
from treeship_a2a.core.text import (
    decode_saved_text,
    format_time,
    is_list_of,
    parse_time,
    text_or_none,
    without_empty,
)
from treeship_a2a.errors import InvalidInput, WorkspaceError
from treeship_a2a.files import ensure_directory, write_atomically
from treeship_a2a.settings import home_directory
from treeship_a2a.sources.halt_file import MAX_REASON_LENGTH, FileSource

DEMERZEL = "demerzel"
_MARKER = Path(".demerzel", "HALT-ALL")
_DEFAULT_SCOPE = "loops-only"


def marker_path() -> Path | None:
    home = home_directory()
    return home and home / _MARKER


def sources(home: Path | None) -> list[FileSource]:
    return [FileSource(DEMERZEL, home / _MARKER, _parse)] if home else []


def check_reason(reason: str | None) -> None:
    if not reason or len(reason) > MAX_REASON_LENGTH:
        raise InvalidInput(f"a Demerzel halt needs a reason of 1 to {MAX_REASON_LENGTH} characters")


def write_marker(halt: Halt, *, issue_ref: str | None, incident_url: str | None) -> Path:
    expiry = halt.expires_at and format_time(ceil(halt.expires_at), "seconds")
    fields = {
        "schema_version": 1,
        "halted_at": halt.issued_at,
        "halted_by": halt.halted_by,
        "reason": halt.reason,
        "scope": halt.scope,
        "expires_at": expiry,
        "exempt_agents": [actor.removeprefix("agent://") for actor in sorted(halt.exempt)],
        "links": without_empty({"incident_url": incident_url, "issue_ref": issue_ref}),
    }
    path = marker_path()
    if path is None:
        raise WorkspaceError("there is no home directory for the Demerzel marker")
    try:
        ensure_directory(path.parent)
        write_atomically(path, json.dumps(without_empty(fields), indent=2).encode() + b"\n")
    except OSError as error:
        raise WorkspaceError(f"the Demerzel marker cannot be written: {error}") from None
    return path


def archive_marker() -> Path | None:
    """Move the marker to where Demerzel keeps resumed ones. None if there was no marker."""
    path, now = marker_path(), time.time()
    if not path or not os.path.lexists(path):
        return None
    # Names have whole seconds, and an earlier archive must not be overwritten.
    stamps = (format_time(now + late, "seconds").replace(":", "-") for late in count())
    names = (path.parent / "halts" / f"{stamp}-resumed.json" for stamp in stamps)
    try:
        archive = next(name for name in names if not name.exists())
        ensure_directory(archive.parent)
        return path.rename(archive)
    except OSError as error:
        raise WorkspaceError(f"the Demerzel marker cannot be archived: {error}") from None


def _parse(halt: Halt, data: bytes | None) -> Halt:
    try:
        fields = json.loads(decode_saved_text(data or b""))
    except (ValueError, RecursionError) as error:
        cause = error if data is not None else "it cannot be read"
        return halt._replace(stops_running=False, warning=f"the marker cannot be parsed: {cause}")
    if not isinstance(fields, dict):
        return halt._replace(stops_running=False, warning="the marker is not a JSON object")
    halt = halt._replace(
        issued_at=_issued_at(fields.get("halted_at")) or halt.issued_at,
        reason=text_or_none(fields.get("reason")),
        halted_by=text_or_none(fields.get("halted_by")),
    )
    return _narrow(halt, fields)


def _narrow(halt: Halt, fields: dict[str, Any]) -> Halt:
    """Apply the scope, expiry and exemptions. One that makes no sense narrows nothing."""
    doubts = []
    scope = str(_DEFAULT_SCOPE if fields.get("scope") is None else fields["scope"]).strip().lower()
    if scope in SCOPES:
        halt = halt._replace(scope=scope)
    else:
        doubts.append(f"its scope {scope!r:.40} is unknown, so it stops everything")
    if fields.get("schema_version") not in (1, "1"):
        doubts.append("its schema_version is unknown, so its expiry and exemptions are ignored")
        return halt._replace(warning="; ".join(doubts))
    if expiry := fields.get("expires_at"):
        try:
            halt = halt._replace(expires_at=parse_time(str(expiry)))
        except InvalidInput as error:
            doubts.append(f"its expiry is ignored: {error}")
    if exempt := fields.get("exempt_agents"):
        if is_list_of(exempt, str):
            halt = halt._replace(exempt=frozenset(exempt_uri(x) for x in exempt if x.strip()))
        else:
            doubts.append("its exempt_agents is not a list of ids, so nobody is exempt")
    return halt._replace(warning="; ".join(doubts) or None)


def _issued_at(value: object) -> str | None:
    try:
        return format_time(parse_time(str(value)), "seconds")
    except ValueError, OverflowError:
        return None
