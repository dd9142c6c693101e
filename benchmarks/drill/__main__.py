"""Train launch/train.py on three nodes, hit it with faults, and compare its weights with an undisturbed run's.

python -m benchmarks.drill --json build/drill.json      # 100 faults under DDP, and 100 under FSDP2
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
from collections.abc import Iterator
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

import distckpt
from benchmarks.drill.cluster import ENVIRONMENT, ISOLATE, LAUNCH, Cluster, namespaces_allowed
from benchmarks.drill.faults import KINDS, in_turn, inject
from benchmarks.drill.progress import Progress
from benchmarks.results_file import write_report

NODES = 3
LAYOUTS = {"ddp": [], "fsdp": ["--fsdp"]}
FIGURES = ("steps_redone", "recover_seconds", "notice_seconds", "resume_seconds")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--faults", type=int, default=100, help="for each layout; at most 700")
    add("--kinds", nargs="+", choices=KINDS, default=list(KINDS), help="of faults")
    add("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    add("--size", default="tiny", help="the model's size")
    add("--every", type=int, default=5, help="steps between checkpoints")
    add("--timeout", type=int, default=60, help="seconds until torch and distckpt give a silent rank up")
    add("--step-timeout", type=float, default=2, help="seconds without a step until the job ends")
    add("--seed", type=int, default=0, help="chooses the victims and the moments")
    add("--loopback", action="store_true", help="use no network namespaces")
    add("--json", type=Path, help="write the report here, after each fault")
    add("--isolated", action="store_true", help=argparse.SUPPRESS)
    return parser.parse_args()


def undisturbed_weights(folder: Path, steps: int, model: list[str]) -> str:
    command = [LAUNCH / "one_node.sh", f"--nproc-per-node={NODES}", "--max-restarts=0", f"--log-dir={folder}/logs"]
    command += [LAUNCH / "train.py", *model, f"--folder={folder}/run", f"--steps={steps}", f"--every={steps}"]
    command += ["--snapshot-every=0"]
    done = subprocess.run(command, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise RuntimeError(f"the undisturbed run failed:\n{done.stdout}")
    return re.findall(r"final weights (\w+)", done.stdout)[-1]


def drill(args: argparse.Namespace, layout: str, folder: Path) -> Iterator[dict]:
    """Yields the result so far after each fault, and with the weights at the end."""
    from launch.model import digest

    chance, faults, began = random.Random(f"{args.seed} {layout}"), [], time.monotonic()
    model = ["--device=cpu", f"--size={args.size}", "--batch-size=2", "--fused", *LAYOUTS[layout]]
    arguments = [*model, "--steps=1000000000", "--log-every=1", "--copies=2", "--keep=2", f"--every={args.every}"]
    arguments += [f"--timeout={args.timeout}", f"--step-timeout={args.step_timeout}"]
    folder.mkdir()
    with Cluster(folder, f"{NODES}:{NODES}", arguments, args.isolated) as cluster:
        progress = Progress(cluster)
        for _ in range(NODES):
            cluster.add()
        for kind in itertools.islice(in_turn(args.kinds), args.faults):
            progress.train(chance.randint(2, 4))  # step_timeout's clock starts after the first
            time.sleep(chance.uniform(0, 0.05))  # any point of a step or a save, not just after a line of output
            faults.append(inject(progress, kind, chance.choice(cluster.nodes)))
            print(layout, len(faults), json.dumps(faults[-1]), flush=True)
            yield {"faults": faults}
        progress.stop()
    last = distckpt.open_checkpoint([node.disk for node in cluster.nodes])
    yield {
        "seconds": round(time.monotonic() - began),
        "load_average": round(os.getloadavg()[2], 1),
        "steps": last.info.step,
        "checkpoint_bytes": last.info.nbytes,
        "starts": len(progress.starts),
        "checkpoints_lost": sum(start.resumed < start.durable for start in progress.starts),
        "most_steps_redone": max(start.reached - start.resumed for start in progress.starts),
        "weights": digest(last.read("model")),
        "undisturbed_weights": undisturbed_weights(folder / "undisturbed", last.info.step, model),
        "faults": faults,
    }


def failures(result: dict) -> list[str]:
    checks = {
        "a start resumed an older step than one that was saved": result["checkpoints_lost"],
        f"a start redid {result['most_steps_redone']} completed steps": result["most_steps_redone"] > 1,
        "the weights differ from the undisturbed run's": result["weights"] != result["undisturbed_weights"],
    }
    return [text for text, failed in checks.items() if failed]


def show(layout: str, result: dict) -> None:
    print(f"\n{f'{layout}: median (worst)':22}", *(name.rjust(17) for name in FIGURES))
    for kind in KINDS:
        if faults := [fault for fault in result["faults"] if fault["kind"] == kind]:
            columns = ([fault[name] for fault in faults] for name in FIGURES)
            cells = (f"{statistics.median(column):.3g} ({max(column):.3g})".rjust(17) for column in columns)
            print(f"{len(faults)} x {kind}".ljust(22), *cells)
    print("after {steps} steps, weights: {weights}; undisturbed: {undisturbed_weights}".format(**result), flush=True)


def main() -> None:
    args = parse_arguments()
    if not (args.isolated or args.loopback) and namespaces_allowed():
        os.execvp(ISOLATE[0], [*ISOLATE, sys.executable, "-m", "benchmarks.drill", "--isolated", *sys.argv[1:]])
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the nodes are taken down
    folder = Path(tempfile.mkdtemp(prefix="distckpt-drill-"))
    report = {
        "options": {name: getattr(args, name) for name in ("faults", "size", "every", "step_timeout", "seed")},
        "network": "namespaces" if args.isolated else "loopback",
        "machine": {"system": platform.system(), "cores": os.cpu_count(), "torch": version("torch")},
        "results": {},
    }
    for layout in args.layouts:
        with closing(drill(args, layout, folder / layout)) as results:
            for result in results:
                report["results"][layout] = result
                if args.json:
                    write_report(args.json, report)
        show(layout, result)
    if failed := [f"{layout}: {text}" for layout, result in report["results"].items() for text in failures(result)]:
        sys.exit("\n".join([f"FAILED; the disks and the logs are in {folder}", *failed]))
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
