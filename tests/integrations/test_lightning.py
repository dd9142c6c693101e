"""The plug-in and the callback under the real Trainer."""

import argparse
import importlib
import os
import signal
import threading
import time

import pytest
import torch
from lightning.fabric.utilities.data import AttributeDict
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, OnExceptionCheckpoint, StochasticWeightAveraging, Timer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.tuner import Tuner

import distckpt
from distckpt.extend.values import _Named
from distckpt.integrations.lightning import DistckptIO, load_from_checkpoint
from distckpt.storage.local import LocalStorage
from tests.integrations.modules import ROWS, Holder, Loss, Net, fit, trainer_for
from tests.support.ranks import run_ranks, try_ranks
from tests.support.training import assert_same, seed_everything

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
BEST_TWO = {"monitor": "score", "save_top_k": 2, "filename": "{epoch}"}
WITH_LAST = {"filename": "{epoch}", "save_last": True}


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def assert_continued(resumed, whole, step):
    assert resumed[1] == {number: loss for number, loss in whole[1].items() if number >= step} != {}
    assert_same(resumed[0], whole[0])


def before_manifests(monkeypatch, action):
    write = LocalStorage.write

    def wrapped(storage, name, blocks, **options):
        if name.endswith("manifest.json"):
            action(storage.url)
        write(storage, name, blocks, **options)

    monkeypatch.setattr(LocalStorage, "write", wrapped)


@pytest.mark.parametrize(
    ("step", "saving", "model", "options"),
    [
        (6, {}, {"extra": "draws between epochs"}, {}),
        (12, {}, {"loader": "workers"}, {}),
        (6, {}, {"loader": "resumable"}, {}),
        (6, {"save_on_train_epoch_end": False}, {}, {}),
        (6, {"save_on_train_epoch_end": False}, {"loader": "resumable"}, {}),
        (6, {"every_n_train_steps": 6}, {}, {"limit_val_batches": 0}),
        (8, {"every_n_train_steps": 4}, {"loader": "resumable"}, {}),
        (6, {}, {}, {"reload_dataloaders_every_n_epochs": 1}),
    ],
)
def test_fit_continues_exactly(tmp_path, step, saving, model, options):
    options = {"saving": {"save_top_k": -1, "filename": "{step}", **saving}, "model": model, **options}
    whole = fit(tmp_path / "a", 3, 1, **options)
    assert len(whole[1]) == 18
    assert_continued(fit(tmp_path / "b", 3, 2, tmp_path / f"a/step={step}.ckpt", **options), whole, step)


def test_the_plug_in_and_the_callback_change_nothing_in_a_run(tmp_path):
    stock = fit(tmp_path / "a", 2, 1, plugin=TorchCheckpointIO)
    assert_same(fit(tmp_path / "b", 2, 1), stock)
    assert_same(fit(tmp_path / "c", 2, 1, random_state=True), stock)
    assert_continued(fit(tmp_path / "d", 2, 2, tmp_path / "c/step=6.ckpt", random_state=True), stock, 6)
    assert "distckpt.random_state" not in torch.load(tmp_path / "a/step=6.ckpt", weights_only=False)


def test_the_callback_alone_makes_lightnings_own_files_exact(tmp_path):
    options = {"plugin": TorchCheckpointIO, "random_state": True}
    seed_everything(0)
    trainer_for(tmp_path, 2, **options).fit(whole := Plain())
    trainer_for(tmp_path / "b", 2, **options).fit(resumed := Plain(), ckpt_path=tmp_path / "step=6.ckpt")
    assert_same(resumed.state_dict(), whole.state_dict())


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
@pytest.mark.parametrize("saving", [{}, {"every_n_train_steps": 6}], ids=["end of epoch", "last batch"])
def test_a_resumable_loader_continues_with_no_plug_in_and_no_callback(tmp_path, package, saving):
    pl = importlib.import_module(package)

    class Reader(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.batches = torch.nn.Parameter(torch.ones(1)), []

        def training_step(self, batch, _):
            self.batches.append(batch.tolist())
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def batches(folder, resume=None):
        checkpoints = pl.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, **saving)
        trainer = pl.Trainer(accelerator="cpu", max_epochs=3, callbacks=[checkpoints], logger=False)
        trainer.fit(reader := Reader(), distckpt.ResumableLoader(range(24), 4), ckpt_path=resume)
        return reader.batches

    whole = batches(tmp_path)
    assert len(whole) == 18
    assert batches(tmp_path / "resumed", tmp_path / "step=6.ckpt") == whole[6:]


@pytest.mark.parametrize("random_state", [False, True])
def test_a_seed_that_is_set_after_the_tuner_holds(tmp_path, random_state):
    def losses(**options):
        seed_everything(0)
        trainer, net = trainer_for(tmp_path, 1, saving={"save_top_k": 0}, **options), Plain()
        Tuner(trainer).lr_find(net, num_training=3, update_attr=False)
        seed_everything(1)
        trainer.fit(net)
        return net.losses

    assert losses(random_state=random_state) == losses(plugin=TorchCheckpointIO)


def test_a_strategy_that_would_ignore_the_plug_in_is_refused(tmp_path):
    (outcome,) = try_ranks(1, fit_model_parallel, tmp_path)
    assert "ModelParallelStrategy reads and writes its checkpoints itself" in outcome.error
    assert "add DistckptCheckpoint(directory) to callbacks" in outcome.error


def fit_model_parallel(rank, folder):
    trainer_for(folder, 1, strategy=ModelParallelStrategy(), devices=1, plugins=[Launched()]).fit(Net())


class Launched(LightningEnvironment):
    creates_processes_externally = True


def under_ddp(rank, folder, model):
    os.environ.update(LOCAL_RANK=str(rank))

    def run(name, seed, resume=None):
        options = {"strategy": DDPStrategy(), "devices": 2, "plugins": [Launched()], "model": model}
        return fit(folder / name, 3, seed + rank, resume, **options)

    whole = run("a", 10)
    last = load_from_checkpoint(Net, folder / "a/step=9.ckpt")  # on every rank, as soon as `fit` has returned
    assert_same(
        dict(last.layers[0].state_dict()), {key: whole[0]["averaged"][f"layers.0.{key}"] for key in ("weight", "bias")}
    )
    assert_continued(run("b", 20, folder / "a/step=3.ckpt"), whole, 3)
    return whole[1]


def every_loader_under_ddp(rank, folder):
    return [under_ddp(rank, folder / loader, {"loader": loader}) for loader in ("shuffled", "resumable")]


def test_fit_continues_exactly_under_ddp_and_on_fewer_ranks(tmp_path):
    first, second = run_ranks(2, every_loader_under_ddp, tmp_path)
    assert first != second
    assert min(fit(tmp_path / "alone", 2, 0, tmp_path / "shuffled/a/step=3.ckpt")[1]) == 3


def saving_alone(rank, folder, cause):
    """Rank 1 never joins rank 0's save. It ends when the checkpoint is there."""
    os.environ.update(LOCAL_RANK=str(rank))

    class Apart(Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step < 2:
                return
            if rank == 0 and cause == "exception":
                raise ValueError("bad batch")
            if rank == 0:
                signal.raise_signal(signal.SIGUSR1)
            while not list(folder.glob("*.ckpt/*/manifest.json")):
                time.sleep(0.02)
            os._exit(0)

    options = {"strategy": DDPStrategy(), "devices": 2, "plugins": [Launched()]}
    trainer = trainer_for(folder, 1, callbacks=[Apart(), OnExceptionCheckpoint(folder)], **options)
    signal.signal(signal.SIGUSR1, lambda *_: trainer.save_checkpoint(folder / "hpc_ckpt_1.ckpt"))
    trainer.fit(Net())


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["signal", "exception"])
def test_a_save_is_written_while_other_ranks_are_elsewhere(tmp_path, cause):
    try_ranks(2, saving_alone, tmp_path, cause, timeout=55, abandon=[0])
    (path,) = tmp_path.glob("*.ckpt")
    trainer_for(tmp_path / "resumed", 1).fit(net := Net(), ckpt_path=path)
    assert min(net.losses) == 2


@pytest.mark.parametrize("last", [True, "link"])
def test_the_same_checkpoints_are_kept_as_by_lightning(tmp_path, last):
    kept = {}
    for plugin in (TorchCheckpointIO, DistckptIO):
        seed_everything(0)
        folder = tmp_path / plugin.__name__
        others = [EarlyStopping("score", patience=9), Timer()]
        trainer = trainer_for(
            folder, 5, plugin=plugin, random_state=True, callbacks=others, saving={**BEST_TWO, "save_last": last}
        )
        trainer.fit(Net())
        options = {"weights_only": False}
        kept[plugin] = {name: plugin().load_checkpoint(folder / name, **options) for name in names(folder)}
        assert (folder / "last.ckpt").is_symlink() == (last == "link")
        for checkpoint in kept[plugin].values():
            checkpoint["callbacks"] = checkpoint["callbacks"][others[0].state_key]  # the rest hold paths and times
    assert list(kept[DistckptIO]) == ["epoch=1.ckpt", "epoch=4.ckpt", "last.ckpt"]
    assert_same(kept[DistckptIO], kept[TorchCheckpointIO])
    assert [info.step for info in distckpt.list_checkpoints(folder / "last.ckpt")] == [30]
    assert trainer.validate(Net(), ckpt_path="best", verbose=False)


def test_training_goes_on_while_best_and_last_are_written_and_removals_wait(tmp_path, monkeypatch):
    gate, seen = threading.Event(), {}
    before_manifests(monkeypatch, lambda url: "epoch=0" in url or trainer.global_step < 12 or gate.wait(60))

    class Watcher(Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 5 + 6:
                trainer.strategy.checkpoint_io.wait()
            if trainer.global_step == 15:
                seen.update({name: distckpt.list_checkpoints(tmp_path / name) for name in names(tmp_path)})
                gate.set()

    trainer = trainer_for(tmp_path, 3, callbacks=[Watcher()], saving={"filename": "{epoch}", "save_last": True})
    trainer.fit(Net())
    steps = {name: [info.step for info in found] for name, found in seen.items()}
    assert steps == {"epoch=0.ckpt": [6], "epoch=1.ckpt": [], "last.ckpt": [6]}
    assert names(tmp_path) == ["epoch=2.ckpt", "last.ckpt"]


@pytest.mark.parametrize("epochs", [2, 3])
def test_a_failed_save_is_raised_and_removes_nothing(tmp_path, monkeypatch, epochs):
    def fill_disk(url):
        if "epoch=0" not in url:
            raise OSError(28, "No space left on device")

    before_manifests(monkeypatch, fill_disk)
    with pytest.raises(distckpt.CheckpointError, match=r"step 12 failed.*No space"):
        trainer_for(tmp_path, epochs, saving={"filename": "{epoch}", "save_last": "link"}).fit(Net())
    assert DistckptIO().load_checkpoint(tmp_path / "epoch=0.ckpt")["global_step"] == 6
    assert DistckptIO().load_checkpoint(tmp_path / "last.ckpt")["global_step"] == 6


def test_sigterm_waits_for_the_save_in_flight(tmp_path, monkeypatch):
    gate = threading.Event()
    before_manifests(monkeypatch, lambda _: gate.wait(60) and threading.Event().wait(0.2))

    class Preempting(Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 7:
                signal.raise_signal(signal.SIGTERM)

        def on_exception(self, *_):
            gate.set()

    with pytest.raises(SystemExit):
        trainer_for(tmp_path, 3, callbacks=[Preempting()]).fit(Net())
    assert [info.step for info in distckpt.list_checkpoints(tmp_path / "step=6.ckpt")] == [6]


def killed_before_the_second_commit(rank, folder, saving):
    def die(url):
        while "epoch=1" in url and os.readlink(folder / "last.ckpt") != "epoch=1.ckpt":
            threading.Event().wait(0.01)
        if "epoch=1" in url:
            os.kill(os.getpid(), signal.SIGKILL)

    before_manifests(pytest.MonkeyPatch(), die)
    fit(folder, 3, 1, saving=saving)


def test_a_link_to_a_save_that_was_killed_leads_to_the_one_before(tmp_path, caplog):
    saving = {"filename": "{epoch}", "save_last": "link"}
    (outcome,) = try_ranks(1, killed_before_the_second_commit, tmp_path / "a", saving)
    assert outcome.status == -signal.SIGKILL, outcome.error
    assert_continued(fit(tmp_path / "a", 3, 2, "last", saving=saving), fit(tmp_path / "b", 3, 1), 6)
    assert "never finished" in caplog.text


class Plain(Net):
    """Has nothing that Lightning's own loader would refuse to unpickle."""

    def __init__(self, loss="absolute", optimizer=None):
        super().__init__(loss=loss, optimizer=optimizer)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def test_a_run_moves_over_from_lightnings_own_files(tmp_path):
    trainer_for(tmp_path, 1, plugin=TorchCheckpointIO, saving=WITH_LAST).fit(Plain())
    assert (tmp_path / "last.ckpt").is_file()
    trainer_for(tmp_path, 2, saving=WITH_LAST).fit(net := Plain(), ckpt_path="last")
    assert min(net.losses) == 6
    assert names(tmp_path) == ["epoch=1.ckpt", "last.ckpt"]
    assert distckpt.open_checkpoint(tmp_path / "last.ckpt").info.step == 12


def stopped_as_last_is_replaced(rank, folder, killed):
    rename = os.rename

    def stopping(source, target):
        if os.path.isdir(source) and os.path.basename(target) == "last.ckpt":
            if killed:
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError("no rename")
        rename(source, target)

    os.rename = stopping
    trainer_for(folder, 2, saving=WITH_LAST).fit(Plain(), ckpt_path="last")


@pytest.mark.parametrize("killed", [True, False])
def test_a_run_stopped_as_lightnings_own_last_file_is_replaced_continues(tmp_path, killed):
    trainer_for(tmp_path, 1, plugin=TorchCheckpointIO, saving=WITH_LAST).fit(Plain())
    (outcome,) = try_ranks(1, stopped_as_last_is_replaced, tmp_path, killed)
    assert outcome.status == -signal.SIGKILL if killed else "no rename" in str(outcome.error)
    assert (tmp_path / "last.ckpt").is_file() != killed
    trainer_for(tmp_path, 2, saving=WITH_LAST).fit(net := Plain(), ckpt_path="last")
    assert min(net.losses) == 6
    trainer_for(tmp_path, 3, saving=WITH_LAST).fit(net := Plain(), ckpt_path="last")
    assert min(net.losses) == 12


def test_saving_over_a_link_leaves_its_target(tmp_path):
    plugin = DistckptIO()
    plugin.save_checkpoint({"global_step": 1}, tmp_path / "best.ckpt")
    (tmp_path / "last.ckpt").symlink_to("best.ckpt")
    plugin.save_checkpoint({"global_step": 2}, tmp_path / "last.ckpt")
    plugin.teardown()
    assert [plugin.load_checkpoint(tmp_path / name)["global_step"] for name in names(tmp_path)] == [1, 2]


def test_a_save_after_fit_is_durable_on_return_and_other_tools_read_it(tmp_path, monkeypatch):
    trainer = trainer_for(tmp_path, 1, callbacks=[StochasticWeightAveraging(0.01, 1)], saving={"save_top_k": 0})
    trainer.fit(net := Net())
    before_manifests(monkeypatch, lambda _: threading.Event().wait(0.1))
    trainer.save_checkpoint(tmp_path / "final.ckpt")
    distckpt.load_weights(other := Net(), tmp_path / "final.ckpt")
    assert_same(other.state_dict(), net.state_dict())


def test_a_module_is_rebuilt_from_its_hyper_parameters(tmp_path):
    extra = AttributeDict(stage=RunningStage.TRAINING, by={Loss.SQUARE: (torch.nn.GELU,)})
    extra.arguments = argparse.Namespace(loss=Loss.ABSOLUTE)
    trainer_for(tmp_path, 1).fit(net := Net(5, Loss.ABSOLUTE, torch.optim.RMSprop, extra))
    rebuilt = load_from_checkpoint(Net, tmp_path / "step=6.ckpt", loader="workers")
    assert_same(dict(rebuilt.hparams), {**net.hparams, "loader": "workers"})
    assert_same(rebuilt.state_dict(), net.state_dict())
    with pytest.raises(RuntimeError, match="size mismatch"):
        load_from_checkpoint(Net, tmp_path / "step=6.ckpt", width=6)


@pytest.mark.parametrize("layer", [torch.nn.ReLU(), torch.relu, os.PathLike])
def test_a_hyper_parameter_that_needs_pickle_is_refused_before_training(tmp_path, layer):
    with pytest.raises(distckpt.CheckpointError, match=r"hyper_parameters/layer.*ignore="):
        trainer_for(tmp_path, 1).fit(Holder(layer), torch.utils.data.DataLoader(ROWS))


@pytest.mark.parametrize("named", [("os", "system", ()), ("this", "s", ()), ("torch.nn", "Linear", (1,))])
def test_a_checkpoint_cannot_name_other_code(tmp_path, named):
    plugin = DistckptIO()
    plugin.save_checkpoint({"class": _Named(*named)}, tmp_path / "a.ckpt")
    with pytest.raises(distckpt.StateMismatchError, match=r"has not loaded|is not an enum"):
        plugin.load_checkpoint(tmp_path / "a.ckpt")
    plugin.teardown()


@pytest.mark.parametrize("where", ["disk", "url"])
def test_any_key_comes_back_and_removal_spares_other_files(tmp_path, where):
    path = f"{'memory://' * (where == 'url')}{tmp_path}/a.ckpt"
    plugin, checkpoint = DistckptIO(), {"epoch": 1, "none": None, "rng": torch.ones(2), 3: "three"}
    for _ in range(2):
        plugin.save_checkpoint(checkpoint, path)
    assert_same(plugin.load_checkpoint(path), checkpoint)
    storage = distckpt.storage.open_storage(path)
    storage.write("notes.txt", [b"mine"])
    plugin.remove_checkpoint(path)
    plugin.teardown()
    assert list(storage.list()) == ["notes.txt"]
    with pytest.raises(FileNotFoundError):
        plugin.load_checkpoint(path)


def test_a_managers_run_is_neither_replaced_nor_removed(tmp_path):
    with distckpt.CheckpointManager(tmp_path, {"progress": {}}) as manager:
        manager.save(1)
    plugin = DistckptIO()
    with pytest.raises(distckpt.CheckpointError, match="CheckpointManager"):
        plugin.remove_checkpoint(tmp_path)
    with pytest.raises(distckpt.CheckpointError, match="CheckpointManager"):
        plugin.save_checkpoint({"global_step": 2}, tmp_path)
    with pytest.raises(distckpt.CheckpointError, match="not a Lightning checkpoint"):
        plugin.load_checkpoint(tmp_path)
    plugin.teardown()
    assert [info.step for info in distckpt.list_checkpoints(tmp_path)] == [1]
