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
from torchtitan.components.dataloader import ParallelAwareDataloader

from distckpt import StateMismatchError
from distckpt.extend import LoaderPosition
from distckpt.integrations.torchtitan import internals

DEGREE = "world_size"  # torchtitan's key for the number of data-parallel ranks
REMEDY = "To start the data from its beginning, add --checkpoint.exclude_from_loading dataloader for this one start"


def has_stock_state(loader: object) -> bool:
    return getattr(type(loader), "state_dict", None) is ParallelAwareDataloader.state_dict


class DataParallelPosition:
    """The entry for a ParallelAwareDataloader, with the same keys as its own state. A load ends with `restore`."""

    def __init__(self, loader: Any) -> None:
        LoaderPosition.prepare_workers(loader)
        self._degree, self._key = loader.dp_world_size, f"dp_rank_{loader.dp_rank}"
        # Only functions are held. distckpt ties an entry that holds a loader to the number of all ranks.
        self._has_begun = partial(internals.has_begun, loader)
        self._get = partial(StatefulDataLoader.state_dict, loader)
        self._set = partial(StatefulDataLoader.load_state_dict, loader)
        self._loaded: dict[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        return {DEGREE: self._degree, self._key: internals.unfinished(self._get()) if self._has_begun() else {}}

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
                f"torchtitan's loader cannot divide them among {self._degree}. Keep the product of the replicate and "
                f"shard degrees at {saved[DEGREE]}. {REMEDY}"
            )
        # On as many ranks as before, each has got what it saved, which is another's place if the mesh has changed.
        if not all(from_all_ranks(self._key in saved)):
            saved = {key: value for each in from_all_ranks(saved) for key, value in each.items()}
        position = saved[self._key]
        self._set(_unpickled(position) if isinstance(position, bytes) else position)
        # A new iterator draws a seed, which the run that is being continued did not do here.
        with torch.random.fork_rng(devices=[]):
            self._get()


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


def _unpickled(position: bytes) -> Any:
    """What torchtitan's own checkpointer stored."""
    return _PositionUnpickler(io.BytesIO(position)).load()
