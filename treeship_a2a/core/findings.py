"""What an audit learns on its way, kept in bounded memory."""

from collections import Counter
from contextlib import suppress
from typing import Any

from treeship_a2a.core.approvals import is_override
from treeship_a2a.core.ed25519 import key_id
from treeship_a2a.core.halts import LEDGER
from treeship_a2a.core.keys import Key
from treeship_a2a.core.receipts import STAGES, who_was_refused
from treeship_a2a.core.records import HALT, KEY, Record
from treeship_a2a.core.state import UNCHAINED, OrderBook, is_recovery, tells_of_loss
from treeship_a2a.core.stretches import Case, Stretch
from treeship_a2a.core.text import parse_time, to_json
from treeship_a2a.errors import InvalidInput

MAX_ROWS = 1000
OTHERS = "(others)"
_MAX_BUCKETS, _MAX_NAMES = 120, 20
_BUCKET_WIDTHS = (1, 5, 30, 60, 300, 1800, 3600, 21600, 86400, 604800)


class Findings:
    def __init__(self) -> None:
        self.timeline: list[dict[str, Any]] = []
        self.refusals = self.summarised = self.vouched = self.ignored_cancellations = 0
        #: Stopped tasks whose receipts do not say what became of their threads and processes.
        self.unaccounted = 0
        #: Those that were stopped behind a proxy.
        self.reported = 0
        self.by_actor: Counter[tuple[str, str, str, str]] = Counter()
        self.by_stage: Counter[str] = Counter()
        self.by_halt: Counter[str] = Counter()
        #: Refusals under halts from outside the ledger, by source.
        self.attested: Counter[str] = Counter()
        self.not_understood: Counter[str] = Counter()
        self._stopped: Counter[str] = Counter()
        self._not_stopped: Counter[str] = Counter()
        #: When each source outside the ledger first had work refused.
        self.attested_from: dict[str, str] = {}
        self._width = 1
        self._buckets: Counter[int] = Counter()

    def note_order(self, book: OrderBook, order: Record, signer: Key, origin: str) -> None:
        """`origin` is `chain`, `earlier` (a past session), `recovered` or `joined` (unchained)."""
        payload = order.payload
        event = {
            "event": str(order.action),
            "id": order.id,
            "seq": order.seq,
            "timestamp": order.timestamp,
            "origin": origin,
            "by": order.meta.get("by"),
            "key_id": signer.id,
            "key_name": signer.name,
        }
        if order.id in book.issued:
            event |= {**book.issued[order.id].to_json(), "event": "halt"}
            event |= {
                name: order.meta.get(name) for name in ("issue_ref", "incident_url", UNCHAINED)
            }
        elif order.kind == HALT:
            event |= {name: payload.get(name) for name in ("actor", "halt", "reason")}
            halt = book.issued.get(order.lifted_halt)
            event["honoured"] = book.lifts.get(order.lifted_halt) is not None
            event["override"] = is_override(book.keyring, order)
            if halt and not event["honoured"] and order in (given := book.approvals_of(halt.id)):
                event |= {"event": "approval", "approved": len(given), "approvals": halt.approvals}
        elif order.kind == KEY:
            public = payload.get("public_key")
            event["key"] = key_id(public) if isinstance(public, bytes) else payload.get("key_id")
            event |= {name: payload.get(name) for name in ("name", "rights")}
        else:
            event |= {"session": order.session, "name": payload.get("name")}
            if order.action == "prune":
                event["session"] = payload.get("session")
            if is_recovery(order) and not tells_of_loss(order):
                event["event"] = "join"
        self.timeline.append(to_json(event))

    def note_case(self, case: Case, refusals: int, first_at: str) -> None:
        stage = case.stage if case.stage in STAGES else "other"
        refused, trust = who_was_refused(case.actor, case.trust, case.caller, case.claimant)
        is_ours = case.source in (LEDGER, None)
        row = (
            str(refused),
            stage,
            str(trust)[:20],
            case.halt if is_ours else f"{case.source!s:.40}",
        )
        if row not in self.by_actor and len(self.by_actor) >= MAX_ROWS:
            row = (OTHERS, stage, "various", "")
        self.by_actor[row] += refusals
        self.by_stage[stage] += refusals
        self.refusals += refusals
        if is_ours:
            self.by_halt[case.halt] += refusals
            if stage == "running":
                has_ended = case.executor in ("ended", "reported")
                (self._stopped if has_ended else self._not_stopped)[case.halt] += refusals
        else:
            if len(self.attested_from) < _MAX_NAMES:
                self.attested_from.setdefault(row[-1], first_at)
            _count(
                self.attested,
                f"{case.source!s:.40}" + (" (unsigned)" if case.unsigned else ""),
                refusals,
            )
        if case.executor == "reported":
            self.reported += refusals
        elif case.executor not in (None, "ended"):
            self.ignored_cancellations += refusals
        if stage == "running" and case.contained is None:
            self.unaccounted += refusals

    def note_unknown(self, what: str) -> None:
        _count(self.not_understood, what[:80], 1)

    def note_stretch(self, stretch: Stretch) -> None:
        self.summarised += stretch.summarised
        self.vouched += stretch.vouched
        for second, count in stretch.seconds.items():
            with suppress(InvalidInput):
                self._buckets[int(parse_time(second + "Z")) // self._width * self._width] += count
        while (
            self._buckets and max(self._buckets) - min(self._buckets) > _MAX_BUCKETS * self._width
        ):
            self._width = next((w for w in _BUCKET_WIDTHS if w > self._width), 4 * self._width)
            narrow, self._buckets = self._buckets, Counter()
            for start, count in narrow.items():
                self._buckets[start // self._width * self._width] += count

    def to_json(self) -> dict[str, Any]:
        for event in self.timeline:
            if event["event"] == "halt":
                event["refusals"] = self.by_halt[event["id"]]
                event["stopped"] = self._stopped[event["id"]]
                event["not_stopped"] = self._not_stopped[event["id"]]
        return {
            "timeline": self.timeline,
            "refusals": {
                "total": self.refusals,
                "by_stage": dict(self.by_stage.most_common()),
                "by_actor": [
                    {"actor": actor, "stage": stage, "trust": trust, "under": under, "count": count}
                    for (actor, stage, trust, under), count in self.by_actor.most_common()
                ],
                "other_sources": self.attested_from,
                "bucket_seconds": self._width,
                "over_time": sorted(self._buckets.items()),
            },
        }


def _count(counter: Counter[str], name: str, number: int) -> None:
    counter[name if name in counter or len(counter) < _MAX_NAMES else OTHERS] += number
