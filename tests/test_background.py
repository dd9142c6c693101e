"""Making items one ahead of their use."""

import threading
from contextlib import closing

import pytest

from distckpt.background import one_ahead


def test_the_next_item_and_no_later_one_is_made_while_an_item_is_in_use():
    made = [threading.Event() for _ in range(5)]

    def items():
        for number, event in enumerate(made):
            event.set()
            yield number

    seen = []
    for number in one_ahead(items()):
        seen.append(number)
        assert all(event.wait(60) for event in made[: number + 2])
        assert not any(event.is_set() for event in made[number + 2 :])
    assert seen == [0, 1, 2, 3, 4]


def test_after_closing_the_rest_of_the_items_can_be_taken_directly():
    items = (number for number in range(5))
    with closing(one_ahead(items)) as ahead:
        assert next(ahead) == 0
    assert list(items) == [2, 3, 4]


def test_a_failure_is_raised_in_its_place():
    ahead = one_ahead(1 / number for number in (1, 0))
    assert next(ahead) == 1
    with pytest.raises(ZeroDivisionError):
        next(ahead)
