"""What distckpt knows of a library's subclasses of the Trainer."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import send_to_device


class Subclass:
    """One Trainer, as its library has extended it. By default a library adds nothing."""

    package = ""  # where its trainers are defined

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer

    def replaces_overrides_in(self, cls: type) -> bool:
        """Whether the entries here hold all that this class's own methods for saving and loading would."""
        return False

    def entries(self) -> dict[str, object]:
        return {}

    def layout_entries(self) -> dict[str, object]:
        """Entries that fit only the ranks and the batch size with which they were saved."""
        return {}

    def settings(self) -> dict[str, object]:
        """What shapes the result, beside the floats among the arguments."""
        return {}

    def load_stock(self, folder: Path) -> None:
        """Read what the library has added to a `checkpoint-N`. Collective."""

    def before_first_save(self) -> None:
        pass

    def best_model_was_loaded(self) -> None:
        pass


class Attributes:
    """An entry for those of the named attributes that an object has. Their tensors are loaded onto `device`."""

    def __init__(self, obj: object, names: Iterable[str], device: torch.device) -> None:
        self._obj, self._device = obj, device
        self._names = [name for name in names if hasattr(obj, name)]

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self._obj, name) for name in self._names}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in self._names:
            if name in state:
                setattr(self._obj, name, send_to_device(state[name], self._device))
