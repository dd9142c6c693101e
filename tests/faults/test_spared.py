"""Ordinary events under `keep` lose nothing that the user still needs."""

import shutil

import pytest
import torch

from distckpt import CheckpointManager, CorruptCheckpointError, InvalidArgumentError, Keep, open_checkpoint
from distckpt.run.scores import nearly_matches
from tests.format import samples
from tests.support.faults import assert_tidy, die, files_in, intercepted, resumed, saved, step_path, steps_in
from tests.support.ranks import try_ranks

BEST = Keep(best=1, metric="val_loss", mode="min")


def small(*entries):
    return {name: torch.zeros(3) for name in entries or ["model"]}


def save_steps(directory, state, steps, skip=(), **options):
    with CheckpointManager(directory, state, **options) as manager:
        manager.resume(skip=skip)
        for step in steps:
            manager.save(step)


@pytest.mark.parametrize("steps", [[1], [1, 2]])
def test_shards_without_any_manifest_stop_the_job_and_stay(tmp_path, steps):
    saved(tmp_path, *steps)
    for manifest in tmp_path.glob("*/manifest.json"):
        manifest.unlink()
    before = files_in(tmp_path)
    with pytest.raises(CorruptCheckpointError, match=r"step-00000001.*no manifest.json.*resume\(step=0\)"):
        resumed(tmp_path)
    with CheckpointManager(tmp_path, small()) as manager, pytest.raises(CorruptCheckpointError):
        manager.save(5)
    assert files_in(tmp_path) == before
    with CheckpointManager(tmp_path, small()) as manager:
        assert manager.resume(step=0) == 0
        manager.save(5)
    assert_tidy([tmp_path], [5])


def test_a_mirror_with_only_shards_stops_the_job_and_one_with_manifests_serves_it(tmp_path):
    run, mirror = tmp_path / "run", tmp_path / "mirror"
    saved(run, 1, mirror=mirror)
    (step_path(run, 1) / "manifest.json").unlink()
    with CheckpointManager(run, {}, mirror=mirror) as manager:
        assert manager.resume() == 1
    shutil.rmtree(run)
    (step_path(mirror, 1) / "manifest.json").unlink()
    with pytest.raises(CorruptCheckpointError, match=r"no manifest\.json"):
        resumed(run, mirror=mirror)


def dies_before_the_manifest(rank, directory, where, mirror):
    with intercepted(where, lambda call, path: die() if "manifest.json" in str(path) else None):
        saved(directory, 1, mirror=mirror)


@pytest.mark.parametrize("where", ["run", "mirror"])
def test_a_first_save_or_upload_that_was_cut_short_starts_from_0(tmp_path, where):
    run, mirror = tmp_path / "run", tmp_path / "mirror"
    assert try_ranks(1, dies_before_the_manifest, run, tmp_path / where, mirror)[0].status < 0
    assert list((tmp_path / where).glob("*/*.safetensors"))
    if where == "mirror":
        shutil.rmtree(run)
    with CheckpointManager(run, small(), mirror=mirror) as manager:
        assert manager.resume() == 0
        manager.save(2)
    assert_tidy([run], [2])
    assert_tidy([mirror], [2])


def test_the_newest_checkpoint_with_a_dropped_entry_stays_until_skip_names_it(tmp_path):
    save_steps(tmp_path, small("model", "ema"), [1, 2], keep=1)
    save_steps(tmp_path, small("model"), [3, 4], keep=1)
    save_steps(tmp_path, small("model"), [5], keep=1)
    assert steps_in(tmp_path) == [2, 5]
    save_steps(tmp_path, small("model"), [6], skip=["ema"], keep=1)
    assert steps_in(tmp_path) == [6]


def test_an_entry_of_an_earlier_releases_checkpoint_is_spared_too(tmp_path):
    run = shutil.copytree(samples.FIXTURES / "values", tmp_path / "run")
    save_steps(run, {}, [samples.STEP + 1], keep=1)
    assert steps_in(run) == [samples.STEP, samples.STEP + 1]


def test_a_skip_is_remembered_by_later_attempts(tmp_path):
    save_steps(tmp_path, small("model", "ema"), [1], keep=2)
    save_steps(tmp_path, small("model"), [2], skip=["ema"], keep=2)
    save_steps(tmp_path, small("model"), [3], keep=2)
    assert steps_in(tmp_path) == [2, 3]


def test_saving_the_resumed_step_again_without_an_entry_sets_the_old_one_aside(tmp_path):
    save_steps(tmp_path, small("model") | {"ema": torch.ones(3)}, [1], keep=1)
    save_steps(tmp_path, small("model"), [1], keep=1)
    (aside,) = tmp_path.glob("pinned-*")
    assert open_checkpoint(aside).read("ema").tolist() == [1, 1, 1]


@pytest.mark.parametrize("by_evaluator", [False, True])
def test_checkpoints_wait_for_a_score_that_has_been_seen_to_come_late(tmp_path, by_evaluator):
    losses = {step: abs(step - 50) for step in range(10, 101, 10)}
    for steps in (range(10, 41, 10), range(50, 101, 10)):  # the lag outlives a restart
        with CheckpointManager(tmp_path, small(), keep=BEST) as manager:
            manager.resume()
            for step in steps:
                manager.save(step, blocking=True)
                if step > 20 and by_evaluator:
                    with CheckpointManager(tmp_path, small()) as evaluator:
                        evaluator.resume()
                        evaluator.record(step - 20, {"val_loss": losses[step - 20]})
                elif step > 20:
                    manager.record(step - 20, {"val_loss": losses[step - 20]})
    assert set(steps_in(tmp_path)) - {80} == {50, 90, 100}
    assert open_checkpoint(tmp_path, step="best").info.step == 50


@pytest.mark.parametrize("by_evaluator", [False, True])
def test_a_lag_is_learnt_also_while_last_is_large_enough_to_hide_it(tmp_path, by_evaluator):
    for last, steps in ((4, range(10, 51, 10)), (1, range(60, 101, 10))):
        with CheckpointManager(tmp_path, small(), keep=Keep(last, best=1, metric="val_loss", mode="min")) as manager:
            manager.resume()
            for step in steps:
                manager.save(step, blocking=True)
                if step > 20 and by_evaluator:
                    with CheckpointManager(tmp_path, small()) as evaluator:
                        evaluator.resume()
                        evaluator.record(step - 20, {"val_loss": abs(step - 70)})
                elif step > 20:
                    manager.record(step - 20, {"val_loss": abs(step - 70)})
    assert open_checkpoint(tmp_path, step="best").info.step == 50


def dies_right_after_the_commit(rank, directory):
    with CheckpointManager(directory, small(), keep=BEST) as manager:
        manager.save(1, blocking=True)
        manager.record(1, {"val_loss": 1})
        with intercepted(directory, lambda *_: die() if (step_path(directory, 2) / "manifest.json").exists() else None):
            manager.save(2, blocking=True)


def test_a_score_is_durable_once_a_later_save_is(tmp_path):
    assert try_ranks(1, dies_right_after_the_commit, tmp_path)[0].status < 0
    assert open_checkpoint(tmp_path, step="best").info.step == 1


def test_scores_that_come_in_time_or_for_old_checkpoints_spare_nothing(tmp_path):
    with CheckpointManager(tmp_path, small(), keep=Keep(best=1, every=100, metric="val_loss", mode="min")) as manager:
        manager.save(100)
        for step in range(110, 190, 10):
            manager.save(step)
            if step == 150:
                manager.record(100, {"val_loss": 2})
                manager.record(150, {"val_loss": 1})
    assert steps_in(tmp_path) == [100, 150, 180]


def test_a_metric_that_nearly_matches_is_refused_before_anything_is_pruned(tmp_path):
    with CheckpointManager(tmp_path, small(), keep=BEST) as manager:
        manager.save(1, metrics={"train_loss": 1, "loss": 1})
        with pytest.raises(InvalidArgumentError, match=r"'val/loss'.*'val_loss'"):
            manager.save(2, metrics={"val/loss": 1})
    with CheckpointManager(tmp_path, small()) as evaluator:
        assert evaluator.resume() == 1
        with pytest.raises(InvalidArgumentError, match="Val-Loss"):
            evaluator.record(1, {"Val-Loss": 1})
        evaluator.record(1, {"val_loss": 1, "eval_loss": 2})


def test_maybe_save_refuses_such_a_metric_long_before_its_first_save(tmp_path):
    with pytest.raises(InvalidArgumentError, match="val/loss"), CheckpointManager(tmp_path, {}, keep=BEST) as manager:
        manager.maybe_save(1, metrics={"val/loss": 1})
        manager.maybe_save(2)


def test_names_that_nearly_match():
    assert all(nearly_matches(name, "val_loss") for name in ["valLoss", "loss/val", "eval_loss", "val_los"])
    assert not any(nearly_matches(name, "val_loss") for name in ["loss", "test_loss", "val_loss_ema", "val_loss2"])
    assert not nearly_matches("val_mae", "val_mse") and not nearly_matches("top11", "top1")
