"""Measure distckpt against its peers and the floor. Run scripts/benchmark, or `torchrun -m -- benchmarks`."""

import argparse
import os
import shutil
import signal
import sys
import time
import uuid
from contextlib import ExitStack
from pathlib import Path

import fsspec
import psutil
import torch

from benchmarks.cases import CASES
from benchmarks.contenders import CONTENDERS
from benchmarks.job import Job
from benchmarks.report import case_tables, markdown
from benchmarks.results_file import write_report
from benchmarks.schedule import Schedule, contenders
from benchmarks.targets import SAMPLES, judge


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/benchmark", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", help=f"names, or their beginnings (default: all): {', '.join(CASES)}")
    add("--only", nargs="+", choices=CONTENDERS, metavar="CONTENDER", help=f"any of {', '.join(CONTENDERS)}")
    add("--targets", action="store_true", help="only what the targets need: no other peers, and no memory")
    add("--repeats", type=positive, help=f"samples of each figure (default: {SAMPLES} for a target, else a few)")
    add("--no-resume", action="store_true", help="only save, which leaves the checkpoints unchecked")
    add("--folder", default="checkpoints", help="on the disk to measure; several nodes must share it")
    add("--s3", metavar="URL", help="a folder in an object store (default, on one node: a server on loopback)")
    add("--json", type=Path, default=Path("build/benchmark.json"), help="the results (default: %(default)s)")
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.device_count() else "cpu")
    add("--batch", nargs=2, type=positive, metavar=("SEQUENCES", "TOKENS"), help="default: 1 8, on GPUs 8 1024")
    add("--tiny", action="store_true", help="states of kilobytes, to check the harness")
    options = parser.parse_args()
    if unknown := [word for word in options.cases if not any(name.startswith(word) for name in CASES)]:
        parser.error(f"no case begins with {unknown[0]!r}; there are {', '.join(CASES)}")
    options.cases = [name for name in CASES if name.startswith(tuple(options.cases) or "")]
    options.batch = tuple(options.batch or ((8, 1024) if options.device == "cuda" else (1, 8)))
    if not any(contenders(name, options) for name in options.cases):
        parser.error("none of those contenders runs in those cases")
    if "RANK" not in os.environ:
        parser.error("start it with scripts/benchmark, or under torchrun")
    return options


def object_store(job: Job, root: Path, options: argparse.Namespace, stack: ExitStack) -> str | None:
    """A new folder under --s3, or on a server that lasts as long as `stack`."""
    if options.s3:
        url = f"{options.s3.rstrip('/')}/{root.name}"
        stack.callback(lambda: job.rank == 0 and remove_remote(url))
        return url
    if job.world > int(os.environ["LOCAL_WORLD_SIZE"]):
        return None
    found = None
    if job.rank == 0:
        from tests.support.s3 import S3Server

        server = stack.enter_context(S3Server(root / "server"))
        found = server.new_url(), server.environment
    url, environment = job.share(found)
    os.environ.update(environment)
    return url


def remove_remote(url: str) -> None:
    store, path = fsspec.url_to_fs(url)
    if store.exists(path):
        store.rm(path, recursive=True)


def run_case(job: Job, name: str, root: Path, options: argparse.Namespace) -> dict[str, dict]:
    start = time.monotonic()
    with ExitStack() as stack:
        home = object_store(job, root, options, stack) if CASES[name].s3 else str(root / name)
        if home is None:
            say(job, f"{name}: skipped, since several nodes need --s3", sys.stderr)
            return {}
        fsspec.get_filesystem_class(fsspec.utils.get_protocol(home))  # an import that no contender should pay for
        results = Schedule(job, name, home, options).measure()
    say(job, f"{name} took {time.monotonic() - start:.0f} s", sys.stderr)
    return results


def say(job: Job, text: str, file=sys.stdout) -> None:
    if job.rank == 0:
        print(text, file=file, flush=True)


def main() -> None:
    options, start = parse(), time.monotonic()
    options.json.parent.mkdir(parents=True, exist_ok=True)
    job = Job(options.device)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that gigabytes are not left behind
    machine = {
        "ranks": job.world,
        "device": torch.cuda.get_device_name(0) if options.device == "cuda" else "cpu",
        "cores": os.cpu_count(),
        "memory_gb": round(psutil.virtual_memory().total / 2**30),
        "torch": torch.__version__,
    }
    report = {"machine": machine, "tiny": options.tiny, "batch": options.batch, "results": {}, "targets": []}
    root = Path(options.folder, job.share(f"benchmark-{uuid.uuid4().hex[:8]}")).absolute()
    try:
        for name in options.cases:
            if contenders(name, options) and (results := run_case(job, name, root, options)):
                report["results"][name] = results
                report["targets"] = judge(report)
                say(job, f"\n{case_tables(name, results)}\n", sys.stderr)
                if job.rank == 0:
                    write_report(options.json, report)
        say(job, markdown(report))
        say(job, f"The run took {(time.monotonic() - start) / 60:.1f} minutes", sys.stderr)
    finally:
        shutil.rmtree(root, ignore_errors=True)


if __name__ == "__main__":
    main()
