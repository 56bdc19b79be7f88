"""What is worth telling, as of now. An event's id is the same whenever it is seen."""

import re
import time
from collections.abc import Iterator
from hashlib import sha256
from typing import Any

from treeship_a2a.admin.fleet import Report, read_gates
from treeship_a2a.admin.workspace import Workspace
from treeship_a2a.core.actors import EVERYONE
from treeship_a2a.core.approvals import is_override
from treeship_a2a.core.halts import LEDGER, Halt
from treeship_a2a.core.records import Record
from treeship_a2a.core.state import is_lift, tells_of_loss
from treeship_a2a.core.text import count, format_expiry, format_time, printable, to_base64url
from treeship_a2a.errors import WorkspaceError
from treeship_a2a.ledger.reader import Reader

Event = dict[str, Any]

_QUOTED_LENGTH = 300
#: What chat and mail take for a mention or for markup, unlike their full-width twins.
_MARKUP = re.compile(r"[@#<>&*`~|\[\]\\]|(?<![^\W_])_|_(?![^\W_])")
#: Any scheme but an actor's, and the dot of what could be a domain.
_LINK = re.compile(
    r"(?i)\b(?!(?:agent|human|task|context|unknown):)[a-z][a-z0-9+-]*:(?=\S)|\w\.(?=[a-z]{2})"
)


def event(kind: str, name: str, text: str, timestamp: str | None = None, **data: Any) -> Event:
    event_id = "evt_" + sha256(f"{kind} {name}".encode(errors="replace")).hexdigest()[:32]
    return {
        "id": event_id,
        "type": kind,
        "timestamp": timestamp or format_time(time.time()),
        "text": text,
        **data,
    }


def quoted(value: object) -> str:
    """Someone else's words, so that they can mention nobody, link nowhere and add no markup."""
    text = printable(value)
    text = text if len(text) <= _QUOTED_LENGTH else text[:_QUOTED_LENGTH] + "…"
    text = _MARKUP.sub(lambda found: _full_width(found[0]), text)
    return _LINK.sub(lambda found: found[0][:-1] + _full_width(found[0][-1]), text)


def name_of(actor: str) -> str:
    return "everyone" if actor == EVERYONE else quoted(actor)


def of_order(reader: Reader, order: Record) -> Event | None:
    book, signer = reader.book, reader.keyring.keys[order.kid]
    record = to_base64url(order.encode(reader.keyring.credentials(order.kid)))
    by, reason = order.meta.get("by"), order.payload.get("reason")
    who = f"by {quoted(by)} (key {quoted(signer.name)})" + (f": {quoted(reason)}" if reason else "")
    data = {"actor": order.payload.get("actor"), "by": by, "reason": reason, "record": record}
    if halt := book.issued.get(order.id):
        text = f"HALT of {name_of(halt.actor)}{_terms_of(halt)}, {who}"
        return event("halt", order.id, text, order.timestamp, **halt.to_json() | data)
    if tells_of_loss(order):
        text = f"The ledger has lost records before {order.id}, as in a rollback"
        return event("ledger_loss", order.id, text, order.timestamp, record=record)
    if not is_lift(order):
        return None
    data["halt"] = halt_id = order.lifted_halt
    actor, halt = name_of(str(data["actor"])), book.issued.get(halt_id)
    if halt and halt.approvals > 1 and book.lifts.get(halt_id) is not order:
        if order not in (given := book.approvals_of(halt_id)):
            return None
        share = f"{given.index(order) + 1} of {halt.approvals}"
        text = f"Approval {share} for lifting the halt of {actor}, {who}"
        return event("approval", order.id, text, order.timestamp, **data)
    how = ", by the root's override" if is_override(reader.keyring, order) else ""
    return event("lift", order.id, f"LIFT of {actor}{how}, {who}", order.timestamp, **data)


def of_expiry(halt: Halt) -> Event:
    text, at = f"The halt of {name_of(halt.actor)} has expired", format_expiry(halt.expires_at)
    return event("expiry", halt.id, text, at, actor=halt.actor, halt=halt.id)


def conditions(workspace: Workspace) -> Iterator[Event]:
    """What lasts a while, and is told again only after it has been over. Raises WorkspaceError."""
    snapshot, reader = workspace.sources.snapshot(), workspace.reader
    for halt in (each for each in snapshot.halts.standing(time.time()) if each.source != LEDGER):
        text = f"HALT of {name_of(halt.actor)}{_terms_of(halt)}, from {halt.source}"
        yield event("halt", halt.id, text, **halt.to_json())
    if snapshot.outage:
        raise WorkspaceError(snapshot.outage)
    if reader.follower.lost_tip:
        yield event("ledger_loss", "tail", "The ledger has lost its last records, as in a rollback")
    live, vanished = read_gates(reader)
    for gate in vanished:
        text = (
            f"{_gate(gate)} has {'died' if gate['dead'] else 'fallen silent, and may still work'}"
        )
        yield event("gate_vanished", gate["id"], text, host=gate["host"], pid=gate["pid"])
    for gate in (gate for gate in live if gate["outage"]):
        text = f"{_gate(gate)} cannot check for halts: {quoted(gate['outage'])}"
        yield event("gate_outage", gate["id"], text, host=gate["host"], pid=gate["pid"])
    for gate in live + vanished:
        yield from _survivors_on(gate)


def _survivors_on(gate: Report) -> Iterator[Event]:
    """Only once a stop has run its course, as until then they may only be cleaning up."""
    halts = [halt for halt, tasks in gate["tasks"].items() if tasks["ignored"]]
    if gate["dead"]:  # what it left belongs to no halt
        halts = [None] if gate["survivors"] else []
    for halt in halts:
        left = [each for each in gate["survivors"] if halt in each.get("halts", [None])]
        what = "; ".join(f"{each['kind']}: {each['what']}" for each in left[:3])
        text = f"{_gate(gate)} has {count(len(left), 'survivor')} that may work on: {quoted(what)}"
        yield event(
            "survivors", f"{gate['id']} {halt}", text, host=gate["host"], halt=halt, survivors=left
        )


def _gate(gate: Report) -> str:
    return f"The gate on {quoted(gate['host'])} (pid {gate['pid']})"


def _terms_of(halt: Halt) -> str:
    exempt = f" except {quoted(' '.join(sorted(halt.exempt)))}" if halt.exempt else ""
    scope = f" ({halt.scope})" if halt.scope != "global" else ""
    return exempt + scope + (f" until {format_expiry(halt.expires_at)}" if halt.expires_at else "")


def _full_width(char: str) -> str:
    return chr(ord(char) + 0xFEE0)
