"""Who a request comes from, and whom it claims to act for."""

import sys
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any, NamedTuple

from treeship_a2a.core.actors import Actors, uris_of
from treeship_a2a.gate.gate import Gate

ACTOR_HEADER, VIA_HEADER = b"treeship-actor", b"treeship-via"
#: For all of a request's Treeship-Actor and Treeship-Via headers together.
MAX_CLAIM_BYTES = 32 * 1024
#: Where a request's scope and its task's call context keep their admissions.
ADMISSION_KEY = "treeship_a2a.admission"


class Admission(NamedTuple):
    """What the middleware hands the executor guard: the SDK itself drops repeated headers.

    Plain data, as apps copy and log the call context that holds it.
    """

    gate_id: int
    actors: Actors
    has_credentials: bool


#: One for each middleware that the request has passed, outermost first.
current_admissions: ContextVar[tuple[Admission, ...]] = ContextVar(ADMISSION_KEY, default=())


def read_claims(
    headers: Iterable[tuple[bytes, bytes]], room: int = MAX_CLAIM_BYTES
) -> tuple[tuple[str, ...], bool]:
    """The claimed actors, the caller's own first, and whether they passed the size limit."""
    own: list[str] = []
    via: list[str] = []
    for name, value in headers:
        if name not in (ACTOR_HEADER, VIA_HEADER):
            continue
        text = value[: max(room, 0)].decode(errors="replace")
        room -= len(value) + 1
        # A proxy may join repeated headers with commas, which a URI may also hold.
        for whole in (text,) if name == ACTOR_HEADER else text.split():
            for claim in (*whole.split(","), whole) if "," in whole else (whole,):
                (own if name == ACTOR_HEADER else via).extend(uris_of(claim))
    return tuple(dict.fromkeys(own + via)) if own or via else (), room < -1


def name_of(user: Any) -> str | None:
    """The name of a Starlette user: its `identity`, else its `display_name`."""
    if user is None or isinstance(user, str):
        return user
    if not getattr(user, "is_authenticated", True):
        return None
    for attribute in ("identity", "display_name"):
        try:
            name = getattr(user, attribute, None)
        except NotImplementedError:  # as BaseUser raises
            continue
        if name is not None and name != "":
            return str(name)
    return None


def warn_if_credentials_went_unused(gate: Gate, admission: Admission, actors: Actors) -> None:
    if admission.has_credentials and not actors.caller:
        gate.warn_once(
            "a request has an Authorization header but no authenticated caller, so a halt "
            "of that caller cannot bind it: pass actor= to HaltMiddleware"
        )


def admissions_of(call: Any) -> tuple[Admission, ...]:
    """How the task with this SDK call context was admitted, if any middleware saw it."""
    if call is not None and ADMISSION_KEY in call.state:
        return tuple(call.state[ADMISSION_KEY])
    return current_admissions.get()


def actors_on_receipt(call: Any, admission: Admission | None) -> Actors:
    """The middleware's actors, with those that the SDK's call context adds."""
    actors = admission.actors if admission else Actors()
    if call is None:
        return actors
    if not call.state.get(ADMISSION_KEY):
        # No middleware has enforced the size limit, so a claim past it must still count.
        claimed, _ = read_claims(_headers_of(call.state), sys.maxsize)
        actors = actors._replace(claimed=tuple(dict.fromkeys(actors.claimed + claimed)))
    name = _user_name(call.user)
    if not name or (user := uris_of(name)) == actors.caller:
        return actors
    # Beside an identity, the SDK's name is a display name, which must earn no exemption.
    if actors.caller:
        return actors._replace(claimed=actors.claimed + user)
    return actors._replace(caller=user)


def _user_name(user: Any) -> str | None:
    try:
        return str(user.user_name) if user.is_authenticated else None
    except (AttributeError, NotImplementedError):  # the SDK wraps whatever scope["user"] holds
        return None


def _headers_of(state: Any) -> list[tuple[bytes, bytes]]:
    headers = [(n, v.encode("latin-1", "replace")) for n, v in state.get("headers", {}).items()]
    if grpc_context := state.get("grpc_context"):
        metadata = grpc_context.invocation_metadata() or ()
        headers += [(name, value.encode()) for name, value in metadata if isinstance(value, str)]
    return [(name.lower().encode(), value) for name, value in headers]
