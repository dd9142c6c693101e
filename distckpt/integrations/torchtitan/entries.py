"""The trainer's objects as distckpt's entries, under torchtitan's names."""

from typing import Any

from torchtitan.components.checkpointer import DATALOADER, LR_SCHEDULER, MODEL, OPTIMIZER, TRAIN_STATE, ModelWrapper
from torchtitan.components.optimizer import OptimizersContainer
from torchtitan.trainer import Trainer

from distckpt import PerRank
from distckpt.integrations.torchtitan.data import DataParallelPosition, has_stock_state


class CompletedSteps:
    """The trainer's own state, at the last step that it completed.

    The trainer counts a step before it takes it, so its count is one too high once the data has run out.
    """

    def __init__(self, trainer: Any) -> None:
        self.completed = 0
        self.final_step: int = trainer.config.training.steps
        # Only methods are held, or each save would search all that the trainer holds for models and optimizers.
        self._get, self.load_state_dict = trainer.state_dict, trainer.load_state_dict

    def state_dict(self) -> dict[str, Any]:
        return {**self._get(), "step": self.completed}


class TitanEntries:
    """`own` is the state for distckpt's checkpoints, and `for_dcp()` the same objects as torchtitan saves them."""

    def __init__(
        self, *, dataloader: Any, model_parts: list[Any], optimizers: Any, lr_schedulers: Any, states: dict[str, Any]
    ) -> None:
        self._model_parts, self._optimizers = model_parts, optimizers
        self.position = DataParallelPosition(dataloader) if has_stock_state(dataloader) else None
        trainer = states.get(TRAIN_STATE)
        self.progress = CompletedSteps(trainer) if isinstance(trainer, Trainer) else None
        # The modules and optimizers go without their wrappers, which would pass over a name that a checkpoint lacks.
        has_stock_container = getattr(type(optimizers), "state_dict", None) is OptimizersContainer.state_dict
        self.own: dict[str, Any] = {
            **states,
            MODEL: _one_or_list(model_parts),
            OPTIMIZER: _one_or_list(optimizers.optimizers) if has_stock_container else optimizers,
            LR_SCHEDULER: lr_schedulers,
            DATALOADER: self.position or (None if dataloader is None else PerRank(dataloader)),
        }
        if self.progress:
            self.own[TRAIN_STATE] = self.progress

    def for_dcp(self) -> dict[str, Any]:
        return self.own | {MODEL: ModelWrapper(self._model_parts), OPTIMIZER: self._optimizers}


def _one_or_list(parts: list[Any]) -> Any:
    return parts[0] if len(parts) == 1 else list(parts)
