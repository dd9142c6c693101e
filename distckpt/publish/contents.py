"""Decide which files of a Hugging Face folder an export writes, replaces and removes."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from distckpt.errors import CheckpointError, InvalidArgumentError
from distckpt.libraries.folders import CONFIG, ModelFolder, with_dtype
from distckpt.libraries.peft import ADAPTER_CONFIG
from distckpt.publish.earlier import EarlierExport, fingerprint
from distckpt.publish.output import in_the_way
from distckpt.publish.writers import is_ours

log = logging.getLogger("distckpt")

Settings = dict[str, Any]
# A config that differs only in these describes the same model.
_BOOKKEEPING = {"architectures", "transformers_version", "_name_or_path", "use_cache"}


@dataclass
class ExportContents:
    """All but the weights. File names are relative to the folder."""

    files: dict[str, bytes] = field(default_factory=dict)  # to write
    listing: dict[str, str] = field(default_factory=dict)  # for the next export: see `earlier.py`
    stale: list[str] = field(default_factory=list)  # to remove


def plan_contents(
    folder: Path,
    model: ModelFolder,
    config: Settings | None,
    tokenizer: Mapping[str, bytes],
    earlier: EarlierExport,
) -> ExportContents:
    """`config` is the user's, and `tokenizer` the run's. Raises if the folder would open as another model."""
    for name in (*model.weight_files, *model.configs):
        if PurePosixPath(name).is_absolute() or any(part.startswith(".") for part in name.split("/")) or "\0" in name:
            raise CheckpointError(f"the model needs a file named {name!r}, which a folder cannot have")
    for name in model.weight_files:
        if (folder / name).exists() and not is_ours(folder / name):
            raise in_the_way(folder / name)
    if earlier.weights and not model.state:
        raise CheckpointError(
            f"{folder} holds a whole model, to which from_pretrained would apply this adapter: choose another output"
        )
    configs = model.configs if config is None else model.configs | {CONFIG: config}
    own = earlier.files
    if ADAPTER_CONFIG not in {*configs, *own} and (folder / ADAPTER_CONFIG).exists():
        raise in_the_way(folder / ADAPTER_CONFIG)

    files, users = {}, set()
    for name, settings in configs.items():
        path, is_given = folder / name, name == CONFIG and config is not None
        if name in own or not path.exists():
            files[name] = _json_file(settings)
        elif is_given and (earlier.weights or read_config(path, None) | _dtype_in(settings) == settings):
            files[name] = _json_file(settings)
            users.add(name)  # it may be the very file that was given
        elif name == CONFIG and not is_given:
            _check_users_config(path, settings)
        elif not _is_same(name, _json_file(settings), path.read_bytes()):
            raise in_the_way(path)
    if not tokenizer and model.tokenizer and not _has_users_tokenizer(folder, earlier):
        tokenizer = model.tokenizer()
    for group in (*({name: _json_file(each)} for name, each in model.defaults.items()), tokenizer):
        theirs = [name for name in group if name not in own and (folder / name).is_file()]
        if different := [name for name in theirs if not _is_same(name, group[name], (folder / name).read_bytes())]:
            log.warning("%s stays, but differs from the run's: remove it to get that one", folder / different[0])
        else:
            files = {name: data for name, data in group.items() if name not in theirs} | files

    listing = {name: fingerprint(data) for name, data in files.items() if name not in users}
    listing |= dict.fromkeys(model.weight_files, "")
    return ExportContents(files, listing, stale=sorted(own - listing.keys() - tokenizer.keys()))


def _check_users_config(path: Path, own: Settings) -> None:
    """It may stay if it is of the same model."""
    theirs = read_config(path, None)
    compared = {key for key in own if theirs.get(key) is not None} - _BOOKKEEPING | {"model_type"}
    if different := sorted(key for key in compared if theirs.get(key) != own.get(key)):
        raise CheckpointError(
            f"{path} is in the way, and differs from the model's config in {', '.join(different)}: remove it to get "
            "the run's, or pass it as the config"
        )


def _dtype_in(settings: Settings) -> Settings:
    return {key: settings[key] for key in settings.keys() & {"dtype", "torch_dtype"}}


def _has_users_tokenizer(folder: Path, earlier: EarlierExport) -> bool:
    return (folder / "tokenizer_config.json").is_file() and "tokenizer_config.json" not in earlier.files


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
