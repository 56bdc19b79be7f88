"""Sealing sessions, and exporting a sealed one as a package."""

from collections.abc import Iterator
from typing import Any

from treeship_a2a.admin.terms import checked_text, operator_name
from treeship_a2a.admin.workspace import Workspace
from treeship_a2a.core.audit import context_terms
from treeship_a2a.core.records import KEY, MAX_DIGESTS, SESSION, Record
from treeship_a2a.core.state import pruned_by
from treeship_a2a.core.text import parse_time, to_base64url, without_empty
from treeship_a2a.errors import InvalidInput, OrderRejected, WorkspaceError
from treeship_a2a.ledger.base import Search
from treeship_a2a.ledger.reader import Reader


def list_sessions(workspace: Workspace) -> list[dict[str, Any]]:
    """Oldest first; the last one is open."""
    reader = workspace.reader
    reader.refresh()
    seals = _session_records(reader, "seal")
    sessions, pruned = [], pruned_sessions(reader)
    for start in _session_records(reader, "start").values():
        seal = seals.get(start.session)
        sessions.append(
            {
                "session": start.session,
                "name": start.payload.get("name"),
                "open": seal is None,
                "started_at": start.timestamp,
                "sealed_at": seal.timestamp if seal else None,
                "seal": seal.id if seal else None,
                "pruned": start.session in pruned,
                "first_seq": start.seq,
                "records": (seal.seq if seal else reader.follower.tip.seq) - start.seq + 1,
            }
        )
    return sessions


def seal_session(
    workspace: Workspace, next_name: str | None = None, *, accept_loss: bool = False
) -> tuple[Record, Record]:
    """Seal the open session and start the next, in one commit. Returns (seal, start)."""
    reader, name = workspace.reader, checked_text("session's name", next_name)
    follower = reader.follower
    reader.refresh()
    # The long scan comes before the lock, so that servers keep refusing meanwhile.
    scanned_to = follower.tip.seq
    cited = reader.ledger.cited_halts(Search(follower.session.seq if follower.session else -1))
    with workspace.writer.appending("lift") as pen, reader.lock:
        if not accept_loss:
            reader.require_whole()
        cited |= reader.ledger.cited_halts(Search(scanned_to), pen.query)
        start = follower.session
        context = [order.digest for order in _context(reader, start, cited)] if start else []
        payload = {
            "action": "seal",
            "head": pen.head,
            "count": pen.seq - (start.seq if start else 0) + 1,
            **context_terms(context)[-1 if len(context) > MAX_DIGESTS else 0],
            "written_off": list(follower.faults),
        }
        seal = pen.add(SESSION, without_empty(payload), {"by": operator_name(None)})
        return seal, pen.start_session(name)


def find_seal(workspace: Workspace, session: str) -> Record:
    """The seal of the session with this id, or of the latest with this name."""
    for each in reversed(list_sessions(workspace)):
        if session in (each["session"], each["name"]):
            if each["open"]:
                raise OrderRejected(f"{each['session']} is still open: run `session close`")
            if each["pruned"]:
                raise OrderRejected(f"{each['session']} was pruned: its package is in the archive")
            return workspace.reader.book.orders[each["seal"]]
    raise InvalidInput(f"there is no session {session!r:.80}: see `session list`")


def pruned_sessions(reader: Reader) -> dict[str, Record]:
    """The record of each pruning, by the session's id."""
    orders = (o for o in reader.book.orders.copy().values() if o.digest in reader.follower.held)
    return {str(order.payload.get("session")): order for order in orders if pruned_by(order)}


def seal_as_text(workspace: Workspace, seal: Record) -> str:
    return to_base64url(seal.encode(workspace.reader.keyring.credentials(seal.kid)))


def package_records(workspace: Workspace, seal: Record) -> Iterator[bytes]:
    """The earlier orders that the seal names, then the session from its start to the seal."""
    reader = workspace.reader
    by_digest = {order.digest: order for order in reader.book.orders.copy().values()}
    first, context = seal.seq - seal.payload["count"], seal.payload.get("context", ())
    if "context_digest" in seal.payload:
        start = _session_records(reader, "start")[seal.session]
        cited = reader.ledger.cited_halts(Search(first, seal.seq))
        context = [order.digest for order in _context(reader, start, cited)]
    for digest in context:
        if digest not in by_digest:
            raise WorkspaceError(f"the ledger has lost an order that {seal.session} needs")
        yield by_digest[digest].encode()
    for row in reader.ledger.rows(Search(after_seq=first - 1, before_seq=seal.seq + 1)):
        yield row.record


def _session_records(reader: Reader, action: str) -> dict[str, Record]:
    held = reader.follower.held
    orders = (
        o for o in reader.book.orders.copy().values() if o.kind == SESSION and o.digest in held
    )
    return {order.session: order for order in orders if order.action == action}


def _context(reader: Reader, start: Record, cited: set[str]) -> list[Record]:
    """What a package needs from before its session: keys, and the halts that reach into it."""
    book, held = reader.book, reader.follower.held
    began = parse_time(start.timestamp)

    def is_earlier(order: Record | None) -> bool:
        return order is not None and held.get(order.digest, start.seq) < start.seq

    needed = {order.id for order in book.orders.values() if order.kind == KEY}
    for halt in book.issued.values():
        lift = book.lifts.get(halt.id)
        # A refusal decided just before a lift can be written after the next seal.
        if halt.id in cited or not (is_earlier(lift) or halt.has_expired(began)):
            needed.update([halt.id], (each.id for each in book.lifts_given.get(halt.id, ())))
    earlier = [order for order in book.orders.values() if order.id in needed and is_earlier(order)]
    return sorted(earlier, key=lambda order: held[order.digest])
