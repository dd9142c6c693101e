"""Whether a process is still running."""

import os
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_ENDED, _HIDDEN = -1, -2


class ProcessId(NamedTuple):
    """Names one process for good, although its pid will be used again. It holds within one `pid_space`."""

    pid: int
    started: int  # in hundredths of a second; on Linux since the boot

    @staticmethod
    def of(pid: int) -> "ProcessId":
        return ProcessId(pid, _start_of(pid))

    def is_running(self) -> bool:
        """A zombie is not. Another user's process that cannot be looked at is, for as long as its pid is in use."""
        return self.started != _ENDED and _start_of(self.pid) in (self.started, _HIDDEN)


def pid_space() -> str:
    """Equal where a pid means the same process. A host's name alone is not, in containers."""
    host = socket.gethostname()
    with suppress(OSError):  # only Linux has these
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{host} {boot} {os.readlink('/proc/self/ns/pid')}"
    return host


def _start_of(pid: int) -> int:
    try:
        if sys.platform == "linux":  # psutil adds the time of the boot, which moves with the clock
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            return _ENDED if fields[0] in (b"Z", b"X") else int(fields[19])
        process = psutil.Process(pid)
        return _ENDED if process.status() == psutil.STATUS_ZOMBIE else round(process.create_time() * 100)
    except (FileNotFoundError, ProcessLookupError, PermissionError, psutil.Error):
        return _HIDDEN if _is_another_users(pid) else _ENDED


def _is_another_users(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except (ProcessLookupError, OverflowError):
        return False
    except PermissionError:
        return True
    return False
