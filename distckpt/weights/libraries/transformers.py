"""What `from_pretrained` does to a file's tensors: it renames, fuses, splits, ignores and unties them.

All of transformers' private names that loading needs are in this file.
"""

import copy
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from distckpt.errors import StateMismatchError
from distckpt.state.lazy import LazyTensor
from distckpt.state.modules import ModuleView
from distckpt.state.tensors import is_dtensor
from distckpt.weights.formats.blobs import ComputedTensor
from distckpt.weights.libraries.bare import bare_copy, is_instance, without_data
from distckpt.weights.source import Weights


def has_rules(view: ModuleView) -> bool:
    """Whether this is a model of transformers 5 or later. Before that, its rules could not be asked for."""
    is_pretrained = is_instance(view.modules[""], "transformers.modeling_utils.PreTrainedModel")
    return is_pretrained and find_spec("transformers.core_model_loading") is not None


def convert(view: ModuleView, weights: Weights) -> Weights:
    """The weights as `from_pretrained` would take them. A file that has the model's own layout stays as it is."""
    if not has_rules(view):
        return weights
    if _fitting(weights, view) < len(weights.names):
        converted = _converted(bare_copy(view), weights, view.state)
        if _fitting(converted, view) > _fitting(weights, view):
            weights = converted
    return replace(weights, excused=weights.excused.union(_ignored(view, weights.names)))


def _fitting(weights: Weights, view: ModuleView) -> int:
    """How many of the file's names the model has, with the same shape."""
    return len(weights.frozen.keys() & view.state.keys()) + sum(
        name in view.state and getattr(value, "shape", None) == getattr(view.state[name], "shape", None)
        for name, value in weights.state.items()
    )


@dataclass(frozen=True)
class _Conversion:
    """One of transformers' converters, and the file's tensors that it turns into one or several of the model's."""

    model: Any
    converter: Any
    target: str  # the first of the names that it makes
    inputs: list[tuple[str, str, LazyTensor]]  # the name in the file, the converter's pattern that it fits, the tensor

    def outputs(self) -> dict[str, LazyTensor]:
        """Running it on the meta device gives the names and shapes, and reads nothing."""
        try:
            hollow = self._run(without_data(tensor) for _, _, tensor in self.inputs)
        except (RuntimeError, ValueError, LookupError) as error:
            raise StateMismatchError(
                f"transformers cannot make {self.target} from {self.inputs[0][0]} and the like: {error}"
            ) from error
        return {name: ComputedTensor(t.shape, t.dtype, partial(self._read, name)) for name, t in hollow.items()}

    def _read(self, name: str) -> torch.Tensor:
        return self._run(tensor.read() for _, _, tensor in self.inputs)[name]

    def _run(self, tensors: Iterable[torch.Tensor]) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(self.converter)  # it keeps its inputs
        for (name, pattern, _), tensor in zip(self.inputs, tensors, strict=True):
            converter.add_tensor(self.target, name, pattern, tensor)
        made = converter.convert(self.target, model=self.model, config=self.model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}


def _converted(model: Any, weights: Weights, wanted: Mapping[str, Any]) -> Weights:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    prefix, present = model.base_model_prefix, dict(wanted)

    origins: dict[str, str] = {}
    inputs: dict[str, list[tuple[str, str, LazyTensor]]] = defaultdict(list)
    # The order matters: experts are stacked in it, and one renaming may switch on the next.
    for old in sorted(weights.names, key=dot_natural_key):
        new, pattern = rename_source_key(old, renamings, converters, prefix, present)
        if new not in wanted and old in wanted:
            new, pattern = old, None
        value = weights.state.get(old)
        if pattern is None:
            origins[old if new in origins else new] = old
        elif new in wanted and isinstance(value, LazyTensor):
            inputs[new].append((old, pattern, value))
        else:
            origins[old] = old
    weights = weights.moved(origins)
    state = dict(weights.state)
    for target, found in inputs.items():
        state |= _Conversion(model, by_pattern[found[0][1]], target, found).outputs()
    return replace(weights, state=state)


def _ignored(view: ModuleView, names: Collection[str]) -> set[str]:
    """The names, missing or extra, that `from_pretrained` does not report."""
    missing, unexpected = set(view.state).difference(names), set(names).difference(view.state)
    if not missing and not unexpected:
        return set()
    reported = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unexpected))
    model: Any = view.modules[""]
    model._adjust_missing_and_unexpected_keys(reported)
    return set((missing - reported.missing_keys) | (unexpected - reported.unexpected_keys))


def is_other_head(view: ModuleView, name: str) -> bool:
    """Whether a name of the file is in a part that only another task has, such as BERT's pooler or its `cls`.

    Such a part is a module that the model lacks altogether. A further layer, or something inside a layer, is none.
    """
    path = ""
    for part in name.split(".")[:-1] if has_rules(view) else ():
        path += f"{part}."
        if part.isdigit():
            return False
        if path not in view.modules:
            return True
    return False


def tied_pairs(view: ModuleView, state: Mapping[str, Any]) -> dict[str, tuple[LazyTensor, LazyTensor]]:
    """For each parameter that the model ties to another although the file stores the two apart, those two."""
    pairs = {}
    ties: Mapping[str, str] = getattr(view.modules[""], "all_tied_weights_keys", {}) if has_rules(view) else {}
    for name, other in ties.items():
        first, second = state.get(name), state.get(other)
        is_tied = name in view.parameters and view.parameters[name] is view.parameters.get(other)
        if is_tied and isinstance(first, LazyTensor) and isinstance(second, LazyTensor) and first is not second:
            pairs[name] = first, second
    return pairs


def to_untie(view: ModuleView, state: Mapping[str, Any]) -> list[str]:
    """The tied parameters whose values differ in the file, as in FLAN-T5's. `from_pretrained` unties them."""
    names = [name for name, (a, b) in tied_pairs(view, state).items() if not _are_equal(a.read(), b.read())]
    if names and (view.ddp or any(is_dtensor(view.parameters[name]) for name in names)):
        raise StateMismatchError(
            f"{names[0]} is tied to another parameter in the model, but has values of its own in the file. "
            "Load the weights before wrapping the model in DDP or FSDP2, so that it can be untied."
        )
    return names


def _are_equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and torch.equal(a, b.to(a.dtype))


def untie(view: ModuleView, name: str) -> None:
    """Give `name` a parameter of its own, which is yet to be filled."""
    path, dot, leaf = name.rpartition(".")
    tied = view.parameters[name]
    parameter = nn.Parameter(tied.detach().clone(), tied.requires_grad)
    setattr(view.modules[path + dot], leaf, parameter)
    view.parameters[name], view.state[name] = parameter, parameter.detach()
    model: Any = view.modules[""]
    del model.all_tied_weights_keys[name]
