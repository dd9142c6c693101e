"""Train twice on two ranks: undisturbed, and with one rank killed and one frozen. The weights must come out equal."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from distckpt.launcher.server import PROCESS_NAME

HERE = Path(__file__).resolve().parent
STEP_TIMEOUT = 2  # seconds
# What is done to a rank, and how it is announced.
FAULTS = {
    "kill": (psutil.Process.kill, "killed a rank (kill -9 {})"),
    "freeze": (psutil.Process.suspend, "froze a rank (kill -STOP {})"),
}


@dataclass
class Fault:
    kind: str
    began: float
    steps_redone: int | None = None  # completed ones; known once the ranks have resumed
    seconds: float | None = None  # until the next completed step


def train(folder: Path, size: str, steps: int, planned: dict[int, str]) -> tuple[str, list[Fault]]:
    """Run train.py under `distckpt run`, with faults after the planned steps. Returns the digest of its weights."""
    command = [HERE / "one_node.sh", "--nproc-per-node=2", "--max-restarts=10", f"--log-dir={folder}/logs"]
    command += [HERE / "train.py", "--device=cpu", f"--folder={folder}/run", f"--size={size}", "--batch-size=4"]
    # The only checkpoint is the last step's, so all that a restart gets back is from a snapshot.
    command += [f"--steps={steps}", f"--every={steps}", "--log-every=1", f"--step-timeout={STEP_TIMEOUT}"]
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    output, faults, step = "", [], 0
    with psutil.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
        try:
            for line in run.stdout:
                output += line
                fault = faults[-1] if faults and faults[-1].seconds is None else None
                if match := re.search(r"starting after step (\d+).*", line):
                    show(match[0])
                    if fault:
                        fault.steps_redone = step - int(match[1])
                elif match := re.search(r"step (\d+): epoch.*", line):
                    step = int(match[1])
                    if fault and fault.steps_redone is not None:
                        fault.seconds = time.monotonic() - fault.began
                        show(f"{match[0]}    <- {fault.seconds:.1f} s after the {fault.kind}")
                    elif step in planned and len(faults) == sorted(planned).index(step):
                        show(match[0])
                        faults.append(hit(run, planned[step]))
                    elif step % (steps // 4) == 0:
                        show(match[0])
                elif match := re.search(r"distckpt: step_timeout [^.]*|saved step.*|final weights.*", line):
                    show(match[0])
        except KeyboardInterrupt:
            for process in run.children():
                process.resume()  # a frozen rank would not hear of it
            raise
    if run.returncode:
        sys.exit(f"{output}\nFAILED: distckpt run exited with status {run.returncode}")
    return re.findall(r"final weights (\w+)", output)[-1], faults


def hit(launcher: psutil.Process, kind: str) -> Fault:
    action, announcement = FAULTS[kind]
    victim = [child for child in launcher.children() if child.name() != PROCESS_NAME][-1]
    action(victim)
    show(f"** {announcement.format(victim.pid)}")
    return Fault(kind, time.monotonic())


def show(text: str) -> None:
    print(f"  {text}", flush=True)


def verdict(expected: str, found: str, faults: list[Fault]) -> str:
    """Sum up the two runs, or exit with the reason why they prove nothing."""
    if [fault.kind for fault in faults if fault.seconds is not None] != list(FAULTS):
        sys.exit("FAILED: training was over before a fault took effect; give it more --steps")
    if found != expected:
        sys.exit(f"FAILED: the final weights differ: {expected} undisturbed, {found} after the faults")
    kill, freeze = faults
    if (redone := max(kill.steps_redone, freeze.steps_redone)) > 1:
        sys.exit(f"FAILED: a restart redid {redone} completed steps")
    return (
        f"The kill cost {kill.seconds:.1f} s. The freeze cost {freeze.seconds:.1f} s, with a step_timeout of "
        f"{STEP_TIMEOUT} s. Completed steps redone: {kill.steps_redone} and {freeze.steps_redone}.\n"
        f"The final weights equal the undisturbed run's: {found}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="small", help="the model's size, as for train.py")
    parser.add_argument("--steps", type=int, default=40, help="at least 12")
    args = parser.parse_args()
    if args.steps < 12:
        parser.error("--steps must be at least 12")
    with tempfile.TemporaryDirectory(prefix="distckpt-demo-") as folder:
        print("An undisturbed run:", flush=True)
        expected, _ = train(Path(folder, "undisturbed"), args.size, args.steps, {})
        print("The same run, with faults:", flush=True)
        planned = {args.steps // 4: "kill", args.steps // 2: "freeze"}
        found, faults = train(Path(folder, "disturbed"), args.size, args.steps, planned)
    print(verdict(expected, found, faults))


if __name__ == "__main__":
    main()
