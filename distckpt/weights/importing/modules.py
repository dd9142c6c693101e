"""Weights that have been matched with a module, as the tree of that module."""

from collections.abc import Mapping
from typing import Any

from distckpt.format.nodes import ModuleFields
from distckpt.weights.importing.encoder import FileEncoder
from distckpt.weights.match import WeightMatch


def matched_fields(encoder: FileEncoder, match: WeightMatch, values: Mapping[str, Any], path: str) -> ModuleFields:
    """`values` has the value for each name that the match uses."""
    return {
        "state": {name: encoder.plain(values[name], f"{path}/{name}") for name in match.used},
        "metadata": encoder.plain(dict(match.weights.metadata), f"{path}/metadata"),
        "ddp": {},
        "matched": ["list", *sorted(match.handed)],
    }
