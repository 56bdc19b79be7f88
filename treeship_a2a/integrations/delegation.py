"""Following the tasks that a task gives to other agents through any SDK client, to recall them.

The other agent is sent an ordinary CancelTask, which says nothing of the halt or its actors.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, contextmanager, suppress
from functools import cache
from time import monotonic
from typing import Any
from urllib.parse import urlsplit

import httpx

from treeship_a2a.containment.fence import Stopped, pass_fence
from treeship_a2a.containment.owner import DELEGATION, Dispatch, Owner, Remain, current_hold
from treeship_a2a.integrations import sdk_client_internals as sdk
from treeship_a2a.integrations.protocol import FINAL, WORKING, may_hide_a_task
from treeship_a2a.integrations.refusals import SURVIVORS_KEY, causes_of, keys_in_status

logger = logging.getLogger("treeship_a2a")

#: Asks a guarded agent to stop the task as a halt would, and not only to cancel it.
STOP_HEADER = "Treeship-Stop"
#: Seconds that a stop waits to learn the id of a delegated task.
_TIME_TO_LEARN = 2.0
#: A message's id identifies its task only if it is too long to have been chosen twice.
_UNIQUE_ID_LENGTH = 16
_LOST_ANSWERS = (httpx.ReadTimeout, httpx.ReadError, httpx.RemoteProtocolError, ValueError)


class Delegation(Dispatch):
    is_in_flight = True
    #: Whether the other agent has taken the message, and whether its task now waits for input.
    _is_answered = _is_paused = False

    def __init__(self, owner: Owner, transport: Any, request: Any, context: Any) -> None:
        address = urlsplit(getattr(transport, "url", "")).netloc.rpartition("@")[2]
        self._place = f"at {address or 'another agent'}"
        self.task_id: str | None = None
        self._transport, self._request, self._context = transport, request, context
        self._caller = current_hold()
        super().__init__(owner, f"one {self._place}, whose id is not known")
        self._listen(True)
        self._name(request.message.task_id)

    def note(self, event: Any) -> None:
        task_id, state = sdk.progress_in(carrier := sdk.carrier_of(event))
        self._name(task_id)
        self._is_answered = True
        if state:
            self._is_paused = state not in WORKING | FINAL
        if state and state not in WORKING:
            self._listen(False)
        if state in FINAL:
            if keys_in_status(carrier).get(SURVIVORS_KEY, "0") == "0":
                self.drop()
            else:
                self.name = f"{self.task_id} {self._place}, which has survivors there"

    def land(self, error: BaseException | None) -> None:
        self.is_in_flight = False
        self._listen(False)
        has_failed = isinstance(error, Stopped | Exception) and not self._is_answered
        if has_failed and not any(map(_may_have_arrived, causes_of(error))):
            self.drop()

    async def recall(self) -> None:
        headers, pause = {STOP_HEADER: "1"}, 0.02
        transport = sdk.reopened(self._transport, headers)
        context = (
            self._context
            if hasattr(transport, "httpx_client")
            else sdk.with_headers(self._context, headers)
        )
        with suppress(TimeoutError):
            async with asyncio.timeout(self.owner.cleanup_ends - monotonic()):
                # Again and again: its end may take a while, and the task may close our connection.
                while self.is_alive() and (self.task_id or pause < _TIME_TO_LEARN):
                    await self._try_to_cancel(transport, context)
                    if self._is_paused:  # by its own word it is not working
                        self.drop()
                    await asyncio.sleep((pause := 3 * pause) if self.is_alive() else 0)

    async def _try_to_cancel(self, transport: Any, context: Any) -> None:
        if not self.task_id and len(self._request.message.message_id) >= _UNIQUE_ID_LENGTH:
            with suppress(Exception):  # a blocking send does not tell its id until it ends
                (task,) = await sdk.tasks_with(transport, self._request, self._context)
                self.note(task)
        tenant = getattr(self._request, "tenant", "")
        for kind, call in (("Cancel", transport.cancel_task), ("Get", transport.get_task)):
            if self.task_id and self.is_alive():
                try:
                    request = sdk.request_about(self.task_id, kind, tenant)
                    self.note(await call(request, context=context))
                except Exception as error:
                    logger.info("%sTask failed for %r: %r", kind, self.name, error)

    def _name(self, task_id: str | None) -> None:
        if task_id and not self.task_id:
            self.task_id, self.name = task_id, f"{task_id} {self._place}"
            self._listen(False)

    def _listen(self, is_listening: bool) -> None:
        self.is_listening = is_listening
        if self._caller:
            self._caller.is_listening = is_listening


@cache
def install() -> None:
    sending = {"send_message": _following_call, "send_message_streaming": _following_stream}
    sdk.wrap_transports({**sending, "get_task": _noting_end, "cancel_task": _noting_end})


def recall_all(owner: Owner) -> list[asyncio.Task[None]]:
    return [asyncio.create_task(each.recall()) for each in _delegations(owner) if owner.contains]


async def learn_of_ids(owner: Owner) -> None:
    """Cancelling a send that has not been answered would leave its task out of reach."""
    deadline = (owner.stopped_at or 0) + _TIME_TO_LEARN * owner.contains
    while monotonic() < deadline and any(each.is_listening for each in _delegations(owner)):  # noqa: ASYNC110
        await asyncio.sleep(0.01)


def are_all_beyond_reach(remains: list[Remain], recalls: list[asyncio.Task[None]]) -> bool:
    return all(kind == DELEGATION for kind, _ in remains) and all(each.done() for each in recalls)


def _may_have_arrived(error: BaseException) -> bool:
    """Whether a send's failure leaves it open that the other agent has begun on the task."""
    if isinstance(error, httpx.HTTPStatusError):
        return may_hide_a_task(error.response.status_code, error.response.headers)
    if type(error).__name__ == "AioRpcError":
        return "DEADLINE_EXCEEDED" in repr(error)
    return isinstance(error, _LOST_ANSWERS) or type(error).__name__ == "ParseError"


def _delegations(owner: Owner) -> list[Delegation]:
    return [hold for hold in owner.holds.copy() if isinstance(hold, Delegation) and hold.is_alive()]


@contextmanager
def _followed(transport: Any, request: Any, context: Any) -> Iterator[Delegation | None]:
    owner = pass_fence()
    delegation = Delegation(owner, transport, request, context) if owner else None
    failure = None
    try:
        yield delegation
    except BaseException as error:
        failure = error
        raise
    finally:
        if delegation:
            delegation.land(failure)


def _following_call(send: Any) -> Any:
    async def following(transport: Any, request: Any, **keywords: Any) -> Any:
        with _followed(transport, request, keywords.get("context")) as delegation:
            answer = await send(transport, request, **keywords)
            if delegation:
                delegation.note(answer)
        pass_fence()
        return answer

    return following


def _following_stream(send: Any) -> Any:
    async def following(transport: Any, request: Any, **keywords: Any) -> AsyncIterator[Any]:
        with _followed(transport, request, keywords.get("context")) as delegation:
            async with aclosing(send(transport, request, **keywords)) as events:
                async for event in events:
                    if delegation:
                        delegation.note(event)
                        pass_fence()
                    yield event

    return following


def _noting_end(ask: Any) -> Any:
    async def noting(transport: Any, request: Any, **keywords: Any) -> Any:
        task = await ask(transport, request, **keywords)
        for delegation in _delegations(hold.owner) if (hold := current_hold()) else ():
            if delegation.task_id == request.id:
                delegation.note(task)
        return task

    return noting
