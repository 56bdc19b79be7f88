"""Sending events. A URL may hold a secret, so neither it nor a library's error is ever shown."""

import hmac
import json
import logging
import time
from base64 import b64decode, b64encode
from hashlib import sha256
from threading import Event as Flag

import httpx

from treeship_a2a.errors import InvalidInput
from treeship_a2a.watch.events import Event
from treeship_a2a.watch.outbox import Outbox

logger = logging.getLogger("treeship_a2a")

#: Seconds that a receiver has to answer, and between tries at most.
_PATIENCE, _LONGEST_PAUSE = 10.0, 60.0
_ESSENTIALS = ("id", "type", "timestamp", "text")
_GOOD_NEWS = ("lift", "expiry", "test")


class Receiver:
    def __init__(self, number: int, url: str, secret: str | None) -> None:
        scheme, separator, _ = url.partition("://")
        kind = f" ({scheme:.12})" if separator and scheme.isalnum() else ""
        self.name = f"receiver {number}{kind}"
        #: What the outbox knows it by.
        self.key = sha256(url.encode(errors="replace")).hexdigest()
        self._url, self._secret, self._apprise = url, secret and _signing_key(secret), None
        if scheme.lower() in ("http", "https"):
            try:
                is_usable = bool(httpx.URL(url).host)
            except httpx.InvalidURL:
                is_usable = False
        else:
            try:
                import apprise
            except ImportError:
                raise InvalidInput(
                    f"{self.name} needs the `notify` extra of treeship-a2a"
                ) from None
            logging.getLogger("apprise").disabled = True
            self._apprise = apprise.Apprise()
            is_usable = self._apprise.add(url)
        if not is_usable:
            raise InvalidInput(f"{self.name} is neither an http(s) URL nor one that Apprise knows")

    def send(self, message: Event) -> str | None:
        """Why it did not arrive, or None."""
        try:
            if self._apprise is None:
                problem = self._post(message)
                if problem == "HTTP 413":  # or it would hold up all later ones for good
                    return self._post({name: message[name] for name in _ESSENTIALS})
                return problem
            kind = "info" if message["type"] in _GOOD_NEWS else "failure"
            title, body = f"treeship-a2a: {message['type']}", f"{message['text']}\n{message['id']}"
            is_sent = self._apprise.notify(body, title, kind, body_format="text")
        except Exception as error:
            return type(error).__name__
        return None if is_sent else "Apprise could not send it"

    def deliver_from(self, outbox: Outbox, stopping: Flag) -> None:
        failures = 0
        while not stopping.wait(min(0.1 * 2**failures, _LONGEST_PAUSE)):
            if waiting := outbox.next_for(self.key):
                if (problem := self.send(waiting[1])) is None:
                    outbox.done(waiting[0])
                elif not failures:
                    logger.error("%s fails, and will be tried again: %s", self.name, problem)
                failures = min(failures + 1, 10) if problem else 0

    def _post(self, message: Event) -> str | None:
        body, now = json.dumps(message).encode(), str(int(time.time()))
        headers = {
            "content-type": "application/json",
            "webhook-id": message["id"],
            "webhook-timestamp": now,
        }
        if self._secret:
            signature = hmac.digest(
                self._secret, f"{message['id']}.{now}.".encode() + body, "sha256"
            )
            headers["webhook-signature"] = f"v1,{b64encode(signature).decode()}"
        with httpx.stream(
            "POST", self._url, content=body, headers=headers, timeout=_PATIENCE
        ) as response:
            return None if response.is_success else f"HTTP {response.status_code}"


def _signing_key(secret: str) -> bytes:
    try:
        return b64decode(secret.removeprefix("whsec_"), validate=True)
    except ValueError:
        raise InvalidInput("$TREESHIP_A2A_WEBHOOK_SECRET is `whsec_` and base64") from None
