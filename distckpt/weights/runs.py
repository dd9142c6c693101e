"""distckpt's own checkpoints as a source of weights. They are read as `resume` reads them.

So a rank gets only the blocks that it needs, from whichever rank has them, and lost bytes lead to an older step.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

import torch

from distckpt.comm import Group
from distckpt.errors import CheckpointNotFoundError
from distckpt.format.manifest import Commit
from distckpt.format.nodes import ModuleFields, Node, module_fields, tag_of
from distckpt.restore.lazy import LazyReader, LoneReader, SavedTensor
from distckpt.restore.trees import own_rank
from distckpt.run.run import Run, is_checkpoint
from distckpt.run.select import Step, find, open_stored
from distckpt.run.stored import StoredCheckpoint
from distckpt.state.plan import is_dense_tensor
from distckpt.storage import Storage, open_storage
from distckpt.values.generators import RNG
from distckpt.values.nodes import children_of
from distckpt.weights.entries import MODEL_KEYS, Entry
from distckpt.weights.fetch.schemes import is_local
from distckpt.weights.importing.manifest import PendingRead, run_reads
from distckpt.weights.match import WeightMatch
from distckpt.weights.source import Deferred, Source, Weights, lazy_tensors_in, materialized

T = TypeVar("T")
_SMALL_ENTRY = 1 << 20  # bytes up to which an entry beside the weights is read at once, for the report's extras
_EMPTY_FOLDER = "memory://distckpt-no-access"


def use_checkpoint(group: Group, location: str, step: Step, use: Callable[["RunSource"], T]) -> T:
    """Collective. Call `use` on the checkpoint of a run, and on an older one if it turns out to have lost bytes."""
    storage = group.run_on_all("open the run", partial(_storage_of, location, group.world))
    run = Run.discover(group, storage)
    found = find(run, step, None, lambda stored: [use(RunSource(stored, location))])
    if not found.result:
        raise CheckpointNotFoundError(f"{location} holds no committed checkpoint.")
    return found.result[0]


def _storage_of(location: str, world: int) -> Storage:
    """A rank with no access to an object store takes part as one whose folder is empty."""
    has_access = world == 1 or is_local(location) or is_checkpoint(location)
    return open_storage(location if has_access else _EMPTY_FOLDER)


class RunSource:
    """One checkpoint while the ranks load from it. Its methods are collective, and are for the caller's thread."""

    def __init__(self, stored: StoredCheckpoint, location: str) -> None:
        self._group, rank = stored.run.group, _saved_rank(stored)
        self._reader = LazyReader(stored, rank, partial(_reopen, location, stored.commit, rank))

    def open(self, entry: Entry, label: str) -> Source:
        """Entries that neither hold the weights nor are small are left unread until someone asks for them."""
        reader = self._reader
        trees = reader.trees(reader.manifest.entries)
        likely = _entries_with_weights(trees, entry)
        others = [name for name, tree in trees.items() if name not in likely and _may_hold_weights(name, tree)]
        small = [name for name in others if reader.nbytes(trees[name]) <= _SMALL_ENTRY]
        decoded = reader.lazy({name: trees[name] for name in (*likely, *small)})
        self.prefetch(decoded[name] for name in small)
        later = {name: Deferred(partial(_read_alone, reader.alone, node)) for name, node in trees.items()}
        return Source(label, "distckpt", later | decoded, frozen=reader.manifest.frozen)

    def lazy(self, trees: Mapping[str, Node]) -> dict[str, Any]:
        return self._reader.lazy(trees)

    def prefetch(self, values: Iterable[Any]) -> None:
        """Read all tensors in these values, so that their own `read` involves no other rank."""
        self._reader.prefetch(lazy_tensors_in(list(values)))

    def prepare(self, selected: Weights, match: WeightMatch) -> None:
        """Raise if any weight is another rank's own, and read those that a library is going to convert."""
        used = set(lazy_tensors_in([match.weights.state[name] for name in match.used]))
        # What a converted tensor is made from is not known, so that takes all the others.
        is_converted = not all(isinstance(tensor, SavedTensor) for tensor in used)
        inputs = set(lazy_tensors_in(selected.state)) - used if is_converted else set()
        self._group.run_on_all("check the weights", partial(self._reader.check_shared, used | inputs))
        self.prefetch(inputs)

    def constants(self, match: WeightMatch) -> dict[str, Any]:
        """What the checkpoint knows of the non-persistent buffers of the module that the weights are from."""
        used = lazy_tensors_in([match.weights.state[name] for name in match.used])
        first = next((tensor.node for tensor in used if isinstance(tensor, SavedTensor)), None)
        modules = [fields for tree in self._reader.manifest.entries.values() for fields in _modules_in(tree)]
        owner = next((fields for fields in modules if first in fields["state"].values()), None)
        summaries: dict[str, Any] = self._reader.read(owner.get("constants", {}) if owner else {})
        return summaries

    def read(self, reads: list[PendingRead]) -> None:
        """Each rank gets only its part of a tensor, and where it can, straight into the target."""
        direct, others = [], []
        for read in reads:
            if isinstance(read.tensor, SavedTensor) and read.tensor.value is None and is_dense_tensor(read.target):
                direct.append((read.tensor, read.box, read.target))
            else:
                others.append(read)
        self.prefetch(read.tensor for read in others)
        self._reader.read_parts(direct)
        self._group.run_on_all("copy tensors", partial(run_reads, others))


def _modules_in(tree: Node) -> list[ModuleFields]:
    if fields := module_fields(tree):
        return [fields]
    return [fields for child in children_of(tree).values() for fields in _modules_in(child)]


def _saved_rank(stored: StoredCheckpoint) -> int | None:
    """Whose values this process takes. A rank that loads by itself is still that rank of its job."""
    group, distributed = stored.run.group, torch.distributed
    if group.world == 1 and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank() if distributed.get_world_size() == stored.commit.world_size else None
    return own_rank(stored.manifest, group)


def _reopen(location: str, commit: Commit, rank: int | None) -> LazyReader:
    """For reads after the load, in this process alone, which must then be able to see the files."""
    stored = open_stored(Run.open(location), commit.step)
    if stored.commit.id != commit.id:
        raise CheckpointNotFoundError(f"Step {commit.step} of {location} has been saved anew.")
    return LoneReader(stored, rank)


def _read_alone(alone: Callable[[], LazyReader], tree: Node) -> Any:
    reader = alone()
    value = reader.lazy({"": tree})[""]
    reader.prefetch(lazy_tensors_in(value))
    return materialized(value)


def _entries_with_weights(trees: Mapping[str, Node], entry: Entry) -> list[str]:
    """The entries that `entry` leads into, or the modules with a usual name; else all that might hold weights."""
    if entry is None:
        named = [name for name in trees if name in MODEL_KEYS and tag_of(trees[name]) == "module"]
    else:
        paths = [entry] if isinstance(entry, str | int) else entry
        named = [name for name in trees if any(f"{path}.".startswith(f"{name}.") for path in paths)]
    return named or [name for name, tree in trees.items() if _may_hold_weights(name, tree)]


def _may_hold_weights(name: str, tree: Node) -> bool:
    return name != RNG and tag_of(tree) != "optimizer"
