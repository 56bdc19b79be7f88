"""Who a request comes from, and whom it claims to act for."""

from collections.abc import Awaitable, Callable, Iterable
from inspect import isawaitable
from itertools import islice
from typing import Any, NamedTuple

from starlette.requests import Request
from starlette.types import Scope

from treeship_a2a.core.actors import uris_of
from treeship_a2a.errors import Refused, Unavailable

ACTOR_HEADER, VIA_HEADER = b"treeship-actor", b"treeship-via"
#: For all of a request's Treeship-Actor and Treeship-Via headers together.
MAX_CLAIM_BYTES, MAX_CLAIMS = 32 * 1024, 256


class Identity(NamedTuple):
    """What a verifying `actor=` found."""

    name: str | None = None
    #: The URIs of the agents that act for it.
    agents: tuple[str, ...] = ()
    rejection: Rejection | None = None


class Rejection(NamedTuple):
    """Why a request's work is turned away, whatever is halted."""

    status: int
    message: str

    def error(self) -> Refused:
        return Unavailable(self.message) if self.status == 503 else Rejected(self)


class Rejected(Refused):
    label = "invalid"
    retryable = False

    def __init__(self, rejection: Rejection) -> None:
        super().__init__(rejection.message)
        self.status = rejection.status


ActorCallable = Callable[[Request], Awaitable[str | Identity | None] | str | None]
TOO_MANY_CLAIMS = Rejection(
    431,
    f"Treeship-Actor and Treeship-Via may hold {MAX_CLAIMS} names and "
    f"{MAX_CLAIM_BYTES} bytes together",
)


def read_claims(
    headers: Iterable[tuple[bytes, bytes]], room: int = MAX_CLAIM_BYTES
) -> tuple[tuple[str, ...], bool]:
    """The claimed actors, the caller's own first, and whether they passed a limit."""
    own: list[str] = []
    via: list[str] = []
    for name, value in headers:
        if name in (ACTOR_HEADER, VIA_HEADER):
            text = value[: max(room, 0)].decode(errors="replace")
            room -= len(value) + 1
            if name == ACTOR_HEADER:
                own.append(text)
            else:
                via += text.split()
    if not own and not via:
        return (), room < -1
    if len(own) == 1 and not via and "," not in own[0]:
        return uris_of(own[0]), room < -1
    # A proxy may join repeated headers with commas, which a URI may also hold.
    words = own + via
    names = dict.fromkeys(filter(None, ",".join(words).split(",")))
    joined = {word: None for word in words if "," in word}
    kept = (*islice(names, MAX_CLAIMS), *islice(joined, MAX_CLAIMS))
    claimed = tuple({uri: None for name in kept for uri in uris_of(name)})
    return claimed, room < -1 or max(len(names), len(joined)) > MAX_CLAIMS


def identity_of(user: Any) -> Identity:
    """MCP's OAuth names its user after the client, though the token may name a person."""
    is_mcps = type(user).__module__.startswith("mcp.")
    if subject := is_mcps and getattr(user.access_token, "subject", None):
        return Identity(subject, uris_of(name_of(user)))
    return Identity(name_of(user))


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


async def ask_for_name(name_caller: ActorCallable, scope: Scope) -> Identity:
    name: Any = name_caller(Request(scope))
    if name is not None and not isinstance(name, str) and isawaitable(name):
        name = await name
    if name is None or isinstance(name, str | Identity):
        return name if isinstance(name, Identity) else Identity(name)
    raise TypeError(f"it must return text or None, not {type(name).__name__}")
