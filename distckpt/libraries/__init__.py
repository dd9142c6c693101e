"""What distckpt knows of other libraries' modules: a file each, with all the private names of that library.

To add one, subclass `Library` in a new file, and put an instance into `LIBRARIES`.
"""

from collections.abc import Iterable
from functools import lru_cache

import torch

from distckpt.errors import UnsupportedValueError
from distckpt.libraries import (
    bitsandbytes,
    deepspeed,
    peft,
    sentence_transformers,
    torchdata,
    torchmetrics,
    transformers,
)
from distckpt.libraries.base import Library
from distckpt.tensors.internals import lineage

# They are asked in this order, so one that builds on another comes before it.
LIBRARIES: tuple[Library, ...] = (
    sentence_transformers.SentenceTransformers(),
    peft.Peft(),
    transformers.Transformers(),
    bitsandbytes.BitsAndBytes(),
    torchmetrics.TorchMetrics(),
    deepspeed.DeepSpeed(),
    torchdata.TorchData(),
)


def libraries_of(objects: Iterable[object]) -> tuple[Library, ...]:
    """The libraries that know the class of any of `objects`."""
    return _libraries_of(frozenset(map(lineage, set(map(type, objects)))))


def refuse_unsupported(objects: Iterable[object], parameter: torch.Tensor | None = None) -> None:
    """`parameter` is one of a module's, which may show that an engine has taken the module over."""
    refusals = [library.refusal for library in libraries_of(objects) if library.refusal]
    if deepspeed.is_partitioned(parameter):
        refusals.append(deepspeed.DeepSpeed.refusal)
    if refusals:
        raise UnsupportedValueError(refusals[0])


@lru_cache(maxsize=256)  # each save asks again
def _libraries_of(lineages: frozenset[tuple[str, ...]]) -> tuple[Library, ...]:
    names = {name for each in lineages for name in each}
    return tuple(library for library in LIBRARIES if not names.isdisjoint(library.classes))
