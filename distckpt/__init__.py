"""A fast, exact checkpoint manager for distributed PyTorch training."""

import logging
from importlib import import_module
from typing import TYPE_CHECKING, Any

from distckpt.redaction import redact_record
from distckpt.version import __version__ as __version__

if TYPE_CHECKING:
    from distckpt.checkpointer.pending import PendingSave as PendingSave
    from distckpt.data import ResumableLoader as ResumableLoader
    from distckpt.errors import CheckpointError as CheckpointError
    from distckpt.errors import CheckpointNotFoundError as CheckpointNotFoundError
    from distckpt.errors import CorruptCheckpointError as CorruptCheckpointError
    from distckpt.errors import DivergedError as DivergedError
    from distckpt.errors import InvalidArgumentError as InvalidArgumentError
    from distckpt.errors import PeerError as PeerError
    from distckpt.errors import Preempted as Preempted
    from distckpt.errors import StateMismatchError as StateMismatchError
    from distckpt.errors import UnreachableError as UnreachableError
    from distckpt.errors import UnsupportedValueError as UnsupportedValueError
    from distckpt.manager import CheckpointManager as CheckpointManager
    from distckpt.monitor.events import Event as Event
    from distckpt.policy import Keep as Keep
    from distckpt.restore.checkpoint import Checkpoint as Checkpoint
    from distckpt.restore.checkpoint import open_checkpoint as open_checkpoint
    from distckpt.restore.follow import follow as follow
    from distckpt.run.catalog import CheckpointInfo as CheckpointInfo
    from distckpt.run.run import list_checkpoints as list_checkpoints
    from distckpt.standalone import load_checkpoint as load_checkpoint
    from distckpt.standalone import save_checkpoint as save_checkpoint
    from distckpt.state.wrappers import PerRank as PerRank
    from distckpt.state.wrappers import Trainable as Trainable
    from distckpt.state.wrappers import register_wrapper as register_wrapper
    from distckpt.tensors.pieces import Piece as Piece
    from distckpt.values.objects.registry import register_type as register_type
    from distckpt.weights import LoadReport as LoadReport
    from distckpt.weights import load_weights as load_weights
    from distckpt.weights import match_suffixes as match_suffixes
    from distckpt.weights import register_scheme as register_scheme

# Imported on first use, so that listing checkpoints does not wait for torch.
_HOMES = {
    "ResumableLoader": "data",
    "CheckpointError": "errors",
    "CheckpointNotFoundError": "errors",
    "CorruptCheckpointError": "errors",
    "DivergedError": "errors",
    "InvalidArgumentError": "errors",
    "PeerError": "errors",
    "Preempted": "errors",
    "StateMismatchError": "errors",
    "UnreachableError": "errors",
    "UnsupportedValueError": "errors",
    "CheckpointInfo": "run.catalog",
    "list_checkpoints": "run.run",
    "CheckpointManager": "manager",
    "save_checkpoint": "standalone",
    "load_checkpoint": "standalone",
    "Event": "monitor.events",
    "Keep": "policy",
    "Checkpoint": "restore.checkpoint",
    "open_checkpoint": "restore.checkpoint",
    "follow": "restore.follow",
    "PendingSave": "checkpointer.pending",
    "register_type": "values.objects.registry",
    "Piece": "tensors.pieces",
    "PerRank": "state.wrappers",
    "Trainable": "state.wrappers",
    "register_wrapper": "state.wrappers",
    "LoadReport": "weights",
    "load_weights": "weights",
    "match_suffixes": "weights",
    "register_scheme": "weights",
}
__all__ = sorted(_HOMES)

logging.getLogger("distckpt").addFilter(redact_record)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'distckpt' has no attribute {name!r}")
    return getattr(import_module(f"distckpt.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
