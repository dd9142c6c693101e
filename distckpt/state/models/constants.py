"""Non-persistent buffers that never change, such as a rotary embedding's frequencies.

No checkpoint holds them, and `to_empty` gives them memory but no values. After a load, the model's library computes
those that it knows. For the others a checkpoint keeps one number each, which is enough for a doubt.
"""

import math
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, SupportsFloat

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from distckpt.format.nodes import Node
from distckpt.libraries import libraries_of
from distckpt.state.targets import Targets
from distckpt.tensors import internals
from distckpt.values.nodes import children_of, dense_name, items_of
from distckpt.wording import abridged

Modules = Mapping[str, nn.Module]  # a model's, by path: a submodule's name and a dot, or "" for the root

_SAMPLES = 1024
_TOLERANCE = 0.02  # another device or dtype computes other last bits
_TINY, _HUGE = 1e-30, 1e30  # stale bytes are often outside this range, and computed values hardly ever
_MASKED = -1e4  # in a sample, it stands for an attention mask's minus infinity or lowest number


class _Sighting:
    """A buffer as it was when first seen. It keeps neither the buffer nor its module alive."""

    def __init__(self, owner: nn.Module, leaf: str) -> None:
        buffer = getattr(owner, leaf)
        self._owner, self._leaf = weakref.ref(owner), leaf
        self._buffer, self._version = weakref.ref(buffer), internals.version_of(buffer)
        self._has_changed = False
        self.sample = _sample(buffer)
        self.magnitude = self.sample.abs().mean()
        self.is_plausible = _is_plausible(self.sample)

    def is_untouched(self, *, look: bool = False) -> bool:
        """A move to another device or dtype is no change. Only `look` sees a write through `.data`."""
        buffer = getattr(self._owner(), self._leaf, None)
        if self._has_changed or not _has_values(buffer):
            return False
        assert buffer is not None
        is_same = buffer is self._buffer()
        if is_same and internals.version_of(buffer) != self._version:
            self._has_changed = True
        elif look or not is_same:
            now, then = _sample(buffer), self.sample.to(buffer.real.dtype).double()
            self._has_changed = now.shape != then.shape or not torch.allclose(now, then, _TOLERANCE, 0, equal_nan=True)
            self._buffer, self._version = weakref.ref(buffer), internals.version_of(buffer)
        return not self._has_changed


@dataclass(frozen=True)
class Uninitialised:
    """The doubt that these buffers, by their names, have no values."""

    path: str
    buffers: dict[str, _Sighting]

    def problem(self) -> str | None:
        names = [name for name, sighting in self.buffers.items() if sighting.is_untouched(look=True)]
        if not names:
            return None
        return (
            f"{self.path}: the non-persistent buffers {abridged(names)} look uninitialised, as to_empty() leaves them, "
            "and no checkpoint holds them. After the load, fill them in place: buffer.copy_(values)"
        )


_sightings: Any = WeakIdKeyDictionary()  # by module, and then by the buffer's name in it


def buffer_names(modules: Modules) -> list[str]:
    return [f"{path}{leaf}" for path, module in modules.items() for leaf, _ in internals.non_persistent_buffers(module)]


def buffer_sizes(modules: Modules) -> dict[str, int]:
    return {name: buffer.numel() for name, _, _, buffer in _buffers(modules)}


def summarize(modules: Modules) -> dict[str, tuple[int, torch.Tensor]]:
    """For each buffer that is as it was at the first call, its size and the mean magnitude of a sample.

    One that has changed, or that holds stale memory, is scratch space. Each is measured once, so a save waits for no
    device. The magnitude is a tensor, since a plain value that differs between ranks makes each save its whole tree.
    """
    summaries = {}
    for name, owner, leaf, buffer in _buffers(modules):
        known = _sightings.setdefault(owner, {})
        if leaf not in known:
            known[leaf] = _Sighting(owner, leaf)
        if known[leaf].is_untouched() and known[leaf].is_plausible:
            summaries[name] = buffer.numel(), known[leaf].magnitude
    return summaries


def saved_magnitudes(modules: Modules, summaries: Node, targets: Targets) -> dict[str, Node]:
    """Those that can be compared: the buffer is here with the same size, and the value is not another rank's."""
    found, saved = {}, items_of(summaries) or {}
    for name, size in buffer_sizes(modules).items():
        summary = children_of(saved.get(name))
        stored = dense_name(summary.get(1))
        if stored and summary.get(0) == size and not targets.is_ambiguous(stored):
            found[name] = summary[1]
    return found


def complete(modules: Modules, magnitudes: Mapping[str, SupportsFloat], path: str) -> Uninitialised | None:
    """After a load: fill the uninitialised buffers that a library can compute, and return the doubt about the rest.

    `magnitudes` are the saved ones, if there are any.
    """
    buffers = {name: (owner, leaf, buffer) for name, owner, leaf, buffer in _buffers(modules)}
    unknown = {name: _Sighting(owner, leaf) for name, (owner, leaf, _) in buffers.items() if name in magnitudes}
    as_saved = {name for name in unknown if math.isclose(unknown[name].magnitude, magnitudes[name], rel_tol=_TOLERANCE)}
    for library in libraries_of(modules.values()) if buffers else ():
        for name, values in library.constants(modules):
            if name not in buffers or values.shape != (buffer := buffers[name][2]).shape:
                continue
            unknown.pop(name, None)
            if name not in as_saved and not _is_rescaled(_sample(buffer), _sample(values.to(buffer.dtype))):
                with torch.inference_mode(buffer.is_inference()), torch.no_grad():
                    buffer.copy_(values)
    suspects = {
        name: sighting
        for name, sighting in unknown.items()
        if name not in as_saved and not _looks_computed(sighting.sample, float(magnitudes[name]))
    }
    return Uninitialised(path, suspects) if suspects else None


def _is_rescaled(sample: torch.Tensor, expected: torch.Tensor) -> bool:
    """Whether these are the expected values, or a script's own variant of them, as for a longer context."""
    if torch.allclose(sample, expected, _TOLERANCE, _TOLERANCE * float(expected.nan_to_num(0, 0, 0).abs().mean())):
        return True
    same_order = torch.equal(sample.diff().sign(), expected.diff().sign())
    return _is_plausible(sample) and same_order and torch.equal(sample.sign(), expected.sign())


def _looks_computed(sample: torch.Tensor, saved_magnitude: float) -> bool:
    """Whether values that differ from the saved run's follow from a new setting, and are not stale memory."""
    steps = sample.diff()
    is_monotonic = bool((steps > 0).all() or (steps < 0).all())
    is_near = bool(steps.any()) and saved_magnitude / 2 < float(sample.abs().mean()) < saved_magnitude * 2
    return bool(sample.any()) and _is_plausible(sample) and (is_monotonic or is_near)


def _is_plausible(sample: torch.Tensor) -> bool:
    sizes = sample[sample != 0].abs()
    return bool(((sizes > _TINY) & (sizes < _HUGE)).all())


def _buffers(modules: Modules) -> Iterator[tuple[str, nn.Module, str, torch.Tensor]]:
    """Each non-persistent buffer's name in the model, its module, its name there, and itself."""
    for path, module in modules.items():
        for leaf, buffer in internals.non_persistent_buffers(module):
            if _has_values(buffer):
                yield f"{path}{leaf}", module, leaf, buffer


def _has_values(buffer: object) -> bool:
    return type(buffer) is torch.Tensor and buffer.layout is torch.strided and not buffer.is_meta and buffer.numel() > 0


def _sample(buffer: torch.Tensor) -> torch.Tensor:
    flat = buffer.detach().reshape(-1)
    sample = flat[:: len(flat) // _SAMPLES | 1].cpu()
    values = (sample.abs() if sample.is_complex() else sample).to(torch.float64, copy=True)
    if sample.is_floating_point():
        values[values <= torch.finfo(sample.dtype).min] = _MASKED
    return values
