"""The models of transformers: what `from_pretrained` does to a file's tensors, and how `save_pretrained` undoes it.

It renames, fuses, splits, ignores and unties them. distckpt asks it for those rules, and knows no model itself.
"""

import copy
import json
import logging
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from distckpt.errors import CheckpointError, StateMismatchError
from distckpt.libraries.bare import bare_copy, is_instance, without_data
from distckpt.libraries.base import Inside, Library, ModelDescription, ModelView, Translation
from distckpt.libraries.folders import CONFIG, ModelFolder, SavedModel, untied, with_dtype
from distckpt.redaction import redact_values
from distckpt.tensors import internals
from distckpt.tensors.lazy import ComputedTensor, LazyTensor

log = logging.getLogger("distckpt")

GENERATION_CONFIG = "generation_config.json"
Tensors = dict[str, torch.Tensor]
_MODEL = "transformers.modeling_utils.PreTrainedModel"
# With these, a config has transformers fetch and run code.
_CODE_KEYS = re.compile(r"auto_map|_?(attn|experts)_implementation.*")
_LAYER = re.compile(r".*?\.\d+\.")


@dataclass(frozen=True)
class TransformerDescription(ModelDescription):
    config: dict[str, Any] | None = None
    generation_config: dict[str, Any] | None = None
    tied: tuple[str, ...] | None = None  # the names that `from_pretrained` fills from others; None if unknown
    ignored: tuple[str, ...] = ()  # the names that `save_pretrained` leaves out
    conversions: tuple[str, ...] | None = None  # those that `from_pretrained` applied, if it made the model


class Transformers(Library):
    name = "transformers"
    classes = (_MODEL,)
    description = TransformerDescription

    def constants(self, modules: Mapping[str, nn.Module]) -> Iterator[tuple[str, torch.Tensor]]:
        models = {path: module for path, module in modules.items() if is_instance(module, _MODEL)}
        for path, module in modules.items():
            around = [prefix for prefix in models if path.startswith(prefix)]
            if around and internals.non_persistent_buffers(module):
                computed = _computed_buffers(models[max(around, key=len)], module)
                yield from ((path + name, values) for name, values in computed.items())

    def keeps_apart(self, modules: Mapping[str, nn.Module], first: str, second: str) -> bool:
        owners = [modules.get(name[: name.rfind(".") + 1]) for name in (first, second)]
        models: list[Any] = [module for module in modules.values() if is_instance(module, _MODEL)]
        return any(
            not getattr(model.config, "tie_word_embeddings", True) and model.get_output_embeddings() in owners
            for model in models
        )

    def translate(self, view: ModelView, offered: Mapping[str, Any]) -> Translation:
        """As `from_pretrained` would take the file. One that has the model's own layout stays as it is."""
        translation = Translation.unchanged(offered)
        if not _has_rules(view):
            return translation
        fitting = _fitting(translation, offered, view)
        if fitting < len(offered):
            converted = _converted(bare_copy(view), offered, view.state)
            if _fitting(converted, offered, view) > fitting:
                translation = converted
        return replace(translation, excused=frozenset(_ignored(view, [*translation.origins, *translation.made])))

    def is_spare(self, view: ModelView, name: str) -> bool:
        """Whether the name is in a part that only another task has, such as BERT's pooler or its `cls`.

        Such a part is a module that the model lacks altogether. A further layer, or something inside a layer, is none.
        """
        path = ""
        for part in name.split(".")[:-1] if _has_rules(view) else ():
            path += f"{part}."
            if part.isdigit():
                return False
            if path not in view.modules:
                return True
        return False

    def advice(self, view: ModelView, names: Collection[str]) -> str | None:
        if "peft_config" in vars(view.modules[""]) or not all(name.startswith("base_model.model.") for name in names):
            return None
        return "It is a PEFT adapter: add one to the model first, with get_peft_model and the folder's adapter_config."

    def breakable_ties(self, view: ModelView) -> Mapping[str, str]:
        return getattr(view.modules[""], "all_tied_weights_keys", {}) if _has_rules(view) else {}

    def forget_tie(self, view: ModelView, name: str) -> None:
        model: Any = view.modules[""]
        del model.all_tied_weights_keys[name]

    def is_model(self, module: nn.Module) -> bool:
        return is_instance(module, _MODEL)

    def configs(self, model: Any) -> list[Any]:
        return [model.config, getattr(model, "generation_config", None)]

    def describe(self, model: Any, inside: Inside) -> ModelDescription:
        config = json.loads(model.config.to_json_string())
        config.pop("transformers_weights", None)  # it names the file that the model came from
        config["architectures"] = [type(model).__name__.removeprefix("FSDP")]
        config["torch_dtype" if "torch_dtype" in config else "dtype"] = str(model.dtype).removeprefix("torch.")
        generation = json.loads(model.generation_config.to_json_string()) if model.can_generate() else None
        if generation:
            generation.pop("compile_config", None)
        tied, conversions = (getattr(model, name, None) for name in ("all_tied_weights_keys", "_weight_conversions"))
        return TransformerDescription(
            config=redact_values(config),
            generation_config=redact_values(generation),
            tied=None if tied is None else tuple(sorted(tied)),
            ignored=tuple(sorted(model._keys_to_ignore_on_save or ())),
            conversions=None if conversions is None else tuple(map(_conversion_name, conversions)),
        )

    def lay_out(self, description: Any, saved: SavedModel) -> ModelFolder:
        if description.problem and saved.config is None:
            raise CheckpointError(
                f"the run could not keep what from_pretrained needs ({description.problem}): pass a config"
            )
        own = with_dtype(description.config or saved.config or {}, saved.dtype)
        ties_words = (saved.config or own).get("tie_word_embeddings")
        state = {name: tensor for name, tensor in saved.state.items() if name not in description.ignored}
        if description.tied is not None and ties_words == own.get("tie_word_embeddings"):
            # A tensor is stored under its first name, which must be the one that from_pretrained reads.
            tied = {name: state[name] for name in description.tied if name in state}
            state = untied({name: tensor for name, tensor in state.items() if name not in tied}) | tied
        elif ties_words is False:  # the model then looks for each weight under its own name
            state = untied(state)
        generation = description.generation_config
        return ModelFolder(
            _original_layout(state, own, description.conversions),
            configs={CONFIG: own} if description.config else {},
            defaults={} if generation is None else {GENERATION_CONFIG: generation},
        )


def _computed_buffers(model: Any, module: nn.Module) -> Tensors:
    """`from_pretrained` fills non-persistent buffers in `_init_weights`. Here that runs on a copy without weights."""
    shadow = internals.shadow_of(module, without_data, {})
    for parameter in shadow.parameters():
        vars(parameter)["_is_hf_initialized"] = True  # so it is passed over: a shard need not have its weight's shape
    blank = {name: torch.zeros(each.shape, dtype=each.dtype) for name, each in internals.non_persistent_buffers(module)}
    for name, buffer in blank.items():
        setattr(shadow, name, buffer)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        before = torch.get_rng_state()
        try:
            model._init_weights(shadow)
        except RuntimeError:  # it needs the values of the weights
            return {}
        if not torch.equal(before, torch.get_rng_state()):  # other random values would be no better
            return {}
    return {
        name: buffer
        for name, buffer in internals.non_persistent_buffers(shadow)
        if not buffer.is_meta and (buffer is not blank.get(name) or internals.version_of(buffer))
    }


def _has_rules(view: ModelView) -> bool:
    """Whether this is a model of transformers 5 or later. Before that, its rules could not be asked for."""
    return is_instance(view.modules[""], _MODEL) and find_spec("transformers.core_model_loading") is not None


def _fitting(translation: Translation, offered: Mapping[str, Any], view: ModelView) -> int:
    """How many of the translated names the model has, with the same shape."""
    values = {new: offered[old] for new, old in translation.origins.items()} | translation.made
    return sum(
        value is None or getattr(value, "shape", None) == getattr(view.state[name], "shape", None)
        for name, value in values.items()
        if name in view.state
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


def _converted(model: Any, offered: Mapping[str, Any], wanted: Mapping[str, Any]) -> Translation:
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
    for old in sorted(offered, key=dot_natural_key):
        new, pattern = rename_source_key(old, renamings, converters, prefix, present)
        if new not in wanted and old in wanted:
            new, pattern = old, None
        value = offered[old]
        if pattern is None:
            origins[old if new in origins else new] = old
        elif new in wanted and isinstance(value, LazyTensor):
            inputs[new].append((old, pattern, value))
        else:
            origins[old] = old
    made: dict[str, LazyTensor] = {}
    for target, found in inputs.items():
        made |= _Conversion(model, by_pattern[found[0][1]], target, found).outputs()
    return Translation(origins, made)


def _ignored(view: ModelView, names: Collection[str]) -> set[str]:
    """The names, missing or extra, that `from_pretrained` does not report."""
    missing, unexpected = set(view.state).difference(names), set(names).difference(view.state)
    if not missing and not unexpected:
        return set()
    reported = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unexpected))
    model: Any = view.modules[""]
    model._adjust_missing_and_unexpected_keys(reported)
    return set((missing - reported.missing_keys) | (unexpected - reported.unexpected_keys))


def _conversion_name(conversion: Any) -> str:
    """Tells one of transformers' rules for renaming or fusing weights from the others."""
    return repr((conversion.source_patterns, conversion.target_patterns, getattr(conversion, "scope_prefix", None)))


def _original_layout(
    state: Mapping[str, LazyTensor], config: Mapping[str, Any], conversions: tuple[str, ...] | None
) -> dict[str, LazyTensor]:
    """Undo the renaming and fusing that `from_pretrained` does: only these `conversions`, or by default all.

    Weights that are not those of one of transformers' own classes keep their names, which `from_pretrained` also takes.
    """
    model = None if conversions == () else _empty_model(config)
    if model is None or not state.keys() <= model.state_dict().keys():
        return dict(state)
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import revert_weight_conversion

    if conversions is not None:
        known = get_model_conversion_mapping(model)
        model._weight_conversions = [each for each in known if _conversion_name(each) in conversions]

    def revert(tensors: Tensors) -> Tensors:
        return dict(revert_weight_conversion(model, tensors))

    stand_ins = {name: torch.empty(each.shape, dtype=each.dtype, device="meta") for name, each in state.items()}
    reverted = revert(dict(stand_ins))
    # A tensor that is only renamed comes back as the same object. The others are converted a layer at a time.
    renamed = {id(tensor): name for name, tensor in reverted.items()}
    layers: dict[str, Tensors] = {}
    for name, tensor in stand_ins.items():
        if id(tensor) not in renamed:
            layers.setdefault(_layer_of(name), {})[name] = tensor
    converter, result = _Converter(state, revert), dict[str, LazyTensor]()
    for name, tensor in stand_ins.items():
        if id(tensor) in renamed:
            result[renamed[id(tensor)]] = state[name]
        elif layer := layers.pop(_layer_of(name), None):
            for new, converted in revert(dict(layer)).items():
                result[new] = ComputedTensor(
                    converted.shape, converted.dtype, partial(converter.read, new, list(layer))
                )
    if {name: each.shape for name, each in result.items()} != {name: each.shape for name, each in reverted.items()}:
        log.warning("This model's weights cannot be converted layer by layer, so they keep the model's own names")
        return dict(state)
    return result


def _layer_of(name: str) -> str:
    match = _LAYER.match(name)
    return match[0] if match else ""


def _empty_model(config: Mapping[str, Any]) -> Any:
    """None unless the config names a class of the installed transformers, and that converts weights at all."""
    names = config.get("architectures")
    if not isinstance(names, list) or not names or not find_spec("transformers"):
        return None
    import transformers

    cls: Any = getattr(transformers, str(names[0]), None)
    is_model = isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)
    if not is_model:
        return None
    if not find_spec("transformers.core_model_loading"):  # before version 5
        return None
    settings = json.loads(json.dumps(config), object_hook=_without_code)
    try:
        with torch.device("meta"):
            return cls._from_config(cls.config_class.from_dict(settings), attn_implementation="eager")
    except Exception as error:  # transformers has no error of its own for a config that it cannot use
        raise CheckpointError(
            f"transformers cannot build a {cls.__name__} from the config ({type(error).__name__}: {error}). Pass "
            "another config, or export to a .safetensors file"
        ) from error


def _without_code(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if not _CODE_KEYS.fullmatch(key)}


class _Converter:
    """Converts a layer when the first of its tensors is read, and holds the results until another layer is."""

    def __init__(self, state: Mapping[str, LazyTensor], revert: Callable[[Tensors], Tensors]) -> None:
        self._state, self._revert = state, revert
        self._results: Tensors = {}

    def read(self, name: str, sources: Iterable[str]) -> torch.Tensor:
        if name not in self._results:
            self._results = {}  # never two layers at once
            self._results = self._revert({source: self._state[source].read() for source in sources})
        return self._results[name]
