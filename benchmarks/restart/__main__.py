"""Kill a rank again and again, under `distckpt run` and under torchrun, and time the way to the next completed step.

python -m benchmarks.restart --kills 10 --json restart.json
"""

import argparse
import json
import os
import queue
import random
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

ROOT = Path(__file__).parents[2]
RANKS = 2
SAVE_EVERY = 10
PATIENCE_SECONDS = 180
LAUNCHERS = {
    # Without its variable, torchrun's restarted ranks often fail in init_process_group.
    "torchrun": (["-m", "torch.distributed.run"], {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}),
    "distckpt run": (["-m", "distckpt", "run"], {}),
}


class Step(NamedTuple):
    rank: int
    pid: int
    number: int
    time: float  # `time.monotonic()`, which all processes of a machine share


class Job:
    """The launchers of one job on this machine, and the steps that its ranks report."""

    def __init__(self, log: Path) -> None:
        self.launchers: list[psutil.Popen] = []
        self._log = log
        self._steps: queue.Queue[Step] = queue.Queue()

    def start(self, command: list[str], environment: dict[str, str]) -> None:
        with self._log.open("a") as log:
            launcher = psutil.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=log, text=True)
        self.launchers.append(launcher)
        threading.Thread(target=self._read, args=[launcher], daemon=True).start()

    def next_step(self) -> Step:
        try:
            return self._steps.get(timeout=PATIENCE_SECONDS)
        except queue.Empty:
            raise RuntimeError(f"training has stopped:\n{self._log.read_text()}") from None

    def kill_all(self) -> None:
        for launcher in self.launchers:
            with suppress(psutil.NoSuchProcess):
                launcher.suspend()  # or it would start new ranks meanwhile
                for process in [*launcher.children(recursive=True), launcher]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
            launcher.wait()

    def _read(self, launcher: psutil.Popen) -> None:
        for line in launcher.stdout:
            if line.startswith("completed "):
                _, rank, pid, number, moment = line.split()
                self._steps.put(Step(int(rank), int(pid), int(number), float(moment)))


@contextmanager
def running_job(launcher: str, args: argparse.Namespace) -> Iterator[Job]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    program, variables = LAUNCHERS[launcher]
    with tempfile.TemporaryDirectory(dir=args.folder, prefix="restart-") as folder:
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        environment.pop("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", None)
        job = Job(Path(folder, "log"))
        try:
            for node in range(args.nodes):
                options = [f"--nnodes={args.nodes}", f"--nproc-per-node={RANKS // args.nodes}", "--max-restarts=1000"]
                options += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"]
                options += [f"--rdzv-conf=is_host={node == 0}", f"--log-dir={folder}/logs"]
                script = ["-m", "benchmarks.restart.train", f"{folder}/run", args.size, str(SAVE_EVERY)]
                job.start([sys.executable, *program, *options, *script], {**environment, **variables})
            yield job
        finally:
            job.kill_all()


def measure(launcher: str, args: argparse.Namespace) -> list[float]:
    """Seconds from each SIGKILL until a new rank has completed a step. Both launchers get the same victims."""
    chance, seconds = random.Random(args.seed), []
    with running_job(launcher, args) as job:
        step = job.next_step()
        for _ in range(args.kills):
            # By then a checkpoint is durable, so each restart has one to load.
            until, pids = step.number + 2 * SAVE_EVERY + chance.randrange(SAVE_EVERY), {}
            while step.number < until or len(pids) < RANKS:
                step = job.next_step()
                pids[step.rank] = step.pid
            killed_at = time.monotonic()
            os.kill(pids[chance.randrange(RANKS)], signal.SIGKILL)
            while step.pid in pids.values():
                step = job.next_step()
            if step.number == 1:
                raise RuntimeError("the job started afresh instead of resuming")
            seconds.append(step.time - killed_at)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=10, help="for each launcher")
    parser.add_argument("--nodes", type=int, choices=[1, 2], default=2, help="launchers that share the two ranks")
    parser.add_argument("--size", choices=["tiny", "small", "gpt2"], default="tiny", help="the model's size")
    parser.add_argument("--seed", type=int, default=0, help="chooses the victims and the moments")
    parser.add_argument("--folder", type=Path, help="where checkpoints go meanwhile; by default a temporary folder")
    parser.add_argument("--json", type=Path, help="write the report here")
    args = parser.parse_args()
    if args.kills < 1:
        parser.error("--kills must be at least 1")

    seconds = {launcher: measure(launcher, args) for launcher in LAUNCHERS}
    medians = {launcher: statistics.median(values) for launcher, values in seconds.items()}
    speedup = medians["torchrun"] / medians["distckpt run"]
    print("| From a kill to the next completed step | Median | Least | Most |\n|---|---|---|---|")
    for launcher, values in seconds.items():
        print(f"| {launcher} | {medians[launcher]:.2f} s | {min(values):.2f} s | {max(values):.2f} s |")
    print(f"\ntorchrun's median is {speedup:.1f} x that of distckpt run.")
    if args.json:
        setup = {"nodes": args.nodes, "ranks": RANKS, "size": args.size, "seed": args.seed, "cores": os.cpu_count()}
        args.json.write_text(json.dumps({**setup, "seconds": seconds, "speedup": speedup}, indent=2) + "\n")


if __name__ == "__main__":
    main()
