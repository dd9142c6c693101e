"""The job that this process belongs to: its launcher, and when it began."""

import os
import sys
import time
from contextlib import suppress

import psutil

from distckpt.checkpointer.process.exits import has_ended_a_job
from distckpt.launcher.messages import launcher_pid


def launcher() -> psutil.Process | None:
    """The process that starts and restarts this rank, if there is one: `distckpt run` or torchrun's agent."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    parents = psutil.Process().parents()
    # A forked rank shows the fork server's environment, so the search below would stop at it.
    if ours := next((parent for parent in parents if parent.pid == launcher_pid()), None):
        return ours
    for parent in parents:
        with suppress(psutil.Error):
            if "TORCHELASTIC_RUN_ID" not in parent.environ():  # past any shell script that wraps the rank
                return parent
    return parents[0] if parents else None


def job_start_time() -> float:
    """When the job began, as a `time.time()`. Its start-up and its restarts are part of it."""
    if os.environ.get("SLURM_RESTART_COUNT", "0") != "0":
        return 0.0  # a requeued job has existed since it was submitted
    if agent := launcher():
        return _start_time(agent)
    # Without a launcher, a program that has closed one manager and makes another is running a second job.
    return time.time() if has_ended_a_job() else _start_time(psutil.Process())


def _start_time(process: psutil.Process) -> float:
    if sys.platform != "linux":
        return process.create_time()
    # Linux gives the time of the boot in whole seconds, so the start is counted back from now instead.
    since_boot = process.create_time() - psutil.boot_time()
    return time.time() - (time.clock_gettime(time.CLOCK_BOOTTIME) - since_boot)
