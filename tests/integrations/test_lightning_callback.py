"""`DistckptCheckpoint` in one process. The oracle is the same `fit` without it."""

import functools
import importlib
import logging
import os
import pickle
import shutil
import signal
import sys
from dataclasses import replace
from datetime import timedelta

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.plugins.precision import MixedPrecision
from lightning.pytorch.tuner import Tuner
from safetensors.torch import load_file
from torch.utils.data import DataLoader

import distckpt
from distckpt import Keep
from distckpt.integrations.lightning import DistckptCheckpoint, DistckptIO, load_from_checkpoint
from distckpt.publish import export
from tests.integrations.lightning_jobs import LOADERS, ROWS, At, Crashed, Job, Learner, Manual, Rows, Stopping
from tests.support.training import assert_same, seed_everything

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:::torchdata")
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
BEST = Keep(best=1, metric="score", mode="min")
SIMPLE = functools.partial(Learner, plateau=False)


def steps_in(run):
    return [info.step for info in distckpt.list_checkpoints(run)]


def assert_continued(resumed, whole):
    assert 0 < len(resumed.trained) < len(whole.trained)
    assert resumed.trained == whole.trained[-len(resumed.trained) :]
    assert_same(resumed.state, whole.state)


def crash_and_finish(job, run, batches):
    """Each attempt has another seed, and crashes as the next of these batches begins."""
    for seed, batch in enumerate(batches):
        with pytest.raises(Crashed):
            job.fit_in(run, At("on_train_batch_start", batch), seed=seed, every=1, keep=1)
    return job.fit_in(run, seed=99)


def averaging():
    return [callbacks.EMAWeightAveraging(decay=0.9)]


def scaled():
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**14, growth_interval=2))


class Thawing(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.backbone, train_bn=False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.backbone, optimizer)


class Unscheduled(Learner):
    def __init__(self):
        super().__init__(batch_norm=False)

    def configure_optimizers(self):
        return super().configure_optimizers()[0]


class Scaled(Job):
    def trainer(self, *callbacks):
        return Job(options={"plugins": [scaled()]}).trainer(*callbacks)


JOBS = {
    "plain": Job(),
    "accumulation": Job(options={"accumulate_grad_batches": 2, "val_check_interval": 2}),
    "average": Job(callbacks=averaging),
    "stream": Job("stream"),
    "resumable": Job("resumable", options={"limit_train_batches": 5}),
}
SLOW_JOBS = {name: Job(name) for name in LOADERS if name not in ("shuffled", "small batches", "stream")} | {
    "max_steps": Job(options={"max_epochs": -1, "max_steps": 13}),
    "rare validation": Job(module=SIMPLE, options={"check_val_every_n_epoch": 2, "num_sanity_val_steps": 0}),
    "reloading": Job(options={"reload_dataloaders_every_n_epochs": 1}),
    "manual": Job(module=Manual),
    "scaler": Scaled(),
    "changing accumulation": Job(callbacks=lambda: [callbacks.GradientAccumulationScheduler({1: 2})]),
    "thawing": Job(module=Unscheduled, callbacks=lambda: [Thawing()]),
    "swa": Job(module=SIMPLE, callbacks=lambda: [callbacks.StochasticWeightAveraging(0.02, 2, 3)]),
    "progress bar": Job(options={"enable_progress_bar": True}),
}
CASES = [pytest.param(job, id=name) for name, job in JOBS.items()]
CASES += [slow(job, id=f"{name} ") for name, job in SLOW_JOBS.items()]


@pytest.mark.parametrize("job", CASES)
def test_fit_continues_exactly_from_mid_epoch_and_from_between_epochs(tmp_path, job):
    assert_continued(crash_and_finish(job, tmp_path, [4, 6, 10]), job.fit())


@pytest.mark.parametrize("job", [JOBS["average"], slow(SLOW_JOBS["swa"]), slow(SLOW_JOBS["max_steps"])])
def test_the_end_is_saved_and_a_finished_run_ends_the_same_again(tmp_path, job, caplog):
    whole = job.fit()
    assert_same(job.fit_in(tmp_path).state, whole.state)
    (saved,) = distckpt.list_checkpoints(tmp_path)
    assert saved.step == whole.state["counts"][0]
    again = job.fit_in(tmp_path, seed=1)
    assert again.trained == [] and "nothing is trained" in caplog.text
    assert_same(again.state["weights"], whole.state["weights"])
    assert distckpt.list_checkpoints(tmp_path) == [saved]


def test_a_run_that_stopped_in_mid_epoch_or_inside_an_accumulation_is_extended_exactly(tmp_path):
    job = Job(module=SIMPLE, options={"accumulate_grad_batches": 2, "limit_val_batches": 0})
    replace(job, options=job.options | {"max_steps": 2}).fit_in(tmp_path)
    assert len(job.fit_in(tmp_path, Stopping(), seed=1).trained) == 4
    assert_continued(job.fit_in(tmp_path, seed=2), job.fit())


def in_two_stages(*callbacks):
    """Between two fits of one Trainer, the script prunes a layer and freezes another."""
    seed_everything(0)
    trainer, module, data = Job(options={"max_epochs": 1}).trainer(*callbacks), SIMPLE(), Rows("shuffled")
    trainer.fit(module, datamodule=data)
    module.head[1].weight.data[0] = 0
    module.backbone.requires_grad_(False)
    trainer.fit_loop.max_epochs = 3
    trainer.fit(module, datamodule=data)
    return module


@pytest.mark.parametrize("options", [{"every": 1}, slow({"snapshot_every": 1})], ids=["saves", "snapshots"])
def test_a_second_fit_keeps_what_the_script_has_changed_and_continues_after_restarts(tmp_path, options):
    whole = in_two_stages()
    for batch in (6, 8, 13):
        with pytest.raises(Crashed):
            in_two_stages(At("on_train_batch_start", batch), DistckptCheckpoint(tmp_path, **options))
    resumed = in_two_stages(DistckptCheckpoint(tmp_path, **options))
    assert resumed.trained == whole.trained[12:]
    assert_same(resumed.state_dict(), whole.state_dict())
    assert_same(in_two_stages(DistckptCheckpoint(tmp_path, **options)).state_dict(), whole.state_dict())


def test_a_config_file_of_lightning_cli_gives_the_managers_options(tmp_path):
    options = {"directory": str(tmp_path), "every": 2, "keep": {"last": 2}, "timeout": "0:05:00"}
    callback = {"class_path": "distckpt.integrations.lightning.DistckptCheckpoint", "init_args": options}
    config = {"trainer": {"max_epochs": 1, "accelerator": "cpu", "logger": False, "callbacks": [callback]}}
    cli = LightningCLI(Learner, args=config, run=False, save_config_callback=None, seed_everything_default=False)
    cli.trainer.fit(cli.model, datamodule=Rows("shuffled"))
    assert steps_in(tmp_path) == [4, 5]


def test_a_run_that_was_stopped_early_stays_stopped(tmp_path):
    job = Job(callbacks=lambda: [callbacks.EarlyStopping("score", patience=2)], options={"max_epochs": 9})
    whole = job.fit()
    assert whole.trained[-1][0] == 3
    assert_continued(crash_and_finish(job, tmp_path, [17]), whole)
    assert job.fit_in(tmp_path).trained == []


def test_a_new_rate_in_the_script_takes_effect(tmp_path):
    class Slower(Learner):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.002)

    class Faster(Learner):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.01)

    Job(module=Faster, options={"max_epochs": 1}).fit_in(tmp_path)
    assert Job(module=Slower, options={"max_epochs": 2}).fit_in(tmp_path).state["rates"] == [0.002]


def test_a_damaged_checkpoint_gives_way_to_the_one_before_in_the_hooks_too(tmp_path):
    job = Job()
    with pytest.raises(Crashed):
        job.fit_in(tmp_path, At("on_train_batch_start", 9), every=4)
    newest = distckpt.open_checkpoint(tmp_path)
    (shard,) = (tmp_path / os.path.basename(newest.info.path)).glob("*.safetensors")
    data, moment = shard.read_bytes(), newest.read("optimizer")["state"]["head.1.weight"]["exp_avg"].numpy().tobytes()
    shard.write_bytes(data.replace(moment, bytes(len(moment))))
    resumed = job.fit_in(tmp_path, seed=1)
    assert resumed.trained[0][:2] == (0, 4)
    assert_continued(resumed, job.fit())


def test_the_best_is_kept_by_a_logged_metric_and_other_tools_open_it(tmp_path):
    run, job = tmp_path / "run", Job(options={"val_check_interval": 2, "max_epochs": 2})
    trainer = job.trainer(checkpoint := DistckptCheckpoint(run, keep=BEST, every=3))
    trainer.fit(module := Learner(6), datamodule=Rows("shuffled"))
    assert [(info.step, info.metrics.get("score")) for info in distckpt.list_checkpoints(run)] == [(4, 1), (10, None)]
    assert checkpoint.best_model_score == 1 and pickle.loads(pickle.dumps(checkpoint)).directory == run

    assert_same(load_from_checkpoint(Learner, run).state_dict(), module.state_dict())
    best = load_from_checkpoint(Learner, checkpoint.best_model_path)
    assert best.validations == 2 and not torch.equal(best.head[1].weight, module.head[1].weight)
    expected = job.trainer().test(best, DataLoader(ROWS, 4), verbose=False)
    assert trainer.test(module, DataLoader(ROWS, 4), ckpt_path="best", verbose=False) == expected
    fresh = job.trainer(DistckptCheckpoint(run, keep=BEST))
    assert fresh.validate(Learner(6), DataLoader(ROWS, 4), ckpt_path="best", verbose=False) == [{"score": 2}]
    export(run, tmp_path / "best.safetensors", step="best")
    assert_same(load_file(tmp_path / "best.safetensors")["head.1.weight"], best.head[1].weight.data)


def test_an_average_is_what_is_evaluated_and_rebuilt(tmp_path):
    job = replace(JOBS["average"], options={"max_epochs": 1})
    averaged = job.fit_in(tmp_path / "run").state["weights"]["head.1.weight"]
    assert_same(load_from_checkpoint(Learner, tmp_path / "run").head[1].weight.data, averaged)
    Job().trainer(DistckptCheckpoint(tmp_path / "run")).test(module := Learner(), DataLoader(ROWS), "best", False)
    assert_same(module.head[1].weight.data, averaged)
    export(tmp_path / "run", tmp_path / "average.safetensors", entry="lightning.state_dict")
    assert_same(load_file(tmp_path / "average.safetensors")["head.1.weight"], averaged)


def test_a_metric_that_is_never_logged_is_an_error_and_costs_no_step(tmp_path):
    job = Job(options={"val_check_interval": 2})
    with pytest.raises(distckpt.InvalidArgumentError, match=r"kept by 'accuracy'.*logs only"):
        job.fit_in(tmp_path, keep=Keep(best=1, metric="accuracy", mode="max"))
    assert steps_in(tmp_path) == [5]


def test_it_works_beside_a_model_checkpoint(tmp_path):
    def job(folder):
        return Job(callbacks=lambda: [callbacks.ModelCheckpoint(tmp_path / folder, "{epoch}", "score")])

    whole = job("alone").fit()
    assert_continued(crash_and_finish(job("beside"), tmp_path / "run", [13]), whole)
    files = [torch.load(tmp_path / folder / "epoch=1.ckpt", weights_only=False) for folder in ("alone", "beside")]
    assert os.listdir(tmp_path / "beside") == ["epoch=1.ckpt"]
    for key in ("state_dict", "optimizer_states", "loops"):
        assert_same(files[1][key], files[0][key])

    trainer = job("beside").trainer(DistckptCheckpoint(tmp_path / "run"))
    trainer.fit(Learner(), datamodule=Rows("shuffled"))
    assert trainer.checkpoint_callback.best_model_path == str(tmp_path / "beside/epoch=1.ckpt")


@pytest.mark.parametrize("plugins", [list, lambda: [DistckptIO()]], ids=["file", "plug-in's folder"])
def test_it_takes_over_from_a_ckpt_once(tmp_path, plugins, caplog):
    first = Job(module=SIMPLE, options={"max_epochs": 1, "plugins": plugins()})
    first.fit(callbacks.ModelCheckpoint(tmp_path, "old"))
    job, old = Job(module=SIMPLE), tmp_path / "old.ckpt"
    stock = replace(job, options={"plugins": plugins()}).fit(ckpt_path=old)
    with pytest.raises(Crashed):
        job.fit_in(tmp_path / "run", At("on_train_batch_start", 9), ckpt_path=old, every=1)
    resumed = job.fit_in(tmp_path / "run", ckpt_path=old, seed=1)
    assert resumed.trained[0][:2] == (1, 3) and "not from ckpt_path" in caplog.text
    assert_continued(resumed, stock)


def test_ckpt_path_goes_back_to_a_step_of_the_run_or_forks_another(tmp_path):
    job = Job()
    whole = job.fit_in(tmp_path / "run", every=7)
    step = distckpt.open_checkpoint(tmp_path / "run", 7).info.path
    for run in ("fork", "run"):
        resumed = job.fit_in(tmp_path / run, ckpt_path=step, seed=1)
        assert len(resumed.trained) == 8
        assert_continued(resumed, whole)


class Holding(Learner):
    def __init__(self, make_optimizer=None, width=8):
        super().__init__(width)
        self.save_hyperparameters(logger=False)


def test_a_hyper_parameter_that_needs_pickle_is_asked_for_only_by_load_from_checkpoint(tmp_path):
    make = functools.partial(torch.optim.SGD, lr=0.1)
    Job(module=lambda: Holding(make, 5), options={"max_epochs": 1}).fit_in(tmp_path)
    with pytest.raises(distckpt.InvalidArgumentError, match=r"\['make_optimizer'\] are not in the checkpoint"):
        load_from_checkpoint(Holding, tmp_path)
    assert load_from_checkpoint(Holding, tmp_path, make_optimizer=make).hparams.width == 5


def test_what_cannot_be_honoured_is_refused_before_training(tmp_path):
    class Unsavable(pl.Callback):
        def state_dict(self):
            return {"logger": logging.getLogger()}

    never = At("on_train_batch_start", 1)
    with pytest.raises(distckpt.UnsupportedValueError, match="Unsavable/logger"):
        Job().fit_in(tmp_path, never, Unsavable())
    with pytest.raises(distckpt.InvalidArgumentError, match="one DistckptCheckpoint"):
        Job().fit_in(tmp_path, never, DistckptCheckpoint(tmp_path / "other"))
    with pytest.raises(TypeError, match="save_top_k"):
        DistckptCheckpoint(tmp_path, save_top_k=2)


@pytest.mark.slow
def test_a_trainer_of_the_other_package_is_refused(tmp_path):
    import pytorch_lightning
    from pytorch_lightning.demos.boring_classes import BoringModel

    with pytest.raises(distckpt.InvalidArgumentError, match=r"Trainer of lightning\.pytorch"):
        pytorch_lightning.Trainer(
            default_root_dir=tmp_path, logger=False, callbacks=[DistckptCheckpoint(tmp_path)]
        ).fit(BoringModel())


def test_the_entry_point_imports_under_a_lightning_that_is_too_old_for_the_callback(monkeypatch):
    package = "distckpt.integrations.lightning"
    monkeypatch.delattr(callbacks, "WeightAveraging")
    monkeypatch.delattr(package)
    for name in (package, f"{package}.checkpoint", f"{package}.fitting"):
        monkeypatch.delitem(sys.modules, name)
    assert importlib.import_module(package).DistckptIO is DistckptIO


def test_other_data_in_mid_epoch_is_refused_until_it_is_skipped(tmp_path):
    Job(options={"max_steps": 2}).fit_in(tmp_path)
    with pytest.raises(distckpt.StateMismatchError, match=r"skip=\['data'\]"):
        Job("resumable").fit_in(tmp_path)
    assert Job("resumable", options={"max_steps": 3}).fit_in(tmp_path, skip=["data"]).trained[0][:2] == (0, 2)


def test_trials_are_neither_saved_nor_resumed(tmp_path):
    def tuned(*callbacks):
        seed_everything(0)
        trainer, module = Job(options={"max_epochs": 1, "default_root_dir": tmp_path}).trainer(*callbacks), SIMPLE()
        Tuner(trainer).lr_find(module, datamodule=Rows("shuffled"), num_training=3, update_attr=False)
        assert steps_in(tmp_path / "run") == []
        trainer.fit(module, datamodule=Rows("shuffled"))
        return module.state_dict()

    assert_same(tuned(), tuned(DistckptCheckpoint(tmp_path / "run")))
    assert len(Job(options={"fast_dev_run": True}).fit_in(tmp_path / "run").trained) == 1
    assert steps_in(tmp_path / "run") == [5]


def test_sigterm_saves_after_the_step_and_the_numbers_reach_the_loggers(tmp_path):
    job, handler = Job(options={"accumulate_grad_batches": 2}), signal.getsignal(signal.SIGTERM)
    with pytest.raises(distckpt.Preempted):
        job.fit_in(tmp_path / "run", At("on_train_batch_start", 8, lambda: signal.raise_signal(signal.SIGTERM)))
    assert steps_in(tmp_path / "run") == [5] and signal.getsignal(signal.SIGTERM) is handler
    logging_job = replace(job, options=job.options | {"logger": CSVLogger(tmp_path, "logs", 0)})
    assert_continued(logging_job.fit_in(tmp_path / "run", seed=1), job.fit())
    assert "distckpt/durable_step" in (tmp_path / "logs/version_0/metrics.csv").read_text()


@pytest.mark.parametrize(("number", "batch"), [(signal.SIGUSR1, 1), (signal.SIGHUP, 7), (None, 1)])
def test_slurms_job_is_requeued_once_it_is_saved(tmp_path, monkeypatch, number, batch):
    """The `scontrol` on the path lists the run. Without a signal, the job's end time is near."""
    run, scontrol = tmp_path / "run", tmp_path / "scontrol"
    scontrol.write_text(f'#!/bin/sh\necho "$@" "{run}"/*/manifest.json > "{tmp_path}/asked"\n')
    scontrol.chmod(0o755)
    job = Job()
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path))
        patch.setenv("SLURM_JOB_ID", "42")
        if not number:
            patch.setenv("SLURM_JOB_END_TIME", str(int(os.path.getmtime(scontrol)) + 1))
        slurm = replace(job, options={"plugins": [SLURMEnvironment(requeue_signal=number)], "default_root_dir": run})
        with pytest.raises(distckpt.Preempted):
            slurm.fit_in(run, At("on_train_batch_start", batch, lambda: number and signal.raise_signal(number)))
    (saved,) = distckpt.list_checkpoints(run)
    assert (tmp_path / "asked").read_text() == f"requeue 42 {saved.path}/manifest.json\n"
    assert signal.getsignal(number or signal.SIGUSR1) == signal.SIG_DFL
    assert_continued(job.fit_in(run, seed=1), job.fit())


def test_a_mirror_stands_in_for_a_lost_directory_and_no_schedule_saves_no_end(tmp_path):
    job = Job()
    Job(options={"max_epochs": 1}).fit_in(tmp_path / "run", mirror=tmp_path / "mirror")
    shutil.rmtree(tmp_path / "run")
    assert_continued(job.fit_in(tmp_path / "run", mirror=tmp_path / "mirror", every=timedelta.max), job.fit())
    assert steps_in(tmp_path / "mirror") == [5]
