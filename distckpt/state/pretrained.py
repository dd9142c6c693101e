"""What `save_pretrained` would write beside the weights of a transformers or PEFT model, for `export`.

It travels as JSON text in the module's `_metadata`, which `load_state_dict` ignores, so it needs no new format.
Both libraries are only ever used here if the program has imported them.
"""

import copy
import json
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from distckpt.format.schema import parse
from distckpt.state.modules import ModuleView

KEY = "distckpt.pretrained"


@dataclass(frozen=True)
class Adapter:
    """One PEFT adapter. The mappings lead from a name in its file to the name in the model's state dict."""

    config: dict[str, Any]
    weights: dict[str, str]
    embeddings: dict[str, str]  # of the base model, where PEFT saves them too
    resized: bool  # the embeddings have another size than the base model's, so the adapter needs them


@dataclass(frozen=True)
class Description:
    """Of a transformers model, or of a PEFT model's adapters."""

    is_peft: bool
    config: dict[str, Any] | None = None
    generation_config: dict[str, Any] | None = None
    size: int = 0  # tensors in the state dict, of which a `Trainable` saves only a part
    tied: tuple[str, ...] | None = None  # the names that `from_pretrained` fills from others; None if unknown
    ignored: tuple[str, ...] = ()  # the names that `save_pretrained` leaves out
    conversions: tuple[str, ...] | None = (
        None  # those that `from_pretrained` applied; None if it did not make the model
    )
    adapters: dict[str, Adapter] = field(default_factory=dict)
    trained: tuple[str, ...] = ()  # parameters that train, but that no adapter's file holds
    problem: str | None = None  # why the model could not be described


# By model: the settings from which its description was made, and that description as JSON.
_described: "WeakKeyDictionary[nn.Module, tuple[object, str]]" = WeakKeyDictionary()


def described_metadata(view: ModuleView) -> Mapping[str, Any]:
    """The view's metadata, with a description of each outermost transformers or PEFT model."""
    homes = ("transformers.modeling_utils", "PreTrainedModel"), ("peft.peft_model", "PeftModel")
    classes = tuple(cls for module, name in homes if (cls := getattr(sys.modules.get(module), name, None)))
    if not classes:
        return view.metadata
    metadata, found = dict(view.metadata), list[str]()
    for path, module in view.modules.items():  # parents come before their children
        if isinstance(module, classes) and not path.startswith(tuple(found)):
            found.append(path)
            metadata[path[:-1]] = {**metadata.get(path[:-1], {}), KEY: _text_of(module, path, view)}
            if not path:
                break
    return metadata


def read_description(record: Any) -> Description | None:
    """From one module's record in a state dict's metadata. Raises ValueError if it makes no sense."""
    text = record.get(KEY)
    return parse(Description, json.loads(text)) if isinstance(text, str) else None


def conversion_name(conversion: Any) -> str:
    """Tells one of transformers' rules for renaming or fusing weights from the others."""
    return repr((conversion.source_patterns, conversion.target_patterns, getattr(conversion, "scope_prefix", None)))


def _text_of(model: Any, path: str, view: ModuleView) -> str:
    """Describes a model again only when its settings have changed, as by `resize_token_embeddings`."""
    try:
        configs = [getattr(model, name, None) for name in ("config", "generation_config", "peft_config")]
        settings = len(view.state), next((p.dtype for p in model.parameters()), None), _copy_of(configs)
        if model not in _described or _described[model][0] != settings:
            state = {name.removeprefix(path): value for name, value in view.state.items() if name.startswith(path)}
            parameters = {name.removeprefix(path): p for name, p in view.parameters.items() if name.startswith(path)}
            describe = _describe_peft if has_adapters(model) else _describe_transformer
            text = json.dumps(asdict(describe(model, state, parameters)), default=_plain, separators=(",", ":"))
            _described[model] = settings, text
        return _described[model][1]
    except Exception as error:  # A config may hold anything. That must not cost a checkpoint: `export` reports it.
        return json.dumps(asdict(Description(has_adapters(model), problem=f"{type(error).__name__}: {error}")))


def _copy_of(value: Any) -> Any:
    """Deep enough to show a later change, and far cheaper than a config's `to_dict`."""
    if hasattr(value, "to_dict") and hasattr(value, "__dict__"):
        return {key: _copy_of(item) for key, item in vars(value).items()}
    if type(value) is dict and len(value) < 100:  # a longer one is a flat table of labels
        return {key: _copy_of(item) for key, item in value.items()}
    if type(value) is list:
        return [_copy_of(item) for item in value]
    return copy.copy(value) if isinstance(value, dict | set) else value


def _plain(value: object) -> list[Any]:
    if not isinstance(value, set):
        raise TypeError(f"its config holds a {type(value).__name__}, which is not JSON")
    return sorted(value)  # the same on every rank


def has_adapters(model: Any) -> bool:
    """A PeftModel, or a transformers model after its own `add_adapter`."""
    return hasattr(type(model), "get_base_model") or getattr(model, "_hf_peft_config_loaded", False)


def _describe_transformer(model: Any, state: Mapping[str, Any], parameters: Mapping[str, nn.Parameter]) -> Description:
    config = json.loads(model.config.to_json_string())
    config.pop("transformers_weights", None)  # it names the file that the model came from
    config["architectures"] = [type(model).__name__.removeprefix("FSDP")]
    config["torch_dtype" if "torch_dtype" in config else "dtype"] = str(model.dtype).removeprefix("torch.")
    generation = json.loads(model.generation_config.to_json_string()) if model.can_generate() else None
    if generation:
        generation.pop("compile_config", None)
    tied, conversions = (getattr(model, name, None) for name in ("all_tied_weights_keys", "_weight_conversions"))
    return Description(
        is_peft=False,
        config=config,
        generation_config=generation,
        size=sum(isinstance(value, torch.Tensor) for value in state.values()),
        tied=None if tied is None else tuple(sorted(tied)),
        ignored=tuple(sorted(model._keys_to_ignore_on_save or ())),
        conversions=None if conversions is None else tuple(map(conversion_name, conversions)),
    )


def _describe_peft(model: Any, state: Mapping[str, Any], parameters: Mapping[str, nn.Parameter]) -> Description:
    wrapped = hasattr(type(model), "get_base_model")
    base = model.get_base_model() if wrapped else model
    prefix = "" if wrapped else "base_model.model."
    adapters = {}
    for name, config in model.peft_config.items():
        resized = _is_resized(base, config)
        weights = adapter_names(model, name, state, embeddings=False)
        with_embeddings = weights
        if resized or _targets_embeddings(base, config):
            with_embeddings = adapter_names(model, name, state, embeddings=True)
        adapters[name] = Adapter(
            config=_adapter_config(base, config),
            weights={prefix + key: source for key, source in weights.items()},
            embeddings={prefix + key: source for key, source in with_embeddings.items() if key not in weights},
            resized=resized,
        )
    sources = {source for adapter in adapters.values() for source in (adapter.weights | adapter.embeddings).values()}
    held = {id(parameters[source]) for source in sources if source in parameters}
    trained = [name for name, p in parameters.items() if p.requires_grad and id(p) not in held]
    return Description(is_peft=True, adapters=adapters, trained=tuple(trained))


def _adapter_config(base: Any, config: Any) -> dict[str, Any]:
    settings: dict[str, Any] = config.to_dict() | {"inference_mode": True}
    if config.base_model_name_or_path is None:
        settings["base_model_name_or_path"] = vars(base).get("name_or_path") or None
    if config.task_type is None:
        cls = next(cls for cls in type(base).__mro__ if not cls.__module__.startswith("torch.distributed"))
        settings["auto_mapping"] = {"base_model_class": cls.__name__, "parent_library": cls.__module__}
    return settings


def adapter_names(model: Any, adapter: str, state: Mapping[str, Any], *, embeddings: bool) -> dict[str, str]:
    """Asks PEFT which tensors it would save, with stand-ins that have no data, so that it copies and gathers none."""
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
    chosen = sys.modules["peft"].get_peft_model_state_dict(
        model, state_dict=dict(stand_ins), adapter_name=adapter, save_embedding_layers=embeddings
    )
    if not chosen or any(id(tensor) not in names for tensor in chosen.values()):
        raise computed
    return {key: names[id(tensor)] for key, tensor in chosen.items()}


def _targets_embeddings(base: Any, config: Any) -> bool:
    if config.peft_type == "TRAINABLE_TOKENS" or getattr(config, "trainable_token_indices", None) is not None:
        return False
    names = sys.modules["peft.utils.other"].EMBEDDING_LAYER_NAMES
    return hasattr(base, "get_input_embeddings") and any(
        name.rpartition(".")[2] in names and hasattr(module, "base_layer") for name, module in base.named_modules()
    )


def _is_resized(base: Any, config: Any) -> bool:
    """PEFT would ask the Hub for the base model's config. Loading that model left it on this machine."""
    size = getattr(getattr(base, "config", None), "vocab_size", None)
    if not size or not config.base_model_name_or_path:
        return False
    try:
        original, _ = type(base.config).get_config_dict(config.base_model_name_or_path, local_files_only=True)
    except (OSError, ValueError):
        return False
    return bool(original.get("vocab_size", size) != size)
