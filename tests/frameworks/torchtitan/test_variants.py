"""Other models, optimizers and loaders, against torchtitan's own checkpointer with the same config."""

from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from torchtitan.components.dataloader import BaseDataLoader
from torchtitan.components.optimizer import OptimizersContainer, ParamGroupConfig
from torchtitan.distributed.activation_checkpoint import FullAC
from torchtitan.hf_datasets.text_datasets import (
    HFDataSource,
    HuggingFaceTextDataLoader,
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


def resume_with_overridden_loads(rank, folder):
    loaded = set()

    def subclass_of(base):
        class Subclass(base):
            @dataclass(kw_only=True, slots=True)
            class Config(base.Config):
                pass

            def load_state_dict(self, state):
                loaded.add(base)
                super().load_state_dict(state)

        return Subclass

    def edit(config):
        config.dataloader = subclass_of(HuggingFaceTextDataLoader).Config(dataset="words")
        config.optimizer = subclass_of(OptimizersContainer).Config(param_groups=config.optimizer.param_groups)

    undisturbed = train(folder, "--training.steps 4", edit=edit)
    assert train(folder, "--training.steps 4 --checkpoint.load_step 3", edit=edit).last == undisturbed.last
    assert loaded == {HuggingFaceTextDataLoader, OptimizersContainer}


def test_a_subclass_that_overrides_only_the_load_is_not_passed_over(stock, tmp_path):
    run_ranks(1, resume_with_overridden_loads, tmp_path / "run")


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
