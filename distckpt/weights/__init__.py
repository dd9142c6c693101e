"""Other people's checkpoints: where they are, what format they have, and how their names fit a model."""

from distckpt.weights.adoption import adopt
from distckpt.weights.load import load_weights, match_suffixes
from distckpt.weights.pickles import Opaque
from distckpt.weights.report import LoadReport
from distckpt.weights.schemes import is_fetched, register_scheme
from distckpt.weights.source import Source, open_source

__all__ = [
    "LoadReport",
    "Opaque",
    "Source",
    "adopt",
    "is_fetched",
    "load_weights",
    "match_suffixes",
    "open_source",
    "register_scheme",
]
