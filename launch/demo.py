"""Train twice on two ranks: undisturbed, and with a kill, a freeze and a NaN. The weights must come out equal."""

import argparse
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import psutil

from distckpt.launcher.server import PROCESS_NAME

HERE = Path(__file__).resolve().parent
# What is done to a rank, and how it is announced.
FAULTS = {
    "kill": (psutil.Process.kill, "killed a rank (kill -9 {})"),
    "freeze": (psutil.Process.suspend, "froze a rank (kill -STOP {})"),
    "NaN": (lambda rank: rank.send_signal(signal.SIGUSR2), "turned a gradient into NaN on one rank (pid {})"),
}
# The completed steps that a fault may cost. A NaN is seen in the background, while the next step runs.
MOST_REDONE = {"kill": 1, "freeze": 1, "NaN": 3}


@dataclass
class Fault:
    kind: str
    began: float
    steps_redone: int | None = None  # completed ones; known once the ranks have resumed
    seconds: float | None = None  # until the next completed step


@dataclass
class Run:
    """What train.py's output has said so far."""

    step_timeout: int
    step: int = 0
    step_ends: list[float] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    weights: str = ""  # their digest, at the end
    news: str = ""

    def read(self, line: str) -> None:
        fault = self.faults[-1] if self.is_recovering() else None
        if match := re.search(r"starting after step (\d+).*", line):
            show(match[0])
            if fault:
                fault.steps_redone = self.step - int(match[1])
        elif match := re.search(r"step (\d+): epoch.*", line):
            self.step = int(match[1])
            self.step_ends.append(time.monotonic())
            if fault and fault.steps_redone is not None:
                fault.seconds = time.monotonic() - fault.began
                show(f"{match[0]}    <- {fault.seconds:.1f} s after the {fault.kind}")
            elif self.step % 6 == 0:
                show(match[0])
        elif match := re.search(r"final weights (\w+)", line):
            self.weights = match[1]
            show(match[0])
        elif match := re.search(
            r"distckpt: step_timeout .*(?=\. Ending)|DivergedError: .*(?=\. The)|saved step.*", line
        ):
            if match[0] != self.news:  # each rank says it
                show(match[0])
            self.news = match[0]

    def is_recovering(self) -> bool:
        return bool(self.faults) and self.faults[-1].seconds is None


def train(folder: Path, size: str, steps: int, step_timeout: int, planned: list[tuple[int, str]]) -> Run:
    """Run train.py under `distckpt run`, with each planned fault after its step."""
    command = [HERE / "one_node.sh", "--nproc-per-node=2", "--max-restarts=10", f"--log-dir={folder}/logs"]
    command += [HERE / "train_with_nan.py", "--device=cpu", f"--folder={folder}/run"]
    command += [f"--size={size}", "--batch-size=2"]
    # Only the last step is due for a checkpoint, so all that a restart gets back is from a snapshot.
    command += [f"--steps={steps}", f"--every={steps}", "--log-every=1", f"--step-timeout={step_timeout}"]
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    run, output, to_come = Run(step_timeout), "", list(planned)
    with psutil.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        try:
            for line in job.stdout:
                output += line
                run.read(line)
                if to_come and run.step == to_come[0][0] and not run.is_recovering():
                    run.faults.append(hit(job, to_come.pop(0)[1]))
        except KeyboardInterrupt:
            for process in job.children():
                process.resume()  # a frozen rank would not hear of it
            raise
    if job.returncode:
        sys.exit(f"{output}\nFAILED: distckpt run exited with status {job.returncode}")
    return run


def hit(launcher: psutil.Process, kind: str) -> Fault:
    action, announcement = FAULTS[kind]
    victim = [child for child in launcher.children() if child.name() != PROCESS_NAME][-1]
    action(victim)
    show(f"** {announcement.format(victim.pid)}")
    return Fault(kind, time.monotonic())


def show(text: str) -> None:
    print(f"  {text}", flush=True)


def verdict(expected: str, run: Run) -> str:
    """Sum up the run with faults, or exit with the reason why it proves nothing."""
    if [fault.kind for fault in run.faults if fault.seconds is not None] != list(FAULTS):
        sys.exit("FAILED: training was over before a fault took effect; give it more --steps")
    if run.weights != expected:
        sys.exit(f"FAILED: the final weights differ: {expected} undisturbed, {run.weights} after the faults")
    for fault in run.faults:
        if fault.steps_redone > MOST_REDONE[fault.kind]:
            sys.exit(f"FAILED: the restart after the {fault.kind} redid {fault.steps_redone} completed steps")
    kill, freeze, nan = run.faults
    return (
        f"The kill cost {kill.seconds:.1f} s. The freeze cost {freeze.seconds:.1f} s, with a step_timeout of "
        f"{run.step_timeout} s. The NaN cost {nan.seconds:.1f} s.\n"
        f"Completed steps redone: {kill.steps_redone}, {freeze.steps_redone} and {nan.steps_redone}.\n"
        f"The final weights equal the undisturbed run's: {run.weights}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="small", help="the model's size, as for train.py")
    parser.add_argument("--steps", type=int, default=24, help="at least 12")
    args = parser.parse_args()
    if args.steps < 12:
        parser.error("--steps must be at least 12")
    with tempfile.TemporaryDirectory(prefix="distckpt-demo-") as folder:
        print("An undisturbed run:", flush=True)
        undisturbed = train(Path(folder, "undisturbed"), args.size, args.steps, 300, [])
        print("The same run, with faults:", flush=True)
        slowest_step = max(end - before for before, end in pairwise(undisturbed.step_ends))
        step_timeout = max(2, math.ceil(3 * slowest_step))
        planned = [(args.steps // 4, "kill"), (args.steps // 2, "freeze"), (3 * args.steps // 4, "NaN")]
        disturbed = train(Path(folder, "disturbed"), args.size, args.steps, step_timeout, planned)
    print(verdict(undisturbed.weights, disturbed))


if __name__ == "__main__":
    main()
