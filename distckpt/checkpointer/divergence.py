"""Divergence: which parameters must be finite, and what has been found. `save/finite.py` looks at the bytes."""

import math
from collections.abc import Mapping

import torch

from distckpt.errors import DivergedError
from distckpt.format.geometry import Region
from distckpt.monitor.monitor import Monitor
from distckpt.save.finite import FiniteScan
from distckpt.save.plan import Plan
from distckpt.save.shards import Draft
from distckpt.snapshots.staging import Staging
from distckpt.state.capture import CapturedState
from distckpt.state.optim.parameters import all_objects, parameters_in, values_of
from distckpt.tensors.identity import MemoryMap


class DivergenceWatch:
    """For one state. It belongs to the caller's thread, and nothing here is collective.

    A parameter is *exempt* if it was not finite before training, as a CRF's forbidden transitions are not.
    """

    def __init__(self, state: Mapping[str, object]) -> None:
        self._state = state
        self._exempt: set[str] = set()
        self._seen: set[str] = set()  # the parameters that have been looked at since the last load
        self._is_on = self._must_look = True
        self._has_trained = False
        self._at_resume: set[str] | None = None  # the parameters that were not finite then
        self._is_fresh = True  # nothing was loaded, so the script may still be initialising the model
        self._scan: FiniteScan | None = None

    def turn_off(self) -> None:
        """For a checkpoint that stands alone, and replaces the last whatever it holds."""
        self._is_on = self._must_look = False

    def was_resumed(self, *, loaded: bool, known_finite: bool = False) -> None:
        """After a resume or a load. `known_finite` spares a pass over the parameters."""
        self._must_look = self._must_look or loaded
        if not self._has_trained:
            self._is_fresh = self._is_fresh and not loaded
            self._at_resume = set() if known_finite else set(_nonfinite(parameters_in(self._state)))

    def training_begins(self, *, before_first_step: bool = False) -> None:
        """Call it before an optimizer's step, and in each call that may follow a step. It waits for the device once."""
        if not self._must_look:
            return
        parameters = parameters_in(self._state)
        found = _nonfinite(parameters)
        if not self._has_trained and (self._at_resume is None or (self._is_fresh and before_first_step)):
            self._exempt = set(found)
        else:  # a step may have been taken already, so of what is new only a mask is the script's own doing
            known = self._exempt if self._has_trained else self._at_resume or set()
            self._exempt = {name for name, is_mask in found.items() if is_mask or name in known}
        self._seen, self._must_look, self._has_trained, self._scan = set(parameters), False, True, None

    def has_diverged(self) -> bool:
        """Of the live state."""
        return not self._exempt.issuperset(_nonfinite(parameters_in(self._state)))

    def scan_for(self, plan: Plan, captured: CapturedState) -> FiniteScan | None:
        if not self._is_on:
            return None
        if self._scan is None or self._scan.plan is not plan:
            self._scan = self._make_scan(plan, captured)
        return self._scan

    def _make_scan(self, plan: Plan, captured: CapturedState) -> FiniteScan:
        parameters = parameters_in(self._state)
        added = _nonfinite({name: each for name, each in parameters.items() if name not in self._seen})
        self._exempt.update(name for name, is_mask in added.items() if is_mask)
        self._seen.update(parameters)

        # A leaf is a view of its parameter, under a name without wrappers. A piece may be part of a flat one.
        held = [(values, name) for name, each in parameters.items() if (values := values_of(each)) is not None]
        by_memory = {_memory(values): name for values, name in held}
        stored = {leaf.name: name for leaf in captured.leaves if (name := by_memory.get(_memory(leaf.local)))}
        if pieces := [leaf for leaf in captured.leaves if isinstance(leaf.sharding, Region)]:
            flat = MemoryMap(held)
            stored |= {leaf.name: name for leaf in pieces if (name := flat.label_around(leaf.local))}
        must_be_finite = {leaf for leaf, name in stored.items() if name not in self._exempt}
        paths = tuple(f"{path}/" for path, _, _ in all_objects(self._state))
        of_objects = {leaf.name for leaf in captured.leaves if leaf.name.startswith(paths)}
        return FiniteScan(plan, set(stored), must_be_finite, of_objects)


class Divergences:
    """What saves and snapshots have found since the last load. For the caller's thread, and equal on all ranks."""

    def __init__(self, staging: Staging, monitor: Monitor) -> None:
        self.unraised: DivergedError | None = None
        self.were_any = False
        self._staging = staging
        self._monitor = monitor
        self._of_snapshot: DivergedError | None = None  # the last that was taken from a snapshot

    @property
    def has_news(self) -> bool:
        """As far as this rank knows."""
        return self.unraised is not None or self._staging.divergence not in (None, self._of_snapshot)

    def add(self, error: DivergedError) -> None:
        self.unraised, self.were_any = self.unraised or error, True
        self._monitor.diverged(error)

    def add_snapshots(self) -> None:
        """Call it where all ranks have waited for the last snapshot's seal."""
        if (error := self._staging.divergence) and error is not self._of_snapshot:
            self._of_snapshot = error
            self.add(error)

    def unwritten_snapshot(self) -> Draft | None:
        """The one that the unraised error is about, unless a save has written it."""
        if not self.unraised or self.unraised is not self._of_snapshot:
            return None
        snapshot = self._staging.staged_snapshot(self.unraised.step or 0)
        return snapshot if snapshot and not snapshot.for_save else None

    def clear(self) -> None:
        self.unraised, self.were_any = None, False


def _memory(tensor: torch.Tensor) -> tuple[torch.device, int, int]:
    return tensor.device, tensor.data_ptr(), tensor.nbytes


def _nonfinite(parameters: Mapping[str, torch.Tensor]) -> dict[str, bool]:
    """For each that holds a NaN or an infinity, whether it is a mask: all of those are minus infinity."""
    extremes: dict[tuple[torch.device, torch.dtype], dict[str, tuple[torch.Tensor, ...]]] = {}
    for name, parameter in parameters.items():
        values = values_of(parameter)
        if values is not None and values.is_complex():
            values = torch.view_as_real(values.resolve_conj())
        if values is not None and values.is_floating_point() and values.itemsize > 1:
            extremes.setdefault((values.device, values.dtype), {})[name] = values.aminmax()
    found = {}
    for pairs in extremes.values():
        numbers = torch.stack([each for pair in pairs.values() for each in pair]).tolist()
        for name, low, high in zip(pairs, numbers[::2], numbers[1::2], strict=True):
            if not (math.isfinite(low) and math.isfinite(high)):
                found[name] = high < math.inf
    return found
