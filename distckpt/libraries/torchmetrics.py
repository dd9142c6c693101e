"""torchmetrics, whose metrics leave their sums out of `state_dict` unless they are made persistent."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from distckpt.libraries.base import Library, ModelView
from distckpt.tensors.internals import lineage

_METRIC = "torchmetrics.metric.Metric"


class TorchMetrics(Library):
    name = "torchmetrics"
    classes = (_METRIC,)

    def running_state(self, view: ModelView) -> dict[str, Any]:
        return {path + name: getattr(metric, name) for path, metric in _metrics(view) for name in _names(metric)}

    def load_running_state(self, view: ModelView, loaded: Mapping[str, Any]) -> None:
        for path, metric in _metrics(view):
            for name in (name for name in _names(metric) if path + name in loaded):
                setattr(metric, name, _copy(loaded[path + name], metric.device))
                metric._computed = None


def _metrics(view: ModelView) -> Iterator[tuple[str, Any]]:
    return ((path, module) for path, module in view.modules.items() if _METRIC in lineage(type(module)))


def _names(metric: Any) -> list[str]:
    return ["_update_count", *(name for name in metric._defaults if not metric._persistent[name])]


def _copy(value: Any, device: torch.device) -> Any:
    """The metrics of a collection share their sums. A new collection has yet to find that out, and adds to each."""
    if isinstance(value, list):
        return [_copy(item, device) for item in value]
    return value.to(device, copy=True) if isinstance(value, torch.Tensor) else value
