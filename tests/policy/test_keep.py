"""Which checkpoints stay."""

import math
import random
from dataclasses import dataclass, field

import pytest

from distckpt import Keep
from distckpt.policy import best, kept, protected


@dataclass
class Saved:
    step: int
    metrics: dict = field(default_factory=dict)
    pinned: bool = False


def scored(*losses):
    return [Saved(10 * n, {} if loss is None else {"loss": loss}) for n, loss in enumerate(losses, 1)]


def test_the_union_of_the_rules_and_the_pinned_stay():
    checkpoints = scored(5, 1, 5, 5, 5, 5, 5, 5, 5)
    checkpoints[0].pinned = True
    keep = Keep(last=2, every=50, best=1, metric="loss", mode="min")
    assert protected(keep, checkpoints) == {0, 1, 4}
    assert kept(keep, checkpoints) == {0, 1, 4, 7, 8}
    assert protected(None, checkpoints) == {0}


@pytest.mark.parametrize("keep", [None, Keep(), Keep(metric="loss", mode="min")])
def test_without_a_rule_everything_stays(keep):
    assert kept(keep, scored(1, 2, 3), damaged={1}) == {0, 1, 2}


def test_newest_means_last_committed():
    assert kept(Keep(last=2), [Saved(100), Saved(200), Saved(300), Saved(150)]) == {2, 3}
    assert kept(Keep(every=100), [Saved(100), Saved(250), Saved(150)]) == {0, 2}


def test_a_missing_or_nan_metric_is_never_best_and_ties_go_to_the_earlier():
    checkpoints = scored(math.nan, 2, None, 1, 2, 1, math.inf)
    assert best(checkpoints, "loss", "min") == [3, 5, 1, 4, 6]
    assert best(checkpoints, "loss", "max") == [6, 1, 4, 3, 5]


def test_a_damaged_checkpoint_takes_no_slot_and_goes_when_a_good_one_would():
    assert kept(Keep(last=2), scored(1, 1, 1, 1, 1), damaged={0, 3, 4}) == {1, 2, 3, 4}
    assert kept(Keep(best=1, metric="loss", mode="min"), scored(1, 2, 3, 4), damaged={0, 2}) == {0, 1, 3}


def test_damage_never_costs_a_good_checkpoint_its_place():
    draw = random.Random(0)
    for _ in range(300):
        checkpoints = scored(*draw.choices([None, math.nan, 1, 2, 3], k=draw.randrange(9)))
        keep = Keep(draw.choice([None, 1, 3]), draw.choice([None, 30]), draw.choice([1, 2]), "loss", "max")
        good = [index for index in range(len(checkpoints)) if draw.random() < 0.6]
        staying = kept(keep, checkpoints, set(range(len(checkpoints))) - set(good))
        assert staying >= kept(keep, checkpoints) | set(good[-(keep.last or 1) :])


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"last": 0}, ValueError),
        ({"every": -1}, ValueError),
        ({"last": True}, TypeError),
        ({"last": 2.0}, TypeError),
        ({"best": 1}, ValueError),
        ({"best": 1, "metric": "loss"}, ValueError),
        ({"best": 1, "mode": "min"}, ValueError),
        ({"best": 1, "metric": "loss", "mode": "lowest"}, ValueError),
        ({"best": 1, "metric": len, "mode": "min"}, TypeError),
    ],
)
def test_a_rule_that_makes_no_sense_is_refused(options, error):
    with pytest.raises(error, match="Keep"):
        Keep(**options)


@pytest.mark.parametrize(
    ("last", "losses", "staying"),
    [(3, [1, 2, 2, 2, 2], {0, 3, 4}), (3, [2, 2, 1, 2, 2], {2, 3, 4}), (1, [2, 1, 2, 2, 2], {1, 4})],
)
def test_the_best_can_count_within_the_last_but_never_displaces_the_newest(last, losses, staying):
    keep = Keep(last=last, best=1, metric="loss", mode="min", best_within_last=True)
    assert kept(keep, scored(*losses)) == staying
