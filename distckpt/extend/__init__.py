"""What an integration with a framework may need beyond the names in `distckpt`. All of it is public."""

from distckpt.checkpointer.rollback import set_job_id
from distckpt.comm.torch_groups import store_of
from distckpt.data.position import LoaderPosition
from distckpt.extend.queue import SaveQueue
from distckpt.extend.requests import request_save
from distckpt.extend.values import check_savable, read_values
from distckpt.redaction import public_url
from distckpt.state.flat import FlatModel, Slice
from distckpt.state.wrappers import OptionalState, PlainValue
from distckpt.values.generators import global_generators

__all__ = [
    "FlatModel",
    "LoaderPosition",
    "OptionalState",
    "PlainValue",
    "SaveQueue",
    "Slice",
    "check_savable",
    "global_generators",
    "public_url",
    "read_values",
    "request_save",
    "set_job_id",
    "store_of",
]
