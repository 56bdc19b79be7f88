"""Following a task's jobs in an APScheduler scheduler that the app runs for all its tasks."""

import logging
import sys
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from treeship_a2a.containment.fence import Stopped, pass_fence
from treeship_a2a.containment.owner import SCHEDULED_JOB, Hold, detached, working_for
from treeship_a2a.patching import patch

logger = logging.getLogger("treeship_a2a")


class _Scheduled(Hold):
    def is_alive(self) -> bool:
        """Once fenced it is never run again, though it stays in its store, which is the app's."""
        return super().is_alive() and not self.owner.is_fenced


#: By scheduler, and then by the job's id.
_jobs: WeakKeyDictionary[Any, dict[str, _Scheduled]] = WeakKeyDictionary()


def install() -> None:
    if schedulers := sys.modules.get("apscheduler.schedulers.base"):
        patch(schedulers.BaseScheduler, "add_job", _noting_job)
        patch(sys.modules["apscheduler.executors.base"].BaseExecutor, "submit_job", _running_job)


def _noting_job(add_job: Any) -> Any:
    def noting(scheduler: Any, *arguments: Any, **keywords: Any) -> Any:
        owner = pass_fence()
        with scheduler._jobstores_lock:  # or a job that is due at once would start unnoted
            job = add_job(scheduler, *arguments, **keywords)
            if replaced := _jobs.get(scheduler, {}).pop(job.id, None):
                replaced.drop()
            if owner:
                hold = _jobs_of(scheduler)[job.id] = _Scheduled(owner, SCHEDULED_JOB, job.name)
                owner.holds.add(hold)
                if replaced:
                    is_anothers = replaced.owner.conversation != owner.conversation
                    hold.is_shared = replaced.is_shared or is_anothers
        return job

    return noting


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
    def running(executor: Any, job: Any, *arguments: Any) -> Any:
        hold = _jobs.get(executor._scheduler, {}).get(job.id)
        if hold is None or hold.is_shared:
            with detached():  # the scheduler's timer has the context of whoever last woke it
                return submit(executor, job, *arguments)
        if hold.owner.is_fenced and not hold.told_at:
            logger.warning("not running the job %r, which a halted task added", job.name)
        with working_for(hold), suppress(Stopped):
            pass_fence()
            submit(executor, job, *arguments)
        for started in hold.owner.holds.copy():
            if started.starter is hold:  # it is the scheduler's code, but runs the task's
                started.is_library = False
        return None

    return running
