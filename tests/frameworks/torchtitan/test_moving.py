"""From torchtitan's DCP folder to distckpt, and from one kind of parallelism to another."""

import os
import pickle
import shutil

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from distckpt import CheckpointError, StateMismatchError
from tests.frameworks.torchtitan.jobs import assert_continues, steps_in, train
from tests.support.ranks import run_ranks

WITHOUT_DATA = "--checkpoint.exclude_from_loading dataloader"


def files_in(folder):
    return {path: path.read_bytes() for path in folder.glob("checkpoint/step-?/*")}


def move_over(rank, folder, stock):
    with pytest.raises(StateMismatchError, match="model-only last save, name an earlier step"):
        train(folder)
    dist.barrier()
    if rank == 0:
        (folder / "checkpoint/step-8/.metadata").unlink()  # as if the job had died in that save
    dist.barrier()
    before = files_in(folder)
    flags = "--checkpoint.no-last-save-model-only --checkpoint.keep_latest_k 2 --checkpoint.interval 1"
    assert_continues(train(folder, flags), stock, 6)
    assert files_in(folder) == before
    assert_continues(train(folder, flags), stock, 8)

    train(folder, "--training.steps 10 --checkpoint.interval 9 --checkpoint.keep_latest_k 0", ours=False, idle=True)
    with pytest.raises(CheckpointError, match=r"has saved step 9 .* since distckpt saved step 8"):
        train(folder, "--training.steps 10")


def test_a_run_moves_over_from_its_dcp_folder_and_leaves_that_alone(stock, tmp_path):
    run_ranks(2, move_over, tmp_path / "stock", stock)
    assert steps_in(tmp_path / "stock") == [7, 8]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def load_pickled_positions(rank, folder):
    flags = "--training.steps 1 --checkpoint.no-last-save-model-only"

    def save_with(value):
        def spoil(trainer):
            position = pickle.loads(trainer.dataloader.state_dict()["dp_rank_0"]) | {"extra": value}
            trainer.dataloader.state_dict = lambda: {"dp_rank_0": pickle.dumps(position), "world_size": 1}

        shutil.rmtree(folder, ignore_errors=True)
        train(folder, flags, ours=False, before_step=spoil)
        assert "dataloader.dp_rank_0" in dcp.FileSystemReader(folder / "checkpoint/step-1").read_metadata().planner_data

    save_with(torch.arange(3))
    assert train(folder, flags).start == 1
    save_with(Trap(str(folder / "sprung")))
    with pytest.raises(StateMismatchError, match="mkdir, which distckpt does not run"):
        train(folder, flags)
    assert not (folder / "sprung").exists()


def test_the_loaders_pickle_in_a_dcp_folder_runs_no_code(stock, tmp_path):
    run_ranks(1, load_pickled_positions, tmp_path / "run")


def on_two_ranks(rank, folder, stock):
    tensor_parallel = "--parallelism.tensor_parallel_degree 2"
    with pytest.raises(StateMismatchError, match=WITHOUT_DATA):  # from DCP
        train(folder, f"{tensor_parallel} --checkpoint.load_step 3")
    train(folder, "--checkpoint.load_step 3 --training.steps 4 --checkpoint.no-last-save-model-only", idle=True)
    with pytest.raises(StateMismatchError, match=f"each of 2 data-parallel ranks(.*){WITHOUT_DATA}"):
        train(folder, tensor_parallel)

    # Each of these saves the state of step 3 again, under the next number. torchtitan cannot step a pipeline on CPU.
    for step, flags in enumerate([tensor_parallel, "--parallelism.pipeline_parallel_degree 2"], start=5):
        flags += f" --training.steps {step} --checkpoint.no-last-save-model-only {WITHOUT_DATA if step == 5 else ''}"
        trace = train(folder, flags, idle=True)
        assert (trace.start, trace.first) == (step - 1, stock.states[3])


def on_one_rank(rank, folder):
    return train(folder, "--training.steps 7")


def test_other_degrees_get_the_same_state_and_another_data_parallel_degree_needs_the_flag(stock, tmp_path):
    run_ranks(2, on_two_ranks, tmp_path / "stock", stock)
    (trace,) = run_ranks(1, on_one_rank, tmp_path / "stock")
    assert (trace.start, trace.first, list(trace.batches)) == (6, stock.states[3], [7])


def on_four_ranks(rank, folder, stock):
    """Rank 1 is the second data-parallel rank in the first mesh, and the first in the second."""
    flags = "--checkpoint.no-last-save-model-only --parallelism."
    train(folder, f"{flags}pipeline_parallel_degree 2 --checkpoint.load_step 3 --training.steps 4", idle=True)
    trace = train(folder, f"{flags}tensor_parallel_degree 2 --training.steps 5")
    assert (trace.first, trace.batches[5]) == (stock.states[3], stock.batches[4])


def on_two_ranks_again(rank, folder):
    return train(folder, "--training.steps 6 --parallelism.data_parallel_replicate_degree 2")


def test_each_data_parallel_rank_keeps_its_place_in_another_mesh_and_on_fewer_ranks(stock, tmp_path):
    run_ranks(4, on_four_ranks, tmp_path / "stock", stock, timeout=240)
    assert run_ranks(2, on_two_ranks_again, tmp_path / "stock")[0].batches == {6: stock.batches[5]}
