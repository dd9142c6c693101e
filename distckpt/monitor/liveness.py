"""Whether an attempt whose record has no ending is still running."""

import os

from distckpt.monitor.attempts import Attempt, Process
from distckpt.processes import ProcessId, pid_space

KEEPALIVE_SECONDS = 15.0  # a running attempt writes its record about this often even if nothing changes
SILENT_SECONDS = 4 * KEEPALIVE_SECONDS


def this_process() -> Process:
    return Process(pid_space(), os.getpid(), ProcessId.of(os.getpid()).started / 100)


def is_running(attempt: Attempt, now: float) -> bool:
    """On its own machine the process tells. From elsewhere, only the age of its record does."""
    if attempt.process and attempt.process.machine == pid_space():
        return ProcessId(attempt.process.pid, round(attempt.process.created * 100)).is_running()
    return now - attempt.updated < SILENT_SECONDS
