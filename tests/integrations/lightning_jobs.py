"""Lightning jobs that run with `DistckptCheckpoint` or with nothing of distckpt's, and can be ended at any hook."""

import copy
import os
import pickle
import random
import signal
import tempfile
import traceback
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from distckpt import ResumableLoader
from distckpt.integrations.lightning import DistckptCheckpoint
from tests.support.training import assert_same, seed_everything

ROWS = torch.linspace(-1, 1, 20 * 4).reshape(20, 4).sin()
SCORES = [3.0, 1.0, 2.0, 4.0, 5.0, 6.0, 7.0, 8.0]  # of each validation in turn


class Noisy(Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index] + torch.rand(4)


class Stream(IterableDataset):
    def __iter__(self):
        return (ROWS[index] + torch.rand(4) for index in torch.randperm(len(ROWS)))


def stateful_loader(dataset):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(dataset, 4, shuffle=not isinstance(dataset, IterableDataset))


class Counting(IterableDataset):
    """A stream that knows its place."""

    place = 0

    def __iter__(self):
        while self.place < len(ROWS):
            self.place += 1
            yield ROWS[self.place - 1]
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Batches:
    """An iterable that is no DataLoader."""

    def __len__(self):
        return 5

    def __iter__(self):
        return iter(ROWS[torch.randperm(len(ROWS))].split(4))


WORKERS = {"num_workers": 1, "multiprocessing_context": "fork"}
LOADERS = {
    "shuffled": lambda: DataLoader(Noisy(), 4, shuffle=True),
    "small batches": lambda: DataLoader(ROWS, 2, shuffle=True),
    "own generator": lambda: DataLoader(ROWS, 4, shuffle=True, generator=torch.Generator().manual_seed(5)),
    "workers": lambda: DataLoader(Noisy(), 4, shuffle=True, **WORKERS),
    "persistent": lambda: DataLoader(ROWS, 4, shuffle=True, persistent_workers=True, **WORKERS),
    "resumable": lambda: ResumableLoader(ROWS, 2),
    "stream": lambda: DataLoader(Stream(), 4),
    "iterable": Batches,
    "stateful": lambda: stateful_loader(ROWS),
    "stateful stream": lambda: stateful_loader(Counting()),
    "two streams": lambda: [DataLoader(Stream(), 4), DataLoader(Stream(), 8, collate_fn=lambda rows: rows[0])],
    "two": lambda: [DataLoader(Noisy(), 4, shuffle=True), DataLoader(ROWS[:8], 4, shuffle=True)],
}


class Rows(pl.LightningDataModule):
    def __init__(self, loader):
        super().__init__()
        self.loader, self.batches = loader, 0

    def train_dataloader(self):
        return LOADERS[self.loader]()

    def val_dataloader(self):
        options = WORKERS | {"persistent_workers": True} if self.loader == "persistent" else {}
        return DataLoader(ROWS[:4], 2, **options)

    def on_after_batch_transfer(self, batch, _):
        self.batches += self.trainer.training
        return sum(batch) if isinstance(batch, list) else batch

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]


class Learner(pl.LightningModule):
    """It draws from every generator, and its rates follow the steps, the validation and the epoch's mean loss."""

    def __init__(self, width=8, plateau=True, batch_norm=True):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.backbone = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width) if batch_norm else nn.Tanh())
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(width, 3))
        self.validations = 0
        self.trained = []  # by this process: the epoch, the batch's index, the loss
        self.seen = []  # its samples, by their first value

    def forward(self, batch):
        return self.head(self.backbone(batch))

    def training_step(self, batch, index):
        loss = self(batch * random.random() + np.random.rand()).square().mean()
        self.log("loss", loss, on_step=False, on_epoch=True, batch_size=len(batch), sync_dist=True)
        self.trained.append((self.current_epoch, index, loss.item()))
        self.seen += batch[:, 0].tolist()
        return loss

    def validation_step(self, batch, _):
        self(batch + torch.rand(1))
        self.log("score", SCORES[self.validations % len(SCORES)], batch_size=1, sync_dist=True)

    def test_step(self, batch, _):
        self.log("output", self(batch).sum(), batch_size=1, sync_dist=True)

    def on_validation_end(self):
        self.validations += self.trainer.state.fn == "fit" and not self.trainer.sanity_checking

    def on_train_epoch_start(self):
        torch.rand(1)

    def on_train_batch_end(self, *_):
        random.random()

    def on_save_checkpoint(self, checkpoint):
        checkpoint["validations"] = self.validations

    def on_load_checkpoint(self, checkpoint):
        self.validations = checkpoint["validations"]

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], lr=0.01)
        schedulers = torch.optim.lr_scheduler
        if not self.hparams.plateau:
            return [optimizer], [{"scheduler": schedulers.ExponentialLR(optimizer, 0.9), "interval": "step"}]
        return [optimizer], [
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.9), "interval": "step"},
            {"scheduler": schedulers.ReduceLROnPlateau(optimizer, patience=0), "monitor": "score"},
            {"scheduler": schedulers.ReduceLROnPlateau(optimizer, patience=9), "monitor": "loss"},
        ]


class Sharded(Learner):
    def configure_model(self):
        for part in (self.backbone, self.head):
            if not isinstance(next(part.parameters()), DTensor):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])


class Manual(Learner):
    """Two optimizers, which step at every second batch."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(super().training_step(batch, index))
        for optimizer in self.optimizers() if index % 2 == 0 else ():
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.backbone.parameters()), torch.optim.SGD(self.head.parameters(), 0.1, 0.9)


class Launched(LightningEnvironment):
    creates_processes_externally = True


class CpuFSDP(FSDPStrategy):
    """Lightning refuses `FSDPStrategy` without a GPU, and FSDP asks for one unless it is given the CPU."""

    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **self.kwargs)


def strategy_options(name):
    if name == "single":
        return {"devices": 1}
    world = dist.get_world_size()
    os.environ.update(LOCAL_RANK=str(dist.get_rank()))
    strategies = {
        "ddp": DDPStrategy,
        "fsdp2": lambda: ModelParallelStrategy(data_parallel_size=world, tensor_parallel_size=1),
        "fsdp1": lambda: CpuFSDP(auto_wrap_policy={nn.Sequential}),
    }
    return {
        "strategy": strategies[name]() if isinstance(name, str) else name(),
        "devices": world,
        "plugins": [Launched()],
    }


class Stopping(pl.Callback):
    """Ends `fit` after the eighth batch, as a time limit would."""

    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.fit_loop.total_batch_idx == 7


class Crashed(Exception):
    pass


def crash():
    raise Crashed


def kill():
    """Rank 1 dies at once, and rank 0 when it finds that out."""
    if dist.get_rank() == dist.get_world_size() - 1:
        os.kill(os.getpid(), signal.SIGKILL)


class At(pl.Callback):
    """Calls `action` in a hook, once this many batches of the run have begun."""

    def __init__(self, hook, batches, action=crash):
        def call(trainer, *_, **__):
            if trainer.fit_loop.total_batch_idx + 1 == batches and not trainer.sanity_checking:
                action()

        setattr(self, hook, call)


@dataclass(frozen=True)
class Job:
    loader: str = "shuffled"
    strategy: object = "single"
    module: object = None
    callbacks: object = list  # makes them
    options: dict = field(default_factory=dict)  # of the Trainer

    def trainer(self, *callbacks):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        callbacks = [*callbacks, *self.callbacks()]
        saves = any(isinstance(each, pl.callbacks.Checkpoint) for each in callbacks)
        options = {"max_epochs": 3, **quiet, **strategy_options(self.strategy), **self.options}
        return pl.Trainer(accelerator="cpu", callbacks=callbacks, enable_checkpointing=saves, **options)

    def build(self):
        return (self.module or (Sharded if self.strategy == "fsdp2" else Learner))()

    def tensors(self, trainer):
        """This rank's part of each."""
        module = trainer.lightning_module
        states = (each.state.get(p, {}) for each in trainer.optimizers for g in each.param_groups for p in g["params"])
        return {
            "weights": {name: local(each) for name, each in [*module.named_parameters(), *module.named_buffers()]},
            "moments": [local(value) for state in states for value in state.values()],
        }

    def fit(self, *callbacks, seed=0, ckpt_path=None):
        """What the run ends with. Only a run that starts afresh depends on `seed`."""
        seed_everything(seed)
        module, data, trainer = self.build(), Rows(self.loader), self.trainer(*callbacks)
        seed_everything(seed + 100 + trainer.global_rank)
        trainer.fit(module, datamodule=data, ckpt_path=ckpt_path)
        ending = self.tensors(trainer) | {
            "rates": [group["lr"] for each in trainer.optimizers for group in each.param_groups],
            "plateaus": [getattr(each.scheduler, "best", None) for each in trainer.lr_scheduler_configs],
            "precision": trainer.precision_plugin.state_dict(),
            "counts": (trainer.global_step, module.validations, data.batches),
            "next": [torch.rand(1), random.random(), np.random.rand()],
        }
        return Ending(copy.deepcopy(ending), module.trained, module.seen)

    def fit_in(self, run, *callbacks, seed=0, ckpt_path=None, **options):
        return self.fit(*callbacks, DistckptCheckpoint(run, **options), seed=seed, ckpt_path=ckpt_path)


@dataclass
class Ending:
    state: dict
    trained: list
    seen: list


def local(value):
    return (value.to_local() if isinstance(value, DTensor) else value).detach() if torch.is_tensor(value) else value


class Attempts:
    """For a rank: starts each attempt of a job in a fork of itself, which has imported Lightning already."""

    def __init__(self, folder):
        self.rank, self.world = dist.get_rank(), dist.get_world_size()
        self._folder, self._count = Path(folder), 0
        dist.barrier()
        dist.destroy_process_group()

    def run(self, function, *arguments, world=None, **options):
        """Its value, or None if it raised or was killed. `status` and `error` say more."""
        self._count += 1
        world, self.status, self.error, value = world or self.world, 0, None, None
        with tempfile.TemporaryFile() as file:
            if self.rank < world:
                if not (pid := os.fork()):
                    self._child(file, world, lambda: function(*arguments, **options))
                self.status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
                file.seek(0)
                value, self.error = pickle.loads(file.read() or pickle.dumps((None, None)))
        store = dist.FileStore(str(self._folder / f"ended-{self._count}"), self.world)
        store.set(str(self.rank), "")
        store.wait([str(rank) for rank in range(self.world)])
        return value

    def succeed(self, *arguments, **options):
        value = self.run(*arguments, **options)
        assert (self.status, self.error) == (0, None), self.error
        return value

    def _child(self, file, world, function):
        status = 0
        try:
            store = dist.FileStore(str(self._folder / f"store-{self._count}"), world)
            dist.init_process_group(
                "gloo", store=store, rank=self.rank, world_size=world, timeout=timedelta(seconds=90)
            )
            result = function(), None
        except BaseException as error:
            result, status = (None, traceback.format_exc()), error.code if isinstance(error, SystemExit) else 1
        file.write(pickle.dumps(result))
        file.flush()
        os._exit(status)


# An epoch has five batches and three steps, and a validation after its second and its fourth batch.
OPTIONS = {"accumulate_grad_batches": 2, "val_check_interval": 2}
KILLS = [
    ("on_train_batch_start", 4),  # inside an accumulation
    ("on_train_epoch_end", 5),
    ("on_validation_batch_end", 7),
    ("on_validation_end", 9),
    ("on_train_batch_start", 11),  # as an epoch begins
    ("on_train_batch_end", 13),
]


def killed_again_and_again(attempts, job, run, kills=KILLS, **options):
    """The last attempt must end as the job does that nothing disturbs.

    A kill may cost the save in flight, so the second attempt may start afresh. All later ones have other seeds.
    """
    whole = attempts.succeed(job.fit)
    for number, (hook, batches) in enumerate(kills):
        attempts.run(job.fit_in, run, At(hook, batches, kill), seed=max(0, number - 1), **options)
        assert attempts.status == -signal.SIGKILL if attempts.rank else attempts.status, attempts.error
    resumed = attempts.succeed(job.fit_in, run, seed=99, **options)
    assert 0 < len(resumed.trained) <= 5, resumed.trained
    assert resumed.trained == whole.trained[-len(resumed.trained) :], (resumed.trained, whole.trained)
    assert_same(resumed.state, whole.state)
