import random

import numpy as np

from distckpt.format.geometry import Box
from distckpt.format.tiling import find_flaw
from tests.state.cuts import split


def test_the_first_flaw_is_the_first_element_that_is_not_counted_once():
    draw, sound = random.Random(0), 0
    for _ in range(500):
        shape = tuple(draw.randint(1, 5) for _ in range(draw.randint(1, 3)))
        cuts = [split(tuple(map(slice, [0] * 3, shape)), draw.randint(1, 6), "boxes", draw) for _ in range(2)]
        chosen = cuts[0][draw.randint(0, 1) :] + cuts[1][: draw.randint(0, 1)]
        counts, boxes = np.zeros(shape, int), []
        for slices in (each for each in chosen if counts[each].size):
            counts[slices] += 1
            boxes.append(Box(tuple(each.start for each in slices), counts[slices].shape))
        flaw, wrong = find_flaw(shape, boxes), np.argwhere(counts != 1)
        sound += flaw is None
        assert (flaw is None) == (not len(wrong))
        assert not flaw or (flaw.element, len(flaw.boxes)) == (tuple(wrong[0]), counts[flaw.element])
    assert 50 < sound < 450
