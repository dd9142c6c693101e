"""Faults from outside the product, and a state whose every byte tells which save it came from."""

import ctypes
import errno
import logging
import os
import random
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import torch

from distckpt import CheckpointManager, list_checkpoints, open_checkpoint
from distckpt.comm import Cluster
from distckpt.comm.failure_detector import FailureDetector
from distckpt.comm.join import connect

CHANGES = ("pwrite", "fsync", "replace", "unlink", "rmdir")


class Job(CheckpointManager):
    """A manager of a small replicated state. A *mark* stands for its contents, and by default is the step."""

    def __init__(self, directory, *, size=8192, host=None, **options):
        if host is not None:
            socket.gethostname = lambda: host
        random.seed(os.getpid())  # so that each rank has values of its own to store
        self.state = {"weights": torch.zeros(size), "progress": {"mark": 0}}
        super().__init__(directory, self.state, **options)

    def put(self, step, mark=None, **options):
        self.state["progress"]["mark"] = mark = step if mark is None else mark
        self.state["weights"].copy_(weights_of(mark, len(self.state["weights"])))
        return self.save(step, **options)

    def get(self, *step):
        """Resume, check every byte, and return the mark."""
        self.resume(*step)
        mark = self.state["progress"]["mark"]
        assert torch.equal(self.state["weights"], weights_of(mark, len(self.state["weights"])))
        return mark


def weights_of(mark, size):
    return torch.arange(size, dtype=torch.float32) * mark


def saved(directory, *steps, **options):
    """Continue the run in `directory` with these steps."""
    with Job(directory, **options) as job:
        job.resume()
        for step in steps:
            job.put(step)


def resumed(directory, *step, **options):
    with Job(directory, **options) as job:
        return job.get(*step)


def steps_in(directory):
    return [info.step for info in list_checkpoints(directory)]


def step_path(directory, step):
    return Path(directory, f"step-{step:08d}")


def shards_of(directory, step):
    return sorted(step_path(directory, step).glob("*.safetensors"))


def files_in(directory):
    """Every file below the step folders, with its bytes."""
    return {str(path.relative_to(directory)): path.read_bytes() for path in Path(directory).glob("step-*/*")}


def assert_tidy(folders, steps):
    """Each folder holds exactly these steps, and of each only one checkpoint's files, all of them good."""
    for folder in folders:
        names = {path.name for path in Path(folder).iterdir()} - {".distckpt.lock", ".distckpt-attempts"}
        assert names == {f"step-{step:08d}" for step in steps}
        assert steps_in(folder) == steps
    for step in steps:
        checkpoint = open_checkpoint(folders, step)
        checkpoint.verify()
        names = {path.name for folder in folders for path in step_path(folder, step).iterdir()}
        assert len(names - {"manifest.json", "labels.json"}) == checkpoint.manifest.commit.shard_count, names


def flip(path, offset=-1):
    data = bytearray(Path(path).read_bytes())
    data[offset] ^= 0x10
    Path(path).write_bytes(data)


@contextmanager
def intercepted(root, before, calls=CHANGES):
    """Call `before(call, path)` ahead of each of these functions of `os` that touches something below `root`."""

    def wrap(name, real):
        def call(target, *args, **options):
            path = os.readlink(f"/proc/self/fd/{target}") if isinstance(target, int) else str(target)
            if path.startswith(str(root)) and ".distckpt" not in path:
                before(name, path)
            return real(target, *args, **options)

        return call

    with ExitStack() as stack:
        for name in calls:
            stack.enter_context(mock.patch.object(os, name, wrap(name, getattr(os, name))))
        yield


def refuse(code=errno.ENOSPC, only=""):
    """For `intercepted`: fail on the paths that contain `only`."""

    def before(_, path):
        if only in path:
            raise OSError(code, os.strerror(code))

    return before


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)
    threading.Event().wait()


def freeze(*_):
    os.kill(os.getpid(), signal.SIGSTOP)
    threading.Event().wait()


def hang(*_):
    threading.Event().wait()


def mount_small_disk(path, size):
    """A tmpfs that only this thread and its later ones see. False where mounting is not allowed."""
    libc, new_namespace, private_recursively = ctypes.CDLL(None), 0x20000, ctypes.c_ulong(0x44000)
    Path(path).mkdir()
    return (
        hasattr(libc, "unshare")
        and libc.unshare(new_namespace) == 0
        and libc.mount(b"none", b"/", None, private_recursively, None) == 0
        and libc.mount(b"tmpfs", os.fsencode(path), b"tmpfs", ctypes.c_ulong(0), b"size=%d" % size) == 0
    )


@contextmanager
def warnings_logged():
    """The messages that distckpt logs as warnings or worse, in a rank's process."""
    messages, handler, logger = [], logging.Handler(logging.WARNING), logging.getLogger("distckpt")
    handler.emit = lambda record: messages.append(record.getMessage())
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)


def run_threads(world, function, timeout=60):
    """Call `function(rank)` on threads that are ranks to `Cluster.join`, over real connections."""
    store, local = torch.distributed.HashStore(), threading.local()

    def join(_, timeout):
        watch = FailureDetector(local.rank, world, timeout)
        return Cluster(watch, connect(watch, store, "threads"), list(range(world)))

    def run(rank):
        local.rank = rank
        return function(rank)

    with mock.patch.object(Cluster, "join", join), ThreadPoolExecutor(world) as pool:
        return list(pool.map(run, range(world), timeout=timeout))
