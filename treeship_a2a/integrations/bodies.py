"""A request's body as it goes by, kept in case a halt makes us classify it."""

from starlette.types import Message, Receive, Scope

from treeship_a2a.integrations.protocol import (
    MAX_BODY_BYTES,
    Work,
    classify,
    looks_like_a_task,
)

#: How much is kept of a body that nothing objects to, so that a large upload costs no memory.
_KEPT_WHILE_CLEAR = 1 << 20


class Body:
    __slots__ = ("is_complete", "limit", "messages", "size")

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.size = 0
        self.limit = _KEPT_WHILE_CLEAR
        self.is_complete = False

    def add(self, message: Message) -> None:
        if self.size <= self.limit:
            self.messages.append(message)
        self.size += len(message.get("body", b""))
        self.is_complete = message["type"] == "http.request" and not message.get("more_body")

    def outgrows_limit(self, message: Message) -> bool:
        return self.size <= self.limit < self.size + len(message.get("body", b""))

    def keep_all(self) -> None:
        if self.size <= self.limit:
            self.limit = MAX_BODY_BYTES

    async def read(self, receive: Receive) -> Receive:
        """Read to the end, the limit or a disconnect. Returns what gives the app the same."""
        self.keep_all()
        while not self.is_complete and self.size <= self.limit:
            self.add(await receive())
            if self.messages[-1]["type"] != "http.request":
                break
        pending = self.messages[::-1]

        async def replay() -> Message:
            return pending.pop() if pending else await receive()

        return replay

    def work(self, scope: Scope) -> Work | None:
        """What it would start. One too large to classify counts as work, and a broken one not."""
        if self.size > self.limit:
            return classify(scope["path"], None)
        if not self.is_complete:
            return None
        return classify(scope["path"], self._data(), is_compressed=_is_compressed(scope))

    def is_task(self, scope: Scope) -> bool:
        """Whether it plainly starts work that runs. Cheap for the app's other requests."""
        work = self.work(scope) if looks_like_a_task(scope["path"], self._data()) else None
        return work is not None and (work.is_task or self.size > self.limit)

    def _data(self) -> bytes:
        return b"".join([message.get("body", b"") for message in self.messages])


def _is_compressed(scope: Scope) -> bool:
    codings = (value for name, value in scope["headers"] if name == b"content-encoding")
    return any(coding.strip().lower() not in (b"", b"identity") for coding in codings)
