"""A few of the random histories. Those with an odd seed have a mirror."""

import pytest

from tests.faults.histories import run_history
from tests.faults.training_histories import run_training_history


@pytest.mark.parametrize("seed", [0, 1, 2, 3, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 8))])
def test_a_random_history_resumes_and_keeps_what_the_model_says(tmp_path, seed):
    assert run_history(tmp_path, seed, attempts=12).total() >= 12


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 4))])
def test_a_random_training_resumes_and_keeps_what_the_model_says(tmp_path, seed):
    assert run_training_history(tmp_path, seed, attempts=12).total() >= 12
