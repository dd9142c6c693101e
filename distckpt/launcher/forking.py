"""The launcher's side of the fork server: tell it what to import, ask it for ranks, and decide when not to.

A rank is forked only if earlier ranks of the same script have imported torch, all with the same variables. Every other
rank is a new Python, so a first attempt is as under torchrun.
"""

import ctypes
import json
import logging
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import IO

from distckpt.launcher.imports import Variables

log = logging.getLogger("distckpt")

_PR_SET_CHILD_SUBREAPER = 36
_READ_BY_THE_COMPILER = ("TORCH", "PYTORCH_", "AOT_", "INDUCTOR_", "TRITON_")
# The path is set before anything is imported, so that the modules are those that the script would find.
_PROGRAM = (
    "import sys; sys.path[: not getattr(sys.flags, 'safe_path', False)] = filter(None, sys.argv[1:2]); "
    "sys.path.append(sys.argv[2]); from distckpt.launcher.{} import main; sys.path.pop(); main(*sys.argv[3:])"
)


class ForkServer:
    """Starts one script's ranks. The agent's thread owns it, and only `on_import` may be called from another."""

    def __init__(self, command: Sequence[object]) -> None:
        self._command = [str(word) for word in command]
        self._script: object = None  # tells this version of the script from others
        self._imports: dict[str, Variables] = {}  # that its ranks have made, in their order
        self._avoided: set[str] = set()  # modules that each rank must import for itself
        self._preloaded: list[str] = []  # those that the server has been told to import
        self._process: subprocess.Popen[bytes] | None = None
        self._control: socket.socket | None = None
        if reason := _why_not_forkable(command):
            self.give_up(reason)

    def give_up(self, reason: str) -> None:
        """Leave the ranks to torchrun from now on."""
        if "torch" not in self._avoided:
            self._avoided.add("torch")
            log.warning("Starting ranks the plain way, so restarts take longer: %s.", reason)

    def on_import(self, module: str, variables: Variables) -> None:
        """`variables` are those that a rank has set since its start, or for a later module since it imported torch."""
        first = self._imports.setdefault(module, variables)
        if module != "torch":
            # A forked rank cannot check its variables at these imports, so it makes them itself if that may matter.
            if read := sorted(name for name in variables if name.startswith(_READ_BY_THE_COMPILER)):
                self._avoid(module, f"comes after the script has set {', '.join(read)}")
        elif differing := sorted({name for name, _ in variables.items() ^ first.items()}):
            self._avoid(module, f"comes after the script has set {', '.join(differing)} in a way that varies")

    def catch_up(self) -> None:
        """Have the server make the imports that the ranks have made. It does not wait for that."""
        made = list(self._imports)
        in_order = sorted(made, key=lambda module: module != "torch") if "torch" in made else []
        wanted = list(takewhile(lambda module: module not in self._avoided, in_order))  # a later one may import it too
        if wanted[: len(self._preloaded)] != self._preloaded:
            self.close()
        for module in wanted[len(self._preloaded) :]:
            control = self._control or self._start_server()
            self._preloaded.append(module)
            with suppress(ConnectionError):  # it has ended, which `prepare` finds out
                control.send(json.dumps([module, self._imports[module]]).encode())

    def prepare(self) -> None:
        """Before each attempt, while no rank runs."""
        if (script := _version_of(self._command)) != self._script:
            self._script, self._imports = script, {}
        if self._process and self._process.poll() is not None:
            self.close()
        self.catch_up()

    def start_rank(
        self, command: Sequence[str], environment: dict[str, str], stdout: IO[str] | None, stderr: IO[str] | None
    ) -> "ForkedRank | subprocess.Popen[bytes] | None":
        """None leaves it to torchrun."""
        outputs = [stdout.fileno() if stdout else 1, stderr.fileno() if stderr else 2]
        if self._control and (rank := self._fork(self._control, command, environment, outputs)):
            return rank
        if "torch" in self._avoided:
            return None
        program = self._python("script", *command)
        return subprocess.Popen(program, env=environment, stdout=stdout, stderr=stderr, start_new_session=True)

    def close(self) -> None:
        if self._control:
            self._control.close()
        if self._process:
            self._process.kill()
            self._process.wait()
        self._process, self._control, self._preloaded = None, None, []

    def _avoid(self, module: str, reason: str) -> None:
        if module == "torch":
            self.give_up(f"importing torch {reason}")
        elif module not in self._avoided:
            self._avoided.add(module)
            log.info("Each rank imports %s for itself, since that %s.", module, reason)

    def _fork(
        self, control: socket.socket, command: Sequence[str], environment: dict[str, str], outputs: list[int]
    ) -> "ForkedRank | None":
        ours, theirs = socket.socketpair()
        answer = None
        with suppress(ConnectionError), ours, ours.makefile() as lines, _adopting_orphans():
            with theirs:
                socket.send_fds(control, [b"!"], [theirs.fileno(), *outputs])
            ours.sendall(json.dumps([command, environment]).encode() + b"\n")
            answer = json.loads(lines.readline() or "null")
        if isinstance(answer, int):
            return ForkedRank(answer)
        if answer:
            self._avoid(*answer)
        else:
            log.warning("The fork server has ended, so this restart takes longer.")
        self.close()
        return None

    def _start_server(self) -> socket.socket:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            # The script's name is there for `ps`, which shows this command for the forked ranks too.
            program = self._python("server", str(theirs.fileno()), *self._command[2:])
            self._process = subprocess.Popen(program, pass_fds=[theirs.fileno()], start_new_session=True)
        return self._control

    def _python(self, module: str, *arguments: str) -> list[str]:
        """The command that calls `main` in a module of this package."""
        home = str(Path(__file__).parents[2])
        return [sys.executable, "-u", "-c", _PROGRAM.format(module), _first_path_entry(self._command), home, *arguments]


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


def _version_of(command: Sequence[str]) -> object:
    """It changes when the script is edited, or when a link on the way to it or on PYTHONPATH moves."""
    script = [word for word in command[2:3] if os.path.isfile(word)]
    paths = [*script, *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    return list(map(os.path.realpath, paths)), list(map(os.path.getmtime, script))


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
