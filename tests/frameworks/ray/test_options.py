"""What is decided before training. No cluster is started."""

from types import SimpleNamespace

import pytest
from ray.train import CheckpointConfig, RunConfig

from distckpt import InvalidArgumentError, Keep
from distckpt.integrations.ray import CheckpointManager
from distckpt.integrations.ray.options import set_up


def setup_for(path, kind, filesystem=None, **rules):
    config = RunConfig("job", path, filesystem, checkpoint_config=CheckpointConfig(**rules))
    storage = SimpleNamespace(storage_filesystem=SimpleNamespace(type_name=kind), experiment_fs_path=f"{path}/job")
    return set_up(config, storage, {})


def test_outside_a_worker_it_names_what_to_use_instead():
    with pytest.raises(InvalidArgumentError, match=r"training function.*save_checkpoint"):
        CheckpointManager({})


@pytest.mark.parametrize(
    ("path", "filesystem"),
    [("s3://b/runs?endpoint_override=x", None), ("s3://key:hunter2@b/runs", None), ("b/runs", object())],
)
def test_storage_that_distckpt_would_look_for_elsewhere_is_refused(path, filesystem):
    with pytest.raises(InvalidArgumentError, match="plain URL") as refusal:
        setup_for(path, "s3", filesystem)
    assert "hunter2" not in str(refusal.value)


def test_a_buckets_history_is_not_stored_twice():
    setup = setup_for("s3://b/runs/?region=eu-west-1", "s3")
    assert (setup.directory, setup.options["keep"]) == ("s3://b/runs/job/distckpt", Keep(last=2))
    assert not setup.prunes_rays_list


def test_on_a_filesystem_the_run_keeps_what_ray_keeps():
    assert setup_for("/runs", "local").options["keep"].keeps_all
    assert setup_for("/runs", "local", num_to_keep=3).options["keep"] == Keep(last=3)
    assert setup_for("/runs", "local", checkpoint_score_attribute="a").options["keep"] == Keep(metric="a", mode="max")
