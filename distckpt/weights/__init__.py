"""Other people's checkpoints: where they are, what format they have, and how their names fit a model."""

from distckpt.weights.fetch.schemes import is_fetched, register_scheme
from distckpt.weights.formats.opaque import Opaque
from distckpt.weights.load import import_state, load_weights
from distckpt.weights.report import LoadReport
from distckpt.weights.request import match_suffixes
from distckpt.weights.source import Source, open_source

__all__ = [
    "LoadReport",
    "Opaque",
    "Source",
    "import_state",
    "is_fetched",
    "load_weights",
    "match_suffixes",
    "open_source",
    "register_scheme",
]
