"""What a gate says about itself, signed so that a database's writer cannot confirm for it."""

import json
from collections.abc import Iterable
from typing import Any

from treeship_a2a.core.ed25519 import SIGNATURE_SIZE, SigningKey, is_signed_by
from treeship_a2a.core.keys import Keyring
from treeship_a2a.core.text import text_or_none
from treeship_a2a.errors import InvalidRecord

#: Seconds between reports when nothing changes, and after which a gate counts as vanished.
HEARTBEAT, LIVE_FOR = 2.0, 7.0
#: Seconds of silence after which a gate that was shutting down has exited.
GONE_AFTER = 2.0
#: Seconds for which work that cannot be seen is taken to go on.
PRESUMED_WORKING_FOR = 86_400.0
#: What has become of the tasks that a halt covers. Those `ignored` have survivors.
OUTCOMES = ("stopping", "stopped", "ignored")
#: What a proxy lists in its coverage, and says of the ends that it is told of.
PROXY, HEARSAY = "proxy", "reported by the agent, not observed"
#: The kind of survivor that reached no guard.
UNGUARDED = "unguarded work"

#: What the rows of an operator's question about running tasks, and of the answers, begin with.
QUESTION, ANSWER = "ask", "said"
#: What this version's gates can do that 0.1.0's cannot: obey halts of ids, answer questions, and
#: count approvals.
UNDERSTOOD = ("ids", "questions", "approvals")

#: Keeps a report's signature from ever passing for a record's.
_DOMAIN = b"treeship-a2a/gate-report/v1\n"
_TEXT, _OPTIONAL = (str,), (str, type(None))
_FIELDS: dict[str, tuple[type, ...]] = {
    "id": _TEXT,
    "host": _TEXT,
    "pid": (int,),
    "agent": _OPTIONAL,
    "work": _TEXT,
    "strict": (bool,),
    "staleness": (float,),
    "coverage": (list,),
    "identity": _TEXT,
    "last_order": _OPTIONAL,
    "outage": _OPTIONAL,
    "receipts_failing": _OPTIONAL,
    "key_id": _OPTIONAL,
    "can_lift": (bool,),
    "running": (int,),
    "tasks": (dict,),
    "callers": (list,),
}
#: What a process says of each of its enforcement points, and sums up under the same names.
_POINT_FIELDS = ("agent", "work", "strict", "coverage", "identity")
_POINT_COUNTS = ("unguarded", "names_late")


def encode_report(report: dict[str, Any], key: SigningKey | None) -> bytes:
    body = json.dumps(report, separators=(",", ":")).encode()
    return (key.sign(_DOMAIN + body) if key else bytes(SIGNATURE_SIZE)).hex().encode() + body


def decode_report(data: bytes, keyring: Keyring) -> dict[str, Any]:
    """The report's fields, with `verified` added."""
    try:
        sent = open_signed(data, keyring)
        report = _checked(sent, _FIELDS) | {"verified": sent["verified"]}
        # Version 0.1.0 made a report for each point.
        report["points"] = [
            _checked(point, _POINT_FIELDS)
            | {name: int(point.get(name, 0)) for name in _POINT_COUNTS}
            for point in sent.get("points", [sent])
        ]
        report["callers"] = [
            {name: str(caller[name]) for name in ("actor", "trust", "last_seen")}
            | {name: int(caller.get(name, 0)) for name in ("running", "last_minute")}
            for caller in report["callers"]
        ]
        report["tasks"] = {
            halt: {name: int(counts[name]) for name in OUTCOMES}
            for halt, counts in report["tasks"].items()
        }
        report["accounts_for_work"] = "survivors" in sent
        report["survivors"] = [
            {"task_id": text_or_none(each["task_id"]), "halts": [*map(str, each["halts"])]}
            | {name: str(each[name]) for name in ("kind", "what")}
            for each in sent.get("survivors", ())
        ]
        report["leaving"], report["family"] = bool(sent.get("leaving")), int(sent.get("family", 0))
        report["expired_through"] = float(sent.get("expired_through", 0))
        report["loose"] = [*map(str, sent.get("loose", ()))]
        report["process_space"] = text_or_none(sent.get("process_space"))
        report["activity_failing"] = text_or_none(sent.get("activity_failing"))
        report["understands"] = [*map(str, sent.get("understands", ()))]
    except ValueError, TypeError, LookupError, RecursionError, OverflowError, AttributeError:
        raise InvalidRecord("it is not a gate's report") from None
    return report


def open_signed(data: bytes, keyring: Keyring) -> dict[str, Any]:
    """What `encode_report` was given, with `verified` added."""
    signature, body = data[: 2 * SIGNATURE_SIZE], data[2 * SIGNATURE_SIZE :]
    sent = json.loads(body)
    key = keyring.keys.get(sent["key_id"])
    is_active = key is not None and "refuse" in key.rights and not key.retirement
    is_signed = key and is_signed_by(key.public, _DOMAIN + body, bytes.fromhex(signature.decode()))
    return {**sent, "verified": bool(is_active and is_signed)}


def _checked(sent: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    fields = {name: sent[name] for name in names}
    if not all(isinstance(value, _FIELDS[name]) for name, value in fields.items()):
        raise TypeError
    return {**fields, "coverage": [str(stage) for stage in fields["coverage"]]}
