"""The trainers of sentence-transformers, whose losses are modules that hold the model and may hold more."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from distckpt.integrations.transformers.subclasses.base import Attributes, Subclass


class SentenceTransformersSubclass(Subclass):
    package = "sentence_transformers"

    def replaces_overrides_in(self, cls: type) -> bool:
        return cls.__module__.startswith("sentence_transformers.")

    def entries(self) -> dict[str, object]:
        in_model = set(self.trainer.model.parameters())
        parameters = nn.ParameterDict()
        for name, parameter in self._losses().named_parameters():
            if parameter.requires_grad and parameter not in in_model:
                parameters[name.replace(".", "/")] = parameter
        buffers = _Buffers(self._losses(), self.trainer.model)
        entries: dict[str, object] = {"loss": parameters} if len(parameters) else {}
        return entries | {"loss_buffers": buffers} if buffers.state_dict() else entries

    def layout_entries(self) -> dict[str, object]:
        return {"loss_components": Attributes(self.trainer, ["accum_loss_components"], self.trainer.args.device)}

    def settings(self) -> dict[str, object]:
        return {"the loss": sorted(type(loss).__name__ for loss in self._losses())}

    def best_model_was_loaded(self) -> None:
        self.trainer.model.model_card_data.set_best_model_step(self.trainer.state.best_global_step)

    def _losses(self) -> nn.ModuleList:
        """There is one for each data set, or one for all."""
        loss = self.trainer.loss
        losses = [loss[name] for name in sorted(loss)] if isinstance(loss, dict) else [loss]
        return nn.ModuleList(each for each in losses if isinstance(each, nn.Module))


class _Buffers:
    """Those of the losses that are not the model's. They are looked up at each call, as a loss may replace them."""

    def __init__(self, losses: nn.Module, model: nn.Module) -> None:
        in_model = set(model.modules())
        self._modules = {name: module for name, module in losses.named_modules() if module not in in_model}

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {path: buffer for path, _, _, buffer in self._buffers()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for path, module, name, buffer in list(self._buffers()):
            setattr(module, name, state[path].to(buffer.device))

    def _buffers(self) -> Iterator[tuple[str, nn.Module, str, torch.Tensor]]:
        for prefix, module in self._modules.items():
            for name, buffer in module.named_buffers(recurse=False):
                yield f"{prefix}.{name}", module, name, buffer
