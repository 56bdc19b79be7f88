"""A ready-made `actor=` that takes the caller from a verified bearer token."""

import asyncio
import json
import logging
import time
from collections.abc import Iterable
from contextlib import suppress
from math import inf
from pathlib import Path
from threading import Lock, Thread
from typing import Any
from urllib.parse import urlsplit

import httpx
from starlette.requests import Request

from treeship_a2a.containment.owner import detached
from treeship_a2a.core.actors import uris_of
from treeship_a2a.core.text import printable
from treeship_a2a.errors import InvalidInput
from treeship_a2a.integrations.identity import Identity, Rejection
from treeship_a2a.settings import PathArgument

try:
    from joserfc import errors, jwk, jws, jwt
except ImportError as error:
    raise ImportError(f"JWTCaller needs the `jwt` extra of treeship-a2a: {error}") from None

logger = logging.getLogger("treeship_a2a")

#: None with a shared secret, which a public set of keys would give away.
ALGORITHMS = frozenset(
    {f"{family}{bits}" for family in ("RS", "PS", "ES") for bits in (256, 384, 512)}
    | {"EdDSA", "Ed25519"}
)
#: Seconds after which the keys are read again, and before which an unknown one does not do that.
_KEYS_LAST, _FETCH_PAUSE = 300.0, 1.0
_FETCH_PATIENCE = 5.0
#: Seconds by which the issuer's clock may run ahead. An expiry gets none.
_SKEW = 60
_MAX_TOKEN_BYTES, _MAX_ACTORS = 16_384, 16
_SCOPE_KEY = "treeship_a2a.identity"


class JWTCaller:
    """Names the token's subject as the caller, and the agents in `azp` and `act` as acting for it.

    Args:
        jwks: The issuer's keys: an https URL, an http one on loopback, or a file.
        issuer, audience: What `iss` must be, and `aud` must hold.
        algorithms: Those that a token may be signed with.
    """

    def __init__(
        self,
        jwks: PathArgument,
        *,
        issuer: str,
        audience: str,
        algorithms: Iterable[str] = ("RS256", "ES256", "EdDSA"),
    ) -> None:
        allowed = [algorithms] if isinstance(algorithms, str) else [*algorithms]
        if not issuer or not audience:
            raise InvalidInput("tokens need both an issuer and an audience to be checked against")
        if not allowed or not ALGORITHMS.issuperset(allowed):
            raise InvalidInput(f"the algorithms are some of {', '.join(sorted(ALGORITHMS))}")
        self._keys = _Keys(jwks)
        # Issuers add headers of their own, and tokens with many groups are long.
        self._signatures = jws.JWSRegistry(algorithms=allowed, strict_check_header=False)
        self._signatures.max_header_length = _MAX_TOKEN_BYTES
        self._claims = jwt.JWTClaimsRegistry(
            leeway=_SKEW,
            iss={"essential": True, "value": issuer},
            aud={"essential": True, "value": audience},
            sub={"essential": True},
            exp={"essential": True},
        )

    async def __call__(self, request: Request) -> Identity:
        known: dict[JWTCaller, Identity] = request.scope.setdefault(_SCOPE_KEY, {})
        if self not in known:  # it is asked several times, and the token may expire between them
            known[self] = await self._identify(request.headers.getlist("authorization"))
        return known[self]

    async def _identify(self, headers: list[str]) -> Identity:
        scheme, _, token = (headers[0] if len(headers) == 1 else "").strip().partition(" ")
        if scheme.lower() != "bearer" or len(token) > _MAX_TOKEN_BYTES:
            return _unauthenticated("a task needs one Authorization header, with a bearer token")
        try:
            claims = await self._verified_claims(token.strip())
            if claims is None:
                return Identity(rejection=Rejection(503, "the issuer's keys cannot be read"))
            self._claims.validate(claims)
            if claims["exp"] <= time.time() or not claims["sub"].strip():
                return _unauthenticated("the token has expired, or has no subject")
        except (errors.JoseError, ValueError, TypeError, AttributeError, RecursionError) as error:
            return _unauthenticated(
                f"the token is not valid: {getattr(error, 'error', 'malformed')}"
            )
        return Identity(claims["sub"], _agents_in(claims))

    async def _verified_claims(self, token: str) -> Any:
        if keys := self._keys.current():
            with suppress(errors.InvalidKeyIdError, errors.BadSignatureError):  # a rotation, maybe
                return jwt.decode(token, keys, registry=self._signatures).claims
        keys = await self._keys.read_anew()
        return keys and jwt.decode(token, keys, registry=self._signatures).claims


class _Keys:
    """The last good set stays in use while the issuer cannot be reached."""

    def __init__(self, source: PathArgument) -> None:
        self._source, self._lock = source, Lock()
        self._set: jwk.KeySet | None = None
        self._tried_at, self._is_failing = -inf, False
        self._is_url = isinstance(source, str) and "://" in source
        if self._is_url:
            parts = urlsplit(str(source))
            is_local = parts.hostname in ("127.0.0.1", "localhost", "::1")
            if parts.scheme != "https" and not (parts.scheme == "http" and is_local):
                raise InvalidInput(
                    "the keys' URL must be https, or whoever is between could forge tokens"
                )
            return
        self._source = Path(source).absolute()
        try:
            self._set = self._read()
        except Exception as error:
            raise InvalidInput(f"{source} cannot be read as a JWKS: {error}") from None

    def current(self) -> "jwk.KeySet | None":
        if self._set and time.monotonic() > self._tried_at + _KEYS_LAST:
            self._start_reading()
        return self._set

    async def read_anew(self) -> "jwk.KeySet | None":
        """Many requests share one reading, and none of them takes a thread to wait for it."""
        asked_at = time.monotonic()
        while self._tried_at < asked_at and time.monotonic() < asked_at + _FETCH_PATIENCE:
            self._start_reading()
            await asyncio.sleep(0.01)
        return self._set

    def _start_reading(self) -> None:
        if time.monotonic() > self._tried_at + _FETCH_PAUSE and self._lock.acquire(blocking=False):
            with detached():
                Thread(target=self._keep_reading, name="treeship-keys", daemon=True).start()

    def _keep_reading(self) -> None:
        try:
            self._set, self._is_failing = self._read(), False
        except Exception as error:
            if not self._is_failing:
                logger.error("the issuer's keys cannot be read: %s", printable(repr(error)))
            self._is_failing = True
        finally:
            self._tried_at = time.monotonic()
            self._lock.release()

    def _read(self) -> "jwk.KeySet":
        if self._is_url:
            data = httpx.get(str(self._source), timeout=_FETCH_PATIENCE).raise_for_status().content
        else:
            data = Path(self._source).read_bytes()
        return jwk.KeySet.import_key_set(json.loads(data))


def _unauthenticated(why: str) -> Identity:
    return Identity(rejection=Rejection(401, why))


def _agents_in(claims: dict[str, Any]) -> tuple[str, ...]:
    """`act` nests, with one level for each agent that passed the work on (RFC 8693)."""
    names, actor = [claims.get("azp")], claims.get("act")
    while isinstance(actor, dict) and len(names) < _MAX_ACTORS:
        names.append(actor.get("sub"))
        actor = actor.get("act")
    uris = (uris_of(name)[:1] for name in names if isinstance(name, str))
    return tuple(dict.fromkeys(uri for each in uris for uri in each))
