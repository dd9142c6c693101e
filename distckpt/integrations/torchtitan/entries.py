"""The trainer's objects as distckpt's entries, under torchtitan's names."""

from typing import Any

from torchtitan.components.checkpointer import DATALOADER, LR_SCHEDULER, MODEL, OPTIMIZER, TRAIN_STATE, ModelWrapper
from torchtitan.components.dataloader import ParallelAwareDataloader
from torchtitan.components.optimizer import OptimizersContainer
from torchtitan.trainer import Trainer

from distckpt.extend import check_savable
from distckpt.integrations.torchtitan.data import DataParallelPosition, StockPosition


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
        self._model_parts, self._optimizers, self._dataloader = model_parts, optimizers, dataloader
        self._has_stepped = False
        trainer: Any = states.get(TRAIN_STATE)
        self.position = None if dataloader is None else _position_of(dataloader, trainer.parallel_dims)
        self.progress = CompletedSteps(trainer) if isinstance(trainer, Trainer) else None
        # The modules and optimizers go without their wrappers, which would pass over a name that a checkpoint lacks.
        has_stock_container = _saves_and_loads_as(optimizers, OptimizersContainer)
        self.own: dict[str, Any] = {
            **states,
            MODEL: _one_or_list(model_parts),
            OPTIMIZER: _one_or_list(optimizers.optimizers) if has_stock_container else optimizers,
            LR_SCHEDULER: lr_schedulers,
            DATALOADER: self.position,
        }
        if self.progress:
            self.own[TRAIN_STATE] = self.progress

    def note_step(self, step: int) -> None:
        """After each step. A loader shows its state only once it runs, so that is checked after the first."""
        if self.progress:
            self.progress.completed = step
        if not self._has_stepped and isinstance(self.position, StockPosition):
            check_savable(self.position.state_dict(), DATALOADER)
        self._has_stepped = True

    def for_dcp(self) -> dict[str, Any]:
        loader = self.position if isinstance(self.position, StockPosition) else self._dataloader
        return self.own | {MODEL: ModelWrapper(self._model_parts), OPTIMIZER: self._optimizers, DATALOADER: loader}


def _position_of(loader: Any, parallel_dims: Any) -> DataParallelPosition:
    mesh = parallel_dims.get_mesh("batch") if parallel_dims.dp_enabled else None
    kind = StockPosition if _saves_and_loads_as(loader, ParallelAwareDataloader) else DataParallelPosition
    return kind(loader, mesh.get_local_rank(), mesh.size()) if mesh else kind(loader, 0, 1)


def _saves_and_loads_as(obj: object, stock: type) -> bool:
    """Only then may its own methods be left out."""
    return all(getattr(type(obj), name, None) is getattr(stock, name) for name in ("state_dict", "load_state_dict"))


def _one_or_list(parts: list[Any]) -> Any:
    return parts[0] if len(parts) == 1 else list(parts)
