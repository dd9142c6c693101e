"""The two plans, for many ranks in one process."""

import random
from collections import Counter

import pytest

from benchmarks import scale
from distckpt.comm.ranks import has, mask_of, members
from distckpt.restore.plan import plan_transfers, united


@pytest.mark.parametrize("seed", range(30))
def test_each_needed_block_is_read_once_by_a_holder_and_reaches_all_who_need_it(seed):
    draw = random.Random(seed)
    world, shards = draw.randint(1, 7), draw.randint(1, 5)

    def some_ranks():
        return mask_of(draw.sample(range(world), draw.randint(1, world)))

    def some_spans():
        return united((start, start + draw.randint(1, 70)) for start in draw.sample(range(200), 3))

    holders = [some_ranks() for _ in range(shards)]
    needs = [({draw.randrange(shards): some_spans() for _ in range(3)}, some_ranks()) for _ in range(4)]
    lists = [plan_transfers(needs, holders, rank) for rank in range(world)]
    transfers = {transfer for each in lists for transfer in each}

    wanted = {
        (s, b, r)
        for part, ranks in needs
        for s, spans in part.items()
        for span in spans
        for b in range(*span)
        for r in members(ranks)
    }
    assert {(t.shard, b, r) for t in transfers for b in range(t.start, t.stop) for r in members(t.receivers)} == wanted
    assert set(Counter((t.shard, block) for t in transfers for block in range(t.start, t.stop)).values()) == {1}
    for transfer in transfers:
        assert has(holders[transfer.shard] & transfer.receivers or holders[transfer.shard], transfer.reader)
        assert (
            mask_of(rank for rank in range(world) if transfer in lists[rank])
            == transfer.receivers | 1 << transfer.reader
        )

    # Run them as ranks would, each blocking on its next transfer: an order that is not shared would deadlock.
    while any(lists):
        ready = [t for each in lists for t in each[:1] if all(other[0] == t for other in lists if t in other)]
        assert ready
        lists = [[transfer for transfer in each if transfer != ready[0]] for each in lists]


@pytest.mark.parametrize("sharded", [False, True])
def test_a_large_job_has_a_small_manifest_and_reads_each_byte_once(sharded):
    small, large = (scale.planning(world, 100, sharded) for world in (32, 256))
    assert large["reads of each byte"] == pytest.approx(1, abs=0.05)
    assert large["most files opened by a rank"] <= 2
    assert large["manifest MB"] - small["manifest MB"] < 200e-6 * 256


def test_a_replicated_state_is_shared_out_evenly():
    gathered = scale.descriptions(1024, 1000, sharded=False)
    shares = [scale.plan_save(gathered, rank)[0].nbytes for rank in (0, 1, 500, 1023)]
    total = sum(4 * shape[0] * (shape[1:] or [1])[0] for _, _, shape in scale.tensor_specs(1000))
    assert shares == pytest.approx([total / 1024] * 4, rel=0.01)


def test_a_rank_sends_as_many_messages_in_a_larger_job():
    small, large = scale.messages(2), scale.messages(20)
    assert small["leaf messages"] == large["leaf messages"] > 0
    assert large["leaf bytes"] < 2000
