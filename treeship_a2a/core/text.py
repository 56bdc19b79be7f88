"""Other people's text and values made safe to sign and to print, and times as text."""

import json
import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from datetime import UTC, datetime
from typing import Any

from treeship_a2a.errors import InvalidInput

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_UNITS = "s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?|w(?:eeks?)?"
_DURATION_PART = rf"(\d{{1,9}}(?:\.\d+)?)\s*({_UNITS})\s*"
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
#: 9999-12-31T23:59:59Z, the last time that RFC 3339 can spell.
LAST_TIME = 253402300799.0


def clip(text: str, limit: int) -> str:
    """At most `limit` characters, without the lone surrogates that JSON and argv allow."""
    text = text[:limit]
    return text if text.isascii() else text.encode(errors="replace").decode()


def printable(value: object) -> str:
    """One line, with controls and direction overrides spelled out, and all else as written."""
    text = str(value)
    return text if text.isprintable() else _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def count(number: int, noun: str) -> str:
    plural = "es" if noun.endswith("s") else "s"
    return f"{number:,} {noun}{'' if number == 1 else plural}"


def decode_saved_text(data: bytes) -> str:
    """Text as an editor or a shell saved it, in any of the encodings that JSON allows."""
    return data.decode(json.detect_encoding(data), errors="replace")


def to_base64url(data: bytes) -> str:
    return urlsafe_b64encode(data).rstrip(b"=").decode()


def from_base64url(text: str) -> bytes:
    """Decode unpadded base64url, or raise ValueError. Each value has one spelling."""
    data = urlsafe_b64decode(text + "==")
    if to_base64url(data) != text:
        raise ValueError("not unpadded base64url")
    return data


def format_time(seconds: float, timespec: str = "milliseconds") -> str:
    """RFC 3339 in UTC. Texts of one `timespec` sort as their times do."""
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec=timespec)[:-6] + "Z"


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


def is_duration(text: str) -> bool:
    return re.fullmatch(f"(?:{_DURATION_PART})+", text.strip().lower()) is not None


def parse_duration(text: str) -> float:
    """Seconds in a text like `30m`, `1h30m` or `2 hours`."""
    spelled = text.strip().lower()
    if not is_duration(spelled):
        raise InvalidInput(f"{text!r:.60} is not a duration like 90s, 30m, 2h or 1d")
    parts = re.findall(_DURATION_PART, spelled)
    return sum(float(number) * _UNIT_SECONDS[unit[0]] for number, unit in parts)


def to_json(value: Any) -> Any:
    """A record's field as JSON can hold it: digests and keys become base64url."""
    if isinstance(value, dict):
        return {str(to_json(key)): to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if isinstance(value, bytes):
        return to_base64url(value)
    return value if value is None or isinstance(value, str | int) else repr(value)


def is_list_of(value: object, item_type: type) -> bool:
    return type(value) is list and all(type(item) is item_type for item in value)


def without_empty(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value or value == 0}


def text_or_none(value: object) -> str | None:
    return value if isinstance(value, str) else None
