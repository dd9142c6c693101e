"""The private names of torchtitan and torchdata that this integration uses. Its tests pin them."""

from abc import abstractmethod
from typing import Any

from torchtitan.components.checkpointer import BaseCheckpointManager


class CheckpointerHooks(BaseCheckpointManager):  # type: ignore[misc]
    """torchtitan's public methods call these private ones, if checkpointing is enabled."""

    @abstractmethod
    def on_load(self, step: int) -> bool: ...

    @abstractmethod
    def on_save(self, step: int, is_last: bool) -> bool: ...

    @abstractmethod
    def on_close(self) -> None: ...

    def _load(self, step: int = -1) -> bool:
        return self.on_load(step)

    def _save(self, curr_step: int, last_step: bool = False) -> bool:
        return self.on_save(curr_step, last_step)

    def _close(self) -> None:
        self.on_close()

    def _wait_for_saving(self) -> None:
        self.save_future.result()

    def _maybe_wait_for_staging(self) -> None:
        """With `overlap`, the optimizers' own `step` waits for the copy."""


def has_begun(loader: Any) -> bool:
    """Whether a StatefulDataLoader has an iterator. Its `state_dict` would make one, and start the workers."""
    return loader._iterator is not None


def unfinished(position: dict[str, Any]) -> dict[str, Any]:
    """A StatefulDataLoader that was saved at the end of its data would start over. This one ends again."""
    return position | {"_iterator_finished": False}
