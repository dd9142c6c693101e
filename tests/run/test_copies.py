"""Where copies go, and that a bad one never lands."""

from collections import Counter

import pytest

from distckpt import CheckpointError
from distckpt.comm.channel import Channel
from distckpt.comm.ranks import mask_of
from distckpt.run.copies import Original, plan_copies
from distckpt.run.places import Place
from tests.support.faults import Job, assert_tidy, intercepted, refuse, shards_of, warnings_logged
from tests.support.ranks import run_ranks


@pytest.mark.parametrize("copies", [2, 3])
@pytest.mark.parametrize(
    ("hosts", "disks_each", "ranks_each"), [(3, 1, 1), (5, 1, 8), (2, 2, 2), (4, 3, 1), (128, 1, 8)]
)
def test_copies_are_even_and_on_other_hosts(hosts, disks_each, ranks_each, copies):
    places = [
        Place(mask_of(range(disk * ranks_each, (disk + 1) * ranks_each)), f"host{disk // disks_each}", "", disk, False)
        for disk in range(hosts * disks_each)
    ]
    world = len(places) * ranks_each
    originals = [Original(n, 10**8 + n, n // 2, frozenset([n // 2 // ranks_each])) for n in range(2 * world)]
    plan = plan_copies(originals, places, copies, range(len(places)))
    holders = {original.number: list(original.disks) for original in originals}
    for copy in plan:
        assert copy.sender == originals[copy.number].sender
        holders[copy.number].append(copy.receiver // ranks_each)
    for disks in holders.values():
        assert len(set(disks)) == len(disks) == copies
        assert len({places[disk].host for disk in disks}) == min(copies, hosts)
    received = Counter(copy.receiver for copy in plan)
    assert max(received.values()) - min(received[rank] for rank in range(world)) <= 2


def save_with(rank, root, disks, copies):
    sent, send = [], Channel.send
    Channel.send = lambda self, peer, buffer: (sent.append(len(buffer)), send(self, peer, buffer))
    with warnings_logged() as warnings, Job(root / disks[rank], size=1 << 18, copies=copies) as job:
        job.put(1)
        job.put(2)
    Channel.send = send
    return warnings, sum(sent)


LAYOUTS = [("aaa", None, 1), ("aab", None, 2), ("abc", None, 2), ("abc", 1, 1), ("abc", 3, 3), ("aab", 5, 2)]


def save_all(rank, root):
    return [save_with(rank, root / str(index), disks, copies) for index, (disks, copies, _) in enumerate(LAYOUTS)]


def test_each_file_is_on_as_many_disks_as_asked_for_and_possible(tmp_path):
    results = zip(*run_ranks(3, save_all, tmp_path), strict=True)
    for index, ((disks, copies, expected), ranks) in enumerate(zip(LAYOUTS, results, strict=True)):
        folders = [tmp_path / str(index) / disk for disk in set(disks)]
        assert_tidy(folders, [1, 2])
        assert set(Counter(path.name for folder in folders for path in shards_of(folder, 2)).values()) == {expected}
        warnings = [warning for each, _ in ranks for warning in each]
        assert len(warnings) == (copies == 5) and all("copies=5" in warning for warning in warnings)
        assert (sum(sent for _, sent in ranks) < 1 << 19) == (expected == 1)  # the state is 1 MB


def bad_copies(rank, root):
    receive = Channel.receive

    def garbling(self, peer, buffer):
        receive(self, peer, buffer)
        if rank == 1 and len(buffer) > 1 << 20:
            buffer[-1] ^= 1

    with Job(root / str(rank), size=5 << 20) as job:  # several chunks to a shard
        job.put(1, blocking=True)
        Channel.receive = garbling
        with pytest.raises(CheckpointError, match=r"rank 1: .*the copy of .* from rank 0 is damaged"):
            job.put(2, blocking=True)
        Channel.receive = receive
        with intercepted(root / "1", refuse(only="-00000."), ["pwrite"]):  # a copy, not a file of its own
            with pytest.raises(CheckpointError, match=r"rank 1: cannot write the copy .*No space"):
                job.put(3, blocking=True)
            job.wait()
        assert not [*root.glob("*/step-00000002"), *root.glob("*/step-00000003")]
        job.put(4)


def test_a_copy_that_arrives_damaged_or_cannot_be_written_fails_that_save_only(tmp_path):
    run_ranks(2, bad_copies, tmp_path)
    assert_tidy([tmp_path / "0", tmp_path / "1"], [1, 4])
