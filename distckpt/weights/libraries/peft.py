"""PEFT's adapter files, whose names lack the adapter's own and which hold nothing of the base model.

All of PEFT's private names that loading needs are in this file.
"""

from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from distckpt.errors import StateMismatchError
from distckpt.state.modules import ModuleView
from distckpt.state.pretrained import adapter_names
from distckpt.weights.formats.blobs import ComputedTensor
from distckpt.weights.libraries.bare import bare_copy, is_instance
from distckpt.weights.source import Weights, materialized

PREFIX = "base_model.model."  # of the names in an adapter's file, and in a PeftModel


def convert(view: ModuleView, weights: Weights) -> Weights:
    """An adapter's file under the names of the model's active adapter. Any other file stays as it is."""
    adapter = _active_adapter(view)
    if adapter is None or all(name in view.state for name in weights.names):
        return weights
    model = bare_copy(view)
    try:
        names = _names_in_model(model, adapter, view)
    except ValueError as error:
        if any(name in view.state for name in weights.names):
            return weights
        raise StateMismatchError(f"{error}, so only PEFT can load it: use PeftModel.from_pretrained.") from error
    if not weights.frozen and any(
        saved not in weights.state and own not in weights.state for saved, own in names.items()
    ):
        weights = _with_current_layout(model, adapter, weights, view)
    if not any(name in names and name not in view.state for name in weights.names):
        return weights
    weights = weights.moved({names.get(name) or _base_name(name, view): name for name in weights.names})
    return replace(weights, excused=weights.excused | (view.state.keys() - names.values()))


def needs_adapter(view: ModuleView, weights: Weights) -> bool:
    """Whether the file is an adapter's, and the model has none."""
    return _active_adapter(view) is None and all(name.startswith(PREFIX) for name in weights.names)


def _active_adapter(view: ModuleView) -> str | None:
    model: Any = view.modules[""]
    if is_instance(model, "peft.peft_model.PeftModel"):
        return str(model.active_adapter)
    configs = vars(model).get("peft_config")  # where adapters were injected into the model itself
    if not isinstance(configs, dict) or not configs:
        return None
    can_say = is_instance(model, "transformers.integrations.peft.PeftAdapterMixin") and len(configs) > 1
    return str(model.active_adapters()[0] if can_say else next(iter(configs)))


def _names_in_model(model: Any, adapter: str, view: ModuleView) -> dict[str, str]:
    """For each name that `save_pretrained` writes, the model's."""
    prefix = "" if is_instance(model, "peft.peft_model.PeftModel") else PREFIX
    return {prefix + saved: name for saved, name in adapter_names(model, adapter, view.state, embeddings=False).items()}


def _with_current_layout(model: Any, adapter: str, weights: Weights, view: ModuleView) -> Weights:
    """A LoRA that was trained before transformers renamed or fused the layers. This reads it; adapters are small."""
    if not find_spec("peft.utils.transformers_weight_conversion") or not find_spec("transformers.core_model_loading"):
        return weights  # releases from before there was anything to convert
    from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers

    config = model.peft_config[adapter]
    old = {name: value for name, value in weights.state.items() if ".lora_" in name and name not in view.state}
    new = convert_peft_adapter_state_dict_for_transformers(model, config, materialized(old), adapter)
    others = {name: value for name, value in weights.state.items() if name not in old}
    return replace(weights, state=others | {name: ComputedTensor.of(tensor) for name, tensor in new.items()})


def _base_name(name: str, view: ModuleView) -> str:
    """For a part of the base model that was saved with the adapter, such as resized embeddings."""
    return name if name in view.state or name.removeprefix(PREFIX) not in view.state else name.removeprefix(PREFIX)
