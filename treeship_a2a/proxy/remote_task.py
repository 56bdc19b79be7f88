"""A task at the upstream, followed from its request until the agent says that it has ended."""

import asyncio
import json
import re
from collections import Counter, deque
from contextlib import suppress
from time import monotonic, time
from typing import Any

import aiohttp

from treeship_a2a.containment.owner import DELEGATION, REMOTE_TASK, Hold
from treeship_a2a.core.reports import PRESUMED_WORKING_FOR
from treeship_a2a.errors import Halted
from treeship_a2a.gate.tasks import Run
from treeship_a2a.integrations.delegation import STOP_HEADER
from treeship_a2a.integrations.protocol import (
    FINAL,
    leaves_work_going,
    may_hide_a_task,
    response_for,
    task_id_in,
)
from treeship_a2a.integrations.refusals import SURVIVORS_KEY
from treeship_a2a.integrations.supervisor import Ending, Job
from treeship_a2a.proxy.calls import completed_by
from treeship_a2a.proxy.dialects import Call, Progress, progress_in
from treeship_a2a.proxy.exchange import HELD_BYTES, JSON, Exchange
from treeship_a2a.proxy.questions import ask, says_not_found, task_begun_by
from treeship_a2a.proxy.upstream import without

_END_OF_EVENT = re.compile(rb"\r\n\r\n|\n\n|\r\r")
_STREAM = [(b"content-type", b"text/event-stream")]
#: Seconds between two questions about a task, at first and at most.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 5.0
#: Seconds that a stop, or a request that broke off, waits to learn the task's id.
_TIME_TO_LEARN = 1.5
#: For how many seconds, and among how many latest, a task that has no id is taken to go on.
_UNNAMED_FOR, _UNNAMED_KEPT = 3600, 1000
#: A message's id identifies its task only if it is too long to have been chosen twice.
_UNIQUE_ID_LENGTH = 16

#: How many tasks that are followed began with each message id.
_messages: Counter[str | None] = Counter()
#: When the latest paused tasks paused, by the agent's clock.
_paused_at: dict[str, float] = {}
_PAUSES_KEPT = 10_000
_unnamed: deque[asyncio.Event] = deque()
#: What goes on after its request was answered. The loop holds tasks only weakly.
background: set[asyncio.Task[Any]] = set()


class RemoteTask(Job):
    name, is_remote = "the proxy's request", True
    _run: Run
    _hold: Hold

    def __init__(self, exchange: Exchange, call: Call) -> None:
        self._exchange, self._call = exchange, call
        self.task_id, self.conversation = call.task_id, call.context_id
        # So that the answer can be read.
        exchange.headers = without(exchange.headers, "accept-encoding")
        #: With the caller's credentials, which live no longer than this does.
        self._headers = without(exchange.headers, "content-", "accept", "digest", "idempotency")
        self._progress = Progress(call.task_id, call.context_id)
        self._is_between_events = self._has_survivors = False
        #: Whether "input required" is known not to be the state that a follow-up found its task in.
        self._has_moved_on = False
        #: Whether the agent denies that there is such a task, as it would to a lapsed token.
        self._is_hidden = False
        self._began_at, self._last_pause = time(), _paused_at.pop(call.task_id or "", None)
        exchange.may_end_with = self._may_end_with

    @property
    def details(self) -> dict[str, Any]:
        return {"task_id": self._progress.task_id, "message_id": self._call.message_id}

    @property
    def state(self) -> str | None:
        """After a stop, what the agent says no longer reaches the caller."""
        return None if hasattr(self, "_run") and self._run.stopped_at else self._progress.state

    async def work(self, run: Run) -> None:
        self._run, self._hold = run, Hold(run, REMOTE_TASK, "at the upstream")
        run.holds.add(self._hold)
        _messages[message_id := self._call.message_id] += 1
        try:
            await self._exchange.relay(self._pass_on)
            if not run.stopped_at:
                self._exchange.is_over.set()
            if self._may_go_on() and await self._learn_id():
                await self._follow()
            elif self._may_go_on():
                await _presume_working()
        finally:
            _messages[message_id] -= 1
            if not _messages[message_id]:
                del _messages[message_id]
            if not run.stopped_at:
                self._hold.drop()

    async def ask_to_cancel(self) -> None:
        if not hasattr(self, "_hold"):
            return
        is_named = self._may_go_on() and await self._learn_id()
        self._exchange.hang_up()  # some servers end a blocking send only with its connection
        if not self._may_go_on():
            self._hold.drop()
        elif is_named:
            background.add(task := asyncio.create_task(self._insist()))
            task.add_done_callback(background.discard)
        else:
            self._give_up("one at the upstream, whose id is not known")

    async def end(self, ending: Ending) -> None:
        exchange, call = self._exchange, self._call
        if exchange.is_over.is_set():
            return
        if self._is_between_events and self._progress.task_id:
            await exchange.finish(
                b"data: %b\n\n" % call.final_answer(self._progress, ending, is_update=True)
            )
        elif ending.state == "canceled" and self._progress.task_id and not exchange.has_begun:
            body = call.final_answer(self._progress, ending, is_update=False)
            await exchange.answer(
                200, *((b"data: %b\n\n" % body, _STREAM) if call.is_stream else (body, JSON))
            )
        elif self._is_between_events or not exchange.has_begun:
            work = (
                call._replace(is_stream=False).as_work() if exchange.has_begun else call.as_work()
            )
            status, body, headers = response_for(work, ending.refused or Halted(None))
            if exchange.has_begun:
                kind = b"event: error\n" if call.is_rest else b""
                await exchange.finish(b"%bdata: %b\n\n" % (kind, body))
            else:
                await exchange.answer(status, body, headers)

    def _may_go_on(self) -> bool:
        """An agent may go on by itself once it has been authorised, but not without input."""
        state = self._progress.state
        is_waiting = state == "input-required" and (self._has_moved_on or not self._call.task_id)
        return self._exchange.is_sent and state not in FINAL and not is_waiting

    def _may_end_with(self, tail: bytes) -> bool:
        self._call = call = completed_by(self._call, tail)
        self._progress = Progress(call.task_id, call.context_id)
        self._run.learn_ids(self._progress[:2])
        return not self._run.stopped_at

    async def _pass_on(self, response: aiohttp.ClientResponse) -> None:
        if response.status >= 300:
            is_open = may_hide_a_task(response.status, response.headers)
            self._note(Progress(state=None if is_open else "rejected"))
            await self._exchange.pass_on(response)
        elif response.content_type == "text/event-stream":
            await self._pass_on_events(response)
        else:
            await self._pass_on_document(response)

    async def _pass_on_document(self, response: aiohttp.ClientResponse) -> None:
        exchange, head, chunks = self._exchange, b"", response.content
        while len(head) <= HELD_BYTES and not chunks.at_eof():
            head += await chunks.readany()
        if is_whole := chunks.at_eof():
            self._note_json(head)
            if not self._progress.state and not task_id_in(head):
                self._note(Progress(state="completed"))
        else:
            self._note(Progress(task_id_in(head)))
        self._has_moved_on |= not self._call.is_returned_at_once
        if self._run.stopped_at:
            return
        await exchange.begin(response.status, exchange.headers_of(response))
        if is_whole:
            await exchange.finish(head)
            return
        await exchange.write(tail := head)
        async for chunk in chunks.iter_any():
            await exchange.write(chunk)
            tail = tail[-HELD_BYTES // 16 :] + chunk
        self._note(
            Progress(task_id_in(tail), state=None if leaves_work_going(head, tail) else "completed")
        )
        await exchange.finish()

    async def _pass_on_events(self, response: aiohttp.ClientResponse) -> None:
        """Whole events, so that the stream can end with ours. A huge one passes unread."""
        exchange, pending, is_huge = self._exchange, b"", False
        if not self._run.stopped_at:
            headers = [
                each for each in exchange.headers_of(response) if each[0] != b"content-length"
            ]
            await exchange.begin(response.status, headers)
            self._is_between_events = True
        async for chunk in response.content.iter_any():
            pending += chunk
            *events, rest = _END_OF_EVENT.split(pending)
            for event in events[is_huge:]:
                if data := [line[5:] for line in event.splitlines() if line.startswith(b"data:")]:
                    self._note_json(b"\n".join(data))
            if len(rest) > HELD_BYTES and not is_huge:
                self._note(Progress(task_id_in(rest)))
            is_huge = (is_huge and not events) or len(rest) > HELD_BYTES
            cut = len(pending) - (min(len(rest), 3) if is_huge else len(rest))
            whole, pending = pending[:cut], pending[cut:]
            if whole and not self._run.stopped_at:
                self._is_between_events = not is_huge
                await exchange.write(whole)
        self._has_moved_on = True
        if not self._run.stopped_at:
            await exchange.finish(pending)

    def _note_json(self, data: bytes) -> None:
        with suppress(ValueError, RecursionError):
            self._note(progress_in(json.loads(data)))

    def _note(self, news: Progress) -> None:
        """A message or an error amid a task's events does not end that task."""
        before = self._progress
        if not news.task_id and before.state:
            return
        self._has_moved_on |= news.state == "working" or self._is_since_the_request(news)
        if news.state == "input-required" and news.task_id and news.since:
            _paused_at[news.task_id] = news.since
            if len(_paused_at) > _PAUSES_KEPT:
                del _paused_at[next(iter(_paused_at))]
        self._progress = Progress._make(new or old for new, old in zip(news, before, strict=True))
        if self._progress[:2] != before[:2]:
            self._run.learn_ids(self._progress[:2])

    def _is_since_the_request(self, news: Progress) -> bool:
        """By the agent's clock where we have seen the task pause, and otherwise by ours."""
        return (news.since or 0) > (self._last_pause or self._began_at)

    async def _learn_id(self) -> bool:
        """A blocking send does not tell its task's id until it ends, and 0.3 cannot list tasks."""
        call, deadline = self._call, monotonic() + _TIME_TO_LEARN
        is_unique = (
            len(call.message_id or "") >= _UNIQUE_ID_LENGTH and _messages[call.message_id] < 2
        )
        while not self._progress.task_id and self._may_go_on() and monotonic() < deadline:
            task = (
                is_unique
                and not call.is_old
                and await task_begun_by(self._exchange.upstream, call, self._headers)
            )
            # One that has ended may be an earlier attempt with that id.
            news = progress_in(task)
            if task and (news.state not in FINAL or self._is_since_the_request(news)):
                self._note(news)
            else:
                await asyncio.sleep(0.2)
        return bool(self._progress.task_id)

    async def _follow(self) -> None:
        pause = _FIRST_PAUSE
        while self._may_go_on() and time() < self._began_at + self._worth_following_for():
            await asyncio.sleep(pause)
            await self._ask_about("GetTask", historyLength=0)
            pause = min(1.5 * pause, _LONGEST_PAUSE)

    def _worth_following_for(self) -> float:
        is_doubtful = self._is_hidden or self._progress.state == "input-required"
        return _UNNAMED_FOR if is_doubtful else PRESUMED_WORKING_FOR

    async def _insist(self) -> None:
        pause, deadline = 0.02, monotonic() + PRESUMED_WORKING_FOR
        self._headers.append((STOP_HEADER, "1"))
        while monotonic() < deadline and self._may_go_on():
            await self._ask_about("CancelTask")
            if self._may_go_on():
                await self._ask_about("GetTask", historyLength=0)
            if self._is_hidden:
                break
            if self._may_go_on():
                await asyncio.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
        if self._is_hidden:
            self._give_up("one that the upstream no longer shows to its caller")
        elif self._has_survivors:
            self._give_up("one that has survivors at the upstream")
        else:
            self._hold.drop()

    def _give_up(self, name: str) -> None:
        """Its end will not be seen, so it counts against this halt alone."""
        self._run.found.pop(REMOTE_TASK, None)
        self._hold.kind, self._hold.name = DELEGATION, name

    async def _ask_about(self, method: str, **terms: Any) -> None:
        upstream, task_id = self._exchange.upstream, self._progress.task_id
        answer = await ask(upstream, self._call, self._headers, method, id=task_id, **terms)
        if (news := progress_in(answer)).task_id == task_id:
            self._note(news)
            self._is_hidden = False
            self._has_survivors = bool(re.search(f"'{SURVIVORS_KEY}': '[1-9]", str(answer)))
        elif says_not_found(answer) and {"authorization", "cookie"} & dict(self._headers).keys():
            self._is_hidden = True
        elif says_not_found(answer):  # as after the agent's restart
            self._note(self._progress._replace(state="failed"))


async def _presume_working() -> None:
    _unnamed.append(released := asyncio.Event())
    if len(_unnamed) > _UNNAMED_KEPT:
        _unnamed.popleft().set()
    with suppress(TimeoutError):
        await asyncio.wait_for(released.wait(), _UNNAMED_FOR)
