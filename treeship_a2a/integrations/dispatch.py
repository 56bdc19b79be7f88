"""The check that a client makes before it sends work, and the actors that it passes on."""

from functools import lru_cache
from itertools import chain
from string import punctuation
from typing import Any
from urllib.parse import quote

from treeship_a2a.core.actors import Actors, uris_of
from treeship_a2a.core.ed25519 import parse_public_key
from treeship_a2a.errors import Refused
from treeship_a2a.gate.gate import Gate
from treeship_a2a.gate.tasks import current_run
from treeship_a2a.integrations.refusals import refusal_from
from treeship_a2a.settings import Location, PathArgument, is_strict, locate, own_actor

#: Spaces and commas separate actors in a header, and halts match them percent-encoded too.
_UNESCAPED = punctuation.replace(",", "")


class Dispatcher:
    def __init__(
        self,
        stage: str,
        *,
        actor: str | None,
        key: str | None,
        workspace: PathArgument | None,
        strict: bool | None,
    ) -> None:
        if key is not None:
            parse_public_key(key)
        self.stage = stage
        self.key = key
        self._own = uris_of(own_actor(actor))
        self._gate = _shared_gate(locate(workspace), is_strict(strict), stage)

    async def check(self, target: str | None, **details: Any) -> None:
        """Raise if our workspace halts us, the target, or anyone whose task this work is for."""
        served = _served()
        own = self._own or served.service
        # An exempt target waives nothing: its name may come from its own card.
        claimed = (*served.claimed, *served.service, *uris_of(target))
        actors = Actors(served.caller or own, claimed, own)
        await self._gate.enforce(actors, self.stage, **details)

    def headers(self) -> dict[str, str]:
        served = _served()
        own = self._own or served.service
        via = dict.fromkeys((*own[1:], *served.caller, *served.claimed, *served.service))
        headers = {
            "Treeship-Actor": _as_header(own[:1]),
            "Treeship-Via": _as_header([actor for actor in via if actor not in own[:1]]),
        }
        return {name: value for name, value in headers.items() if value}

    def raise_any_refusal(self, outcome: object, **request_ids: str | None) -> None:
        if isinstance(outcome, Refused):
            return
        if refused := refusal_from(outcome, key=self.key, **request_ids):
            raise refused from (outcome if isinstance(outcome, BaseException) else None)


def _served() -> Actors:
    """The actors of the task that this code is working on, as all of its gates know them."""
    run = current_run.get()
    known = [duty.actors for duty in run.duties] if run else []
    return Actors(*(tuple(dict.fromkeys(chain(*group))) for group in zip(*known, strict=True)))


def _as_header(actors: Any) -> str:
    return " ".join(quote(actor, safe=_UNESCAPED, errors="replace") for actor in actors)


# Orchestrators make a client for each call, and the monitor must not start and stop with each.
@lru_cache(maxsize=16)
def _shared_gate(location: Location, strict: bool, stage: str) -> Gate:
    return Gate(location, strict=strict, stages=[stage])
