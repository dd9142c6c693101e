"""The place of each data-parallel rank in its data.

torchtitan's loader gives its state as a pickle, and goes back to the start of the data, with only a warning, if its
rank is not in a checkpoint. Here the state is plain values, and a rank gets its own place or an error.
"""

import io
import pickle
from collections import OrderedDict
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torchdata.stateful_dataloader import StatefulDataLoader

from distckpt import StateMismatchError
from distckpt.extend import LoaderPosition
from distckpt.integrations.torchtitan import internals

DEGREE = "world_size"  # torchtitan's key for the number of data-parallel ranks
REMEDY = "To start the data from its beginning, add --checkpoint.exclude_from_loading dataloader for this one start"


class DataParallelPosition:
    """The entry for any loader: its state, under the key of its data-parallel rank. A load ends with `restore`."""

    def __init__(self, loader: Any, dp_rank: int, degree: int) -> None:
        LoaderPosition.prepare_workers(loader)
        self._key, self._degree = f"dp_rank_{dp_rank}", degree
        # Only functions are held. distckpt ties an entry that holds a loader to the number of all ranks.
        self._get, self._set = partial(self._position_of, loader), partial(self._move, loader)
        self._loaded: dict[str, Any] | None = None

    @staticmethod
    def _position_of(loader: Any) -> Any:
        return loader.state_dict()

    @staticmethod
    def _move(loader: Any, position: Any) -> None:
        loader.load_state_dict(position)

    def state_dict(self) -> dict[str, Any]:
        return {DEGREE: self._degree, self._key: self._get()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded = state

    def restore(self) -> None:
        """Collective. Gives the loader what was loaded, if anything."""
        saved, self._loaded = self._loaded, None
        if saved is None:
            return
        if saved[DEGREE] != self._degree:
            raise StateMismatchError(
                f"the checkpoint has a place in the data for each of {saved[DEGREE]} data-parallel ranks, and "
                f"those cannot be divided among {self._degree}. Keep the product of the replicate and shard degrees "
                f"at {saved[DEGREE]}. {REMEDY}"
            )
        # On as many ranks as before, each has got what it saved, which is another's place if the mesh has changed.
        if not all(from_all_ranks(self._key in saved)):
            saved = {key: value for each in from_all_ranks(saved) for key, value in each.items()}
        self._set(saved[self._key])


class StockPosition(DataParallelPosition):
    """For torchtitan's own loaders. Their state has the same keys, with a pickle for the place, and loads too."""

    @staticmethod
    def _position_of(loader: Any) -> Any:
        return internals.unfinished(StatefulDataLoader.state_dict(loader)) if internals.has_begun(loader) else {}

    @staticmethod
    def _move(loader: Any, position: Any) -> None:
        if isinstance(position, bytes):
            position = _PositionUnpickler(io.BytesIO(position)).load()
        StatefulDataLoader.load_state_dict(loader, position)
        # This makes the iterator. That draws a seed, which the run that is being continued did not do here.
        with torch.random.fork_rng(devices=[]):
            StatefulDataLoader.state_dict(loader)


def from_all_ranks(value: Any) -> list[Any]:
    values = [value] * (dist.get_world_size() if dist.is_initialized() else 1)
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


class _PositionUnpickler(pickle.Unpickler):
    """Reads plain values and tensors, and runs no code of the file's choice."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            return lambda data: torch.load(io.BytesIO(data), weights_only=True)
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return super().find_class(module, name)
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        raise StateMismatchError(f"the loader's state needs {module}.{name}, which distckpt does not run. {REMEDY}")
