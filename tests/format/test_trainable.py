"""The fingerprints that version 0.1.0 stored for a `Trainable` still verify, wherever its base lives now."""

import shutil

import pytest
import torch

import distckpt
from tests.format import trainable
from tests.support.cuda import run_on_cuda
from tests.support.ranks import run_ranks


@pytest.fixture
def saved(tmp_path):
    return shutil.copytree(trainable.FIXTURE, tmp_path / "saved")


def resume(folder, module):
    with distckpt.CheckpointManager(folder, {"model": distckpt.Trainable(module)}) as manager:
        assert manager.resume() == trainable.STEP
    assert module.adapter.tolist() == [1.5, 1.5]


def test_the_base_verifies_in_one_process(saved):
    resume(saved, trainable.model())


def resume_sharded(rank, folder):
    resume(folder, trainable.sharded_model())


def test_the_base_verifies_on_another_number_of_ranks(saved):
    run_ranks(3, resume_sharded, saved)


def resume_on_a_device(rank, folder):
    resume(folder, trainable.model(lambda name, tensor: tensor.cuda()))


def test_the_base_verifies_on_a_device(saved):
    run_on_cuda(1, resume_on_a_device, saved)


def test_a_base_with_one_flipped_bit_is_refused(saved):
    module = trainable.model()
    module.large.view(torch.int16)[1099, 17] ^= 1
    with pytest.raises(distckpt.StateMismatchError, match="large"):
        resume(saved, module)
