"""The quantized layers of bitsandbytes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from distckpt.libraries.bare import is_instance
from distckpt.libraries.base import Library, ModelView

_4BIT = "bitsandbytes.nn.modules.Linear4bit"
_8BIT = "bitsandbytes.nn.modules.Linear8bitLt"
_8BIT_SCALES = ("SCB", "weight_format")


class BitsAndBytes(Library):
    name = "bitsandbytes"
    classes = (_4BIT, _8BIT)

    def is_quantized(self, layer: nn.Module) -> bool:
        return is_instance(layer, _4BIT) or is_instance(layer, _8BIT)

    def scales(self, view: ModelView) -> dict[str, str]:
        layers = {path for path, module in view.modules.items() if self.is_quantized(module)}
        scales = {}
        for name in view.state:
            path, found, _ = name.rpartition("weight.")
            if not found and name.rpartition(".")[2] in _8BIT_SCALES:
                path, found = name[: name.rfind(".") + 1], name
            if found and path in layers:
                scales[name] = f"{path}weight"
        return scales

    def varies_in_size(self, scale: str) -> bool:
        return ".quant_state." in scale  # JSON in a tensor, whose length varies with the numbers in it

    def load_scales(self, view: ModelView, loaded: Mapping[str, Any]) -> None:
        by_weight: dict[str, list[str]] = {}
        for name, weight in self.scales(view).items():
            by_weight.setdefault(weight, []).append(name)
        for weight, names in by_weight.items():
            if loaded.keys().isdisjoint(names):
                continue
            path = weight.removesuffix("weight")
            layer: Any = view.modules[path]
            if is_instance(layer, _4BIT):
                values = {name[len(weight) + 1 :]: loaded.get(name, view.state[name]) for name in names}
                rebuilt = type(layer.weight.quant_state).from_dict(values, device=layer.weight.device)
                layer.weight.quant_state = layer.quant_state = rebuilt
            elif f"{path}SCB" in loaded:
                # After the first forward pass the layer keeps this tensor in another place, and refuses to load it.
                with torch.no_grad():
                    view.state[f"{path}SCB"].copy_(loaded[f"{path}SCB"])
