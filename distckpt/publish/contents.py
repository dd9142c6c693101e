"""Decide what goes into a Hugging Face folder: weights or adapters, configs, and a tokenizer."""

import json
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from distckpt.errors import CheckpointError, InvalidArgumentError
from distckpt.publish.layout import original_layout
from distckpt.publish.output import in_the_way
from distckpt.publish.writers import is_ours
from distckpt.state.lazy import LazyTensor
from distckpt.state.pretrained import Description

log = logging.getLogger("distckpt")

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
ADAPTER, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"

State = dict[str, LazyTensor]
Settings = dict[str, Any]


@dataclass
class Contents:
    """What an export is to write into `folder`. File names are relative to it."""

    folder: Path
    state: State = field(default_factory=dict)  # for `model.safetensors` or its shards; empty for a PEFT model
    adapters: dict[str, State] = field(default_factory=dict)  # by file
    files: dict[str, bytes] = field(default_factory=dict)
    replace: list[str] = field(default_factory=list)  # the `files` that may take the place of other content

    def put_config(self, name: str, settings: Settings, *, ours: bool, dtype: torch.dtype | None = None) -> None:
        """A config that the weights need. A different one gives way only beside an earlier export (`ours`)."""
        self.files[name] = _json_file(settings)
        if (self.folder / name).exists():
            if not ours and read_config(self.folder / name, dtype) != settings:
                raise in_the_way(self.folder / name)
            self.replace.append(name)

    def offer(self, files: Mapping[str, bytes]) -> None:
        """Files that belong together. If the folder has another version of any, what it has stays."""
        present = [name for name in files if (self.folder / name).is_file()]
        different = [name for name in present if not _is_same(name, files[name], (self.folder / name).read_bytes())]
        if different:
            log.warning("%s stays, but differs from the run's: remove it to get that one", self.folder / different[0])
        else:
            self.files = {name: data for name, data in files.items() if name not in present} | self.files


def add_model(
    contents: Contents,
    state: State,
    description: Description | None,
    config: Settings | None,
    dtype: torch.dtype | None,
) -> None:
    """`config` is the one that the user gave, if any."""
    if description and description.problem:
        problem = f"the run could not keep what from_pretrained needs ({description.problem})"
        if description.is_peft:
            raise CheckpointError(f"{problem}: resume the model, and call its save_pretrained")
        if config is None:
            log.warning("%s: pass a config", problem)
    if description and description.is_peft:
        _add_adapters(contents, state, description)
    elif description and description.config:
        _add_transformer(contents, state, description, config, dtype)
    else:
        contents.state = original_layout(_tied_as(config or {}, state), config or {}, None)
    if contents.state and (contents.folder / ADAPTER_CONFIG).exists():
        log.warning("%s has an adapter, which from_pretrained will load with these weights", contents.folder)


def _add_transformer(
    contents: Contents, state: State, description: Description, config: Settings | None, dtype: torch.dtype | None
) -> None:
    own = with_dtype(description.config or {}, dtype)
    if len(state) < description.size:
        log.warning(
            "The checkpoint has only %d of the model's %d tensors, and from_pretrained will initialise the others at "
            "random: load it into the base model with load_weights instead",
            len(state),
            description.size,
        )
    if config is None:
        contents.offer({CONFIG: _json_file(own)})
        config = read_config(contents.folder, None) if (contents.folder / CONFIG).is_file() else own
    if description.generation_config is not None:
        contents.offer({GENERATION_CONFIG: _json_file(description.generation_config)})
    state = {name: tensor for name, tensor in state.items() if name not in description.ignored}
    if description.tied is None or config.get("tie_word_embeddings") != own.get("tie_word_embeddings"):
        state = _tied_as(config, state)
    else:
        # A tensor is stored under its first name, which must be the one that from_pretrained reads.
        tied = {name: state[name] for name in description.tied if name in state}
        state = _untied({name: tensor for name, tensor in state.items() if name not in tied}) | tied
    contents.state = original_layout(state, own, description.conversions)


def _add_adapters(contents: Contents, state: State, description: Description) -> None:
    """As PEFT lays them out: the adapter named "default" in the folder itself, and any other in a subfolder."""
    absent = []
    for name, adapter in description.adapters.items():
        if not re.fullmatch(r"[^./\0][^/\0]*", name):
            raise CheckpointError(f"an adapter named {name!r} cannot have a folder")
        if missing := [source for source in adapter.weights.values() if source not in state]:
            absent.append(f"the checkpoint lacks {missing[0]} of the adapter {name!r}, which did not train")
            continue
        embeddings = {key: state[source] for key, source in adapter.embeddings.items() if source in state}
        if adapter.resized and len(embeddings) < len(adapter.embeddings):
            log.warning("The resized embeddings did not train, so the run lacks them: resize the base model alike")
        prefix = "" if name == "default" else f"{name}/"
        earlier = contents.folder / prefix / ADAPTER
        if earlier.exists() and not is_ours(earlier):
            raise in_the_way(earlier)
        weights = {key: state[source] for key, source in adapter.weights.items()}
        contents.adapters[prefix + ADAPTER] = _untied(weights | embeddings)
        contents.put_config(prefix + ADAPTER_CONFIG, adapter.config, ours=earlier.exists())
    if not contents.adapters:
        raise CheckpointError("; ".join(absent) or "the PEFT model has no adapter")
    for reason in absent:
        log.warning("An adapter is left out: %s", reason)
    if description.trained:
        log.warning(
            "%d parameter(s) that train are in no adapter, such as %s: name them in modules_to_save",
            len(description.trained),
            description.trained[0],
        )


def _tied_as(config: Mapping[str, Any], state: State) -> State:
    """A model that is not told to tie its weights looks for each under its own name."""
    return _untied(state) if config.get("tie_word_embeddings") is False else state


def _untied(state: State) -> State:
    first: dict[int, str] = {}
    return {
        name: tensor if first.setdefault(id(tensor), name) == name else _Copy(tensor) for name, tensor in state.items()
    }


class _Copy(LazyTensor):
    """The same values under another identity, so that they are stored again."""

    def __init__(self, original: LazyTensor) -> None:
        self.shape, self.dtype, self._original = original.shape, original.dtype, original

    def read(self) -> torch.Tensor:
        return self._original.read()


def read_config(config: Any, dtype: torch.dtype | None) -> Settings:
    """From a `config.json`, its folder, a dict, or transformers' own config object."""
    if isinstance(config, Mapping) or hasattr(config, "to_json_string"):
        try:
            is_dict = isinstance(config, Mapping)
            text = json.dumps(dict(config), default=_dtype_name) if is_dict else config.to_json_string()
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"the config cannot be written as JSON: {error}") from error
        return with_dtype(json.loads(text), dtype)
    if not isinstance(config, str) and not hasattr(config, "__fspath__"):
        raise InvalidArgumentError(f"config takes a path or a dict, not a {type(config).__name__}")
    path = Path(config).expanduser()
    try:
        settings = json.loads((path / CONFIG if path.is_dir() else path).read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(f"cannot read {path} as a model's config.json: {error}") from error
    if not isinstance(settings, dict):
        raise CheckpointError(f"{path} is not a model's config.json: it holds no JSON object")
    return with_dtype(settings, dtype)


def with_dtype(settings: Settings, dtype: torch.dtype | None) -> Settings:
    """transformers converts what it loads to the dtype that the config names."""
    stated = settings.keys() & {"dtype", "torch_dtype"} if dtype else set()
    return settings | dict.fromkeys(stated, str(dtype).removeprefix("torch."))


def _dtype_name(value: object) -> str:
    if not isinstance(value, torch.dtype):
        raise TypeError(f"it holds a {type(value).__name__}")
    return str(value).removeprefix("torch.")


def _json_file(settings: Settings) -> bytes:
    return (json.dumps(settings, indent=2) + "\n").encode()


def _is_same(name: str, ours: bytes, theirs: bytes) -> bool:
    try:
        return ours == theirs or (name.endswith(".json") and json.loads(ours) == json.loads(theirs))
    except ValueError:
        return False
