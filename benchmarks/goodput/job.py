"""Runs train.py on two ranks under a launcher, follows its steps, and kills ranks."""

import json
import os
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import psutil

ROOT = Path(__file__).parents[2]
RANKS = 2
PATIENCE_SECONDS = 180
LAUNCHERS = {
    # Without its variable, torchrun's restarted ranks often fail in init_process_group.
    "torchrun": (["-m", "torch.distributed.run"], {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}),
    "distckpt run": (["-m", "distckpt", "run"], {}),
}
if find_spec("nvidia_resiliency_ext"):  # pip install nvidia-resiliency-ext
    LAUNCHERS["ft_launcher"] = (
        ["-m", "nvidia_resiliency_ext.fault_tolerance.launcher", "--ignore-missing-fault-tol-cfg"],
        LAUNCHERS["torchrun"][1],
    )


class Step(NamedTuple):
    """A step that one rank has completed."""

    rank: int
    pid: int
    number: int
    time: float  # at its end, by `time.monotonic()`, which all processes of a machine share
    loss: float
    after_save: bool  # a save began between the step before and this one
    during_write: bool  # a save was still going on when this step began


class Job:
    """The launchers of one job on this machine. One thread uses it; others only fill its queue."""

    def __init__(self, log: Path) -> None:
        self.attempts: list[list[Step]] = []  # rank 0's steps, for each start of the ranks
        self._launchers: list[psutil.Popen] = []
        self._log = log
        self._steps: queue.Queue[Step] = queue.Queue()
        self._pids: dict[int, int] = {}

    def start(self, command: list[str], environment: dict[str, str]) -> None:
        with self._log.open("a") as log:
            launcher = psutil.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=log, text=True)
        self._launchers.append(launcher)
        threading.Thread(target=self._read, args=[launcher], daemon=True).start()

    def wait_for_start(self) -> Step:
        """Wait until new ranks have all completed a step, and return rank 0's first."""
        old = set(self._pids.values())
        while len(set(self._pids.values()) - old) < RANKS:
            self._take_step()
        return self.attempts[-1][0]

    def wait_for_step(self, number: int) -> None:
        while self.attempts[-1][-1].number < number:
            self._take_step()

    def kill(self, rank: int) -> float:
        """Send the rank SIGKILL, and return when."""
        moment = time.monotonic()
        os.kill(self._pids[rank], signal.SIGKILL)
        return moment

    def stop(self) -> None:
        """SIGTERM first: a killed launcher would leave its keeper writing into a folder that is being deleted."""
        for launcher in self._launchers:
            launcher.terminate()
        for launcher in psutil.wait_procs(self._launchers, timeout=60)[1]:
            for process in [launcher, *launcher.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()

    def _take_step(self) -> None:
        try:
            step = self._steps.get(timeout=PATIENCE_SECONDS)
        except queue.Empty:
            raise RuntimeError(f"training has stopped:\n{self._log.read_text()[-10_000:]}") from None
        if step.rank == 0:
            if step.pid != self._pids.get(0):
                self.attempts.append([])
            self.attempts[-1].append(step)
        self._pids[step.rank] = step.pid

    def _read(self, launcher: psutil.Popen) -> None:
        for line in launcher.stdout:
            if line.startswith("completed "):
                self._steps.put(Step(*json.loads(line.removeprefix("completed "))))


@contextmanager
def running_job(
    launcher: str, saver: str, size: str, interval: int, home: Path | None, nodes: int = 1, compiled: bool = False
) -> Iterator[Job]:
    """A job that has completed its first step. It saves to a new folder under `home`, which is deleted at the end."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    program, variables = LAUNCHERS[launcher]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    environment.pop("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", None)
    with tempfile.TemporaryDirectory(dir=home, prefix="distckpt-benchmark-") as name:
        folder = Path(name).absolute()
        job = Job(folder / "log")
        try:
            for node in range(nodes):
                options = [f"--nnodes={nodes}", f"--nproc-per-node={RANKS // nodes}", "--max-restarts=1000"]
                options += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"]
                options += [f"--rdzv-conf=is_host={node == 0}", f"--log-dir={folder}/logs"]
                script = ["-m", "benchmarks.goodput.train", saver, f"{folder}/run", size, str(interval)]
                script += ["compiled" if compiled else "eager"]
                job.start([sys.executable, *program, *options, *script], {**environment, **variables})
            job.wait_for_start()
            yield job
        finally:
            job.stop()
