"""One piece of work: checked on receipt, run as an owner of its own, and stopped by a halt.

The fence is up and the reaper at work by the time that a stop gets here. What is left is to ask the
work to cancel, to wait, and to say in a receipt and to the caller what has ended.
"""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Coroutine
from contextlib import nullcontext
from time import monotonic
from typing import Any, NamedTuple

import anyio

from treeship_a2a.containment import wrapping
from treeship_a2a.containment.asyncio_tasks import cancel_if_due, start_for
from treeship_a2a.containment.fence import CLEANUP_TIME
from treeship_a2a.containment.owner import EXECUTOR, Hold, Remain, detached
from treeship_a2a.core.actors import Actors, parent_among
from treeship_a2a.core.receipts import Verdict
from treeship_a2a.core.reports import HEARSAY
from treeship_a2a.core.text import count
from treeship_a2a.errors import Halted, Refused, Unavailable
from treeship_a2a.gate.gate import Gate
from treeship_a2a.gate.tasks import Run
from treeship_a2a.integrations import delegation
from treeship_a2a.integrations.identity import Rejection
from treeship_a2a.integrations.protocol import FINAL
from treeship_a2a.integrations.refusals import RELAYED_KEY, SURVIVORS_KEY, refusal_from

logger = logging.getLogger("treeship_a2a")

#: Seconds that work has to end once the time for cleanup is up.
_LAST_CHANCE = 0.5


class _Pace:
    """Spreads out a crowd's answers, which would keep the loop from all else for seconds."""

    _next = 0.0

    async def take_turn(self) -> None:
        wait = self._next - monotonic()
        self._next = max(self._next, monotonic()) + 0.002
        if wait > 0:
            await asyncio.sleep(wait)


_answers = _Pace()
_stops: set[asyncio.Task[None]] = set()


class Subject(NamedTuple):
    """A task as one gate knows it."""

    gate: Gate
    actors: Actors
    doubt: str | None = None
    rejection: Rejection | None = None


class Ending(NamedTuple):
    """What the caller is told in place of a result."""

    state: str
    text: str
    metadata: dict[str, str]
    refused: Refused | None = None


class Job(ABC):
    """How one framework's work is run, asked to cancel, and answered for."""

    name: str
    task_id: str | None
    conversation: object
    #: Whether the work is done by another program, whose word for its end must do.
    is_remote = False

    @property
    @abstractmethod
    def details(self) -> dict[str, Any]:
        """What names it in a receipt."""

    @property
    def state(self) -> str | None:
        """The task's state as the work last published it, if it has."""
        return None

    def progress(self) -> tuple[bool, bool]:
        """Once the work has returned: whether its task goes on, and could still be cancelled."""
        return False, False

    @abstractmethod
    def work(self, run: Run) -> Coroutine[Any, Any, Any]: ...

    @abstractmethod
    async def end(self, ending: Ending) -> None: ...

    async def ask_to_cancel(self) -> None:
        return None

    def pass_on_cancellation(self, task: asyncio.Task[Any]) -> None:
        task.cancel()


class ScopedJob(Job):
    """For a framework on anyio, whose cancellation a shield in the work can hold off."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._function, self._arguments, self._scope = function, arguments, anyio.CancelScope()

    async def work(self, run: Run) -> Any:
        with self._scope:
            return await self._function(*self._arguments)
        raise asyncio.CancelledError

    def pass_on_cancellation(self, task: asyncio.Task[Any]) -> None:
        self._scope.cancel()


async def supervise(subjects: list[Subject], job: Job) -> Any:
    """The work's result, or None if the job was ended in its place."""
    contains = all(subject.gate.contains for subject in subjects)
    run = Run(job.task_id, job.conversation, contains=contains)
    try:
        if await admits(run, subjects, job):
            if not job.is_remote:
                wrapping.install(type(run.loop).__module__)
                delegation.install()
            return await _Supervision(run, job).outcome()
    finally:
        if not run.has_begun:
            run.unlist()


async def admits(run: Run, subjects: list[Subject], job: Job) -> bool:
    """List the run with each gate. If one objects, end the job with its refusal."""
    refused: Refused | None = None
    cause = None
    for gate, actors, doubt, rejection in subjects:
        await gate.started()
        decision = gate.take_on(run, actors, doubt)
        if isinstance(decision, Verdict):
            cause = run.duties[-1], decision
            break
        if rejection or (decision and not refused):
            refused = rejection.error() if rejection else Unavailable()
    if cause := cause or run.stopped_by:
        if not run.has_begun:
            run.unlist()
        refused = await cause[0].gate.refuse(cause[1], "receipt", **job.details)
    if refused:
        # A task that has ended could not take the retry that `unavailable` asks for.
        state = "input-required" if refused.retryable and job.state else "rejected"
        text = f"{refused}. The work was not done; this is not a result."
        await job.end(Ending(state, text, refused.metadata(), refused))
    return refused is None


class _Supervision:
    def __init__(self, run: Run, job: Job) -> None:
        self._run, self._job = run, job
        self._stopping: asyncio.Task[None] | None = None
        self._wake: asyncio.Future[None] | None = None
        self._hold = Hold(run, EXECUTOR, job.name)
        # A task of its own, so that work that will not end can be left behind.
        self._task = start_for(self._hold, job.work(run))
        self._task.add_done_callback(self._note_return)
        run.on_stop = self._begin_stop
        run.begin()

    async def outcome(self) -> Any:
        run, task, cancellation = self._run, self._task, None
        while not (self._stopping.done() if self._stopping else run.has_returned):
            self._wake = run.loop.create_future()
            try:
                # anyio would cancel us again at every turn of the loop.
                with anyio.CancelScope(shield=True) if cancellation else nullcontext():
                    await self._wake
            except asyncio.CancelledError as error:
                cancellation = error
                if not run.stopped_at:  # a halted caller's CancelTask must not cut cleanup short
                    self._job.pass_on_cancellation(task)
        if cancellation and (self._stopping or task.cancelled()):
            raise cancellation
        if self._stopping:
            return None
        try:
            return task.result()
        except Exception as error:
            if not await self._relays(error):
                raise

    def _note_return(self, task: asyncio.Task[Any]) -> None:
        run, has_failed = self._run, task.cancelled() or task.exception()
        if run.stopped_at:  # it may not have been begun yet
            self._begin_stop()
        self._hold.drop()
        if not run.stopped_at:
            run.progress = None if has_failed else self._job.progress
            run.review()
            failure = "canceled" if task.cancelled() else "failed"
            run.end(failure if has_failed else self._job.state or "completed")
        run.has_returned = True
        self._rouse()

    def _rouse(self, _: object = None) -> None:
        if self._wake and not self._wake.done():
            self._wake.set_result(None)

    async def _relays(self, error: Exception) -> bool:
        """If the work failed of another agent's refusal, end it so, and "do not retry" arrives."""
        refused, job = refusal_from(error), self._job
        if not isinstance(refused, Halted) or job.state in FINAL:
            return False
        text = f"{refused}. Work that this task needed was halted; this is not a result."
        await job.end(Ending("canceled", text, {**refused.metadata(), RELAYED_KEY: "true"}))
        return True

    def _begin_stop(self) -> None:
        if self._stopping is None:
            with detached():
                self._stopping = asyncio.create_task(self._stop())
            _stops.add(self._stopping)
            self._stopping.add_done_callback(_stops.discard)
            self._stopping.add_done_callback(self._rouse)

    async def _stop(self) -> None:
        run, job = self._run, self._job
        try:
            recalls = delegation.recall_all(run)
            if not run.is_finished:
                await self._ask()
            await delegation.learn_of_ids(run)
            run.asking_ends = 0.0
            cancel_if_due(self._hold)
            survivors = await self._wait_for_end(recalls)
            if run.is_finished and not run.found and not survivors:
                return
            halted = await self._sign_receipt(survivors)
            run.is_settled = True
            if not run.is_finished and job.state not in FINAL:
                await _answers.take_turn()
                await job.end(_ending_of_stop(halted, survivors, job))
        except Exception:
            logger.exception("the caller of the stopped task %r could not be told", job.task_id)
        finally:
            run.end("stopped, with survivors" if run.remains() else "stopped")
            run.is_settled, run.on_stop = True, None

    async def _ask(self) -> None:
        """What it starts here is its cleanup's, and passes the fence while the time lasts."""
        hold = Hold(self._run.cleanup or self._run, EXECUTOR, f"the cancel() of {self._job.name}")
        hold.told_at = self._run.stopped_at
        asking = start_for(hold, self._ask_within_time())
        asking.add_done_callback(hold.drop)
        await asyncio.wait([asking], timeout=CLEANUP_TIME)

    async def _ask_within_time(self) -> None:
        try:
            async with asyncio.timeout(self._run.cleanup_ends - monotonic()):
                await self._job.ask_to_cancel()
        except Exception as error:
            if not _says_unsupported(error):
                logger.exception("cancel() failed for the stopped task %r", self._job.task_id)

    async def _wait_for_end(self, recalls: list[asyncio.Task[None]]) -> list[Remain]:
        run, pause = self._run, 0.002
        await asyncio.wait([self._task], timeout=0.1)
        while (remains := run.remains()) and monotonic() < run.cleanup_ends + _LAST_CHANCE:
            if delegation.are_all_beyond_reach(remains, recalls):
                break
            await asyncio.sleep(pause := min(2 * pause, 0.1))
        for kind, what in remains:
            logger.error("a stop has not ended the %s %r of task %r", kind, what, run.task_id)
        return remains

    async def _sign_receipt(self, survivors: list[Remain]) -> Halted | None:
        run, task = self._run, self._task
        if not run.stopped_by:
            return None
        if not task.done():
            outcome = "ignored_cancellation"
        elif survivors:
            outcome = "left_survivors"
        else:
            was_told = self._hold.told_at or task.cancelled() or task.exception()
            outcome = "ended" if was_told or run.found[EXECUTOR] == 0 else "finished_first"
        surviving = Counter(kind for kind, _ in survivors)
        account = {"ended": dict(run.found - surviving), "survivors": dict(surviving)}
        duty, verdict = run.stopped_by
        lineage = {"context_id": run.ids[1], "parent_task_id": parent_among(duty.actors.claimed)}
        details = {**self._job.details, **lineage, **account, "contained": run.contains}
        if self._job.is_remote and not survivors:
            outcome, details["note"] = "reported", f"the task's end is {HEARSAY}"
        return await duty.gate.refuse(verdict, "running", executor=outcome, **details)


def _ending_of_stop(halted: Halted | None, survivors: list[Remain], job: Job) -> Ending:
    kinds = Counter(kind for kind, _ in survivors)
    named = ", ".join(count(number, kind) for kind, number in sorted(kinds.items()))
    rest = f"Some of its work may go on ({named})" if kinds else "All of its work has ended"
    if job.is_remote and not kinds:
        rest = f"Its end is {HEARSAY}"
    cause = halted or "The agent that delegated this task has stopped it, or its server has"
    text = f"{cause}. What the task had done by then stands. {rest}; this is not a result."
    keys = halted.metadata() if halted else {}
    return Ending("canceled", text, {**keys, SURVIVORS_KEY: str(len(survivors))}, halted)


def _says_unsupported(error: Exception) -> bool:
    """Many executors' `cancel` only raises, each in words of its own."""
    said = f"{error!r} {getattr(error, 'error', '')!r}".lower().replace(" ", "")
    return any(word in said for word in ("unsupported", "notsupport", "notimplemented"))
