"""For a clean `close`: whether the live state is still that of the last step that `maybe_save` saw."""

import sys
from collections.abc import Iterable, Mapping

import torch

from distckpt.checkpointer import process
from distckpt.state.optim.parameters import optimized_in, parameters_in, values_of
from distckpt.tensors.holdings import local_of
from distckpt.tensors.sharding import as_integers

PARAMETERS = 8  # that are sampled, spread over the model
ELEMENTS = 62  # of each, with 61 gaps: a prime number, so that they fall into different columns


class LastStep:
    """For one state. It belongs to the caller's thread, and nothing here is collective."""

    def __init__(self, state: Mapping[str, object]) -> None:
        self.metrics: object = None  # as the user gave them, since reading a tensor would wait for its device
        self._state = state
        self._sampled: dict[str, torch.Tensor] | None = None
        self._views: list[list[torch.Tensor]] = []  # of the sampled elements, by device and dtype
        self._addresses: list[int] = []  # that the parameters had when those were made
        self._sample: list[torch.Tensor] = []
        self._handled = id(None)  # the exception in whose `except` block the loop runs

    def note(self, metrics: object) -> None:
        """Call it in each `maybe_save` that does not save. It does not wait for the device."""
        if self._sampled is None:
            self._sampled = _choose(self._state)
        self.metrics = dict(metrics) if isinstance(metrics, dict) else metrics
        self._handled = id(sys.exc_info()[1])
        if (addresses := list(map(_address, self._sampled.values()))) != self._addresses:
            self._views, self._addresses = _views(self._sampled.values()), addresses
        self._sample = list(map(torch.cat, self._views))

    def forget(self) -> None:
        """After a save or a resume. The parameters are chosen anew, in case the model has been changed."""
        self.metrics = self._sampled = None
        self._views, self._addresses = [], []

    def is_failing(self) -> bool:
        """Whether an exception has ended the loop."""
        error = sys.exc_info()[1]
        return not process.is_success(error) and id(error) != self._handled

    def has_changed(self) -> bool:
        """Whether the parameters are other than at that step, as when an average has been swapped in."""
        assert self._sampled is not None
        now = parameters_in(self._state)
        if not now.keys() >= self._sampled.keys():
            return True
        # After a forward pass, an FSDP2 module shows a gathered tensor in the place of its sharded parameter.
        parameters = [now[name] if type(now[name]) is type(then) else then for name, then in self._sampled.items()]
        return [torch.cat(each).tolist() for each in _views(parameters)] != [each.tolist() for each in self._sample]


def _choose(state: Mapping[str, object]) -> dict[str, torch.Tensor]:
    """Those that train: an average of a frozen parameter is the parameter itself."""
    parameters = {name: each for name, each in parameters_in(state).items() if values_of(each) is not None}
    optimized = optimized_in(state)
    trained = [name for name, each in parameters.items() if each.requires_grad]
    names = [name for name in trained if id(parameters[name]) in optimized] or trained or list(parameters)
    positions = {turn * (len(names) - 1) // (PARAMETERS - 1) for turn in range(PARAMETERS)} if names else set()
    return {names[position]: parameters[names[position]] for position in sorted(positions)}


def _address(parameter: torch.Tensor) -> int:
    return local_of(parameter).data_ptr()


def _views(parameters: Iterable[torch.Tensor]) -> list[list[torch.Tensor]]:
    """As integers, so that a NaN equals itself."""
    views: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
    for values in map(values_of, parameters):
        if values is not None:
            span = 1 + sum((size - 1) * stride for size, stride in zip(values.shape, values.stride(), strict=True))
            count = min(ELEMENTS, span)
            view = as_integers(values).as_strided((count,), ((span - 1) // max(count - 1, 1) or 1,))
            views.setdefault((values.device, values.dtype), []).append(view)
    return list(views.values())
