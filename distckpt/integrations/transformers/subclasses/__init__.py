"""What libraries add to the Trainer: a file for each, and a line in `_KNOWN`."""

from typing import Any

from distckpt.integrations.transformers.subclasses.base import Subclass
from distckpt.integrations.transformers.subclasses.sentence_transformers import SentenceTransformersSubclass
from distckpt.integrations.transformers.subclasses.trl import TrlSubclass

_KNOWN = (TrlSubclass, SentenceTransformersSubclass)


def subclass_of(trainer: Any) -> Subclass:
    packages = {cls.__module__.partition(".")[0] for cls in type(trainer).__mro__}
    return next((known for known in _KNOWN if known.package in packages), Subclass)(trainer)
