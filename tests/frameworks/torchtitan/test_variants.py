"""Other models, optimizers and loaders, against torchtitan's own checkpointer with the same config."""

from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from torchtitan.components.dataloader import BaseDataLoader
from torchtitan.components.optimizer import ParamGroupConfig
from torchtitan.distributed.activation_checkpoint import FullAC
from torchtitan.hf_datasets.text_datasets import (
    HFDataSource,
    HuggingFaceTextDataset,
    InterleavedHuggingFaceTextDataLoader,
)

from distckpt import StateMismatchError, UnsupportedValueError
from tests.frameworks.torchtitan.jobs import train
from tests.support.ranks import run_ranks


class CountingLoader(BaseDataLoader):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        pass

    def __init__(self, config, *, dp_rank, **_):
        self.dp_rank, self.key, self.next = dp_rank, f"rank {dp_rank}", 20 * dp_rank

    def __iter__(self):
        while True:
            self.next += 1
            tokens = (torch.arange(32).view(2, 16) + self.next) % 64
            yield {"input": tokens, "positions": torch.arange(16).repeat(2, 1)}, tokens

    def state_dict(self):
        return {self.key: self.next}

    def load_state_dict(self, state):
        self.next = state[self.key]


def tied_and_recomputed_on_interleaved_data(config):
    config.model_spec.model.enable_weight_tying = True
    config.activation_checkpoint = FullAC.Config()
    config.dataloader = InterleavedHuggingFaceTextDataLoader.Config(sources=[HFDataSource(dataset="words")] * 2)


def two_optimizers_and_a_loader_of_ones_own(config):
    norms = ParamGroupConfig(pattern="norm", optimizer_name="Adam", optimizer_kwargs={"lr": 0.01})
    config.optimizer.param_groups.insert(0, norms)
    config.dataloader = CountingLoader.Config()


def resume_both_kinds(rank, folder, edit):
    flags = "--training.steps 4 --checkpoint.interval 1"
    undisturbed = train(folder, flags, ours=False, edit=edit)
    for step in 2, 3:  # torchtitan's checkpoint, and then the one that the first of these jobs has saved
        trace = train(folder, f"{flags} --checkpoint.load_step {step}", edit=edit)
        assert (trace.first, trace.last) == (undisturbed.states[step], undisturbed.last)
    with pytest.raises(StateMismatchError, match="each of 2 data-parallel ranks"):
        train(folder, f"{flags} --parallelism.tensor_parallel_degree 2", edit=edit)


@pytest.mark.parametrize("edit", [tied_and_recomputed_on_interleaved_data, two_optimizers_and_a_loader_of_ones_own])
def test_it_continues_bit_for_bit(stock, tmp_path, edit):
    run_ranks(2, resume_both_kinds, tmp_path / "run", edit)


def train_on_unsavable_data(rank, folder):
    steps = []
    with (
        mock.patch.object(HuggingFaceTextDataset, "state_dict", lambda _: {"reader": object()}),
        pytest.raises(UnsupportedValueError, match="reader"),
    ):
        train(folder, "--checkpoint.interval 100", before_step=lambda trainer: steps.append(trainer.step))
    return steps


def test_a_loader_that_cannot_be_saved_is_refused_at_the_first_step(stock, tmp_path):
    assert run_ranks(1, train_on_unsavable_data, tmp_path / "run") == [[1]]
