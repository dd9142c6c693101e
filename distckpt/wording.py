"""Pieces of messages."""

from collections.abc import Sequence

SHOWN = 5


def abridged(names: Sequence[str]) -> str:
    """The first few names, and how many more there are."""
    more = f" and {len(names) - SHOWN} more" if len(names) > SHOWN else ""
    return ", ".join(names[:SHOWN]) + more
