"""The names and the layout that `save_pretrained` gives a model's weights, by transformers' own rules.

The rules need a model, so one without data is built from the config. transformers' private names are all here and in
`state/pretrained.py`.
"""

import json
import logging
import re
from collections.abc import Callable, Iterable, Mapping
from importlib.util import find_spec
from typing import Any

import torch

from distckpt.errors import CheckpointError
from distckpt.state.lazy import LazyTensor
from distckpt.state.pretrained import conversion_name

log = logging.getLogger("distckpt")

Tensors = dict[str, torch.Tensor]
# With these, a config has transformers fetch and run code.
_CODE_KEYS = re.compile(r"auto_map|_?(attn|experts)_implementation.*")
_LAYER = re.compile(r".*?\.\d+\.")


def original_layout(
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
        model._weight_conversions = [each for each in known if conversion_name(each) in conversions]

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
                result[new] = _Converted(converter, layer, new, converted)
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


class _Converted(LazyTensor):
    """One result of converting the tensors named in `sources`."""

    def __init__(self, converter: _Converter, sources: Iterable[str], name: str, stand_in: torch.Tensor) -> None:
        self.shape, self.dtype = tuple(stand_in.shape), stand_in.dtype
        self._converter, self._sources, self._name = converter, list(sources), name

    def read(self) -> torch.Tensor:
        return self._converter.read(self._name, self._sources)
