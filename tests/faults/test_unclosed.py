"""A script that ends well has saved its last step, with or without `close`. One that fails has saved nothing more."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.faults import steps_in

# One interpreter forks for each case, and each child goes through a real shutdown.
SCRIPT = """
import gc, os, sys, time
from datetime import timedelta
from pathlib import Path
import torch
import torch.distributed as dist
from distckpt import CheckpointManager
from tests.support.training import tiny_state, train_step

def train(manager, state):
    for step in range(manager.resume() + 1, 4):
        train_step(state)
        manager.maybe_save(step)

def main(case, root, rank):
    global manager
    if "ranks" in case:
        dist.init_process_group("gloo", store=dist.FileStore(str(root / "store"), 2), rank=rank, world_size=2)
    state, options = tiny_state(), {"snapshot_every": 1} if "snapshots" in case else {}
    if "idle" in case:
        options["step_timeout"] = timedelta(seconds=1)
    local = CheckpointManager(root / "run", state, every=2, **options)
    if "cycle" in case:
        state["model"].manager = local
    if "global" in case:
        manager = local
    train(local, state)
    if "with" in case:
        with local:
            sys.exit(3 if "fails" in case else 0)
    if "finally" in case:
        try:
            sys.exit(0)
        finally:
            local.close()
    if "closes" in case and rank == 0:
        local.close()
    if "ranks" in case:
        dist.destroy_process_group()

tiny_state()
gc.freeze()
for case in sys.argv[2:]:
    (root := Path(sys.argv[1], case)).mkdir()
    children = []
    for rank in range(2 if "ranks" in case else 1):
        if not (child := os.fork()):
            break
        children.append(child)
    if not child:
        os.dup2(os.open(root / "stderr", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
        main(case, root, rank)
        gc.collect()
        time.sleep(1.5 * ("idle" in case))
        if "raises" in case:
            raise KeyError
        if "exits" in case and rank == ("ranks" in case):
            sys.exit(3 if "fails" in case else 0)
        break
    statuses = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
    (root / "status").write_text(str(max(statuses)))
"""
SAVED = ["global", "dropped", "cycle", "idle", "snapshots", "with", "finally", "ranks", "ranks-closes", "ranks-with"]
UNSAVED = {"raises": "1", "with-fails": "3", "exits-fails": "3", "ranks-exits": "0"}


@pytest.mark.slow
def test_the_last_step_is_saved_if_the_script_ends_well(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    command = [sys.executable, "-c", SCRIPT, tmp_path, *SAVED, *UNSAVED]
    subprocess.run(command, check=True, timeout=240, cwd=Path(__file__).parents[2])
    for case in [*SAVED, *UNSAVED]:
        status, stderr = ((tmp_path / case / name).read_text() for name in ("status", "stderr"))
        expected = ("0", [2, 3]) if case in SAVED else (UNSAVED[case], [2])
        assert (status, steps_in(tmp_path / case / "run")) == expected, (case, stderr)
        assert ("Step 3 is not saved" in stderr) == ("exits" in case), (case, stderr)
