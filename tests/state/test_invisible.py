"""A job trains the same with distckpt as without it, and only a job that goes on training gets the random state."""

from types import SimpleNamespace

import pytest
import torch

from distckpt import CheckpointManager
from tests.state.common import resume
from tests.state.test_settings import Job, wrapped
from tests.support.training import assert_same


@pytest.mark.parametrize("saves", [[3], [0, 3], [1, 3]])
def test_a_wrapper_around_get_state_dict_takes_no_step(tmp_path, saves):
    expected = Job().train(range(3))
    for until in saves:
        found = wrapped(Job()).run(tmp_path, until)
    assert_same(found.model.state_dict(), expected.model.state_dict())
    assert [int(state["step"]) for state in found.optimizer.state.values()] == [3] * 4


def test_nor_does_one_that_is_skipped(tmp_path):
    wrapped(Job()).run(tmp_path, 2)
    resume(tmp_path, (job := wrapped(Job())).state, skip=["app"])
    assert not job.optimizer.state


def restores_random_state(folder, state, load):
    torch.manual_seed(123)
    own = torch.get_rng_state()
    with CheckpointManager(folder, state) as manager:
        load(manager)
    return not torch.equal(torch.get_rng_state(), own)


def test_who_gets_the_trainers_random_state(tmp_path, caplog):
    run, fork, job = tmp_path / "run", tmp_path / "fork", Job()
    Job().run(run, 1)
    weights, by_resume = {"model": job.model}, CheckpointManager.resume
    assert not restores_random_state(run, weights, by_resume)
    assert not restores_random_state(fork, weights, lambda manager: manager.load(run))
    assert not restores_random_state(fork, job.state, lambda manager: manager.load(run, skip=["optimizer"]))
    assert restores_random_state(fork, job.state, lambda manager: manager.load(run))
    assert restores_random_state(run, job.state, by_resume)
    assert restores_random_state(run, job.state, lambda manager: manager.resume(skip=["optimizer"]))
    assert not caplog.messages


def test_a_job_without_an_optimizer_gets_its_own_random_state_back(tmp_path):
    (job := Job()).state["optimizer"] = None
    job.run(tmp_path, 1)
    assert restores_random_state(tmp_path, job.state, CheckpointManager.resume)


def test_an_optimizer_inside_a_wrapper_counts_too(tmp_path):
    job = wrapped(Job())
    job.state["weights"] = job.model
    job.run(tmp_path, 1)
    assert restores_random_state(tmp_path, job.state, CheckpointManager.resume)
    assert not restores_random_state(tmp_path, {"weights": job.model}, CheckpointManager.resume)


def test_so_does_one_that_only_a_wrappers_state_dict_shows(tmp_path):
    app = wrapped(job := Job()).state["app"]
    job.state = {"app": SimpleNamespace(state_dict=app.state_dict, load_state_dict=app.load_state_dict)}
    job.run(tmp_path / "run", 1)
    assert restores_random_state(tmp_path / "run", job.state, CheckpointManager.resume)
    assert restores_random_state(tmp_path / "fork", job.state, lambda manager: manager.load(tmp_path / "run"))
