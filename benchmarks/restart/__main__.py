"""Time the way from a kill to the next completed step, under each launcher, and a snapshot's cost.

python -m benchmarks.restart --json build/restart.json
python -m benchmarks.restart --only restarts --compile    # the first start fills the compiler's cache
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from statistics import mean, median

from benchmarks.goodput.job import LAUNCHERS, RANKS, ROOT, running_job
from benchmarks.results_file import write_report


def time_restarts(launcher: str, args: argparse.Namespace) -> dict[str, list]:
    """All launchers run the same script, with a snapshot after every step, and get the same victims."""
    chance, seconds, redone = random.Random(args.seed), [], []
    with running_job(launcher, "ours", args.size, 1, args.folder, args.nodes, args.compile) as job:
        for _ in range(args.kills):
            job.wait_for_step(job.attempts[-1][0].number + 10)
            time.sleep(chance.uniform(0, 0.2))  # any point of a step or a snapshot
            killed_at = job.kill(chance.randrange(RANKS))
            first = job.wait_for_start()
            seconds.append(first.time - killed_at)
            redone.append(job.attempts[-2][-1].number - first.number + 1)
    return {"seconds": seconds, "steps_redone": redone}


def measure_snapshot(args: argparse.Namespace) -> dict:
    with tempfile.TemporaryDirectory(dir=args.folder, prefix="distckpt-benchmark-") as name:
        folder = Path(name).absolute()
        command = [sys.executable, "-m", "distckpt", "run", "--standalone", "--local-addr=127.0.0.1"]
        command += [f"--nproc-per-node={RANKS}", f"--log-dir={folder}/logs"]
        command += ["-m", "benchmarks.restart.snapshot", folder, "tiny" if args.smoke else "full"]
        subprocess.run(command, cwd=ROOT, env={**os.environ, "OMP_NUM_THREADS": "1"}, check=True)
        ranks = [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(RANKS)]
    figures = {name: mean(rank[name] for rank in ranks) for name in ("share", "memory", "memory_with_save")}
    for name in ("snapshot_cpu", "copy_cpu", "stall"):
        figures[name] = list(map(mean, zip(*(rank[name] for rank in ranks), strict=True)))
    return figures


def judge(report: dict) -> list[dict]:
    targets = []
    if restarts := report.get("restarts"):
        ratio = median(restarts["distckpt run"]["seconds"]) / median(restarts["torchrun"]["seconds"])
        limit = 1 / 3 if report["compile"] else 1 / 5
        redone = max(max(figures["steps_redone"]) for figures in restarts.values())
        targets += [("Kill to next step, against torchrun", ratio, limit), ("Most completed steps redone", redone, 1)]
    if snapshot := report.get("snapshot"):
        cpu = median(ours / bare for ours, bare in zip(snapshot["snapshot_cpu"], snapshot["copy_cpu"], strict=True))
        targets += [
            ("A snapshot's CPU time, against a bare copy", cpu, 1.7),
            ("Memory, against the rank's share", snapshot["memory"] / snapshot["share"], 3),
            ("The same, while a checkpoint is written", snapshot["memory_with_save"] / snapshot["share"], 3),
        ]
    return [{"figure": name, "value": value, "limit": limit, "met": value <= limit} for name, value, limit in targets]


def show(report: dict) -> None:
    if restarts := report.get("restarts"):
        print("| From a kill to the next completed step | Median | Least | Most |\n|---|---|---|---|")
        for launcher, figures in restarts.items():
            print(f"| {launcher} |", *(f"{pick(figures['seconds']):.2f} s |" for pick in (median, min, max)))
    if snapshot := report.get("snapshot"):
        print("\n| A rank's share | A snapshot's stall | Its CPU time | A bare copy's |\n|---|---|---|---|")
        times = (f"{median(snapshot[name]) * 1e3:.0f} ms |" for name in ("stall", "snapshot_cpu", "copy_cpu"))
        print(f"| {snapshot['share'] / 1e6:.0f} MB |", *times)
    print("\n| Target | Measured | At most | |\n|---|---|---|---|")
    for target in report["targets"]:
        verdict = "met" if target["met"] else "MISSED"
        print(f"| {target['figure']} | {target['value']:.3g} | {target['limit']:g} | {verdict} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--only", choices=["restarts", "snapshot"], help="measure one of the two")
    add("--kills", type=int, default=5, help="for each launcher")
    add("--nodes", type=int, choices=[1, 2], default=2, help="launchers that share the two ranks")
    add("--size", choices=["tiny", "small", "medium", "gpt2"], default="tiny", help="of the model that is killed")
    add("--compile", action="store_true", help="kill a job that uses torch.compile")
    add("--smoke", action="store_true", help="snapshots of kilobytes instead of GPT-2's state, to check the harness")
    add("--seed", type=int, default=0, help="chooses the victims and the moments")
    add("--folder", type=Path, help="where checkpoints go meanwhile; by default a temporary folder")
    add("--json", type=Path, help="write the report here")
    args = parser.parse_args()
    if args.kills < 1:
        parser.error("--kills must be at least 1")
    if args.folder and not args.folder.is_dir():
        parser.error(f"{args.folder} is not a folder")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the job is stopped

    report = {name: getattr(args, name) for name in ("nodes", "size", "compile", "smoke", "seed")}
    report |= {"ranks": RANKS, "cores": os.cpu_count(), "torch": version("torch")}
    if args.only != "restarts":
        report["snapshot"] = measure_snapshot(args)
    if args.only != "snapshot":
        report["restarts"] = {launcher: time_restarts(launcher, args) for launcher in LAUNCHERS}
    report["targets"] = judge(report)
    if args.json:
        write_report(args.json, report)
    show(report)


if __name__ == "__main__":
    main()
