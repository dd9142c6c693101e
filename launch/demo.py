"""Train twice on two ranks: once undisturbed, once with a rank killed. The weights must come out equal."""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

HERE = Path(__file__).resolve().parent
PROGRESS = ("starting after", "step ", "saved step", "final weights")


def train(folder: Path, size: str, steps: int, kill: bool) -> str:
    """Run train.py under `distckpt run`, show its progress, and return all that it printed."""
    command = [HERE / "one_node.sh", "--nproc-per-node=2", HERE / "train.py", "--device=cpu", f"--folder={folder}"]
    command += [f"--size={size}", f"--steps={steps}", f"--every={steps // 4}", f"--log-every={steps // 12}"]
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    output = ""
    with psutil.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
        for line in run.stdout:
            output += line
            if line.startswith(PROGRESS):
                print("  " + line, end="", flush=True)
            if kill and line.startswith("step ") and "saved step" in output:
                victim = max(run.children(), key=lambda worker: worker.pid)
                victim.kill()
                print(f"  ** killed a rank (kill -9 {victim.pid}); distckpt run starts both again", flush=True)
                kill = False
    if run.returncode:
        sys.exit(f"{output}\nFAILED: distckpt run exited with status {run.returncode}")
    return output


def verdict(undisturbed: str, killed: str) -> str:
    """Sum up the two runs' output, or exit with the reason why they prove nothing."""
    expected, found = (re.findall(r"final weights (\w+)", output)[-1] for output in (undisturbed, killed))
    resumed = int(re.findall(r"starting after step (\d+)", killed)[-1])
    if not resumed:
        sys.exit("FAILED: the second run did not resume from a checkpoint")
    if found != expected:
        sys.exit(f"FAILED: the final weights differ: {expected} undisturbed, {found} after the kill")
    saves = re.findall(r"stall ([\d.]+) ms, durable after ([\d.]+) ms", undisturbed + killed)
    stall, durable = (statistics.median(map(float, column)) for column in zip(*saves, strict=True))
    return (
        f"The killed run resumed from step {resumed}, and its final weights equal the undisturbed run's: {found}.\n"
        f"A save stalled training for {stall:.1f} ms and was durable after {durable:.1f} ms (median of {len(saves)})."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="small", help="the model's size, as for train.py")
    parser.add_argument("--steps", type=int, default=72, help="at least 12")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="distckpt-demo-") as folder:
        print("An undisturbed run:", flush=True)
        undisturbed = train(Path(folder, "undisturbed"), args.size, args.steps, kill=False)
        print("The same run, with a rank killed:", flush=True)
        killed = train(Path(folder, "killed"), args.size, args.steps, kill=True)
    print(verdict(undisturbed, killed))


if __name__ == "__main__":
    main()
