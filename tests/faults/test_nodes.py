"""No shared disk: every way that a node can come back, and what is repaired when it does."""

import errno
import itertools
import os
import shutil
from collections import Counter
from unittest import mock

import pytest

from distckpt import CorruptCheckpointError, list_checkpoints, open_checkpoint
from tests.support.faults import (
    Job,
    assert_tidy,
    files_in,
    flip,
    intercepted,
    refuse,
    resumed,
    saved,
    shards_of,
    step_path,
    steps_in,
    warnings_logged,
)
from tests.support.ranks import run_ranks


def session(rank, starts):
    results = []
    for root, nodes, steps, options in starts:
        options = dict(options)
        step = options.pop("step", None)
        with warnings_logged() as warnings, Job(root / nodes[rank], host=f"node-{nodes[rank]}", **options) as job:
            try:
                mark = job.get(step)
            except CorruptCheckpointError as error:
                mark = str(error).partition("\n")[2]  # the first line names the rank's own folder
            for each in steps:
                job.put(*each if isinstance(each, tuple) else [each])
        results.append((mark, "\n".join(warnings)))
    return results


def start_all(starts):
    """Several starts of one size, each (root, nodes, steps to save, options). Returns their marks and warnings."""
    first, *others = run_ranks(len(starts[0][1]), session, starts)
    assert all([mark for mark, _ in other] == [mark for mark, _ in first] for other in others)
    return first


def start(root, nodes, *steps, **options):
    return start_all([(root, nodes, steps, options)])[0]


def assert_copies(root, nodes, step, copies=2):
    counts = Counter(path.name for node in nodes for path in shards_of(root / node, step))
    checkpoint = open_checkpoint([root / node for node in nodes], step)
    checkpoint.verify()
    assert len(counts) == checkpoint.manifest.commit.shard_count and min(counts.values()) >= copies
    assert all(step in steps_in(root / node) for node in nodes)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    root = tmp_path_factory.mktemp("nodes")
    start(root, "abc", 1, 2)
    return root


@pytest.fixture
def root(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def test_nodes_come_back_in_any_order_and_nothing_is_rewritten(root):
    before = {path: path.stat().st_ino for path in root.glob("*/step-*/*")}
    assert start_all([(root, nodes, (), {}) for nodes in itertools.permutations("abc")]) == [(2, "")] * 6
    assert {path: path.stat().st_ino for path in root.glob("*/step-*/*")} == before


@pytest.mark.parametrize(
    "history",
    [["xbc", "xyc", "xyz"], ["abx", "yxa"], ["cb", "xc", "x"], ["xabc", "xbc", "cx"], ["bbcc", "xxb"]],
    ids=["replaced-one-by-one", "replaced-and-reordered", "shrinking", "joined", "two-ranks-a-node"],
)
def test_one_loss_after_another_is_survived_with_no_save_between(root, history):
    for nodes in history:
        assert start(root, nodes) == (2, "")
        for step in (1, 2):
            assert_copies(root, set(nodes), step, min(2, len(set(nodes))))


def test_a_stale_node_is_brought_up_to_date_and_pruned(root):
    start(root, "abx", 3, (3, 33), 4, keep=2)
    assert start(root, "cab", keep=2) == (4, "")
    assert_copies(root, "abc", 4)
    assert start(root, "cab", 5, step=3, keep=1)[0] == 33
    assert_tidy([root / node for node in "abc"], [5])


def test_a_stale_node_does_not_bring_back_a_step_that_was_saved_again_or_rolled_back(root):
    start(root, "ab", (2, 22))
    assert start(root, "cab")[0] == 22
    start(root, "ab", (1, 11), step=1)
    assert start(root, "cab")[0] == 11


def test_when_more_is_lost_than_copies_cover_the_error_names_files_and_hosts(root):
    before = files_in(root / "a")
    error, _ = start(root, "axy")
    lost = {path.name for path in shards_of(root / "b", 2)} - {path.name for path in shards_of(root / "a", 2)}
    assert lost and all(name in error for name in lost) and "written on node-b" in error
    assert files_in(root / "a") == before
    assert start(root, "axc")[0] == 2


def test_an_older_checkpoint_that_is_whole_is_taken_and_the_newer_waits_for_its_node(root):
    start(root, "abc", 3, copies=1)
    mark, warnings = start(root, "ab")
    assert mark == 2 and "step 3" in warnings and "node-c" in warnings
    assert start(root, "abc")[0] == 3


def test_only_one_node_has_the_files(tmp_path):
    saved(tmp_path / "a", 1)
    assert start(tmp_path, "xay") == (1, "")
    assert_copies(tmp_path, "axy", 1)


def test_a_damaged_copy_is_passed_over_and_made_again(original, tmp_path):
    harms = {
        "data": lambda node: flip(shards_of(node, 2)[0], 4096),
        "header": lambda node: flip(shards_of(node, 2)[0], 50),
        "cut": lambda node: os.truncate(shards_of(node, 2)[0], 5000),
        "manifest": lambda node: (step_path(node, 2) / "manifest.json").write_text(""),
    }
    for name, harm in harms.items():
        harm(shutil.copytree(original, tmp_path / name) / "a")
        with pytest.raises(CorruptCheckpointError, match=f"{name}/a/step-00000002"):
            open_checkpoint([tmp_path / name / node for node in "abc"]).verify()
    results = start_all([(tmp_path / name, "abc", (), {}) for name in harms])
    for name, (mark, warnings) in zip(harms, results, strict=True):
        assert mark == 2 and "step-00000002/" in warnings
        assert files_in(tmp_path / name / "a") == files_in(original / "a")


def test_two_copies_that_are_damaged_in_different_blocks_make_a_whole(tmp_path):
    start(tmp_path, "ab", 1, size=1 << 19)
    flip(shards_of(tmp_path / "a", 1)[0], 10_000)
    flip(shards_of(tmp_path / "b", 1)[0], 900_000)
    mark, warnings = start(tmp_path, "ab", size=1 << 19)
    assert mark == 1 and warnings.count("is damaged") == 2


def test_of_rival_lines_the_longer_wins_and_keeps_its_own_steps(tmp_path):
    start(tmp_path, "ab", 1)
    saved(tmp_path / "a", 2, 3)
    with Job(tmp_path / "b") as job:
        job.resume()
        job.put(2, 99)
    mark, warnings = start(tmp_path, "ba", 4)
    assert mark == 3 and "rival" in warnings
    assert resumed(tmp_path / "a", 2) == 2


def test_a_repair_leaves_another_runs_checkpoints_alone(root):
    with Job(root / "x") as job:
        job.put(1, 99)
        job.put(7)
    before = files_in(root / "x")
    assert start(root, "abx", step=2)[0] == 2
    assert before.items() <= files_in(root / "x").items()
    assert steps_in(root / "a") == [1, 2]


def test_labels_reach_a_new_disk(root):
    def metrics_on(node):
        return {info.step: info.metrics for info in list_checkpoints(root / node)}

    run_ranks(3, score, root)
    start(root, "xbc")
    assert metrics_on("x") == metrics_on("a") == {1: {"loss": 1.0, "only": 2.0}, 2: {}}


def score(rank, root):
    with Job(root / "abc"[rank]) as job:
        job.resume()
        if rank:
            job.record(1, {"loss": rank, **({"only": 2} if rank == 2 else {})})


def read_only(rank, root):
    real = os.open

    def refusing(path, flags, *args):
        if flags & (os.O_WRONLY | os.O_RDWR):
            raise OSError(errno.EROFS, "Read-only file system")
        return real(path, flags, *args)

    with mock.patch.object(os, "open", refusing), intercepted(root, refuse(errno.EROFS), ["mkdir", "unlink"]):
        return resumed(root / "ab"[rank])


def test_read_only_folders_are_resumed_from_and_not_repaired(root):
    before = sorted(root.rglob("*"))
    assert run_ranks(2, read_only, root) == [2, 2]
    assert sorted(root.rglob("*")) == before


def seeing_late(rank, root, stale):
    """Rank 1 is on another host of one filesystem. It never sees a new file of rank 0, and keeps seeing old ones."""
    with Job(root, host=str(rank), keep=2) as job:
        job.resume()
        job.wait()
        real, storage = os.scandir, job._checkpointer.run.storage
        if rank == 1:
            storage.names = lambda: set(os.listdir(stale))
            storage.list = lambda folder="", list=storage.list: stale_listing(list, folder)

        def stale_listing(list, folder):
            with mock.patch.object(os, "scandir", lambda path: real(stale / folder)):
                return list(folder)

        job.put(1, 11)


def test_a_host_that_sees_a_shared_folder_late_costs_no_checkpoint(tmp_path):
    start(tmp_path, "aa", 1)
    os.mkdir(stale := tmp_path / "stale")
    shutil.copytree(tmp_path / "a", stale, dirs_exist_ok=True, copy_function=os.link)
    run_ranks(2, seeing_late, tmp_path / "a", stale)
    assert resumed(tmp_path / "a") == 11


def blind_to_probes(rank, root):
    real = os.listdir
    os.listdir = lambda path: [name for name in real(path) if "probe" not in name]
    saved(root, 1, 2, 2, 3, host=str(rank), keep=2)
    return resumed(root)


def test_one_folder_that_is_taken_for_two_disks_comes_to_no_harm(tmp_path):
    assert run_ranks(2, blind_to_probes, tmp_path) == [3, 3]
    assert_tidy([tmp_path], [2, 3])
