"""An opened checkpoint of any format, and one set of weights out of it."""

import copy
import re
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from distckpt.errors import CheckpointError
from distckpt.redaction import redact
from distckpt.restore.checkpoint import Checkpoint, open_checkpoint
from distckpt.run.run import Location
from distckpt.run.select import Step
from distckpt.tensors.lazy import LazyTensor
from distckpt.weights import entries, names
from distckpt.weights.fetch.checksums import Checksum
from distckpt.weights.fetch.schemes import Found, locate
from distckpt.weights.formats import deepspeed, training
from distckpt.weights.formats.blobs import parsing
from distckpt.weights.formats.files import SINGLE, read_files, split_configs
from distckpt.weights.formats.opaque import DICTS, Opaque, RecordedDict
from distckpt.weights.names import Origins


@dataclass(frozen=True)
class Deferred:
    """A part of a checkpoint that is not even decoded until someone asks for it."""

    read: Callable[[], Any]


@dataclass(frozen=True)
class Weights:
    """One state dict of a checkpoint, on its way into a model."""

    state: dict[str, Any]  # lazy tensors, and the other values that modules keep
    metadata: Mapping[str, Any]
    extras: dict[str, Any] = field(default_factory=dict)  # what else the file holds
    optional: tuple[str, ...] = ()  # patterns of the names that this kind of file lacks, or has to spare
    excused: frozenset[str] = frozenset()  # names that may be missing or extra by the rules of the model's library
    frozen: dict[str, str] = field(default_factory=dict)  # the fingerprints of what a `Trainable` left out
    configs: Mapping[str, Any] = field(default_factory=dict)  # the JSON files beside it, by name

    @property
    def names(self) -> Collection[str]:
        """All that a renaming applies to."""
        return (self.state | self.frozen).keys()

    def moved(self, origins: Origins) -> "Weights":
        """Under new names. What `origins` does not mention is dropped."""
        state = {new: self.state[old] for new, old in origins.items() if old in self.state}
        frozen = {new: self.frozen[old] for new, old in origins.items() if old not in self.state}
        return replace(self, state=state, frozen=frozen, metadata=names.moved_metadata(self.metadata, origins))

    @staticmethod
    def of(node: Any) -> "Weights":
        flat = entries.flatten(node)
        state = {name: value for name, value in flat.items() if entries.is_module_state(name, value)}
        # `load_state_dict(assign=True)` leaves a mark, which would have our load replace the parameters too.
        metadata = {
            path: {key: value for key, value in record.items() if key != "assign_to_params_buffers"}
            for path, record in entries.children(getattr(node, "_metadata", None)).items()
            if isinstance(record, Mapping)
        }
        extras = {name: value for name, value in flat.items() if name not in state}
        return Weights(state, metadata, extras)


@dataclass(frozen=True)
class Source:
    """An opened checkpoint. It holds no file open, and reading from it involves no other rank."""

    label: str
    format: str
    tree: Any = field(repr=False)  # tensors are LazyTensors, and objects that were passed over are Opaque
    keep: object = field(default=None, repr=False)  # files that came from other ranks last as long as this
    frozen: Mapping[str, str] = field(default_factory=dict, repr=False)  # fingerprints, by paths like "model/fc.bias"
    configs: Mapping[str, Any] = field(default_factory=dict, repr=False)  # the JSON files beside the weights, by name

    @staticmethod
    def of_checkpoint(checkpoint: Checkpoint, label: str) -> "Source":
        tree = {entry: checkpoint.lazy(entry) for entry in checkpoint.entries}
        return Source(label, "distckpt", tree, frozen=checkpoint.manifest.frozen)

    def weights(self, entry: entries.Entry = None) -> Weights:
        """Under the file's own names, less what its kind of file is known to carry in vain."""
        return (self._with_chunks_merged(entry) if self.format == "distckpt" else self).weights_in(entry)

    def _with_chunks_merged(self, entry: entries.Entry) -> "Source":
        """An entry that lists the chunks of a pipeline's model, which have no name in common, is one state dict.

        It stays a list if `entry` names one of the chunks, as in "model.0".
        """
        paths = [entry] if isinstance(entry, str | int) else entry or []
        tree, frozen = dict(self.tree), dict(self.frozen)
        for name, chunks in self.tree.items():
            if any(re.match(rf"{re.escape(name)}\.\d+(\.|$)", str(path)) for path in paths):
                continue
            if (merged := entries.merged_chunks(chunks)) is not None:
                tree[name] = merged
                in_chunk = re.compile(rf"(?<=^{re.escape(name)}/)\d+/")
                frozen = {in_chunk.sub("", path): mark for path, mark in frozen.items()}
        return replace(self, tree=tree, frozen=frozen)

    def weights_in(self, entry: entries.Entry) -> Weights:
        with parsing(self.label):
            keys = entries.choose(self.tree, entry, self.label)
            weights = Weights.of(entries.descend(self.tree, keys))
        top = entries.children(self.tree)
        if keys == ("module",):
            deepspeed.refuse_placeholders(top, self.label)
        state = weights.state
        optional: tuple[str, ...] = ()
        if keys == ("model_state",) and ("cfg" in top or self.label.endswith(".pyth")):  # pycls
            optional = ("*num_batches_tracked",)
            state = {name: value for name, value in state.items() if not names.matches(name, optional)}
        elif self.format == "pickle" and keys in ((), ("blobs",)):  # Caffe2, where a momentum is beside its parameter
            momenta = {f"{name}_momentum" for name in state}
            state = {name: value for name, value in state.items() if name not in momenta}
        elif {"visual.conv1.weight", "text_projection"} <= state.keys():  # OpenAI's CLIP
            optional = ("input_resolution", "context_length", "vocab_size")
        extras = {
            entries.dotted((*keys[:depth], key)): value
            for depth in range(len(keys))
            for key, value in entries.children(entries.descend(self.tree, keys[:depth])).items()
            if key != keys[depth]
        }
        inside = "".join(f"{key}/" for key in keys)
        frozen = {path.removeprefix(inside): mark for path, mark in self.frozen.items() if path.startswith(inside)}
        return Weights(state, weights.metadata, extras | weights.extras, optional, frozen=frozen, configs=self.configs)

    def state_dict(self, entry: entries.Entry = None) -> dict[str, LazyTensor]:
        """The tensors of one set of weights, under names free of wrappers."""
        state = self.weights(entry).state
        refuse_opaque({name: value for name, value in state.items() if entries.is_odd_tensor(value)}, self.label)
        tensors = {name: value for name, value in state.items() if isinstance(value, LazyTensor)}
        return {new: tensors[old] for new, old in names.unwrapped(tensors).items()}


def open_source(source: Location, *, step: Step = None, checksum: str | None = None, rank: int | None = None) -> Source:
    """Open a checkpoint of any known format in this process. Tensors stay in their files until they are read.

    `rank` is whose values to take from a distckpt run, as in `open_checkpoint`. Other formats have one set of values.
    """
    return open_found(locate(source, checksum), source, step, checksum, rank)


def open_found(found: Found, source: Location, step: Step, checksum: str | None, rank: int | None = None) -> Source:
    label = redact(source)
    found, configs = (found, {}) if isinstance(found, str) else split_configs(found)
    if checksum and (isinstance(found, str) or len(found) > 1 or deepspeed.is_model_file(next(iter(found)))):
        raise CheckpointError(f"`checksum` is that of one file, and {label} is a checkpoint of several.")
    if isinstance(found, str):
        return Source.of_checkpoint(open_checkpoint(found, step, rank=rank), label)
    if step is not None:
        raise CheckpointError(f"`step` chooses among the checkpoints of a distckpt run, and {label} is not one.")
    is_run = SINGLE not in found and training.is_training_folder(found.__contains__)
    if deepspeed.is_model_file(next(iter(found))):
        tree = deepspeed.read_deepspeed_files(found, label)
        return Source(label, deepspeed.FORMAT, tree | training.read_training_files(found) if is_run else tree)
    if is_run:
        return Source(label, training.FORMAT, training.read_training_files(found))
    main = next(iter(found.values()))
    if expected := Checksum.expected(checksum, main.name):
        with parsing(label):
            expected.verify(main, label)
    return Source(label, *read_files(found), configs=configs)


def materialized(value: Any, done: dict[int, Any] | None = None) -> Any:
    """A copy with every lazy tensor read. What was tied stays tied."""
    done = {} if done is None else done
    if id(value) not in done:
        result = value
        if isinstance(value, LazyTensor | Deferred):
            result = value.read()
        elif type(value) in DICTS:
            result = dict(value) if type(value) is RecordedDict else copy.copy(value)
            for key, item in value.items():
                result[key] = materialized(item, done)
        elif type(value) in (list, tuple):
            result = type(value)(materialized(item, done) for item in value)
        elif isinstance(value, deque):
            result = deque((materialized(item, done) for item in value), value.maxlen)
        done[id(value)] = result
    return done[id(value)]


def lazy_tensors_in(value: Any) -> Iterator[LazyTensor]:
    """Those that `materialized` would read."""
    if isinstance(value, LazyTensor):
        yield value
    elif isinstance(value, dict | list | tuple | deque):
        for item in value.values() if isinstance(value, dict) else value:
            yield from lazy_tensors_in(item)


def refuse_opaque(tree: Any, label: str) -> None:
    """Objects may be passed over, but never handed to the user's code in place of the real ones."""
    queue: list[tuple[entries.Keys, Any]] = [((), tree)]
    seen = set()
    for keys, value in queue:
        if isinstance(value, Opaque):
            raise CheckpointError(
                f"{entries.dotted(keys)} in {label} is {value.name}, which distckpt does not rebuild. Leave it out, "
                "or, if you trust the file, open it with torch.load and save it as plain values and dense tensors."
            )
        if isinstance(value, (dict, list, tuple, set, frozenset, deque)) and id(value) not in seen:
            seen.add(id(value))
            queue += [((*keys, key), item) for key, item in enumerate(value)]  # of a dict, the keys
            queue += [((*keys, key), item) for key, item in value.items()] if isinstance(value, dict) else []
