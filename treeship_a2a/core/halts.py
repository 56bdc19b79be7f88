"""Halts, and the one rule that says whether a request is halted."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from treeship_a2a.core.actors import (
    ANONYMOUS,
    CONTEXT,
    EVERYONE,
    ID_SCHEMES,
    TASK,
    Actors,
    Ids,
    canonical,
    id_key,
    split_claims,
)
from treeship_a2a.core.records import Record
from treeship_a2a.core.text import format_expiry, is_list_of, parse_time, text_or_none
from treeship_a2a.errors import InvalidInput

#: The kinds of work that each scope stops.
SCOPES = {
    "loops-only": frozenset({"loop"}),
    "loops-and-batch": frozenset({"loop", "batch"}),
    "global": frozenset({"loop", "batch", "task"}),
}
WORK_KINDS = ("loop", "batch", "task")
LEDGER = "ledger"
#: The `meta` keys of a halt or lift that this version understands.
KNOWN_META = frozenset(
    {"scope", "expires_at", "exempt", "by", "issue_ref", "incident_url", "caller", "approvals"}
)


class Halt(NamedTuple):
    """An order to stop, from the ledger or another `source`."""

    id: str
    actor: str
    issued_at: str | None = None
    reason: str | None = None
    halted_by: str | None = None
    scope: str = "global"
    #: Seconds since the epoch.
    expires_at: float | None = None
    exempt: frozenset[str] = frozenset()
    source: str = LEDGER
    #: The key that signed it; None for a halt from an unsigned file.
    key_id: str | None = None
    #: The file or directory that it was read from, when not the ledger.
    path: str | None = None
    #: Why it applies more widely than its author may have meant.
    warning: str | None = None
    #: False while its file may only be half written. It then refuses new work, and no more.
    stops_running: bool = True
    #: Whose conversation it is, in a halt of one.
    caller: str | None = None
    #: How many different keys must sign its lift.
    approvals: int = 1

    @property
    def names_an_id(self) -> bool:
        return self.actor.startswith(ID_SCHEMES)

    def has_expired(self, now: float) -> bool:
        return self.expires_at is not None and now >= self.expires_at

    def reaches_as_far_as(self, other: Halt) -> bool:
        """Whether this stops all that `other` does, given that both name the same actor."""
        lasts = self.expires_at is None or (
            other.expires_at is not None and self.expires_at >= other.expires_at
        )
        return (
            self.caller in (None, other.caller)
            and self.approvals >= other.approvals
            and lasts
            and SCOPES[self.scope] >= SCOPES[other.scope]
            and self.exempt <= other.exempt
        )

    def widened_by(self, other: Halt) -> Halt:
        """This halt, made to reach as far as `other` too."""
        ends = (self.expires_at, other.expires_at)
        return self._replace(
            scope=max(self.scope, other.scope, key=lambda scope: len(SCOPES[scope])),
            expires_at=None if None in ends else max(end or 0 for end in ends),
            exempt=self.exempt & other.exempt,
        )

    def to_json(self) -> dict[str, Any]:
        fields = self._asdict()
        del fields["stops_running"]
        return {
            "actor": fields.pop("actor"),
            "halt": fields.pop("id"),
            **fields,
            "expires_at": format_expiry(self.expires_at),
            "exempt": sorted(self.exempt),
            "signed": self.key_id is not None,
        }


#: A halt, the actor that it caught, and how that actor was known.
Match = tuple[Halt, str, str]


def halt_from_record(record: Record) -> Halt:
    """Read a trusted halt.v1 record. Whatever cannot be understood is taken at its widest."""
    payload, meta = record.payload, record.meta
    if is_newer := record.has_unknown_crit(KNOWN_META):
        meta = {"by": meta.get("by")}
    scope, exempt, expires_at = str(meta.get("scope")), meta.get("exempt"), None
    if isinstance(meta.get("expires_at"), str):
        with suppress(InvalidInput):
            expires_at = parse_time(meta["expires_at"])
    return Halt(
        id=record.id,
        actor=text_or_none(payload.get("actor")) or EVERYONE,
        issued_at=text_or_none(payload.get("issued_at")),
        reason=text_or_none(payload.get("reason")),
        halted_by=text_or_none(meta.get("by")),
        scope=scope if scope in SCOPES else "global",
        expires_at=expires_at,
        exempt=frozenset(meta["exempt"] if is_list_of(exempt, str) else ()),
        key_id=record.kid,
        caller=text_or_none(meta.get("caller")),
        approvals=max(meta["approvals"], 1) if type(meta.get("approvals")) is int else 1,
        warning="written by a newer version: upgrade to narrow or lift it" if is_newer else None,
    )


class HaltSet:
    """An immutable set of halts. Of several that name one actor, the first given is cited."""

    def __init__(self, halts: Iterable[Halt] = ()) -> None:
        self.all = tuple(halts)
        self._by_target: dict[str, list[Halt]] = {}
        #: The halts of single tasks and conversations, which match exactly.
        self.by_id: dict[str, list[Halt]] = {}
        for halt in self.all:
            if halt.names_an_id:
                self.by_id.setdefault(id_key(halt.actor, halt.caller), []).append(halt)
            else:
                self._by_target.setdefault(canonical(halt.actor), []).append(halt)
        self._everyone = self._by_target.get(EVERYONE, [])
        prefixes = [target[:-1] for target in self._by_target if target.endswith("/*")]
        self._shortest = min(map(len, prefixes), default=0)
        self._longest = max(map(len, prefixes), default=0)
        #: An actor that starts with none of these is under no prefix.
        self._beginnings = {prefix[: self._shortest] for prefix in prefixes}

    def standing(self, now: float) -> list[Halt]:
        """Every halt in force, oldest first."""
        in_force = (halt for halt in self.all if not halt.has_expired(now))
        return sorted(in_force, key=lambda halt: halt.issued_at or "")

    def expired_through(self, now: float) -> float:
        """The latest expiry that has passed, which shows others what this clock has ended."""
        return max(
            (halt.expires_at or 0.0 for halt in self.all if halt.has_expired(now)), default=0.0
        )

    def naming(self, target: str, now: float) -> list[Halt]:
        """The halts in force that name exactly `target`."""
        held = self._by_target.get(canonical(target), [])
        held = held or [halt for halt in self.all if halt.names_an_id and halt.actor == target]
        return [halt for halt in held if not halt.has_expired(now)]

    def covering(self, target: str, now: float) -> list[Halt]:
        """The halts in force that stop some work of `target`, itself an actor, prefix or `*`."""
        halts = dict.fromkeys((*self._at_or_above(canonical(target)), *self._everyone))
        return [h for h in halts if not h.has_expired(now) and target not in h.exempt]

    def match(self, actors: Actors, work: str, now: float, ids: Ids | None = None) -> Match | None:
        """The halt that stops `work` for these actors. One that names an actor beats `*`."""
        if not self.all:
            return None
        caller, claimed, service, _ = actors
        for actor in caller + claimed + service if caller else (*claimed, *service, ANONYMOUS):
            key = canonical(actor)
            if key in self._by_target or key[: self._shortest] in self._beginnings:
                for halt in self._at_or_above(key):
                    if _holds(halt, actors, work, now):
                        return halt, actor, _trust_in(actor, actors)
        for halt in self._everyone:
            if _holds(halt, actors, work, now):
                return halt, *principal(actors)
        for halt in self._of_ids(actors, ids) if self.by_id else ():
            if _holds(halt, actors, work, now):
                return halt, halt.actor, "claimed"
        return None

    def matching(self, actors: Actors, work: str, now: float, ids: Ids | None = None) -> list[Halt]:
        """Every halt that stops `work` for these actors."""
        names = (*actors.caller, *actors.claimed, *actors.service)
        keys = map(canonical, names if actors.caller else (*names, ANONYMOUS))
        halts = [halt for key in keys for halt in self._at_or_above(key)] + self._everyone
        halts += self._of_ids(actors, ids) if self.by_id else ()
        return [halt for halt in dict.fromkeys(halts) if _holds(halt, actors, work, now)]

    def _of_ids(self, actors: Actors, ids: Ids | None) -> list[Halt]:
        keys = id_keys(actors, ids)
        keys += [key.partition("?")[0] for key in keys if "?" in key]
        return [halt for key in keys for halt in self.by_id.get(key, ())]

    def _at_or_above(self, key: str) -> Iterator[Halt]:
        """The halts of this actor and of each prefix above it, most specific first."""
        yield from self._by_target.get(key, ())
        key = key[: self._longest]
        while key := key.rpartition("/")[0]:
            yield from self._by_target.get(key + "/*", ())


def principal(actors: Actors) -> tuple[str, str]:
    """Whom a request is best said to come from, and how that is known."""
    if actors.caller:
        return actors.caller[0], "authenticated"
    claims = (claim for claim in actors.claimed if not claim.startswith(ID_SCHEMES))
    return (claim, "claimed") if (claim := next(claims, None)) else (ANONYMOUS, "anonymous")


def id_keys(actors: Actors, ids: Ids | None) -> list[str]:
    """The keys of the tasks and conversations that work is part of, its own last."""
    keys, (task, context) = [*split_claims(actors)[1]], ids or (None, None)
    if context:
        keys.append(id_key(CONTEXT + context, principal(actors)[0]))
    return [*keys, id_key(TASK + task)] if task else keys


def _trust_in(actor: str, actors: Actors) -> str:
    if actor in actors.caller:
        return "authenticated"
    if actor in actors.claimed:
        return "token" if actor in actors.agents else "claimed"
    return "configured" if actor in actors.service else "anonymous"


def _holds(halt: Halt, actors: Actors, work: str, now: float) -> bool:
    if work not in SCOPES[halt.scope]:
        return False
    if halt.exempt and not halt.exempt.isdisjoint(actors.caller + actors.service):
        return False
    return not halt.has_expired(now)
