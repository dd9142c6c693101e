"""Blocks that many ranks need: the plan of the ring, and real ranks that pass them by the job's process group."""

import random
import shutil
import time
from collections import Counter
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from benchmarks.resume_clock import holders_on_local_disks, one_transfer, resume_seconds
from distckpt import CheckpointError, CheckpointManager, PeerError
from distckpt.comm.ranks import has, mask_of, members
from distckpt.comm.torch_groups import JobGroup
from distckpt.restore.pipeline import Pipeline
from distckpt.restore.plan import count_blocks, united
from distckpt.restore.ring import plan_exchange, plan_ring
from tests.support.cuda import run_on_cuda
from tests.support.faults import Job, die, flip, freeze, intercepted, saved, shards_of, weights_of
from tests.support.ranks import run_ranks, try_ranks

SIZE = 2_500_003  # 10 MB: more than a chunk, and no whole number of blocks


def blocks(transfers):
    return [(transfer.shard, block) for transfer in transfers for block in range(transfer.start, transfer.stop)]


@pytest.mark.parametrize("seed", range(30))
def test_each_block_is_read_once_by_a_holder_and_the_shares_are_equal(seed):
    draw = random.Random(seed)
    world, shards = draw.randint(2, 9), draw.randint(1, 6)
    holders = [mask_of(draw.sample(range(world), draw.randint(1, world))) for _ in range(shards)]
    needs = {s: united((at, at + draw.randint(1, 150)) for at in draw.sample(range(400), 3)) for s in range(shards)}
    ring = plan_ring(needs, holders, mask_of(range(world)))
    gathers = list(ring.gathers())

    wanted = [(shard, block) for shard, spans in needs.items() for span in spans for block in range(*span)]
    assert Counter(blocks(part for portions in gathers for portion in portions for part in portion)) == Counter(wanted)
    assert all(len(blocks(portion)) <= ring.portion_blocks for portions in gathers for portion in portions)
    assert (len(gathers) - 1) * ring.portion_blocks * world < count_blocks(needs)
    for rank in range(world):
        fetches = ring.fetches(rank)
        for number, portions in enumerate(gathers):
            assert set(blocks(portions[rank])) <= set(blocks(each for due, each in fetches if due <= number))
        for fetch in fetches:
            assert has(holders[fetch[1].shard], fetch[1].reader)
            assert fetch in ring.fetches(fetch[1].reader)


@pytest.mark.parametrize("seed", range(30))
def test_rings_and_chains_together_bring_each_rank_what_it_needs_once(seed):
    draw = random.Random(seed)
    world, shards = draw.randint(2, 9), draw.randint(1, 5)

    def some_ranks():
        return mask_of(draw.sample(range(world), draw.randint(1, world)))

    holders = [some_ranks() for _ in range(shards)]
    starts = [draw.randrange(300) for _ in range(6)]
    needs = [({draw.randrange(shards): [(at, at + draw.randint(1, 150))]}, some_ranks()) for at in starts]
    plans = [plan_exchange(needs, holders, rank, world) for rank in range(world)]
    for rank, (rings, chains) in enumerate(plans):
        wanted = {
            (shard, block)
            for part, ranks in needs
            if has(ranks, rank)
            for shard, (span,) in part.items()
            for block in range(*span)
        }
        shares = [transfer for ring in rings for share in ring.shares.values() for transfer in share]
        assert Counter(blocks([*shares, *(each for each in chains if has(each.receivers, rank))])) == Counter(wanted)
        assert [len(ring.shares) == world for ring in rings] in ([], [True], [False], [True, False])
        for ring in rings:
            assert all(ring in plans[other][0] for other in ring.shares)
            assert all(each.reader in ring.shares for share in ring.shares.values() for each in share)
        for each in chains:
            assert all(each in plans[other][1] for other in (each.reader, *members(each.receivers)))


@pytest.mark.parametrize("world", [16, 100, 1024])
@pytest.mark.parametrize(("copies", "lost_host"), [(1, False), (2, False), (2, True)])
def test_on_a_simulated_clock_a_resume_takes_about_one_transfer(world, copies, lost_host):
    needs = {shard: [(0, 16_000 // world)] for shard in range(world)}  # 4 GB
    holders = holders_on_local_disks(range(world), world, copies, lost_host=lost_host)
    assert (world - 1) / world < resume_seconds(needs, holders, world) / one_transfer(needs) < 1.5


@pytest.mark.parametrize("holder", [0, 1])
def test_the_only_one_of_two_ranks_with_files_sends_each_block_once(holder):
    needs = [({0: [(0, 500)], 1: [(0, 500)]}, 0b11)]
    rings, chains = plan_exchange(needs, [1 << holder] * 2, 0, 2)
    assert not rings and len(blocks(chains)) == 1000
    rings, chains = plan_exchange(needs, [1 << holder, 0b11], 0, 2)
    assert len(rings) == 1 and not chains


def collectives():
    return dist.group.WORLD._get_sequence_number_for_group()


def resumed_by(folder, **options):
    """The mark, and how many collectives the resume has put on the job's process group."""
    with Job(folder, size=SIZE, **options) as job:
        before = collectives()
        return job.get(), collectives() - before


def from_other_disks(rank, root):
    own = root / str(rank)
    saved(own, 1, 2, size=SIZE, copies=2)
    dist.barrier()
    assert resumed_by(root / str((rank + 1) % 3), copies=2) == (2, 1)
    with mock.patch("distckpt.restore.ring.GATHER_BLOCKS", 15):  # as in a larger job, a chunk takes several turns
        assert resumed_by(own, copies=2) == (2, 3)

        with Job(own, size=SIZE, copies=2) as job:  # training may be going on meanwhile
            before = collectives()
            assert torch.equal(job.peek("weights"), weights_of(2, SIZE))
            assert collectives() == before

        if rank == 0:
            for shard in shards_of(own, 2):
                flip(shard, shard.stat().st_size // 2 if shard.stat().st_size > 1 << 20 else -1)
        dist.barrier()
        assert resumed_by(own, copies=2)[0] == 2  # from the other copies

        if rank == 0:  # it alone has files, and both copies of a block of step 2 are bad
            for other in range(3):
                shutil.copytree(root / str(other), root / "only-0", dirs_exist_ok=True)
            flip(max(shards_of(root / "only-0", 2), key=lambda shard: shard.stat().st_size), 1 << 20)
        dist.barrier()
        assert resumed_by(root / f"only-{rank}", copies=1) == (1, 6)

    with Job(own, size=SIZE, copies=2) as job:
        dist.barrier()
        dist.destroy_process_group()
        assert job.get() == 2


def test_the_process_group_carries_a_resume_wherever_the_files_are(tmp_path):
    run_ranks(3, from_other_disks, tmp_path)


def replicas_of_shards(rank, root):
    mesh = init_device_mesh("cpu", (3, 2))
    sharded, whole = weights_of(rank % 2 + 1, SIZE), weights_of(3, SIZE)
    state = {"sharded": DTensor.from_local(sharded.clone(), mesh, [Replicate(), Shard(0)]), "whole": whole.clone()}
    rings, pass_around_ring = [], Pipeline.pass_around_ring

    def noted(pipeline, ring, all_gather):
        rings.append(list(ring.shares))
        pass_around_ring(pipeline, ring, all_gather)

    with CheckpointManager(root / str(rank), state, copies=1) as manager:
        manager.save(1)
        state["sharded"].zero_()
        state["whole"].zero_()
        with mock.patch.object(Pipeline, "pass_around_ring", noted):
            assert manager.resume() == 1
    assert rings == [[0, 1, 2, 3, 4, 5], [rank % 2, rank % 2 + 2, rank % 2 + 4]]
    assert torch.equal(state["sharded"].to_local(), sharded)
    assert torch.equal(state["whole"], whole)


def test_under_hsdp_the_replicas_of_each_shard_form_a_ring_of_their_own(tmp_path):
    run_ranks(6, replicas_of_shards, tmp_path)


def garbled(rank, root):
    saved(root / str(rank), 1, 2, size=SIZE, copies=1)
    start = JobGroup.start_all_gather

    def garble(job, output, own, timeout):
        (work := start(job, output, own, timeout)).wait()
        if rank == 1:
            output[1000] ^= 1
        return work

    with Job(root / str(rank), size=SIZE, copies=1) as job, mock.patch.object(JobGroup, "start_all_gather", garble):
        with pytest.raises(CheckpointError, match="damaged on its way from rank 0"):
            job.resume()
        assert bool(job.state["weights"][:1000].any()) == (rank == 0)


def test_bytes_that_change_on_their_way_are_not_loaded_and_lead_to_no_older_step(tmp_path):
    run_ranks(2, garbled, tmp_path)


def left_as_it_was(rank, root):
    """An all-gather that NCCL has aborted ends without an error, and leaves an earlier one's blocks in its buffer."""
    saved(root / str(rank), 1, 2, size=SIZE, copies=1)
    start, calls = JobGroup.start_all_gather, []

    def lose_the_third(job, output, own, timeout):
        calls.append(output)
        return start(job, output.clone() if len(calls) == 3 else output, own, timeout)

    with (
        Job(root / str(rank), size=SIZE, copies=1) as job,
        mock.patch.object(JobGroup, "start_all_gather", lose_the_third),
        mock.patch("distckpt.restore.ring.GATHER_BLOCKS", 4),
        pytest.raises(CheckpointError, match="damaged on its way"),
    ):
        job.resume()


def test_intact_blocks_from_an_earlier_all_gather_do_not_pass_for_later_ones(tmp_path):
    run_ranks(2, left_as_it_was, tmp_path)


def struck(rank, root, victim, fault, during):
    """A death is given the default timeout of ten minutes, so it must be noticed some other way."""
    saved(root / str(rank), 1, size=SIZE, copies=1)
    options = {} if fault is die else {"timeout": timedelta(seconds=3)}
    with Job(root / str(rank), size=SIZE, copies=1, **options) as job:
        if during == "all-gather" and rank == victim:
            JobGroup.start_all_gather = fault
        before, began = collectives(), time.monotonic()
        with (
            intercepted(root / str(victim), fault, ["preadv"] if during == "read" else []),
            pytest.raises(PeerError) as caught,
        ):
            job.resume()
    assert (collectives() > before) == (during == "all-gather")
    seconds = time.monotonic() - began
    # A rank that left would break gloo's connections, and so tell those that gloo has left waiting.
    (root / f"raised-{rank}").touch()
    while len(list(root.glob("raised-*"))) < 4:
        time.sleep(0.05)
    return str(caught.value), seconds


@pytest.mark.parametrize(
    ("victim", "fault", "during", "named"),
    [
        (2, die, "all-gather", "rank 2 died"),
        pytest.param(0, die, "all-gather", "rank 0 died", marks=pytest.mark.slow),
        pytest.param(2, freeze, "all-gather", "rank 2 did not answer", marks=pytest.mark.slow),
        pytest.param(2, die, "read", "rank 2", marks=pytest.mark.slow),
    ],
)
def test_all_other_ranks_raise_and_name_the_one_at_fault(tmp_path, victim, fault, during, named):
    outcomes = try_ranks(5, struck, tmp_path, victim, fault, during, abandon=[victim], timeout=90)
    for outcome in (outcome for rank, outcome in enumerate(outcomes) if rank != victim):
        assert not outcome.error, outcome.error
        assert named in outcome.value[0]


def on_gpus(rank, root):
    """The stand-in's collectives take CUDA tensors, as NCCL's do."""
    expected = weights_of(3, SIZE)
    state = {"weights": expected.to(f"cuda:{rank % torch.cuda.device_count()}")}
    start, carriers = JobGroup.start_all_gather, []

    def noted(job, output, own, timeout):
        carriers.append(output.device)
        return start(job, output, own, timeout)

    with (
        CheckpointManager(root / str(rank), state, copies=1) as manager,
        mock.patch.object(JobGroup, "start_all_gather", noted),
    ):
        manager.save(1)
        for backends, wanted in (
            ("cpu:gloo,cuda:nccl", [state["weights"].device]),
            ("cpu:gloo,cuda:gloo", [torch.device("cpu")]),
            ("cpu:gloo" if rank else "cuda:nccl", []),
        ):
            state["weights"].zero_()
            carriers.clear()
            with mock.patch.object(dist, "get_backend_config", return_value=backends):
                assert manager.resume() == 1
            assert carriers == 2 * wanted  # a share of 5 MB fills more than one portion
            assert torch.equal(state["weights"].cpu(), expected)


def test_blocks_travel_on_the_ranks_own_gpu_where_the_group_has_nccl(tmp_path):
    run_on_cuda(2, on_gpus, tmp_path)
