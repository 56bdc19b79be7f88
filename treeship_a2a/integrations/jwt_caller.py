"""A ready-made `actor=` that takes the caller from a verified bearer token."""

import asyncio
import json
import logging
import time
from collections.abc import Iterable
from contextlib import suppress
from importlib.util import find_spec
from math import inf
from pathlib import Path
from threading import Lock, Thread
from typing import Any
from urllib.parse import urlsplit

import httpx
from starlette.requests import Request
lazy from joserfc import errors, jwk, jws, jwt

from treeship_a2a.containment.owner import detached
from treeship_a2a.core.actors import uris_of
from treeship_a2a.core.text import printable
from treeship_a2a.errors import InvalidInput
from treeship_a2a.integrations.identity import Identity, Rejection
from treeship_a2a.settings import PathArgument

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
_MAX_KEYS_BYTES = 1 << 20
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
        if find_spec("joserfc") is None:
            raise ImportError("JWTCaller needs the `jwt` extra of treeship-a2a")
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
        except (
            errors.JoseError,
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            RecursionError,
        ) as error:
            return _unauthenticated(
                f"the token is not valid: {getattr(error, 'error', 'malformed')}"
            )
        return Identity(claims["sub"], _agents_in(claims))

    async def _verified_claims(self, token: str) -> Any:
        if keys := self._keys.current():
            with suppress(errors.BadSignatureError):  # as after a rotation
                return self._decode(token, keys)
        keys = await self._keys.read_anew()
        return keys and self._decode(token, keys)

    def _decode(self, token: str, keys: list[jwk.Key]) -> Any:
        header = jws.extract_compact(token.encode(), registry=self._signatures).headers()
        self._signatures.get_alg(header["alg"])
        for key in (key for key in keys if header.get("kid") in (None, key.kid)):
            with suppress(errors.JoseError):
                return jwt.decode(token, key, registry=self._signatures).claims
        raise errors.BadSignatureError


class _Keys:
    """The last good set stays in use while the issuer cannot be reached."""

    def __init__(self, source: PathArgument) -> None:
        self._source, self._lock = source, Lock()
        self._set: list[jwk.Key] | None = None
        #: When the last finished reading began.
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

    def current(self) -> list[jwk.Key] | None:
        if self._set and time.monotonic() > self._tried_at + _KEYS_LAST:
            self._start_reading()
        return self._set

    async def read_anew(self) -> list[jwk.Key] | None:
        """Many requests share one reading, and none of them takes a thread to wait for it."""
        asked_at, had_keys = time.monotonic(), bool(self._set)
        while self._tried_at < asked_at and time.monotonic() < asked_at + _FETCH_PATIENCE:
            if self._set and not had_keys:
                break
            self._start_reading()
            await asyncio.sleep(0.01)
        return self._set

    def _start_reading(self) -> None:
        if time.monotonic() > self._tried_at + _FETCH_PAUSE and self._lock.acquire(blocking=False):
            with detached():
                Thread(target=self._keep_reading, name="treeship-keys", daemon=True).start()

    def _keep_reading(self) -> None:
        began = time.monotonic()
        try:
            self._set, self._is_failing = self._read(), False
        except Exception as error:
            if not self._is_failing:
                logger.error("the issuer's keys cannot be read: %s", printable(repr(error)))
            self._is_failing = True
        finally:
            self._tried_at = began
            self._lock.release()

    def _read(self) -> list[jwk.Key]:
        data = self._fetch() if self._is_url else Path(self._source).read_bytes()
        keys = []
        for fields in json.loads(data)["keys"]:
            with suppress(errors.JoseError, ValueError, LookupError):  # the others may be usable
                keys.append(jwk.import_key(fields))
        if not keys:
            raise ValueError("it holds no usable key")
        return keys

    def _fetch(self) -> bytes:
        data, deadline = b"", time.monotonic() + _FETCH_PATIENCE
        with httpx.stream("GET", str(self._source), timeout=_FETCH_PATIENCE) as response:
            for chunk in response.raise_for_status().iter_bytes():
                if len(data := data + chunk) > _MAX_KEYS_BYTES or time.monotonic() > deadline:
                    raise TimeoutError("they are too long, or too slow to come")
        return data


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
