"""Files written by the real frameworks."""

import sys
from unittest.mock import MagicMock

import pytest
import torch

from distckpt import load_weights
from tests.support.ranks import run_ranks
from tests.weights.models import assert_same, batch, net, take_over, train

pytestmark = pytest.mark.filterwarnings("ignore")


def run(seed):
    model = net(seed)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1 * (seed + 1))
    return {"model": model, "optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2)}


def test_fvcore(tmp_path):
    from fvcore.common.checkpoint import Checkpointer, PeriodicCheckpointer

    old, new = run(0), run(1)
    periodic = PeriodicCheckpointer(Checkpointer(save_dir=str(tmp_path / "old"), **old), period=2)
    (tmp_path / "old").mkdir()
    for iteration in range(4):
        train(old, [iteration])
        periodic.step(iteration)
    model = net(2)
    assert load_weights(model, tmp_path / "old").extras["iteration"] == 3
    assert_same(model, old["model"])
    assert take_over(new, tmp_path / "old") == 3
    assert train(new, range(4, 8)) == train(old, range(4, 8))


def test_mmengine(tmp_path):
    run_ranks(1, with_mmengine, tmp_path)  # its Runner changes process-wide settings


def with_mmengine(rank, tmp_path):
    sys.modules["cv2"] = MagicMock(__spec__=None, __version__="0")  # imported only to draw
    from mmengine.model import BaseModel
    from mmengine.runner import Runner

    class Model(BaseModel):
        def __init__(self, seed):
            super().__init__()
            self.net = net(seed)

        def forward(self, inputs, mode):
            return {"loss": self.net(inputs).square().mean()}

    def runner(seed, folder):
        return Runner(
            Model(seed),
            str(tmp_path / folder),
            train_dataloader=torch.utils.data.DataLoader([{"inputs": batch(step)} for step in range(3)], None),
            optim_wrapper={"optimizer": {"type": "Adam", "lr": 0.1 * (seed + 1)}},
            param_scheduler={"type": "MultiStepLR", "milestones": [2, 4 + seed], "by_epoch": False},
            train_cfg={"by_epoch": True, "max_epochs": 1},
            default_hooks={"sampler_seed": None},
            log_level="ERROR",
            env_cfg={"dist_cfg": {"backend": "gloo"}},
            experiment_name=folder,
        )

    old = runner(0, "old")
    old.train()
    (tmp_path / "old").rename(tmp_path / "moved")
    model = net(2)
    assert load_weights(model, tmp_path / "moved", prefix="net").extras["meta"]["epoch"] == 1
    assert_same(model, old.model.net)

    from mmengine.optim import MultiStepLR, OptimWrapper

    model = Model(1)
    wrapper = OptimWrapper(torch.optim.Adam(model.parameters()))
    scheduler = MultiStepLR(wrapper, [9], by_epoch=False)
    assert take_over({"model": model, "optimizer": wrapper, "scheduler": scheduler}, tmp_path / "moved") == 3
    new = {"model": model.net, "optimizer": wrapper, "scheduler": scheduler}
    old = {"model": old.model.net, "optimizer": old.optim_wrapper, "scheduler": old.param_schedulers[0]}
    assert train(new, range(3, 7)) == train(old, range(3, 7))


def test_lightning(tmp_path):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, seed):
            super().__init__()
            self.save_hyperparameters()
            self.parts = run(seed)
            self.net = self.parts["model"]

        def training_step(self, inputs):
            return self.net(inputs).square().mean()

        def configure_optimizers(self):
            return [self.parts["optimizer"]], [self.parts["scheduler"]]

    old, new = Module(0), Module(1)
    callback = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path / "old", save_last=True)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    lightning.Trainer(max_epochs=1, callbacks=callback, accelerator="cpu", **quiet).fit(
        old, torch.utils.data.DataLoader([batch(0), batch(1)], None)
    )
    model = net(2)
    assert load_weights(model, tmp_path / "old", prefix="net").extras["hyper_parameters"] == {"seed": 0}
    assert_same(model, old.net)
    assert take_over({**new.parts, "model": new}, tmp_path / "old/last.ckpt") == 2
    assert train(new.parts, range(2, 6)) == train(old.parts, range(2, 6))


def test_transformers(tmp_path):
    import transformers

    config = transformers.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    source, ids = transformers.GPT2LMHeadModel(config), torch.arange(8)
    arguments = transformers.TrainingArguments(
        tmp_path / "trainer", max_steps=1, save_steps=1, report_to=[], use_cpu=True, disable_tqdm=True
    )
    transformers.Trainer(source, arguments, train_dataset=[{"input_ids": ids, "labels": ids}]).train()
    source.save_pretrained(tmp_path / "sharded", max_shard_size="2KB")
    assert len(list(tmp_path.glob("sharded/*.safetensors"))) > 1
    for folder in "trainer/checkpoint-1", "sharded":
        model = transformers.GPT2LMHeadModel(config)
        assert "lm_head.weight" in load_weights(model, tmp_path / folder).loaded
        assert torch.equal(model.eval()(ids[None]).logits, source.eval()(ids[None]).logits)
