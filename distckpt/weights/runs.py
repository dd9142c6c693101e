"""distckpt's own checkpoints as a source of weights. They are read as `resume` reads them.

So a rank gets only the blocks that it needs, from whichever rank has them, and lost bytes lead to an older step.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, TypeVar

import torch

from distckpt.comm import Cluster, Group
from distckpt.errors import CheckpointNotFoundError
from distckpt.format.manifest import ITEM_SIZES, Manifest
from distckpt.format.trees import Node, nodes_in, tag_of
from distckpt.restore.fill import fill
from distckpt.restore.load import read_value
from distckpt.restore.read import Shards
from distckpt.run.run import Run, is_checkpoint
from distckpt.run.select import Step, find
from distckpt.state.decode import decode
from distckpt.state.generators import RNG
from distckpt.state.lazy import LazyTensor
from distckpt.state.targets import Targets
from distckpt.state.tensors import DTYPE_NAMES, DTYPES, is_dtensor
from distckpt.storage import Storage, open_storage, redact
from distckpt.weights.entries import MODEL_KEYS, Entry
from distckpt.weights.fetch.schemes import is_local
from distckpt.weights.match import WeightMatch
from distckpt.weights.source import Deferred, Source, lazy_tensors_in

T = TypeVar("T")
_SMALL_ENTRY = 1 << 20  # bytes up to which an entry beside the weights is read at once, for the report's extras
_EMPTY_FOLDER = "memory://distckpt-no-access"


def use_checkpoint(group: Group, location: str, step: Step, use: Callable[["RunSource"], T]) -> T:
    """Collective. Call `use` on the checkpoint of a run, and on an older one if it turns out to have lost bytes."""
    storage = group.run_on_all("open the run", partial(_storage_of, location, group.world))
    run = Run.discover(group, storage)
    found = find(run, step, None, lambda stored: [use(RunSource(Shards(stored), location))])
    if not found.result:
        raise CheckpointNotFoundError(f"{redact(location)} holds no committed checkpoint.")
    return found.result[0]


def _storage_of(location: str, world: int) -> Storage:
    """A rank with no access to an object store takes part as one whose folder is empty."""
    has_access = world == 1 or is_local(location) or is_checkpoint(location)
    return open_storage(location if has_access else _EMPTY_FOLDER)


class RunSource:
    """One checkpoint while the ranks load from it. Its methods are collective, and are for the caller's thread."""

    def __init__(self, shards: Shards, location: str) -> None:
        self._shards = shards
        self._manifest = shards.manifest
        self._later = _LaterReader(location, shards.manifest.commit.step, shards.manifest.commit.id)
        self._tensors: dict[str, _RunTensor] = {}

    def open(self, entry: Entry, label: str) -> Source:
        """Entries that neither hold the weights nor are small are left unread until someone asks for them."""
        trees = self._manifest.entries
        likely = _entries_with_weights(trees, entry)
        small = [name for name, tree in trees.items() if name not in likely and self._is_small(name, tree)]
        self.prefetch(lambda: [self._tensor(node) for name in small for node in _tensor_nodes(trees[name])])
        # Decoding an array or the like reads it. All ranks decode the same trees, so they make the same reads.
        decoded = {name: decode(trees[name], self._read, self._tensor) for name in (*likely, *small)}
        tree = {name: decoded.get(name, Deferred(partial(self._later.read, node))) for name, node in trees.items()}
        return Source(label, "distckpt", tree, frozen=self._manifest.frozen)

    def prefetch(self, values: Callable[[], Iterable[Any]]) -> None:
        """Read all tensors in these values, in one pass, so that their own `read` involves no other rank."""
        targets = Targets(self._manifest, None, None)

        def allocate() -> dict[_RunTensor, Callable[[], torch.Tensor]]:
            found = [tensor for tensor in lazy_tensors_in(list(values())) if isinstance(tensor, _RunTensor)]
            return {tensor: targets.value(tensor.node) for tensor in found if tensor.value is None}

        results = self._shards.group.run_on_all("allocate", allocate)
        fill(self._shards, targets)
        for tensor, result in results.items():
            tensor.value = result()

    def prefetch_indirect(self, match: WeightMatch) -> None:
        """Read what cannot go straight into the model's tensors."""

        def values() -> list[Any]:
            direct = _direct(match)
            used = [match.weights.state[name] for name in match.used if name not in direct]
            # What a converted tensor is made from is not known, so that takes all the others.
            if any(not isinstance(tensor, _RunTensor) for tensor in lazy_tensors_in(used)):
                return list(set(self._tensors.values()).difference(direct.values()))
            return used

        self.prefetch(values)

    def fill_direct(self, match: WeightMatch) -> list[str]:
        """Read into the model's own tensors, on each rank only its part of them. Returns their names."""
        targets = Targets(self._manifest, None, None)

        def aim() -> list[str]:
            direct = _direct(match)
            for name, tensor in reversed(direct.items()):  # of tied names the last counts
                live, stored = match.view.state[name], tensor.node[1]
                if targets.claim(live, stored, views=True) == stored:
                    targets.into(stored, live)
            return list(direct)

        names = self._shards.group.run_on_all("choose targets", aim)
        fill(self._shards, targets)
        return names

    def read_whole(self, tree: Node) -> Any:
        """A tree as plain values and tensors. Values of registered types stay in their encoded form."""
        self.prefetch(lambda: map(self._tensor, _tensor_nodes(tree)))
        return decode(tree, self._read, self._read)

    @property
    def id(self) -> str:
        return self._manifest.commit.id

    def _tensor(self, node: Node) -> "_RunTensor":
        if node[1] not in self._tensors:
            self._tensors[node[1]] = _RunTensor(self._manifest, node, self._later)
        return self._tensors[node[1]]

    def _read(self, node: Node) -> torch.Tensor:
        value = self._tensor(node).value
        tensor: torch.Tensor = read_value(self._shards, node, None) if value is None else value
        return tensor

    def _is_small(self, name: str, tree: Node) -> bool:
        records = [self._manifest.tensors[self._manifest.find(node[1], None)[0]] for node in _tensor_nodes(tree)]
        nbytes = sum(prod(record.shape) * ITEM_SIZES[record.dtype] for record in records)
        return nbytes <= _SMALL_ENTRY and _may_hold_weights(name, tree)


@dataclass(frozen=True)
class _LaterReader:
    """Reads from a checkpoint after the load, in this process alone, which must then be able to see its files."""

    location: str
    step: int
    id: str

    def read(self, tree: Node) -> Any:
        def use(checkpoint: RunSource) -> Any:
            if checkpoint.id != self.id:
                raise CheckpointNotFoundError(f"Step {self.step} of {redact(self.location)} has been saved anew.")
            return checkpoint.read_whole(tree)

        with Cluster.alone() as cluster:
            return use_checkpoint(cluster.caller, self.location, self.step, use)


class _RunTensor(LazyTensor):
    """A tensor of a run. Unless the ranks have prefetched it together, `read` goes to the files alone."""

    def __init__(self, manifest: Manifest, node: Node, later: _LaterReader) -> None:
        record = manifest.tensors[manifest.find(node[1], None)[0]]
        self.shape, self.dtype = record.shape, DTYPES[record.dtype]
        self.node = node
        self.value: torch.Tensor | None = None  # once it has been prefetched
        self._later = later

    def read(self) -> torch.Tensor:
        tensor: torch.Tensor = self._later.read(self.node) if self.value is None else self.value
        return tensor


def _direct(match: WeightMatch) -> dict[str, _RunTensor]:
    """The names whose bytes can go from the files into the model."""
    direct = {}
    for name in match.used:
        tensor, live = match.weights.state[name], match.view.state.get(name)
        is_plain = (type(live) is torch.Tensor or is_dtensor(live)) and getattr(live, "dtype", None) in DTYPE_NAMES
        if is_plain and name not in match.handed and isinstance(tensor, _RunTensor) and tensor.value is None:
            direct[name] = tensor
    return direct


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


def _tensor_nodes(tree: Node) -> list[Node]:
    return [node for node in nodes_in(tree) if node[0] == "tensor"]
