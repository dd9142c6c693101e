"""Bounds on what a file may describe, so that a small file cannot take long or take much memory.

Each is far above what a real checkpoint needs. The checks raise ValueError, to which the reader adds the file's name.
"""

from collections.abc import Sequence
from typing import Any

MOST_DIMENSIONS = 64  # as in torch's own kernels
LONGEST_NAME = 4096
MOST_KEY_PARTS = 1000  # of a tuple that is a dict's key
MOST_ARGUMENTS = 256  # of one call in a pickle
MOST_CLASSES = 10_000  # in one pickle
MOST_REPEATED_BYTES = 128 << 20  # that a stride of 0 adds to a tensor


def check_shape(shape: Sequence[Any]) -> None:
    """Also for strides and offsets. Call it before any arithmetic on them."""
    if len(shape) > MOST_DIMENSIONS:
        raise ValueError(f"a tensor has {len(shape):,} dimensions, and the most is {MOST_DIMENSIONS}")
    if not all(type(number) is int and 0 <= number < 2**63 for number in shape):
        raise ValueError("a tensor's shape or stride is not made of natural numbers")


def checked_name(name: str) -> str:
    """Matching a name takes time by the square of its length."""
    if len(name) > LONGEST_NAME:
        raise ValueError(f"the name {name[:40]!r}... has {len(name):,} characters, and the most is {LONGEST_NAME}")
    return name


def check_inflation(name: str, compressed: int, inflated: int) -> None:
    """For a member of a zip file that is parsed. Real pickles shrink to about a tenth."""
    if inflated > (256 << 10) + 32 * compressed:
        raise ValueError(f"its {name} inflates from {compressed:,} to {inflated:,} bytes, which no checkpoint's does")


def check_expansion(pickled: int, expanded: int) -> None:
    """`expanded` is the memory that a pickle's values take if each mention of a value is a copy of it."""
    if expanded > (64 << 20) + 128 * pickled:
        raise ValueError(
            f"it mentions the same values so often that its {pickled:,} bytes stand for more than {expanded:,}"
        )
