"""The launcher's side of the fork server: start it, ask it for ranks, and decide when not to."""

import ctypes
import json
import logging
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

log = logging.getLogger("distckpt")

_PR_SET_CHILD_SUBREAPER = 36
# The path is set before anything is imported, so that the server finds the modules that the script would find.
_SERVER = (
    "import sys; sys.path[: not getattr(sys.flags, 'safe_path', False)] = filter(None, sys.argv[1:2]); "
    "sys.path.append(sys.argv[2]); from distckpt.launcher.server import main; sys.path.pop(); main(int(sys.argv[3]))"
)


class ForkServer:
    """Starts ranks by forking, until it meets a reason not to. From then on it leaves them to torchrun.

    The agent's thread owns it. Only `give_up` may be called from another.
    """

    def __init__(self, command: Sequence[object]) -> None:
        self._command = [str(word) for word in command]
        self._given_up = False
        self._process: subprocess.Popen[bytes] | None = None
        self._control: socket.socket | None = None
        if reason := _why_not_forkable(command):
            self.give_up(reason)

    def give_up(self, reason: str) -> None:
        if not self._given_up:
            self._given_up = True
            log.warning("Starting ranks the plain way, so restarts take longer: %s.", reason)

    def prepare(self) -> None:
        """Have a server ready, also if the last one was killed."""
        if self._given_up:
            self.close()
        elif self._process is None or self._process.poll() is not None:
            self.close()
            if reason := self._start_server():
                self.give_up(reason)
                self.close()

    def start_rank(
        self, command: Sequence[str], environment: dict[str, str], stdout: IO[str] | None, stderr: IO[str] | None
    ) -> "ForkedRank | None":
        if self._given_up or self._control is None:
            return None
        outputs = [stdout.fileno() if stdout else 1, stderr.fileno() if stderr else 2]
        ours, theirs = socket.socketpair()
        try:
            with ours, _adopting_orphans():
                with theirs:
                    socket.send_fds(self._control, [b"!"], [theirs.fileno(), *outputs])
                ours.sendall(json.dumps([command, environment]).encode() + b"\n")
                pid = _read_line(ours)
        except ConnectionError:
            pid = ""
        if not pid:
            log.warning("The fork server has ended, so this rank starts the plain way.")
            return None
        return ForkedRank(int(pid))

    def close(self) -> None:
        if self._control:
            self._control.close()
        if self._process:
            self._process.kill()
            self._process.wait()
        self._process = self._control = None

    def _start_server(self) -> str | None:
        """Returns why it cannot serve, if so."""
        self._control, theirs = socket.socketpair()
        home = str(Path(__file__).parents[2])
        arguments = [_first_path_entry(self._command), home, str(theirs.fileno())]
        with theirs:
            self._process = subprocess.Popen(
                # The script's name is there for `ps`, which shows this command for the ranks too.
                [sys.executable, "-u", "-c", _SERVER, *arguments, *self._command[2:]],
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        answer = _read_line(self._control)
        reason: str | None = json.loads(answer) if answer else "the fork server ended while it imported torch"
        return reason


class ForkedRank:
    """As much of a `Popen` as torchrun uses, for a child that this process has adopted."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.returncode: int | None = None

    def poll(self) -> int | None:
        # The status is noted before the child is reaped: torchrun's signal handler may raise between any two lines.
        if self.returncode is None and (ended := os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
            self.returncode = ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
            os.waitpid(self.pid, 0)
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        began = time.monotonic()
        while (status := self.poll()) is None:
            if timeout is not None and time.monotonic() - began > timeout:
                raise subprocess.TimeoutExpired(str(self.pid), timeout)
            time.sleep(0.005)
        return status


def _why_not_forkable(command: Sequence[object]) -> str | None:
    if sys.platform != "linux":
        return "forking after torch is imported is safe on Linux only"
    if callable(command[0]):
        return "--run-path starts them in its own way"
    if list(command[:2]) != [sys.executable, "-u"]:
        return f"they run {command[0]}, which is not the launcher's Python"
    script = str(command[2])
    if script != "-m" and (script.endswith((".pyc", ".zip", ".pyz")) or not os.path.isfile(script)):
        return f"{script} is not a file of Python source"
    if not set_subreaper(False):
        return "this kernel does not let the launcher adopt them"
    return None


def _first_path_entry(command: Sequence[str]) -> str:
    """What Python puts in front of `sys.path` for this command, or "" for nothing."""
    if sys.version_info >= (3, 11) and os.environ.get("PYTHONSAFEPATH"):
        return ""
    return os.getcwd() if command[2] == "-m" else os.path.dirname(os.path.realpath(command[2]))


@contextmanager
def _adopting_orphans() -> Iterator[None]:
    """A rank's parent ends at once, and meanwhile orphans fall to this process instead of init.

    So the rank is the launcher's child, as under torchrun, and does not depend on the server once it runs.
    """
    set_subreaper(True)
    try:
        yield
    finally:
        set_subreaper(False)


def set_subreaper(on: bool) -> bool:
    """Whether orphans among this process's descendants become its children. Returns False if the kernel refuses."""
    arguments = [ctypes.c_ulong(value) for value in (on, 0, 0, 0)]
    return bool(ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *arguments) == 0)


def _read_line(link: socket.socket) -> str:
    with link.makefile() as lines:
        return lines.readline()
