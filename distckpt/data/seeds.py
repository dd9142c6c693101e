"""One seed for the ranks that share a data set. They take turns at one order, so with two they would miss samples."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from distckpt.data.loader import ResumableLoader


@dataclass(frozen=True)
class LoaderSeed:
    """What a rank tells the others of one loader."""

    path: str
    seed: str  # in decimal, since it may be negative or very large
    has_first_turn: bool


def seeds_of(objects: Iterable[tuple[str, object]]) -> Iterator[LoaderSeed]:
    """`objects` are those of a state, with their paths."""
    for path, obj in objects:
        if isinstance(obj, ResumableLoader) and (turn := obj.turn()) is not None:
            yield LoaderSeed(path, str(obj.seed), turn == 0)


def agree_on_seeds(objects: Iterable[tuple[str, object]], told: Sequence[LoaderSeed]) -> None:
    """Give each loader the lowest rank's seed. `told` is what all ranks have sent, the lowest rank's first.

    Replicas that each go through all the data, as the members of an ensemble do, keep their seeds. They are known by
    the fact that each seed is held both by a rank with the first turn and by one with a later turn.
    """
    for path, obj in objects:
        if isinstance(obj, ResumableLoader) and obj.turn() is not None:
            seeds = [each for each in told if each.path == path]
            first = {each.seed for each in seeds if each.has_first_turn}
            later = {each.seed for each in seeds if not each.has_first_turn}
            if first and later and first != later:
                obj.use_seed(int(seeds[0].seed))
