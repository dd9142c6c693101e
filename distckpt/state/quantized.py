"""The quantized layers of bitsandbytes. Their `state_dict` has scales that their `load_state_dict` does not take."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from distckpt.state.internals import lineage

_4BIT = "bitsandbytes.nn.modules.Linear4bit"
_8BIT = "bitsandbytes.nn.modules.Linear8bitLt"
_8BIT_SCALES = ("SCB", "weight_format")


def is_quantized_layer(module: nn.Module | None) -> bool:
    classes = lineage(type(module))
    return _4BIT in classes or _8BIT in classes


def is_packed(name: str) -> bool:
    """Whether this scale is JSON in a tensor, whose length varies with the numbers in it."""
    return ".quant_state." in name


def scales_in(modules: Mapping[str, nn.Module], state: Mapping[str, Any]) -> dict[str, str]:
    """The names of all scales, each with the name of its weight. `modules` is by path, as `ModuleView` has them."""
    layers = {path for path, module in modules.items() if is_quantized_layer(module)}
    scales = {}
    for name in state if layers else ():
        path, found, _ = name.rpartition("weight.")
        if not found and name.rpartition(".")[2] in _8BIT_SCALES:
            path, found = name[: name.rfind(".") + 1], name
        if found and path in layers:
            scales[name] = f"{path}weight"
    return scales


def load_scales(
    modules: Mapping[str, nn.Module], state: Mapping[str, Any], scales: Mapping[str, str], loaded: Mapping[str, Any]
) -> None:
    """Give the layers the `loaded` values. `state` is their present state, and `scales` is from `scales_in`."""
    by_weight: dict[str, list[str]] = {}
    for name, weight in scales.items():
        by_weight.setdefault(weight, []).append(name)
    for weight in {scales[name] for name in loaded}:
        path = weight.removesuffix("weight")
        layer: Any = modules[path]
        if _4BIT in lineage(type(layer)):
            values = {name[len(weight) + 1 :]: loaded.get(name, state[name]) for name in by_weight[weight]}
            rebuilt = type(layer.weight.quant_state).from_dict(values, device=layer.weight.device)
            layer.weight.quant_state = layer.quant_state = rebuilt
        elif f"{path}SCB" in loaded:
            # After the first forward pass the layer keeps this tensor in another place, and refuses to load it.
            with torch.no_grad():
                state[f"{path}SCB"].copy_(loaded[f"{path}SCB"])
