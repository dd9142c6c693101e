"""Rollbacks, divergence and the last step under the Trainer. The oracle is the stock Trainer's undisturbed run."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress

import pytest

import distckpt
from tests.support.ranks import run_ranks

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module")
def t():
    from tests.integrations import trainers

    return trainers


def attempt(folder, job, requeues, resume, crash_after, options):
    from tests.integrations import trainers as t

    os.environ.update(SLURM_JOB_ID=str(job), SLURM_RESTART_COUNT=str(requeues))
    counter = t.At(crash_after)
    with suppress(t.Crash):
        trainer = t.trained(folder / "run", resume=resume, callbacks=[counter], **options)
        t.assert_same_run(trainer, t.trained(folder / "stock", t.transformers.Trainer, save_strategy="no", **options))
    return counter.steps


def roll_back_and_restart(rank, folder):
    from tests.integrations import trainers as t

    t.as_under_torchrun()

    def steps(job, requeues, resume, crash_after=None, **options):
        """Of one attempt, in a process of its own."""
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            return pool.submit(attempt, folder, job, requeues, resume, crash_after, options).result()

    assert steps(1, 0, None, 6) == [1, 2, 3, 4, 5, 6]
    assert steps(2, 0, False, 2) == [1, 2]
    assert steps(2, 1, False, 4) == [3, 4]
    assert steps(2, 2, False) == [5, 6, 7, 8, 9]
    assert steps(3, 0, folder / "run" / "step-00000005", 7) == [6, 7]
    assert steps(3, 1, folder / "run" / "step-00000005") == [8, 9]
    # A script that trains several experiments in one folder begins with its first again.
    assert steps(4, 0, False, 2, learning_rate=0.01) == [1, 2]
    assert steps(4, 1, False) == list(range(1, 10))


def test_a_job_goes_back_once_however_often_it_is_restarted(tmp_path):
    run_ranks(1, roll_back_and_restart, tmp_path, timeout=280)


def test_a_run_that_diverges_keeps_its_sound_checkpoint_and_goes_back_to_it(t, tmp_path):
    model = t.gpt()
    poison = t.At(4, lambda: model.lm_head.weight.grad.fill_(float("nan")))
    with pytest.raises(distckpt.DivergedError):
        t.trained(tmp_path / "run", model=model, callbacks=[poison], save_total_limit=1)
    trainer = t.trained(tmp_path / "run", callbacks=[counter := t.At()], save_total_limit=1)
    assert counter.steps[0] == 5
    t.assert_same_run(trainer, t.trained(tmp_path / "stock", t.transformers.Trainer, save_strategy="no"))


def test_the_step_at_which_a_callback_stops_is_saved_before_the_best_model_is_loaded(t, tmp_path, caplog):
    class Stop(t.transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= state.global_step == 5

    options = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "load_best_model_at_end": True}
    t.trained(tmp_path / "run", callbacks=[Stop()], **options)
    assert [info.step for info in distckpt.list_checkpoints(tmp_path / "run")] == [2, 4, 5]
    assert [record.message for record in caplog.records if record.name == "distckpt" and record.levelno > 20] == []
    oracle = t.trained(tmp_path / "stock", t.transformers.Trainer, **options)
    t.assert_same_run(t.trained(tmp_path / "run", **options), oracle)


def test_a_state_that_cannot_be_saved_stops_the_run_long_before_its_first_save(t, tmp_path):
    cls = type("Mine", (t.Trainer,), {"checkpoint_entries": lambda _: {"notes": {"hook": lambda: None}}})
    with pytest.raises(distckpt.UnsupportedValueError):
        t.trained(tmp_path, cls, callbacks=[counter := t.At()], save_steps=9)
    assert len(counter.steps) < 9
