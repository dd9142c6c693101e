"""The parameters that `Trainable` leaves out, and the fingerprints that stand for them."""

import logging
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import nn
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from distckpt.state.models.modules import ModuleView
from distckpt.state.wrappers import Trainable
from distckpt.tensors import internals
from distckpt.tensors.fingerprints import fingerprints
from distckpt.tensors.holdings import boxes_of
from distckpt.tensors.identity import lasting_place_of
from distckpt.tensors.stored_fingerprints import fingerprint_shares
from distckpt.tensors.subclasses import is_wrapper, plain_parts

log = logging.getLogger("distckpt")


class Share(NamedTuple):
    """What one rank adds to a parameter's fingerprint. Replicas give equal shares, which count once."""

    name: str
    kind: str  # dtype and shape
    where: str
    term: int


@dataclass(frozen=True)
class FrozenChange:
    """A rank has seen frozen parameters change. All ranks must save them, also those whose part is as it was."""

    path: str
    names: list[str]


def left_out(trainable: Trainable, view: ModuleView, *, rebase: bool = False, quick: bool = False) -> set[str]:
    """The frozen parameters that still have the values that they had at the last `rebase`, or when first seen.

    All are hashed whole, since a write through `.data` leaves no other trace. With `quick`, for a snapshot, the weights
    of linear and convolutional layers are only sampled: they are most of a base, and nobody writes a few rows of those.
    """
    trainable.saved.update(name for name, p in view.parameters.items() if p.requires_grad or not _has_values(p))
    trainable.saved.update(view.always_saved())
    before, names = dict(trainable.frozen), (view.parameters.keys() & view.state.keys()) - trainable.saved
    names |= {name for name, weight in view.scales.items() if weight in names} - trainable.saved
    _measure(trainable.frozen, view, names, _layer_weights(view) if quick else ())
    compared = () if rebase else names & before.keys()
    changed = {name for name in compared if before[name].term != trainable.frozen[name].term}
    if changed:
        log.info("%d frozen parameters, such as %s, have changed: saving them from now on", len(changed), min(changed))
    trainable.saved |= changed
    trainable.changed |= changed
    return names - changed


def changes_in(trainables: Mapping[str, Trainable]) -> list[FrozenChange]:
    """This rank's messages. `trainables` are those of a state, by path."""
    return [FrozenChange(path, sorted(each.changed)) for path, each in trainables.items() if each.changed]


def save_from_now_on(trainables: Mapping[str, Trainable], changes: Iterable[FrozenChange]) -> None:
    """`changes` are those of all ranks."""
    for change in changes:
        if trainable := trainables.get(change.path):
            trainable.saved.update(change.names)
            trainable.changed.clear()


def shares(module: object, view: ModuleView, keys: Mapping[str, str]) -> list[Share]:
    """`keys` has the names to measure, each with its key in the manifest."""
    known = module.frozen if isinstance(module, Trainable) else {}
    _measure(known, view, keys, ())
    return measured_shares(known, keys)


def measured_shares(known: dict[str, Any], keys: Mapping[str, str]) -> list[Share]:
    """From what `left_out` has just measured."""
    return [Share(keys[name], *known[name][-3:]) for name in sorted(keys)]


class _Stamp(NamedTuple):
    """What tells of most changes at a cost that does not grow with the tensor."""

    version: int
    samples: tuple[int, ...]  # show the changes that leave the version alone: through `.data`, or by a fused optimizer
    places: list[object]  # show a replacement, whose version and samples may be those of the original
    dtype: torch.dtype
    shape: torch.Size


class _Measure(NamedTuple):
    stamp: _Stamp
    hashes: tuple[int, ...]
    kind: str
    where: str
    term: int


def _measure(known: dict[str, Any], view: ModuleView, names: Collection[str], sampled: Collection[str]) -> None:
    """The term takes far longer than a hash, so it is computed only for a parameter that may have changed."""
    parameters = {name: view.parameters.get(name, view.state[name]) for name in names}
    parts = {name: list(plain_parts(parameter)) for name, parameter in parameters.items()}
    tensors = {name: [tensor for _, tensor, _ in each] for name, each in parts.items()}
    samples, hashes = _fingerprints(tensors, tensors, [name for name in tensors if name not in sampled])
    stamps = {}
    for name in tensors:
        parameter = parameters[name]
        version = sum(map(internals.version_of, (parameter, *(tensors[name] if is_wrapper(parameter) else ()))))
        # Not of scales, which `state_dict` may make anew at each call.
        places = list(map(lasting_place_of, tensors[name])) if name in view.parameters else []
        stamps[name] = _Stamp(version, samples[name], places, parameter.dtype, parameter.shape)
    restamped = {name for name in stamps if name not in known or known[name].stamp != stamps[name]}
    hashes |= _fingerprints(tensors, (), restamped - hashes.keys())[1]
    stale = [name for name in hashes if name in restamped or known[name].hashes != hashes[name]]

    blocks = [(tensor, offsets) for name in stale for _, tensor, offsets in parts[name]]
    terms = iter(fingerprint_shares([tensor for tensor, _ in blocks], [offsets for _, offsets in blocks]))
    for name in stale:
        parameter = parameters[name]
        term = sum(next(terms) * _weight_of(part) for part, _, _ in parts[name]) % 2**64
        kind = f"{parameter.dtype} {tuple(parameter.shape)}"
        where = str([box.offsets for _, box in boxes_of(parameter)])
        known[name] = _Measure(stamps[name], hashes[name], kind, where, term)


def _fingerprints(
    tensors: Mapping[str, list[torch.Tensor]], sampled: Collection[str], whole: Collection[str]
) -> tuple[dict[str, tuple[int, ...]], dict[str, tuple[int, ...]]]:
    """Those of the `sampled` names and those of the `whole` ones, with one wait for the device."""
    samples, wholes = ([tensor for name in names for tensor in tensors[name]] for names in (sampled, whole))
    found = iter(fingerprints(samples + wholes, [True] * len(samples) + [False] * len(wholes)))
    of_samples = {name: tuple(islice(found, len(tensors[name]))) for name in sampled}
    return of_samples, {name: tuple(islice(found, len(tensors[name]))) for name in whole}


def _layer_weights(view: ModuleView) -> set[str]:
    """Those of linear and convolutional layers, with their scales. Not one that is also an embedding's table."""
    layers = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d
    owners = {name: view.modules.get(name[: name.rfind(".") + 1]) for name in view.parameters}
    others = {id(view.parameters[name]) for name, owner in owners.items() if not isinstance(owner, layers)}
    names = {name for name, parameter in view.parameters.items() if id(parameter) not in others}
    return names | {name for name, weight in view.scales.items() if weight in names}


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
