"""A node is lost with its memory and its disk."""

import shutil

import pytest

from distckpt.snapshots.layout import Node, choose_backers
from tests.snapshots.jobs import Crash, Loop, records, slot_bytes, train
from tests.support.ranks import run_ranks, try_ranks

WIDE = 1000  # half of the weights and moments is more than is sent before the seal


def lose_a_node(tmp_path, new_launcher, loop, lost, options, *, others_end=False):
    """Rank r is on node r. Returns what the ranks return in the end, and the stats before the loss."""
    disks, launchers = [tmp_path / "a", tmp_path / "b"], [new_launcher(), new_launcher()]
    crash = Crash(7, waits_at=2)
    try_ranks(2, train, disks, loop, options, crash, [each.pid for each in launchers], tmp_path / "record")
    held = slot_bytes(launchers[1 - lost].keeper().pid)
    launchers[lost].lose_memory()
    launchers[lost] = new_launcher()
    shutil.rmtree(disks[lost])
    if others_end:
        launchers[1 - lost].end()
        launchers[1 - lost] = new_launcher()
    results = run_ranks(2, train, disks, loop, options, None, [each.pid for each in launchers])
    return results, records(tmp_path / "record")[-1], held


@pytest.mark.parametrize(
    ("loop", "lost", "others_end"),
    [
        (Loop("ddp", width=WIDE), 0, False),
        pytest.param(Loop("ddp"), 1, True, marks=pytest.mark.slow),
        pytest.param(Loop("fsdp"), 0, False, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_replicas_and_small_shards_lose_one_step(tmp_path, new_launcher, oracle, loop, lost, others_end):
    results, stats, held = lose_a_node(tmp_path, new_launcher, loop, lost, {}, others_end=others_end)
    assert results == [(6, digest) for digest in oracle(loop)]
    assert stats["snapshot_lag"] == 1
    assert len(held) == 2


@pytest.mark.slow
@pytest.mark.parametrize(("options", "others_end"), [({}, False), ({"every": 2}, True)], ids=str)
def test_large_shards_lose_the_lag_in_the_stats(tmp_path, new_launcher, oracle, options, others_end):
    loop = Loop("fsdp", width=WIDE)
    results, stats, held = lose_a_node(tmp_path, new_launcher, loop, 1, options, others_end=others_end)
    assert [digest for _, digest in results] == oracle(loop)
    assert 6 - stats["snapshot_lag"] <= results[0][0] <= 6
    assert stats["snapshot_lag"] <= 5  # step 1 has arrived, or step 2
    assert len(held) in (6, 7 if options else 6)


@pytest.mark.slow
def test_with_one_copy_the_job_starts_afresh(tmp_path, new_launcher, oracle):
    results, stats, _ = lose_a_node(tmp_path, new_launcher, Loop(), 1, {"copies": 1})
    assert results == [(0, digest) for digest in oracle(Loop())]
    assert "snapshot_lag" not in stats


def test_backers_are_on_other_hosts_where_there_are_any():
    nodes = [Node(host, launcher) for host, launcher in ("a1", "a1", "a2", "b1", "b1", "b2")]
    backers = choose_backers(nodes, 2)
    assert all(nodes[rank].host != nodes[backer].host for rank, (backer,) in enumerate(backers))
    for rank, theirs in enumerate(choose_backers(nodes, 9)):
        assert len({nodes[each] for each in (rank, *theirs)}) == 4 == len(theirs) + 1
