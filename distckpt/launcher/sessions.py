"""End what the ranks of an attempt have left running."""

import logging
import os
import signal
import time
from collections.abc import Collection
from contextlib import suppress

import psutil

from distckpt.processes import ProcessId

log = logging.getLogger("distckpt")
PATIENCE_SECONDS = 30.0  # a process that is inside a GPU's driver does not die at once


def end_sessions(ranks: Collection[int]) -> None:
    """Kill the processes in the sessions of these pids, which have ended, and wait for them.

    A killed rank's DataLoader workers live on, and hold its GPU's memory. The keeper has a session of its own.
    """
    sessions = {pid for pid in ranks if not ProcessId.of(pid).is_running()}  # or the pid is another process's by now
    patience = time.monotonic() + PATIENCE_SECONDS
    while sessions and (left := _members(sessions)):
        if time.monotonic() > patience:
            log.warning("Restarting although processes of the last attempt have not ended: %s", left)
            return
        for pid in left:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.005)


def _members(sessions: Collection[int]) -> list[int]:
    members = []
    for pid in psutil.pids():
        with suppress(ProcessLookupError, PermissionError):
            if pid and os.getsid(pid) in sessions and ProcessId.of(pid).is_running():
                members.append(pid)
    return members
