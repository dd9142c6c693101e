"""Snapshots of tensors in pieces outlive a node, and resume in another cut on other ranks."""

import shutil

import torch

from distckpt import CheckpointManager
from tests.snapshots.jobs import crashed, die_together, join_launcher
from tests.state.cuts import Holder, cut_at_random, locals_of
from tests.support.ranks import run_ranks
from tests.support.training import assert_same


def state_at(seed, rank, world, fill=torch.clone):
    """The first entry has only replicas, which a backer copies from its own state."""
    replicas = cut_at_random(seed, rank % 2, 2, fill, count=20, kinds=("ranges", "boxes"))
    return {"replicas": replicas, "holder": Holder(cut_at_random(seed, rank, world, fill, count=40))}


def snapshot_and_die(rank, disks, launchers):
    join_launcher(launchers[rank // 2])
    manager = CheckpointManager(disks[rank // 2], state_at(1, rank, 4), snapshot_every=1, every=1000)
    manager.resume()
    for step in 1, 2, 3:
        manager.maybe_save(step)
    manager.wait()
    die_together()


def recover(rank, disks, launchers):
    join_launcher(launchers[rank // 2])
    found, expected = state_at(2, rank, 3, torch.zeros_like), state_at(2, rank, 3)
    with CheckpointManager(disks[rank // 2], found, snapshot_every=1, every=1000) as manager:
        assert manager.resume() == 3
    assert_same(*([locals_of(each["replicas"]), locals_of(each["holder"].tensors)] for each in (found, expected)))


def test_pieces_outlive_a_node_and_resume_on_other_ranks(tmp_path, new_launcher):
    disks, launchers = [tmp_path / "a", tmp_path / "b"], [new_launcher(), new_launcher()]
    crashed(4, snapshot_and_die, disks, [each.pid for each in launchers])
    assert not list(tmp_path.glob("*/step-*"))
    launchers[0].lose_memory()
    shutil.rmtree(disks[0])
    run_ranks(3, recover, disks, [new_launcher().pid, launchers[1].pid])
