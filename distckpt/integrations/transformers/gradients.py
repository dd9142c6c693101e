"""The gradients that outlive a step: the Trainer clears only those of its model."""

from collections.abc import Mapping
from typing import Any


class LooseGradients:
    """An entry for the gradients of parameters that the optimizer holds and the model does not, such as a loss's."""

    def __init__(self, trainer: Any) -> None:
        in_model = set(trainer.model.parameters())
        groups = trainer.optimizer.param_groups
        self.parameters = [parameter for group in groups for parameter in group["params"] if parameter not in in_model]

    def state_dict(self) -> dict[str, Any]:
        return {"gradients": [parameter.grad for parameter in self.parameters]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for parameter, gradient in zip(self.parameters, state["gradients"], strict=False):
            parameter.grad = None if gradient is None else gradient.to(parameter.device, copy=True)
