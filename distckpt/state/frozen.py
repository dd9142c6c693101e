"""The parameters that `Trainable` leaves out, and the fingerprints that stand for them."""

import logging
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from distckpt.state import internals
from distckpt.state.fingerprints import fingerprints
from distckpt.state.identity import lasting_place_of
from distckpt.state.modules import ModuleView
from distckpt.state.stored_fingerprints import fingerprint_shares
from distckpt.state.subclasses import is_wrapper, plain_parts
from distckpt.state.tensors import is_dtensor, local_part
from distckpt.state.wrappers import Trainable

log = logging.getLogger("distckpt")


class Share(NamedTuple):
    """What one rank adds to a parameter's fingerprint. Replicas give equal shares, which count once."""

    name: str
    kind: str  # dtype and shape
    where: str
    term: int


def left_out(trainable: Trainable, view: ModuleView, *, rebase: bool = False) -> set[str]:
    """The frozen parameters that still have the values that they had at the last `rebase`, or when first seen."""
    trainable.saved.update(name for name, p in view.parameters.items() if p.requires_grad or not _has_values(p))
    before, names = dict(trainable.frozen), (view.parameters.keys() & view.state.keys()) - trainable.saved
    names |= {name for name, weight in view.scales.items() if weight in names} - trainable.saved
    _measure(trainable.frozen, view, names)
    changed = set()
    for name in () if rebase else names & before.keys():
        old, new = before[name], trainable.frozen[name]
        # All ranks see a new version alike, also those whose shard is empty.
        if old.term != new.term or (old.version != new.version and is_dtensor(view.parameters.get(name))):
            changed.add(name)
    if changed:
        log.info("%d frozen parameters, such as %s, have changed: saving them from now on", len(changed), min(changed))
    trainable.saved |= changed
    return names - changed


def shares(module: object, view: ModuleView, keys: Mapping[str, str]) -> list[Share]:
    """`keys` has the names to measure, each with its key in the manifest."""
    known = module.frozen if isinstance(module, Trainable) else {}
    _measure(known, view, keys)
    return measured_shares(known, keys)


def measured_shares(known: dict[str, Any], keys: Mapping[str, str]) -> list[Share]:
    """From what `left_out` has just measured."""
    return [Share(keys[name], *known[name][-3:]) for name in sorted(keys)]


class _Measure(NamedTuple):
    version: int
    samples: tuple[int, ...]  # show the changes that leave the version alone: through `.data`, or by a fused optimizer
    places: list[object]  # show a replacement, whose version and samples may be those of the original
    dtype: torch.dtype
    shape: torch.Size
    kind: str
    where: str
    term: int


def _measure(known: dict[str, Any], view: ModuleView, names: Collection[str]) -> None:
    """Goes over a whole parameter only if it may have changed, so that a save's cost does not grow with the base."""
    parameters = {name: view.parameters.get(name, view.state[name]) for name in names}
    parts = {name: list(plain_parts(parameter)) for name, parameter in parameters.items()}
    held = [tensor for each in parts.values() for _, tensor, _ in each]
    samples = iter(fingerprints(held, [True] * len(held)))
    stale = {}
    for name, parameter in parameters.items():
        inner = [tensor for _, tensor, _ in parts[name]] if is_wrapper(parameter) else []
        version = sum(map(internals.version_of, (parameter, *inner)))
        # Not of scales, which `state_dict` may make anew at each call.
        places = [lasting_place_of(tensor) for _, tensor, _ in parts[name]] if name in view.parameters else []
        stamp = version, tuple(next(samples) for _ in parts[name]), places, parameter.dtype, parameter.shape
        if name not in known or known[name][: len(stamp)] != stamp:
            stale[name] = stamp
    blocks = [(tensor, offsets) for name in stale for _, tensor, offsets in parts[name]]
    terms = iter(fingerprint_shares([tensor for tensor, _ in blocks], [offsets for _, offsets in blocks]))
    for name, stamp in stale.items():
        parameter = parameters[name]
        term = sum(next(terms) * _weight_of(part) for part, _, _ in parts[name]) % 2**64
        kind, where = f"{parameter.dtype} {tuple(parameter.shape)}", str(local_part(parameter)[1])
        known[name] = _Measure(*stamp, kind, where, term)


def _weight_of(part: str) -> int:
    """An odd number that keeps the inner tensors of a subclass apart. An ordinary tensor is its one nameless part."""
    return xxh3_64_intdigest(part.encode()) | 1 if part else 1


def _has_values(parameter: torch.Tensor) -> bool:
    return not (torch.nn.parameter.is_lazy(parameter) or parameter.is_meta) and parameter.layout is torch.strided


def totals(all_shares: Iterable[Share]) -> dict[str, str]:
    sums: dict[str, tuple[str, int]] = {}
    for name, kind, _, term in sorted(set(all_shares)):
        sums[name] = kind, (sums.get(name, (kind, 0))[1] + term) % 2**64
    return {name: xxh3_64_hexdigest(f"{kind} {total}".encode()) for name, (kind, total) in sums.items()}
