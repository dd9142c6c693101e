"""Trains with snapshots and no `close`. Each attempt kills a rank at the next of the steps that are given."""

import sys

import torch.distributed as dist
from records import FOLDER, RANK, record

import distckpt
from tests.snapshots.jobs import Loop, Training
from tests.support.faults import die

kind, *kills = sys.argv[1:]
attempt = len(list(FOLDER.glob(f"began-*-{RANK}.json")))
dist.init_process_group("gloo")
training = Training(Loop(kind))
manager = distckpt.CheckpointManager(FOLDER / "run", training.state, snapshot_every=1)
first = manager.resume()
record(f"began-{attempt}-{RANK}", first)
for step in range(first + 1, training.loop.steps + 1):
    training.step(step)
    if kills[attempt : attempt + 1] == [str(step)] and int(RANK) == attempt % 2:
        die()
    manager.maybe_save(step)
record(f"digest-{RANK}", training.digest())
dist.destroy_process_group()
