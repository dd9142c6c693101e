"""Whether an attempt whose record has no ending is still running."""

import os
from contextlib import suppress

import psutil

from distckpt.comm.host import host_id
from distckpt.monitor.attempts import Attempt, Process

KEEPALIVE_SECONDS = 15.0  # a running attempt writes its record about this often even if nothing changes
SILENT_SECONDS = 4 * KEEPALIVE_SECONDS


def this_process() -> Process:
    return Process(_machine(), os.getpid(), _since_boot(psutil.Process()))


def is_running(attempt: Attempt, now: float) -> bool:
    """On its own machine the process tells. From elsewhere, only the age of its record does."""
    if not attempt.process or attempt.process.machine != _machine():
        return now - attempt.updated < SILENT_SECONDS
    try:
        process = psutil.Process(attempt.process.pid)
        return abs(_since_boot(process) - attempt.process.created) < 2 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return now - attempt.updated < SILENT_SECONDS


def _since_boot(process: psutil.Process) -> float:
    """Tells a process from a later one with its id, even after the clock was set."""
    return process.create_time() - psutil.boot_time()


def _machine() -> str:
    with suppress(OSError):
        return f"{host_id()} {os.readlink('/proc/self/ns/pid')}"
    return host_id()
