"""Find the tensors that hold a NaN or an infinity, in the staged bytes and off the training thread."""

from collections.abc import Iterable, Set
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distckpt.errors import DivergedError
from distckpt.format.dtypes import ITEM_SIZES
from distckpt.format.shard import WINDOW
from distckpt.save.plan import Plan, PlannedShard
from distckpt.wording import abridged

# The bytes of one real number, and the bits of its positive infinity. Those of a positive NaN are a larger integer.
_INFINITIES = {
    "float16": (2, 0x7C00),
    "bfloat16": (2, 0x7F80),
    "float32": (4, 0x7F80_0000),
    "float64": (8, 0x7FF0_0000_0000_0000),
    "complex32": (2, 0x7C00),
    "complex64": (4, 0x7F80_0000),
    "complex128": (8, 0x7FF0_0000_0000_0000),
}


@dataclass(frozen=True)
class NonFinite:
    tensor: str
    has_diverged: bool


def divergence_in(found: Iterable[NonFinite], step: int) -> DivergedError | None:
    names = tuple(dict.fromkeys(each.tensor for each in found if each.has_diverged))
    if not names:
        return None
    message = (
        f"training has diverged by step {step}: {abridged(names)} turned NaN or infinite. The sound checkpoints are "
        "kept: resume(), or a restart, goes back to the last"
    )
    return DivergedError(message, step, names)


class _Stretch(NamedTuple):
    """Tensors of one dtype that lie end to end in a window of a shard, and so are looked at together."""

    dtype: str
    parts: list[tuple[str, int, int]]  # a tensor's name, and where its bytes begin and end in the window


_Windows = dict[int, list[_Stretch]]  # by where each begins in the shard's data


class FiniteScan:
    """Looks at some tensors of one plan, given by their names. The threads that hash use it."""

    def __init__(self, plan: Plan, parameters: Set[str], must_be_finite: Set[str], others: Set[str]) -> None:
        self.plan = plan
        self._parameters = parameters
        self._must_be_finite = must_be_finite
        self._others = others
        self._windows: dict[tuple[int, bool], tuple[PlannedShard, _Windows]] = {}  # by the shard's id

    def look(self, shard: PlannedShard, at: int, window: memoryview, *, for_save: bool) -> list[NonFinite]:
        """A snapshot needs to know only of its parameters. Retention also asks about buffers and moments."""
        if not shard.segments:
            return []
        if (key := (id(shard), for_save)) not in self._windows:
            wanted = self._parameters | self._others if for_save else self._parameters
            self._windows[key] = shard, self._find_stretches(shard, wanted)
        names = (name for stretch in self._windows[key][1].get(at, ()) for name in _nonfinite_in(stretch, window))
        return [NonFinite(name, name in self._must_be_finite) for name in names]

    def _find_stretches(self, shard: PlannedShard, wanted: Set[str]) -> _Windows:
        windows: _Windows = {}
        for segment in shard.segments:
            name, dtype, _, _ = self.plan.tensors[segment.tensor]
            if dtype not in _INFINITIES or name not in wanted or segment.start == segment.stop:
                continue
            end = segment.offset + (segment.stop - segment.start) * ITEM_SIZES[dtype]
            for at in range(segment.offset // WINDOW * WINDOW, end, WINDOW):
                start, stop, stretches = max(segment.offset - at, 0), min(end - at, WINDOW), windows.setdefault(at, [])
                if not stretches or stretches[-1].dtype != dtype or stretches[-1].parts[-1][2] != start:
                    stretches.append(_Stretch(dtype, []))
                stretches[-1].parts.append((name, start, stop))
        return windows


def _nonfinite_in(stretch: _Stretch, window: memoryview) -> list[str]:
    if _is_finite(window[stretch.parts[0][1] : stretch.parts[-1][2]], stretch.dtype):
        return []
    return [name for name, start, stop in stretch.parts if not _is_finite(window[start:stop], stretch.dtype)]


def _is_finite(data: memoryview, dtype: str) -> bool:
    """By integers, since NumPy has no bfloat16, and torch would start a second pool of threads beside training's."""
    size, infinity = _INFINITIES[dtype]
    negative_infinity = infinity | 1 << (8 * size - 1)
    signed, unsigned = np.frombuffer(data, f"<i{size}"), np.frombuffer(data, f"<u{size}")
    return int(signed.max()) < infinity and int(unsigned.max()) < negative_infinity
