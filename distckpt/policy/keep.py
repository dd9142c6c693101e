"""Which checkpoints to keep. Checkpoints come oldest commit first, and answers are indices into them."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Literal, Protocol


@dataclass(frozen=True)
class Keep:
    """Keep the `last` few checkpoints, those whose step is a multiple of `every`, and the `best` few by `metric`.

    The union is kept, along with the newest and the pinned. With none of the three rules, everything is kept. With
    `best_within_last`, an older best checkpoint takes the place of one of the `last`, though never of the newest.
    """

    last: int | None = None
    every: int | None = None
    best: int | None = None
    metric: str | None = None
    mode: Literal["min", "max"] | None = None
    best_within_last: bool = False

    def __post_init__(self) -> None:
        for name in ("last", "every", "best"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, positive_int(f"Keep's {name}", value))
        if self.metric is not None and not isinstance(self.metric, str):
            raise TypeError(f"Keep's metric must be the name of a metric, not {self.metric!r}")
        if self.mode not in (None, "min", "max"):
            raise ValueError(f"Keep's mode must be 'min' or 'max', not {self.mode!r}")
        if (self.best or self.metric is not None or self.mode) and not (self.metric and self.mode):
            raise ValueError("Ranking needs both a metric and a mode, as in Keep(best=1, metric='loss', mode='min')")

    @property
    def keeps_all(self) -> bool:
        return not (self.last or self.every or self.best)


class Candidate(Protocol):
    @property
    def step(self) -> int: ...
    @property
    def metrics(self) -> Mapping[str, float]: ...
    @property
    def pinned(self) -> bool: ...


def positive_int(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if int(value) < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")
    return int(value)


def best(checkpoints: Sequence[Candidate], metric: str, mode: str) -> list[int]:
    """Best first. A missing or NaN metric is not ranked, and a tie goes to the earlier commit."""
    scores = [saved.metrics.get(metric, math.nan) for saved in checkpoints]
    ranked = (index for index, score in enumerate(scores) if not math.isnan(score))
    return sorted(ranked, key=scores.__getitem__, reverse=mode == "max")


def protected(keep: Keep | None, checkpoints: Sequence[Candidate]) -> set[int]:
    """Those that are pinned, best or due by `every`: a newer checkpoint does not stand in for them."""
    keep = keep or Keep()
    chosen = {i for i, saved in enumerate(checkpoints) if saved.pinned or (keep.every and saved.step % keep.every == 0)}
    if keep.best and keep.metric and keep.mode:
        chosen.update(best(checkpoints, keep.metric, keep.mode)[: keep.best])
    return chosen


def kept(keep: Keep | None, checkpoints: Sequence[Candidate], damaged: Collection[int] = ()) -> set[int]:
    """Those that stay.

    A damaged one takes no place from a good one. It stays for as long as it would if it were good, because its files
    may be on a node that is away.
    """
    if keep is None or keep.keeps_all:
        return set(range(len(checkpoints)))

    good = [index for index in range(len(checkpoints)) if index not in damaged]
    ranked = [checkpoints[index] for index in good]
    last = good[-(keep.last or 1) :]
    holders = best(ranked, keep.metric, keep.mode)[: keep.best] if keep.best and keep.metric and keep.mode else []
    staying = {*last, *(good[position] for position in protected(keep, ranked))}
    if keep.best_within_last:
        best_ones = {good[position] for position in holders}
        displaced = [index for index in last[:-1] if index not in best_ones][: len(best_ones.difference(last))]
        staying -= set(displaced).difference(good[position] for position in protected(keep, ranked))
    if not damaged:
        return staying

    # Whether a damaged one would stay depends only on the good ones that hold a place.
    oldest_of_last = last[0] if len(last) == (keep.last or 1) else -1
    for index in damaged:
        rivals = sorted([index, *(good[position] for position in holders)])
        if index > oldest_of_last or rivals.index(index) in protected(keep, [checkpoints[each] for each in rivals]):
            staying.add(index)
    return staying
