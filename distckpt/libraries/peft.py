"""PEFT's adapters. Their files' names lack the adapter's own, and they hold nothing of the base model."""

import json
import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from distckpt.errors import CheckpointError, StateMismatchError
from distckpt.libraries.bare import bare_copy, is_instance
from distckpt.libraries.base import Inside, Library, ModelDescription, ModelView, Translation
from distckpt.libraries.folders import ModelFolder, SavedModel, untied
from distckpt.redaction import redact_values
from distckpt.tensors.lazy import ComputedTensor, LazyTensor

log = logging.getLogger("distckpt")

ADAPTER, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
PREFIX = "base_model.model."  # of the names in an adapter's file, and in a PeftModel
_PEFT_MODEL = "peft.peft_model.PeftModel"
_TAKES_ADAPTERS = "transformers.integrations.peft.PeftAdapterMixin"
_REPLACED = ".original_module."  # in the name of what a copy in `modules_to_save` stands in for
_STATISTICS = (".running_mean", ".running_var")  # batch norm learns these even in a frozen base
# These change what an adapter computes, and show in the shape of no tensor.
_OUTPUT_SETTINGS = (
    *("peft_type", "lora_alpha", "alpha_pattern", "use_rslora", "trainable_token_indices", "alora_invocation_tokens"),
    *("alpha", "scaling", "token_indices", "projection_prng_key", "random_loc_seed", "random_seed"),
)
_SAVE_IT_YOURSELF = "resume the model, and call its save_pretrained"


@dataclass(frozen=True)
class AdapterDescription:
    """The mappings lead from a name in the adapter's file to the name in the model's state dict."""

    config: dict[str, Any]
    weights: dict[str, str]
    embeddings: dict[str, str]  # of the base model, where PEFT saves them too
    resized: bool  # the embeddings may have other rows than the base model's, so the adapter needs them

    def needed(self) -> list[str]:
        """The names in the model without which the adapter is another."""
        return [*self.weights.values(), *(self.embeddings.values() if self.resized else ())]


@dataclass(frozen=True)
class PeftDescription(ModelDescription):
    adapters: dict[str, AdapterDescription] = field(default_factory=dict)
    trained: tuple[str, ...] = ()  # what trains, but is no adapter's
    buffers: tuple[str, ...] | None = None
    embeddings: tuple[str, ...] = ()  # with a `problem`: the resized ones, without which the run cannot resume


class Peft(Library):
    name = "peft"
    classes = (_PEFT_MODEL, "peft.tuners.tuners_utils.BaseTunerLayer")
    description = PeftDescription
    config_files = ((ADAPTER, ADAPTER_CONFIG), ("adapter_model.bin", ADAPTER_CONFIG))
    needs_base = True

    def translate(self, view: ModelView, offered: Mapping[str, Any]) -> Translation:
        """An adapter's file under the names of the model's active adapter. Any other file stays as it is."""
        adapter = _active_adapter(view)
        if adapter is None or all(name in view.state for name in offered):
            return Translation.unchanged(offered)
        model = bare_copy(view)
        try:
            names = _names_in_model(model, adapter, view)
        except ValueError as error:
            if any(name in view.state for name in offered):
                return Translation.unchanged(offered)
            raise StateMismatchError(f"{error}, so only PEFT can load it: use PeftModel.from_pretrained.") from error
        kept, made = list(offered), dict[str, LazyTensor]()
        is_whole = all(value is not None for value in offered.values())
        if is_whole and any(saved not in offered and own not in offered for saved, own in names.items()):
            kept, made = _in_current_layout(model, adapter, offered, view)
        if not any(name in names and name not in view.state for name in (*kept, *made)):
            return Translation.unchanged(offered)
        return Translation(
            origins={names.get(name) or _base_name(name, view): name for name in kept},
            made={names.get(name) or _base_name(name, view): tensor for name, tensor in made.items()},
            excused=frozenset(view.state.keys() - names.values()),
        )

    def conflicts(self, view: ModelView, description: ModelDescription | None, configs: Mapping[str, Any]) -> list[str]:
        adapter, saved = _active_adapter(view), configs.get(ADAPTER_CONFIG)
        if isinstance(description, PeftDescription) and adapter in description.adapters:
            saved = description.adapters[adapter].config
        if adapter is None or not isinstance(saved, dict):
            return []
        model: Any = view.modules[""]
        live = model.peft_config[adapter].to_dict()
        theirs, ours = _output_settings(saved), _output_settings(live)
        if live.get("target_parameters") and not saved.get("target_parameters"):
            theirs.pop("alpha_pattern", None)  # PEFT has adapted it to experts that transformers has fused since
        return [
            f"The adapter was trained with {name}={theirs[name]!r}, but the model's has {ours[name]!r}: build it from "
            "the adapter's own config, as by get_peft_model(base, PeftConfig.from_pretrained(folder))."
            for name in theirs
            if name in ours and theirs[name] != ours[name]
        ]

    def is_model(self, module: nn.Module) -> bool:
        return has_adapters(module)

    def configs(self, model: Any) -> list[Any]:
        return [getattr(model, "config", None), model.peft_config, tuple(p.requires_grad for p in model.parameters())]

    def describe(self, model: Any, inside: Inside) -> ModelDescription:
        state, parameters = inside.state, inside.parameters
        wrapped = is_instance(model, _PEFT_MODEL)
        base = model.get_base_model() if wrapped else model
        prefix = "" if wrapped else PREFIX
        adapters = {}
        for name, config in model.peft_config.items():
            resized = _is_resized(base, config)
            try:
                weights = _adapter_names(model, name, state, embeddings=False)
            except ValueError as error:
                embeddings = _embedding_names(base, inside, wrapped_too=True) if resized else []
                return PeftDescription(problem=str(error), embeddings=tuple(embeddings))
            with_embeddings = weights
            if resized or _targets_embeddings(base, config):
                with_embeddings = _adapter_names(model, name, state, embeddings=True)
            if resized:  # PEFT passes over some, such as the output layer if only the input layer is adapted
                with_embeddings = with_embeddings | {each: each for each in _embedding_names(base, inside)}
            adapters[name] = AdapterDescription(
                config=redact_values(_adapter_config(base, config)),
                weights={prefix + key: source for key, source in weights.items()},
                embeddings={prefix + key: source for key, source in with_embeddings.items() if key not in weights},
                resized=resized,
            )
        held = {
            id(parameters[source])
            for each in adapters.values()
            for source in each.weights.values()
            if source in parameters
        }
        trained = [name for name, p in parameters.items() if p.requires_grad and id(p) not in held]
        trained += [name for name in state if name.endswith(_STATISTICS) and ".modules_to_save." not in name]
        buffers = tuple(name for name in state if name not in parameters)
        return PeftDescription(adapters=adapters, trained=tuple(trained), buffers=buffers)

    def always_saved(self, description: Any) -> Collection[str]:
        """Frozen parts of an adapter, and the rows of new tokens, are drawn anew at each start of a script."""
        return [*description.embeddings, *(name for each in description.adapters.values() for name in each.needed())]

    def lay_out(self, description: Any, saved: SavedModel) -> ModelFolder:
        """The adapter named "default" lies in the folder itself, and any other in a subfolder."""
        if description.problem:
            raise CheckpointError(
                f"the run could not keep what from_pretrained needs ({description.problem}): {_SAVE_IT_YOURSELF}"
            )
        state, folder, absent = saved.state, ModelFolder(), []
        prefix = "" if any(name.startswith("base_model.") for name in state) else PREFIX
        of_base = {prefix + name: state[name] for name in _trained_in_base(description, saved)}
        for name, adapter in description.adapters.items():
            if missing := [source for source in adapter.needed() if source not in state and _REPLACED not in source]:
                absent.append(f"the checkpoint lacks {missing[0]} of the adapter {name!r}, which did not train")
                continue
            sources = adapter.weights | adapter.embeddings
            weights = {key: state[source] for key, source in sources.items() if source in state}
            subfolder = "" if name == "default" else f"{name}/"
            folder.weight_files[subfolder + ADAPTER] = untied(weights | of_base)
            folder.configs[subfolder + ADAPTER_CONFIG] = adapter.config
        if not folder.weight_files:
            raise CheckpointError(f"{'; '.join(absent) or 'the PEFT model has no adapter'}: {_SAVE_IT_YOURSELF}")
        for reason in absent:
            log.warning("An adapter is left out: %s", reason)
        return folder


def _trained_in_base(description: PeftDescription, saved: SavedModel) -> list[str]:
    """`save_pretrained` would lose these, but `from_pretrained` takes any of the model's names from the file."""
    names = list(description.trained)
    if saved.left_out and description.buffers is not None:  # `Trainable` also kept what trained earlier in the run
        adapters = description.adapters.values()
        known = {name for each in adapters for name in (each.weights | each.embeddings).values()}
        held = {id(saved.state[name]) for name in (*known, *description.buffers) if name in saved.state}
        names += [name for name, tensor in saved.state.items() if id(tensor) not in held]
    return [name for name in names if name in saved.state and _REPLACED not in name]


def _output_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """As JSON has them."""
    settings = {name: config[name] for name in _OUTPUT_SETTINGS if name in config}
    return {name: value or None for name, value in json.loads(json.dumps(settings, default=sorted)).items()}


def has_adapters(model: nn.Module) -> bool:
    """A PeftModel, or a transformers model after its own `add_adapter`."""
    if is_instance(model, _PEFT_MODEL):
        return True
    return is_instance(model, _TAKES_ADAPTERS) and bool(model._hf_peft_config_loaded)


def _adapter_config(base: Any, config: Any) -> dict[str, Any]:
    settings: dict[str, Any] = config.to_dict() | {"inference_mode": True}
    if config.base_model_name_or_path is None:
        settings["base_model_name_or_path"] = vars(base).get("name_or_path") or None
    if config.task_type is None:
        cls = next(cls for cls in type(base).__mro__ if not cls.__module__.startswith("torch.distributed"))
        settings["auto_mapping"] = {"base_model_class": cls.__name__, "parent_library": cls.__module__}
    return settings


def _adapter_names(model: Any, adapter: str, state: Mapping[str, Any], *, embeddings: bool) -> dict[str, str]:
    """Asks PEFT which tensors it would save, with stand-ins that have no data, so that it copies and gathers none."""
    from peft import get_peft_model_state_dict

    config = model.peft_config[adapter]
    computed = ValueError(f"PEFT computes the file of the adapter {adapter!r} from the live model")
    if config.is_prompt_learning:  # PEFT would run the prompt encoder, which is not for a save to do.
        own = [name for name in state if name.startswith(f"prompt_encoder.{adapter}.")]
        if own != [f"prompt_encoder.{adapter}.embedding.weight"]:
            raise computed
        copy_mark = f".modules_to_save.{adapter}."  # such as a classifier's head
        heads = {name.replace(copy_mark, "."): name for name in state if copy_mark in name}
        return {"prompt_embeddings": own[0], **heads}
    if config.peft_type == "ADALORA" and config.rank_pattern:  # PEFT would also change this config.
        raise computed
    stand_ins = {
        name: torch.empty(value.shape, dtype=value.dtype, device="meta")
        for name, value in state.items()
        if isinstance(value, torch.Tensor)
    }
    names = {id(tensor): name for name, tensor in stand_ins.items()}
    chosen = get_peft_model_state_dict(
        model, state_dict=dict(stand_ins), adapter_name=adapter, save_embedding_layers=embeddings
    )
    if not chosen or any(id(tensor) not in names for tensor in chosen.values()):
        raise computed
    return {key: names[id(tensor)] for key, tensor in chosen.items()}


def _targets_embeddings(base: Any, config: Any) -> bool:
    from peft.utils.other import EMBEDDING_LAYER_NAMES

    if _trains_tokens(config):
        return False
    return hasattr(base, "get_input_embeddings") and any(
        name.rpartition(".")[2] in EMBEDDING_LAYER_NAMES and hasattr(module, "base_layer")
        for name, module in base.named_modules()
    )


def _is_resized(base: Any, config: Any) -> bool:
    """PEFT would ask the Hub for the base model's config. Loading that model left it on this machine."""
    if not hasattr(getattr(base, "config", None), "get_text_config") or not _vocabulary_size(base.config):
        return False
    if not config.base_model_name_or_path:
        return _trains_tokens(config)  # which are mostly new ones
    try:
        original = type(base.config).from_pretrained(config.base_model_name_or_path, local_files_only=True)
    except (OSError, ValueError):
        return True  # needless embeddings cost room, but lost ones cost the run
    return _vocabulary_size(original) != _vocabulary_size(base.config)


def _embedding_names(base: Any, inside: Inside, *, wrapped_too: bool = False) -> list[str]:
    """The parameters of the input and the output layer: by default, only where no adapter wraps them."""
    paths, owners = {id(module): path for path, module in inside.modules.items()}, set[str]()
    for layer in filter(None, [base.get_input_embeddings(), base.get_output_embeddings()]):
        found = [paths[id(module)] for module in layer.modules() if id(module) in paths]  # FSDP's wrapper has none
        owners.update(found if wrapped_too else found[:1])
    own = {id(parameter) for name, parameter in inside.parameters.items() if name[: name.rfind(".") + 1] in owners}
    return [name for name, parameter in inside.parameters.items() if id(parameter) in own]


def _vocabulary_size(config: Any) -> object:
    return getattr(config.get_text_config(), "vocab_size", None)


def _trains_tokens(config: Any) -> bool:
    return config.peft_type == "TRAINABLE_TOKENS" or getattr(config, "trainable_token_indices", None) is not None


def _active_adapter(view: ModelView) -> str | None:
    model: Any = view.modules[""]
    if is_instance(model, _PEFT_MODEL):
        return str(model.active_adapter)
    configs = vars(model).get("peft_config")  # where adapters were injected into the model itself
    if not isinstance(configs, dict) or not configs:
        return None
    can_say = is_instance(model, _TAKES_ADAPTERS) and len(configs) > 1
    return str(model.active_adapters()[0] if can_say else next(iter(configs)))


def _names_in_model(model: Any, adapter: str, view: ModelView) -> dict[str, str]:
    """For each name that `save_pretrained` writes, the model's."""
    prefix = "" if is_instance(model, _PEFT_MODEL) else PREFIX
    names = _adapter_names(model, adapter, view.state, embeddings=False)
    return {prefix + saved: name for saved, name in names.items()}


def _base_name(name: str, view: ModelView) -> str:
    """For a part of the base model that was saved with the adapter, such as resized embeddings."""
    return name if name in view.state or name.removeprefix(PREFIX) not in view.state else name.removeprefix(PREFIX)


def _in_current_layout(
    model: Any, adapter: str, offered: Mapping[str, Any], view: ModelView
) -> tuple[list[str], dict[str, LazyTensor]]:
    """For a LoRA that was trained before transformers renamed or fused the layers: what stays, and what is new.

    This reads the adapter, which is small.
    """
    if not find_spec("peft.utils.transformers_weight_conversion") or not find_spec("transformers.core_model_loading"):
        return list(offered), {}  # releases from before there was anything to convert
    from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers

    old = {
        name: value.read()
        for name, value in offered.items()
        if ".lora_" in name and name not in view.state and isinstance(value, LazyTensor)
    }
    kept = [name for name in offered if name not in old]
    new = convert_peft_adapter_state_dict_for_transformers(model, model.peft_config[adapter], old, adapter)
    return kept, {name: ComputedTensor.of(tensor) for name, tensor in new.items()}
