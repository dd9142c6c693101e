"""What a Trainer holds, as the entries of a state."""

from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden

from distckpt import UnsupportedValueError
from distckpt.extend import check_savable
from distckpt.integrations import lightning_internals
from distckpt.integrations.lightning.callbacks import RandomState
from distckpt.integrations.lightning.values import LEFT_OUT, without_annealing


class Collected:
    """An entry whose state is collected at each save. A load only leaves it in `loaded`, to be applied when it can."""

    def __init__(self, collect: Callable[[], dict[str, Any]]) -> None:
        self._collect = collect
        self.loaded: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        return self._collect()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.loaded = state


def training_entries(trainer: pl.Trainer) -> dict[str, Any]:
    """The entries "model", "optimizer", "optimizer_1", "scheduler" and so on. They are alike under all strategies."""
    schedulers = _numbered("scheduler", [config.scheduler for config in trainer.lr_scheduler_configs])
    if isinstance(trainer.strategy, DeepSpeedStrategy):
        from distckpt.integrations.deepspeed import state_of

        return state_of(trainer.strategy.model) | schedulers  # Lightning has taken the scheduler from the engine
    # For a module without an optimizer, Lightning makes one that has no groups.
    optimizers = [optimizer for optimizer in trainer.optimizers if optimizer.param_groups]
    return {"model": trainer.strategy.model} | _numbered("optimizer", optimizers) | schedulers


def _numbered(name: str, objects: list[Any]) -> dict[str, Any]:
    return {f"{name}_{number}" if number else name: obj for number, obj in enumerate(objects)}


def has_hook(trainer: pl.Trainer, name: str) -> bool:
    """Whether the module or one of the user's callbacks has that hook."""
    in_callbacks = (is_overridden(name, each, pl.Callback) for each in _users_callbacks(trainer))
    return is_overridden(name, trainer.lightning_module) or any(in_callbacks)


def live_weights(trainer: pl.Trainer) -> dict[str, Any]:
    """For hooks, as `checkpoint["state_dict"]`. It is empty where the weights would have to be gathered."""
    is_flat = isinstance(trainer.strategy, DeepSpeedStrategy | FSDPStrategy)
    return {} if is_flat else trainer.lightning_module.state_dict()


def _users_callbacks(trainer: pl.Trainer) -> list[pl.Callback]:
    """The manager saves the random state itself."""
    return [each for each in trainer.callbacks if not isinstance(each, RandomState)]  # type: ignore[attr-defined]


class CheckpointDump:
    """Makes Lightning's checkpoint, without what the other entries hold."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer = trainer
        self._has_hooks = has_hook(trainer, "on_save_checkpoint")
        # A resume does not need the hyper-parameters, so one that would need pickle must not stop the job.
        owners = (trainer.lightning_module, trainer.datamodule)  # type: ignore[attr-defined]
        self._left_out = {
            owner.CHECKPOINT_HYPER_PARAMS_KEY: names
            for owner in owners
            if owner and (names := [name for name in owner.hparams if not _is_savable(owner.hparams[name])])
        }

    def __call__(self) -> dict[str, Any]:
        trainer = self._trainer
        weights = live_weights(trainer) if self._has_hooks else {}
        before = dict(weights)
        checkpoint = lightning_internals.dump_checkpoint(trainer, weights, _users_callbacks(trainer))
        # Weights that a hook has changed, as for an average, stay. Tensors that the model has too are stored once.
        after = checkpoint.get("state_dict", before)
        if after.keys() == before.keys() and all(after[name] is before[name] for name in before):
            checkpoint.pop("state_dict", None)
        for key in ("optimizer_states", "lr_schedulers"):
            checkpoint.pop(key, None)
        for key in self._left_out.keys() & checkpoint.keys():
            kept = (name for name in checkpoint[key] if name not in self._left_out[key])
            checkpoint[key] = {name: checkpoint[key][name] for name in kept}
        checkpoint["callbacks"] = without_annealing(checkpoint.get("callbacks"))
        return checkpoint | {LEFT_OUT: self._left_out}


def _is_savable(value: object) -> bool:
    try:
        check_savable(value, "")
    except UnsupportedValueError:
        return False
    return True
