"""Managers meet through the store alone, whatever the user does with process groups."""

import random
import threading
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist

from distckpt import CheckpointError, CheckpointManager, PeerError
from distckpt.comm.handshake import Hello
from distckpt.comm.messages import encode
from distckpt.comm.rendezvous import Invitation
from distckpt.comm.transport import STAR, Endpoint, Links
from tests.support.faults import Job, assert_tidy, resumed, saved
from tests.support.ranks import run_ranks
from tests.support.training import assert_same, contents, tiny_state, train_step


def in_subgroups(rank, root):
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    with pytest.raises(CheckpointError, match="not a member"):
        Job(root, process_group=groups[1 - rank % 2])
    with Job(root / str(rank % 2), process_group=groups[rank % 2]) as job:
        info = job.put(10 + rank % 2).result()
    return info.world_size, resumed(root / str(rank % 2), process_group=groups[rank % 2])


def test_subgroups_keep_runs_of_their_own(tmp_path):
    assert run_ranks(4, in_subgroups, tmp_path) == [(2, 10), (2, 11)] * 2


def beside_training(rank, root):
    group = dist.group.WORLD
    before = group._get_sequence_number_for_group()
    with Job(root / "first" / str(rank)) as first, Job(root / "second") as second:
        first.resume()
        first.put(1)
        second.put(1)
        first.get()
        assert group._get_sequence_number_for_group() == before
        for step in range(2, 8):
            first.put(step)
            dist.all_reduce(total := torch.tensor([float(step)]))
            assert total.item() == 2 * step
        assert group._get_sequence_number_for_group() > before
        second.put(2)
        dist.destroy_process_group()
        second.put(3)


def test_the_training_group_carries_nothing_and_may_be_destroyed(tmp_path):
    run_ranks(2, beside_training, tmp_path)
    assert_tidy([tmp_path / "second"], [1, 2, 3])


def invisible(rank, root):
    def everything():
        return random.getstate(), np.random.get_state(), torch.get_rng_state(), contents(state)

    state = tiny_state()
    train_step(state)
    before = everything()
    with CheckpointManager(root / str(rank), state, keep=1) as manager:
        manager.resume()
        manager.save(1)
        manager.save(2)
    assert_same(everything(), before)


def test_saving_draws_no_random_number_and_changes_no_state(tmp_path):
    run_ranks(2, invisible, tmp_path)


def after_an_earlier_attempt(rank, root, fate):
    store = dist.distributed_c10d._get_default_store()
    if rank == 0:  # late, so that rank 1 tries the old address first
        store.wait(["tried"])
    else:
        old = Links(0, 2)
        endpoint, nonce = Endpoint(old.choice.addresses, old.port), "0" * 32
        if fate == "running":  # and has its rank 1 already
            old.admit(nonce)
            follower = Links(1, 2)
            dial = follower.dial(endpoint, Hello(nonce, STAR, 1, 0))
            while not follower.poll(dial, endpoint):
                pass
            old.wait_for_all_ranks(60)
        invitation = encode(Invitation(endpoint, nonce)) if fate != "another version" else b'[["127.0.0.1"], 1, "0"]'
        store.set("distckpt/0", invitation)
        threading.Timer(0.1, store.set, ("tried", "")).start()
    saved(root, 1)
    return resumed(root)


@pytest.mark.parametrize("fate", ["running", "frozen", "another version"])
def test_an_earlier_attempts_address_in_the_store_does_no_harm(tmp_path, fate):
    assert run_ranks(2, after_an_earlier_attempt, tmp_path, fate) == [1, 1]


def unlike(rank, root):
    with pytest.raises(CheckpointError, match="same options"):
        Job(root, keep=1 + rank)
    (root / "file").touch()
    with pytest.raises(CheckpointError, match=r"rank 1: .*file"):
        Job(root / ("file" if rank else "run"))
    dist.barrier()
    if rank == 0:
        with pytest.raises(PeerError, match=r"rank 1 did not arrive.*if rank == 0"):
            Job(root, timeout=timedelta(seconds=0.2))
    dist.barrier()
    if rank == 1:
        with pytest.raises(PeerError, match="rank 0 did not arrive"):
            Job(root, timeout=timedelta(seconds=0.2))
    dist.barrier()
    saved(root / "run", 1)


def test_a_start_that_is_wrong_on_one_rank_is_refused_on_all(tmp_path):
    run_ranks(2, unlike, tmp_path)
    assert_tidy([tmp_path / "run"], [1])
