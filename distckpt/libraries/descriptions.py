"""Keep the description of a library's model in a checkpoint, and read it again.

It travels as JSON text in the module's `_metadata`, which `load_state_dict` ignores, so it needs no format of its own.
"""

import copy
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import nn

from distckpt.format.schema import parse
from distckpt.libraries import LIBRARIES
from distckpt.libraries.base import Inside, Library, ModelDescription, ModelView
from distckpt.redaction import redact

KEY = "distckpt.pretrained"


class Described(NamedTuple):
    library: Library
    description: ModelDescription
    text: str  # the description as JSON


# By model: the settings from which its description was made, and that description.
_described: "WeakKeyDictionary[nn.Module, tuple[object, Described]]" = WeakKeyDictionary()


def describe_models(view: ModelView, libraries: Sequence[Library]) -> dict[str, Described]:
    """By path, each model of one of `libraries` that is not just the inside of another."""
    found, closed = {}, list[str]()
    for path, module in view.modules.items():
        if path.startswith(tuple(closed)):
            continue
        if library := next((library for library in libraries if library.is_model(module)), None):
            found[path] = _described_model(library, view, path)
            if not library.has_parts:
                closed.append(path)
                if not path:
                    break
    return found


def with_descriptions(metadata: Mapping[str, Any], models: Mapping[str, Described]) -> dict[str, Any]:
    result = dict(metadata)
    for path, described in models.items():
        result[path[:-1]] = {**result.get(path[:-1], {}), KEY: described.text}
    return result


def read_description(record: Any) -> tuple[Library, ModelDescription] | None:
    """From one module's record in a state dict's metadata. Raises ValueError if it makes no sense."""
    text = record.get(KEY)
    if not isinstance(text, str):
        return None
    fields = json.loads(text)
    if not isinstance(fields, dict):
        raise ValueError("it is no JSON object")
    # The first checkpoints with descriptions told their two libraries apart by `is_peft`.
    name = fields.get("library", "peft" if fields.get("is_peft") else "transformers")
    for library in LIBRARIES:
        if library.name == name:
            return library, parse(library.description, fields)
    raise ValueError(f"this release of distckpt does not know the library {name!r}")


def _described_model(library: Library, view: ModelView, path: str) -> Described:
    """Describes a model again only when its settings have changed, as by `resize_token_embeddings`."""
    model = view.modules[path]
    try:
        dtype = next((parameter.dtype for parameter in model.parameters()), None)
        settings = len(view.state), dtype, _copy_of(library.configs(model))
        if model not in _described or _described[model][0] != settings:
            inside = Inside(*(values_inside(path, each) for each in (view.modules, view.state, view.parameters)))
            description = library.describe(model, inside)
            _described[model] = settings, _with_text(library, description)
        return _described[model][1]
    except Exception as error:  # A config may hold anything. That must not cost a checkpoint: `export` reports it.
        return _with_text(library, library.description(problem=redact(f"{type(error).__name__}: {error}")))


def values_inside(path: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the submodule at `path`, by their names in it."""
    return {name.removeprefix(path): value for name, value in values.items() if name.startswith(path)}


def _with_text(library: Library, description: ModelDescription) -> Described:
    fields = {"library": library.name, **asdict(description)}
    return Described(library, description, json.dumps(fields, default=_plain, separators=(",", ":")))


def _plain(value: object) -> list[Any]:
    if not isinstance(value, set):
        raise TypeError(f"its config holds a {type(value).__name__}, which is not JSON")
    return sorted(value)  # the same on every rank


def _copy_of(value: Any) -> Any:
    """Deep enough to show a later change, and far cheaper than a config's `to_dict`."""
    if hasattr(value, "to_dict") and hasattr(value, "__dict__"):
        return {key: _copy_of(item) for key, item in vars(value).items()}
    if type(value) is dict and len(value) < 100:  # a longer one is a flat table of labels
        return {key: _copy_of(item) for key, item in value.items()}
    if type(value) is list:
        return [_copy_of(item) for item in value]
    return copy.copy(value) if isinstance(value, dict | set) else value
