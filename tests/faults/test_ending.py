"""However a script ends, its last save is finished or its exit status says that it was not."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch.distributed as dist

from distckpt import CheckpointError, list_checkpoints
from distckpt.format.shard import CHUNK
from distckpt.monitor import recorder
from tests.support.faults import Job, assert_tidy, intercepted, refuse, resumed, saved, steps_in
from tests.support.ranks import run_ranks

# One interpreter forks for each case, and each child goes through a real shutdown.
SCRIPT = """
import atexit, contextlib, gc, os, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
import torch.distributed as dist
from distckpt.monitor import recorder
from tests.support.faults import Job, die, hang, intercepted, refuse

def main(case, root, rank):
    global job, faults, pool
    atexit.register((root / "atexit").touch)
    faults = intercepted(root, refuse() if "fails" in case else lambda *_: time.sleep(0.02), ["pwrite"])
    if case.startswith("ranks"):
        dist.init_process_group("gloo", store=dist.FileStore(str(root / "store"), 2), rank=rank, world_size=2)
        faults = intercepted(root, die if "dies" in case else refuse(), ["pwrite"] * rank * (case != "ranks"))
    if case == "hangs":
        faults = intercepted(root, hang)
    faults.__enter__()

    def train():
        global job
        job = Job(root / "run", timeout=timedelta(seconds=0.5 if case == "hangs" else 60))
        job.put(1)
        job.record(1, {"loss": 1})

    if "executor" in case:
        pool = ThreadPoolExecutor()
        pool.submit(train).result()
    elif "thread" in case:
        threading.Thread(target=lambda: (threading.main_thread().join(), train())).start()
    else:
        train()
    if case == "ranks":
        atexit.register(job.close)
    if "dropped" in case:
        del job
    if "exit" in case:
        with job:
            sys.exit()
    if "caught" in case:
        with contextlib.suppress(KeyboardInterrupt), job:
            raise KeyboardInterrupt

gc.freeze()
for case in sys.argv[2:]:
    (root := Path(sys.argv[1], case)).mkdir()
    children = []
    for rank in range(2 if case.startswith("ranks") else 1):
        if not (child := os.fork()):
            os.dup2(os.open(root / f"stderr{rank}", os.O_WRONLY | os.O_CREAT), 2)
            main(case, root, rank)
            sys.exit()
        children.append(child)
    (root / "status").write_text(str(os.waitstatus_to_exitcode(os.waitpid(children[0], 0)[1])))
    for child in children[1:]:
        os.waitpid(child, 0)
"""
GOOD = ["ends", "dropped", "exit", "caught", "thread", "executor", "ranks"]
BAD = {
    **dict.fromkeys(
        ["fails", "dropped-fails", "exit-fails", "caught-fails", "thread-fails", "ranks-fails"], "No space left"
    ),
    "hangs": "no progress",
    "ranks-dies": "rank 1",
}


def test_the_exit_status_tells_whether_the_last_save_was_committed(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    command = [sys.executable, "-c", SCRIPT, tmp_path, *GOOD, *BAD]
    subprocess.run(command, check=True, timeout=240, cwd=Path(__file__).parents[2])
    for case in [*GOOD, *BAD]:
        status, stderr = ((tmp_path / case / name).read_text() for name in ("status", "stderr0"))
        found = [(info.step, info.metrics) for info in list_checkpoints(tmp_path / case / "run")]
        assert (status, found) == (("0", [(1, {"loss": 1})]) if case in GOOD else ("1", [])), (case, stderr)
        assert BAD[case] in stderr if case in BAD else "Error" not in stderr
        assert "atexit" in str([*(tmp_path / case).iterdir()]) or "thread" in case


def test_leaving_by_an_exception_finishes_the_save_and_keeps_the_exception(tmp_path):
    with intercepted(tmp_path, lambda *_: time.sleep(0.02)), pytest.raises(KeyboardInterrupt), Job(tmp_path) as job:
        job.put(1)
        raise KeyboardInterrupt
    assert steps_in(tmp_path) == [1]
    with intercepted(tmp_path, refuse(), ["pwrite"]):
        with pytest.raises(KeyError), Job(tmp_path) as job:
            job.resume()
            job.put(2)
            raise KeyError
        with pytest.raises(CheckpointError, match="No space"), Job(tmp_path) as job:
            job.resume()
            job.put(2)
    saved(tmp_path, 2)  # or this process would end with a failure


def interrupted_in_close(_, root):
    """Ctrl-C releases the lock under a write that has begun."""
    job, gate = Job(root, keep=1), threading.Event()
    job.put(1, blocking=True)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    with intercepted(root, lambda *_: gate.wait(), ["pwrite"]):
        pending = job.put(2)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        with pytest.raises(KeyboardInterrupt):
            job.close()
    gate.set()
    for thread in threading.enumerate():
        if thread.name == "distckpt-writer":
            thread.join()
    with pytest.raises(CheckpointError, match="closed"):
        pending.result()


def test_a_save_that_is_given_up_is_never_committed(tmp_path):
    run_ranks(1, interrupted_in_close, tmp_path)
    assert steps_in(tmp_path) == [1] and resumed(tmp_path) == 1


def interrupted_in_resume(_, root, size):
    """Ctrl-C arrives while the first chunk is still being read, after a later one has overtaken it."""
    real, overtaken, ended = os.preadv, threading.Event(), threading.Event()

    def preadv(descriptor, buffers, offset):
        if offset >= CHUNK or len(buffers[0]) < CHUNK:
            count = real(descriptor, buffers, offset)
            if offset >= 3 * CHUNK:
                overtaken.set()
            return count
        overtaken.wait()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.3)
        count = real(descriptor, buffers, offset)
        ended.set()
        return count

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with Job(root, size=size) as job, mock.patch("distckpt.restore.pipeline.STOP_SECONDS", 60):
        with mock.patch.object(os, "preadv", preadv), pytest.raises(KeyboardInterrupt):
            job.resume()
        assert ended.is_set()
        assert not job.state["weights"][: CHUNK // 8].any()


def test_an_interrupted_resume_waits_for_its_reads_and_drops_them(tmp_path):
    size = 6 * CHUNK // 4
    saved(tmp_path, 1, size=size)
    run_ranks(1, interrupted_in_resume, tmp_path, size)
    assert resumed(tmp_path, size=size) == 1


def test_a_new_manager_sees_the_last_save_of_one_that_was_dropped(tmp_path):
    with intercepted(tmp_path, lambda *_: time.sleep(0.02)):
        Job(tmp_path).put(1)
        assert resumed(tmp_path) == 1


def for_a_long_time(rank, root):
    process, between_records, update = psutil.Process(), threading.Lock(), recorder._RecordFile._update

    def update_alone(file):
        """The attempt's record has a file open for a moment, at any time."""
        with between_records:
            update(file)

    recorder._RecordFile._update = update_alone

    def usage():
        gc.collect()
        lasting = [thread for thread in threading.enumerate() if thread.name != "distckpt-task"]
        with between_records:
            return len(lasting), process.num_fds(), process.memory_info().rss

    gc.freeze()
    idle = usage()
    with Job(root / str(rank), size=1 << 16, keep=2) as job:
        for step in range(1, 221):
            job.put(step, blocking=step in (20, 220))
            if step == 20:
                early = usage()
        late = usage()
    for thread in threading.enumerate():
        if thread.name.startswith("distckpt"):
            thread.join()
    closed = usage()
    dist.barrier()  # gloo closes its socket to a rank that has left, which would change the other's count
    return idle, early, late, closed


def test_memory_threads_and_files_are_flat_over_200_saves_and_given_back(tmp_path):
    for idle, early, late, closed in run_ranks(2, for_a_long_time, tmp_path):
        assert late[:2] == early[:2] and late[2] - early[2] < 8 << 20  # a leak of every shard would be 25 MB
        assert closed[:2] == idle[:2]
    assert_tidy([tmp_path / "0", tmp_path / "1"], [219, 220])
