"""Run a function on N real ranks, started from a fork server that has torch loaded."""

import faulthandler
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.support.preload"])


def preload(*modules):
    """Have the fork server import these too, so that no rank has to. Call it from a conftest, before the first rank."""
    _context.set_forkserver_preload(["tests.support.preload", *modules])


@dataclass
class Outcome:
    value: object = None
    error: str | None = None  # the traceback, if the function raised
    status: int | None = None  # the exit status; negative after a signal


def _main(function, args, rank, world, folder, environment, timeout, prepare, backend):
    import torch
    import torch.distributed as dist

    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    if prepare:
        prepare(rank)
    faulthandler.dump_traceback_later(timeout - 1)
    torch.set_num_threads(1)
    try:
        store = dist.FileStore(f"{folder}/store", world)
        dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=timedelta(seconds=timeout))
        outcome = Outcome(function(rank, *args))
    except BaseException:
        outcome = Outcome(error=traceback.format_exc())
    Path(folder, f"{rank}.part").write_bytes(pickle.dumps(outcome))
    Path(folder, f"{rank}.part").rename(Path(folder, str(rank)))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


def try_ranks(world, function, *args, timeout=120, abandon=(), prepare=None, backend="gloo"):
    """Call `function(rank, *args)` on each rank and return every rank's Outcome. Ranks may raise or be killed.

    The ranks in `abandon` are not waited for: they are killed once the others have ended.
    `prepare(rank)` is called first, before the rank has a second thread or a process group.
    """
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            _context.Process(
                target=_main, args=(function, args, rank, world, folder, dict(os.environ), timeout, prepare, backend)
            )
            for rank in range(world)
        ]
        deadline = time.monotonic() + timeout
        try:
            for process in processes:
                process.start()
            awaited = [(rank, process) for rank, process in enumerate(processes) if rank not in abandon]
            for _, process in awaited:
                process.join(max(0, deadline - time.monotonic()))
            hung = [rank for rank, process in awaited if process.is_alive()]
        finally:
            for process in processes:
                if process.pid is not None:
                    process.kill()
                    process.join()
        files = [Path(folder, str(rank)) for rank in range(world)]
        outcomes = [pickle.loads(file.read_bytes()) if file.exists() else Outcome() for file in files]
    for outcome, process in zip(outcomes, processes, strict=True):
        outcome.status = process.exitcode
    assert not hung, f"ranks {hung} hung\n" + "\n".join(outcome.error or "" for outcome in outcomes)
    return outcomes


def run_ranks(world, function, *args, **options):
    """Call `function(rank, *args)` on each rank and return the values. Every rank must succeed."""
    outcomes = try_ranks(world, function, *args, **options)
    failures = [
        f"rank {rank} (status {outcome.status}):\n{outcome.error}"
        for rank, outcome in enumerate(outcomes)
        if outcome.error or outcome.status
    ]
    assert not failures, "\n".join(failures)
    return [outcome.value for outcome in outcomes]
