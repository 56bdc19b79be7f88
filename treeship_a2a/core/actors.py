"""Actor URIs, what a halt may name, and the actors that one request stands for."""

import re
from collections.abc import Sequence
from hashlib import sha256
from typing import NamedTuple
lazy from urllib.parse import quote, unquote

from treeship_a2a.errors import InvalidInput

EVERYONE = "*"
ANONYMOUS = "unknown://anonymous"
#: What a halt of one task, and of one conversation, begins with.
TASK, CONTEXT = ID_SCHEMES = "task://", "context://"
MAX_ID_LENGTH = 256
#: The joiners of Persian and of emoji, and the spaces that are no ASCII.
_PART_OF_NAMES = str.maketrans("", "", "\u200c\u200d\xa0\u3000")
MAX_TARGET_LENGTH = 1024
#: Longer than any target, so a name cut to this length still falls under the same halts.
MAX_RECORDED_LENGTH = 4 * MAX_TARGET_LENGTH


class Actors(NamedTuple):
    """The actors of one request, as URIs, by how far they are trusted."""

    caller: tuple[str, ...] = ()
    claimed: tuple[str, ...] = ()
    service: tuple[str, ...] = ()
    #: Those of `claimed` that a verified token names as its agents.
    agents: tuple[str, ...] = ()


#: A task's id and its context's.
Ids = tuple[str | None, str | None]


def short_id(name: str) -> str:
    """The id itself, or if that is too long or cannot be typed, a name that stands for it alone."""
    if len(name) <= MAX_ID_LENGTH and name.isprintable() and name == name.strip():
        return name
    digest = sha256(name.encode(errors="surrogatepass")).hexdigest()[:32]
    return f"{''.join(filter(str.isalnum, name[:64]))}~{digest}"


def id_key(target: str, owner: str | None = None) -> str:
    """How a task or a conversation is matched, and named in a header. Clients choose the ids of
    conversations, so one of those can also name the caller that it belongs to.
    """
    scheme, _, name = target.partition("://")
    key = f"{scheme}://{quote(short_id(name), safe='')}"
    return f"{key}?caller={quote(caller_key(owner), safe='', errors='replace')}" if owner else key


def caller_key(actor: str) -> str:
    """One spelling for both URIs of a bare name."""
    return canonical(actor[:MAX_RECORDED_LENGTH]).removeprefix("agent://").removeprefix("human://")


def split_claims(actors: Actors) -> tuple[Actors, tuple[str, ...]]:
    """Set apart the claimed keys of the tasks and conversations that a request was delegated by."""
    keys = tuple(claim for claim in actors.claimed if claim.startswith(ID_SCHEMES))
    if keys:
        actors = actors._replace(claimed=tuple(each for each in actors.claimed if each not in keys))
    return actors, keys


def parent_among(keys: Sequence[str]) -> str | None:
    """The id of the task that delegated last."""
    tasks = [key.removeprefix(TASK) for key in keys if key.startswith(TASK)]
    return unquote(tasks[-1])[:MAX_ID_LENGTH] if tasks else None


def acted_for(actors: Actors) -> list[str]:
    """The claims, with each actor once, and none that is the caller's own name."""
    own = {*map(caller_key, actors.caller)}
    first: dict[str, str] = {}
    for claim in actors.claimed:
        first.setdefault(caller_key(claim), claim)
    return [first[key] for key in first if key not in own and not key.startswith(ID_SCHEMES)]


def canonical(actor: str) -> str:
    """The spelling under which halts and lifts match."""
    if "%" in actor:
        actor = unquote(actor)
    return actor.strip().casefold().rstrip("/")


def uris_of(name: str | None) -> tuple[str, ...]:
    """The URIs that a name stands for: itself, or both kinds when it is bare."""
    name = name.strip() if name else ""
    if "://" in name:
        return (name,)
    return ("agent://" + name, "human://" + name) if name else ()


def parse_target(text: str) -> str:
    """Check what an operator asked to halt or lift: a URI, a prefix or `*`."""
    target = text.strip()
    if target == EVERYONE:
        return target
    if len(target) > MAX_TARGET_LENGTH:
        raise InvalidInput(f"an actor has at most {MAX_TARGET_LENGTH} characters")
    if not target.translate(_PART_OF_NAMES).isprintable():
        raise InvalidInput(f"the actor {target!r} holds a control or invisible character")
    scheme, _, name = target.partition("://")
    if f"{scheme.lower()}://" in ID_SCHEMES and name:
        return f"{scheme.lower()}://{name}"
    if "://" not in target:
        name = re.sub(r"^(agent|human):/?", "", target) or "NAME"
        is_id = re.fullmatch("[0-9a-f-]{36}", name)
        meant = f"{TASK}{name} or {CONTEXT}{name}" if is_id else f"agent://{name}"
        meant = "'*'" if name.lower() in ("all", "everyone", "everybody", "everything") else meant
        raise InvalidInput(
            f"{target!r} is not an actor URI (agent://NAME, human://NAME or '*'): "
            f"did you mean {meant}?"
        )
    key = canonical(target)
    if not re.fullmatch(r"[a-z][a-z0-9+.-]*://\S.*", key):
        raise InvalidInput(f"{target!r} is not an actor URI like agent://NAME")
    if re.search(r"[,; ]\s*[a-z][a-z0-9+.-]*://", key):
        raise InvalidInput(f"{target!r} looks like several actors: give one at a time")
    # Taken literally, any other star would halt nobody and still report success.
    if "*" in key.removesuffix("/*"):
        raise InvalidInput(f"{target!r}: a star must end a path, as in agent://acme/*")
    return target


def exempt_uri(name: str) -> str:
    """The URI that an exemption names. A free-form id is an agent."""
    return uris_of(name)[0]


def parse_exemption(text: str) -> str:
    if not text.strip() or "*" in text:
        raise InvalidInput(f"an exemption names one actor exactly, which {text!r} does not")
    return parse_target(exempt_uri(text))
