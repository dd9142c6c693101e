"""What a plug-in cannot do, since it never sees the Trainer: the ranks' random state, and the place in the data."""

import json
import secrets
import signal
from typing import Any

import lightning.pytorch as pl
import torch

from distckpt import InvalidArgumentError
from distckpt.integrations import lightning_internals
from distckpt.integrations.lightning.exchange import WatchedHandler, send_to_rank_zero
from distckpt.integrations.lightning.generators import generators_of
from distckpt.integrations.lightning.plugin import DistckptIO
from distckpt.integrations.lightning.stats import StatsLog
from distckpt.integrations.lightning.values import check_hyper_parameters

_KEY = "distckpt.random_state"
# By name, since every Trainer imports this file, also of a version of Lightning that lacks one of them.
_WITHOUT_PLUGINS = {"DeepSpeedStrategy", "FSDPStrategy", "ModelParallelStrategy"}


class RandomState(pl.Callback):
    """Saves every rank's torch, NumPy and Python generators, and restores them when `fit` continues.

    With the plug-in that happens unasked, so this is needed only with Lightning's own checkpoint files.
    A save starts no collective. A rank that is elsewhere, as in a save from a signal handler, is left out.
    """

    def __init__(self) -> None:
        self._saved: list[torch.Tensor] = []  # by rank: JSON
        self._channel = ""  # names this run's keys in the store, which outlives a restart
        self._has_saved = False  # in this run
        self._handlers: list[WatchedHandler] = []

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._saved, self._has_saved = [], False
        self._channel = trainer.strategy.broadcast(secrets.token_hex(8)) if self._is_needed(trainer) else ""

    def on_save_checkpoint(self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: Any) -> None:
        self._has_saved = True
        if not self._is_needed(trainer):
            return
        states = {name: generator.get() for name, generator in generators_of(trainer).items()}
        text = json.dumps(states, separators=(",", ":"), default=lambda array: array.tolist()).encode()
        emergency = trainer.interrupted or any(handler.is_running for handler in self._handlers)
        arrived = send_to_rank_zero(trainer, self._channel, text, emergency=emergency)
        texts = (arrived.get(rank, b"{}") for rank in range(trainer.world_size))
        checkpoint[_KEY] = [torch.frombuffer(bytearray(each), dtype=torch.uint8) for each in texts]

    def on_load_checkpoint(self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: Any) -> None:
        # A tuner loads what it has just saved, to undo its trial. That is no resume.
        if self._is_needed(trainer) and trainer.state.fn == "fit" and not self._has_saved:
            self._saved = checkpoint.get(_KEY, [])

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        saved, self._saved = self._saved, []
        if trainer.global_rank < len(saved):  # a new rank keeps its own
            states = json.loads(saved[trainer.global_rank].numpy().tobytes())
            for name, generator in generators_of(trainer).items():
                if name in states:
                    _set(generator, states[name])
        if saved:
            lightning_internals.renew_iterator(trainer)
        if self._is_needed(trainer) and trainer.world_size > 1:
            environment = lightning_internals.cluster_environment(trainer)
            requeue = getattr(environment, "requeue_signal", None) or signal.SIGUSR1
            self._handlers += [WatchedHandler(number) for number in {signal.SIGTERM, requeue}]

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        while self._handlers:
            self._handlers.pop().remove()

    def _is_needed(self, trainer: pl.Trainer) -> bool:
        """Of the user's and the one from the entry point, only one does the work."""
        callbacks: list[pl.Callback] = trainer.callbacks  # type: ignore[attr-defined]
        willing = (each for each in callbacks if isinstance(each, RandomState) and each.applies_to(trainer))
        return next(willing, None) is self

    def applies_to(self, trainer: pl.Trainer) -> bool:
        return True


class DistckptSupport(RandomState):
    """Lightning adds it to each Trainer, through an entry point.

    It does nothing unless the Trainer has the plug-in, or trains from a `ResumableLoader`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._stats = StatsLog()

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if _plugin_of(trainer) and any(cls.__name__ in _WITHOUT_PLUGINS for cls in type(trainer.strategy).__mro__):
            raise InvalidArgumentError(
                f"{type(trainer.strategy).__name__} reads and writes its checkpoints itself, so DistckptIO cannot work "
                "with it: take the plug-in out of plugins=[...], and add DistckptCheckpoint(directory) to callbacks"
            )
        super().setup(trainer, pl_module, stage)

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if plugin := _plugin_of(trainer):
            plugin.is_fitting = True
            if trainer.checkpoint_callbacks:
                check_hyper_parameters(dict(pl_module.hparams), pl_module.CHECKPOINT_HYPER_PARAMS_KEY)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        lightning_internals.continue_loaders(trainer)

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        self._log_stats(trainer)

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if _plugin_of(trainer):
            self._log_stats(trainer)
            trainer.strategy.barrier()  # rank 0 has waited for its last save, which any rank may open after `fit`

    def applies_to(self, trainer: pl.Trainer) -> bool:
        return _plugin_of(trainer) is not None

    def _log_stats(self, trainer: pl.Trainer) -> None:
        if plugin := _plugin_of(trainer):
            self._stats.log(trainer, plugin.stats())


def _plugin_of(trainer: pl.Trainer) -> DistckptIO | None:
    plugin = trainer.strategy.checkpoint_io
    return plugin if isinstance(plugin, DistckptIO) else None


def _set(generator: Any, state: Any) -> None:
    if generator.kind.startswith("torch"):
        state = torch.tensor(state, dtype=torch.uint8)
    generator.set((state[0], tuple(state[1]), state[2]) if generator.kind == "python" else state)
