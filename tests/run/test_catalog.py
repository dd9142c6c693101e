"""What several listings show together."""

import pytest

from distckpt import CheckpointError, CheckpointNotFoundError, CorruptCheckpointError, list_checkpoints
from distckpt.format.labels import Labels
from distckpt.run.catalog import Catalog
from distckpt.run.folder import StepFolder, step_folder
from distckpt.run.run import is_checkpoint
from tests.format.records import commit, write_step


def disk(*commits, shards=(0, 1), **fields):
    return {step_folder(made.step): StepFolder(made, shards={made.id: shards}, **fields) for made in commits}


def steps(commits):
    return [made.step for made in commits]


def test_newest_means_last_committed_and_a_rollback_abandons():
    rolled_back = commit(4, step=15, parent="00000001", abandoned=((2, 3),))
    catalog = Catalog([disk(commit(1), commit(2), commit(3), rolled_back)])
    assert steps(catalog.commits) == [10, 20, 30, 15]
    assert (steps(catalog.line()), catalog.rivals()) == ([15, 10], [])


def test_shards_count_wherever_they_lie_but_only_under_their_own_id():
    bare = {"step-00000010": StepFolder(shards={"00000001": (1, 7), "0000000f": (0,)})}
    assert Catalog([disk(commit(1), shards=(0,)), bare]).holders(commit(1)) == [[0], [1]]
    catalog = Catalog([disk(commit(1), wrong_size=(0,)), bare])
    assert not catalog.is_whole(commit(1))
    assert catalog.holders(commit(1), any_size=True) == [[0], [0, 1]]


def test_a_step_that_was_saved_again_is_listed_once():
    catalog = Catalog([disk(commit(1)), disk(again := commit(2, step=10))])
    assert (catalog.commits, catalog.at_step(10, "here")) == ([again], [again, commit(1)])


def test_of_rival_lines_the_higher_sequence_wins():
    rival = commit(2, step=25, id="0000000f")
    catalog = Catalog([disk(commit(1), rival), disk(commit(1), commit(2), commit(3))])
    assert (steps(catalog.line()), catalog.rivals()) == ([30, 20, 10], [rival])


def test_two_runs_need_a_step():
    catalog = Catalog([disk(commit(1), commit(2, run="other"))])
    with pytest.raises(CheckpointError, match="2 different runs"):
        catalog.line()
    assert catalog.at_step(10, "here") == [commit(1)]


def test_the_highest_revision_of_a_checkpoints_own_labels_counts():
    labels = [Labels("00000001", 9, True, {"a": 2.0}, False), Labels("00000001", 3, False, {}, False)]
    labels.append(Labels("0000000f", 99, False, {}, False))
    (found,) = Catalog([disk(commit(1), labels=each) for each in labels]).commits
    assert (found.pinned, found.metrics) == (True, {"a": 2.0})


def test_an_absent_step_differs_from_a_damaged_one():
    catalog = Catalog([{**disk(commit(1)), "step-00000020": StepFolder(problem="damaged")}])
    with pytest.raises(CorruptCheckpointError):
        catalog.at_step(20, "here")
    with pytest.raises(CheckpointNotFoundError, match="latest steps: 10"):
        catalog.at_step(30, "here")


def test_listing_takes_a_run_a_step_or_several_nodes(tmp_path):
    first, second = write_step(tmp_path / "a", commit(1)), write_step(tmp_path / "b", commit(2))
    assert [info.path for info in list_checkpoints([tmp_path / "b", tmp_path / "a"])] == [str(first), str(second)]
    assert list_checkpoints(first) == list_checkpoints(tmp_path / "a") != []
    assert list_checkpoints(tmp_path / "absent") == []
    assert [is_checkpoint(path) for path in (first, first.parent, tmp_path)] == [True, True, False]
