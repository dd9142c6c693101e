"""Train launch/train.py on three nodes, hit it with faults, and compare its weights with an undisturbed run's.

python -m benchmarks.drill --faults 51 --json drill.json
"""

import argparse
import itertools
import json
import os
import platform
import random
import re
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.drill.cluster import ENVIRONMENT, ISOLATE, LAUNCH, Cluster, namespaces_allowed
from benchmarks.drill.faults import KINDS, Progress, inject

NODES = 3
FIGURES = ("steps_lost", "recover_seconds", "notice_seconds", "torchrun_seconds", "distckpt_seconds")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=51, help=f"taken in turn from {', '.join(KINDS)}; at most 700")
    parser.add_argument("--size", default="tiny", help="the model's size")
    parser.add_argument("--every", type=int, default=5, help="steps between checkpoints")
    parser.add_argument("--timeout", type=int, default=10, help="seconds until a silent rank is given up")
    parser.add_argument("--seed", type=int, default=0, help="chooses the victims and the moments")
    parser.add_argument("--loopback", action="store_true", help="use no network namespaces")
    parser.add_argument("--json", type=Path, help="write the report here")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    return parser.parse_args()


def undisturbed_weights(folder: Path, steps: int, size: str) -> str:
    command = [LAUNCH / "one_node.sh", f"--nproc-per-node={NODES}", LAUNCH / "train.py", f"--folder={folder}"]
    command += ["--device=cpu", f"--size={size}", f"--steps={steps}", f"--every={steps}"]
    done = subprocess.run(command, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise RuntimeError(f"the undisturbed run failed:\n{done.stdout}")
    return re.findall(r"final weights (\w+)", done.stdout)[-1]


def drill(args: argparse.Namespace, folder: Path) -> dict:
    import torch

    import distckpt
    from launch.model import digest

    chance, faults, began = random.Random(args.seed), [], time.monotonic()
    arguments = ["--device=cpu", "--steps=1000000000", "--log-every=1", "--copies=2", "--keep=2"]
    arguments += [f"--size={args.size}", f"--every={args.every}", f"--timeout={args.timeout}"]
    with Cluster(folder, f"{NODES}:{NODES}", arguments, args.isolated) as cluster:
        progress = Progress(cluster)
        for _ in range(NODES):
            cluster.add()
        for number, kind in enumerate(itertools.islice(itertools.cycle(KINDS), args.faults), 1):
            progress.train(chance.randrange(2 * args.every))
            time.sleep(chance.uniform(0, 0.1))  # any point of a step or a save, not just after a line of output
            faults.append(inject(progress, kind, chance.choice(cluster.nodes)))
            print(number, json.dumps(faults[-1]), flush=True)
        progress.train(0)
        progress.stop()
    last = distckpt.open_checkpoint([node.disk for node in cluster.nodes])
    return {
        "options": {name: getattr(args, name) for name in ("faults", "size", "every", "timeout", "seed")},
        "network": "namespaces" if args.isolated else "loopback",
        "machine": {"system": platform.system(), "cores": os.cpu_count(), "torch": torch.__version__},
        "load_average": round(os.getloadavg()[2], 1),
        "seconds": round(time.monotonic() - began),
        "steps": last.info.step,
        "checkpoint_bytes": last.info.nbytes,
        "starts": len(progress.starts),
        "checkpoints_lost": sum(start.resumed < start.durable for start in progress.starts),
        "weights": digest(last.read("model")),
        "undisturbed_weights": undisturbed_weights(folder / "undisturbed", last.info.step, args.size),
        "faults": faults,
    }


def show(report: dict) -> None:
    print("\nmedian (worst)".ljust(16), *(name.rjust(17) for name in FIGURES))
    for kind in KINDS:
        if faults := [fault for fault in report["faults"] if fault["kind"] == kind]:
            columns = ([fault[name] for fault in faults] for name in FIGURES)
            cells = (f"{statistics.median(column):.3g} ({max(column):.3g})".rjust(17) for column in columns)
            print(f"{len(faults)} x {kind}".ljust(15), *cells)
    print(
        "checkpoints lost: {checkpoints_lost}; weights: {weights}; undisturbed: {undisturbed_weights}".format(**report)
    )


def main() -> None:
    args = parse_arguments()
    if not (args.isolated or args.loopback) and namespaces_allowed():
        os.execvp(ISOLATE[0], [*ISOLATE, sys.executable, "-m", "benchmarks.drill", "--isolated", *sys.argv[1:]])
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the nodes are taken down
    folder = Path(tempfile.mkdtemp(prefix="distckpt-drill-"))
    report = drill(args, folder)
    if args.json:
        args.json.write_text(json.dumps(report, indent=1) + "\n")
    show(report)
    if report["checkpoints_lost"] or report["weights"] != report["undisturbed_weights"]:
        sys.exit(f"FAILED; the disks and the log are in {folder}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
