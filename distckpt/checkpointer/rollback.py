"""Make a rollback once for each job, although every restart of the job asks for it again."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass, replace

from distckpt.checkpointer import process
from distckpt.comm import Group
from distckpt.format.manifest import Commit, Job
from distckpt.processes import ProcessId, pid_space
from distckpt.run.select import Step, check_step

MAX_LAUNCHERS = 16  # that a commit names. One of them must outlive a restart.
_resumed: set[tuple[int, str]] = set()  # a pid, and a directory that this process has resumed
_job_id: str | None = None


def set_job_id(job_id: str) -> None:
    """For a framework that restarts its workers itself. The id must stay across restarts, and be new for each job."""
    global _job_id
    _job_id = job_id


@dataclass(frozen=True)
class _RollbackRequest:
    step: str | None
    is_first: bool  # this process has not resumed the directory before


class Rollbacks:
    """The steps that this job has asked `resume` for, in this attempt and in earlier ones. For the caller's thread."""

    def __init__(self, group: Group, directory: str) -> None:
        self._group = group
        self._key = os.getpid(), directory
        self._job: Job | None = None
        self._step: str | None = None  # of the resume that is under way

    def is_made_already(self, step: object, newest: Callable[[], Commit | None]) -> bool:
        """Collective, before each resume. `newest` finds the run's latest checkpoint or snapshot, and is collective."""
        gathered = self._group.all_gather("name the job", lambda: self._messages(check_step(step)))
        jobs = gathered.distinct(Job)
        launchers = sorted({name for job in jobs for name in job.launchers})
        self._job = replace(jobs[0], launchers=tuple(launchers)) if jobs else None
        request, *differing = gathered.distinct(_RollbackRequest)
        self._step = request.step
        if differing or not (self._job and request.step and request.is_first):
            return False
        return request.step in self._made_by(newest())

    def after_resume(self, before: Job | None, latest: Commit | None) -> Job | None:
        """What the next commits are to say. `latest` is the snapshot that was resumed, or else the newest commit."""
        _resumed.add(self._key)
        earlier = before.rollbacks if before else self._made_by(latest)
        steps = tuple(dict.fromkeys(earlier if self._step is None else (*earlier, self._step)))
        if not (self._job and steps):
            return None
        return replace(self._job, launchers=self._job.launchers[:MAX_LAUNCHERS], rollbacks=steps)

    def _made_by(self, commit: Commit | None) -> tuple[str, ...]:
        """The rollbacks that a commit names, if this job made it."""
        ours, theirs = self._job, commit.job if commit else None
        if not (ours and theirs):
            return ()
        # A script that is started again by hand in one allocation has the same id, and the same count.
        was_requeued = (
            ours.slurm_id is not None and ours.slurm_id == theirs.slurm_id and ours.requeues > theirs.requeues
        )
        return theirs.rollbacks if was_requeued or set(ours.launchers) & set(theirs.launchers) else ()

    def _messages(self, step: Step) -> list[object]:
        request, job = _RollbackRequest(None if step is None else str(step), self._key not in _resumed), _this_job()
        return [request, job] if job else [request]


def _this_job() -> Job | None:
    """None if nothing would restart this process. torchrun's run id will not do, since it is the same at each start."""
    launcher, slurm_id = process.launcher(), os.environ.get("SLURM_JOB_ID")
    if not (launcher or slurm_id or _job_id):
        return None
    names = [f"{pid_space()} {ProcessId.of(launcher.pid)}"] if launcher else []
    names += [_job_id] if _job_id else []
    return Job(
        launchers=tuple(hashlib.sha256(name.encode()).hexdigest()[:16] for name in names),
        slurm_id=slurm_id and f"{os.environ.get('SLURM_CLUSTER_NAME', '')}/{slurm_id}",
        requeues=int(os.environ.get("SLURM_RESTART_COUNT") or 0),
        rollbacks=(),
    )
