"""Following a task's jobs in an APScheduler scheduler that the app runs for all its tasks."""

import logging
import sys
from contextlib import suppress
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

from treeship_a2a.containment.fence import Stopped, pass_fence
from treeship_a2a.containment.owner import (
    SCHEDULED_JOB,
    Dispatch,
    Hold,
    Owner,
    detached,
    working_for,
)
from treeship_a2a.patching import patch

logger = logging.getLogger("treeship_a2a")


class _Scheduled(Hold):
    #: Stands for the job in a store that other processes may read.
    stored: Dispatch | None = None

    def is_alive(self) -> bool:
        """Once fenced it is never run again, though it stays in its store, which is the app's."""
        return super().is_alive() and not self.owner.is_fenced

    def drop(self, _: object = None) -> None:
        super().drop()
        if self.stored:
            self.stored.drop()


#: By scheduler, and then by the job's id.
_jobs: WeakKeyDictionary[Any, dict[str, _Scheduled]] = WeakKeyDictionary()


def install() -> None:
    if schedulers := sys.modules.get("apscheduler.schedulers.base"):
        patch(schedulers.BaseScheduler, "add_job", _noting_job)
        patch(schedulers.BaseScheduler, "modify_job", _noting_change)
        patch(sys.modules["apscheduler.executors.base"].BaseExecutor, "submit_job", _running_job)


def _noting_job(add_job: Any) -> Any:
    def noting(scheduler: Any, *arguments: Any, **keywords: Any) -> Any:
        owner, job_id = pass_fence(), keywords.get("id")
        with scheduler._jobstores_lock:  # or a job that is due at once would start unnoted
            is_new = owner and not (job_id and scheduler.get_job(job_id))
            job = add_job(scheduler, *arguments, **keywords)
            earlier = _jobs.get(scheduler, {}).pop(job.id, None)
            if owner and (is_new or (earlier and earlier.owner.conversation == owner.conversation)):
                _follow(scheduler, job, owner)
            if earlier:
                earlier.drop()
        return job

    return noting


def _noting_change(modify_job: Any) -> Any:
    def noting(scheduler: Any, *arguments: Any, **keywords: Any) -> Any:
        """A job that another conversation has changed is the process's."""
        owner, job = pass_fence(), modify_job(scheduler, *arguments, **keywords)
        hold = _jobs.get(scheduler, {}).get(job.id)
        if owner and hold and hold.owner.conversation != owner.conversation:
            _jobs[scheduler].pop(job.id, None)
            hold.drop()
        return job

    return noting


def _follow(scheduler: Any, job: Any, owner: Owner) -> None:
    hold = _jobs_of(scheduler)[job.id] = _Scheduled(owner, SCHEDULED_JOB, job.name)
    owner.holds.add(hold)
    store = scheduler._jobstores.get(job._jobstore_alias)
    if store and not isinstance(store, sys.modules["apscheduler.jobstores.memory"].MemoryJobStore):
        what = f"the stored job {job.id}, which another process or a restart may run"
        hold.stored = Dispatch(owner, what)


def _jobs_of(scheduler: Any) -> dict[str, _Scheduled]:
    def forget(event: Any) -> None:
        for job_id in [event.job_id] if hasattr(event, "job_id") else [*jobs]:
            if hold := jobs.pop(job_id, None):
                hold.drop()

    if (jobs := _jobs.get(scheduler, {})) or scheduler in _jobs:
        return jobs
    events = sys.modules["apscheduler.events"]
    scheduler.add_listener(forget, events.EVENT_JOB_REMOVED | events.EVENT_ALL_JOBS_REMOVED)
    return _jobs.setdefault(scheduler, jobs)


def _running_job(submit: Any) -> Any:
    def running(executor: Any, job: Any, *arguments: Any) -> None:
        hold = _jobs.get(executor._scheduler, {}).get(job.id)
        if hold is None:
            with detached():  # the scheduler's timer has the context of whoever last woke it
                submit(executor, job, *arguments)
        elif not hold.owner.is_fenced:
            with working_for(hold), suppress(Stopped):
                submit(executor, job, *arguments)
            for started in hold.owner.holds.copy():
                if started.starter is hold:  # it is the scheduler's code, but runs the task's
                    started.is_library = False
        elif hold.told_at is None:
            hold.told_at = monotonic()
            logger.warning("not running the job %r, which a halted task added", job.name)

    return running
