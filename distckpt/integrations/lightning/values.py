"""Lightning's checkpoint dict as distckpt entries."""

import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.fabric.utilities.data import AttributeDict

import distckpt
from distckpt.extend import PlainValue, check_savable, read_values

_OTHER_KEYS = "distckpt.named"  # the entry that every single checkpoint has
_RNG = "rng"
VALUES = "lightning"  # the entry of a `DistckptCheckpoint` that has the rest of Lightning's checkpoint
NOTES = "distckpt.loop"  # in there: what Lightning's checkpoint lacks
LEFT_OUT = "distckpt.left_out"  # in there: the names of the hyper-parameters that would need pickle, by their key
log = logging.getLogger("distckpt")


def to_entries(checkpoint: Mapping[Any, Any]) -> dict[str, object]:
    """One entry for each key. The keys that cannot name an entry go into one of their own."""
    values = {key: without_annealing(value) for key, value in checkpoint.items()}
    other = {key: values.pop(key) for key in checkpoint if type(key) is not str or key in ("", _RNG, _OTHER_KEYS)}
    return {key: PlainValue(value) for key, value in {**values, _OTHER_KEYS: other}.items()}


def read_checkpoint(path: str) -> dict[str, Any]:
    saved = _open(path)
    if is_of_callback(saved):
        checkpoint: dict[str, Any] = read_values(saved, [VALUES])[VALUES]
        return checkpoint if "state_dict" in checkpoint else checkpoint | {"state_dict": saved.read("model")}
    if _OTHER_KEYS not in saved.entries:
        raise distckpt.StateMismatchError(f"{saved.info.path} is not a Lightning checkpoint: use distckpt.load_weights")
    values = read_values(saved)
    del values[_RNG]
    other = values.pop(_OTHER_KEYS)
    return {**values, **other}


def is_of_callback(saved: distckpt.Checkpoint) -> bool:
    return VALUES in saved.entries and not is_of_plugin(saved)


def is_of_plugin(saved: distckpt.Checkpoint) -> bool:
    return _OTHER_KEYS in saved.entries


def check_hyper_parameters(value: Any, name: str) -> None:
    try:
        check_savable(value, name)
    except distckpt.UnsupportedValueError as error:
        raise type(error)(f"{error}, or leave it out with save_hyperparameters(ignore=[...])") from None


def _open(path: str) -> distckpt.Checkpoint:
    """A link is made before its target is committed. If that never was, the last commit beside it stands in."""
    try:
        return distckpt.open_checkpoint(path)
    except distckpt.CheckpointNotFoundError:
        if not (os.path.islink(path) or (os.path.isdir(path) and Path(path).name.startswith("last"))):
            raise
    found = []
    for sibling in Path(path).absolute().parent.glob(f"*{Path(path).suffix}"):
        with suppress(distckpt.CheckpointError):
            found += distckpt.list_checkpoints(sibling) if sibling.is_dir() else []
    if not found:
        raise distckpt.CheckpointNotFoundError(
            f"the save of {path} never finished, nor did any other: remove it to start afresh"
        )
    newest = max(found, key=lambda info: info.created)
    log.warning("The save of %s never finished: taking %s", path, newest.path)
    return distckpt.open_checkpoint(newest.path)


def without_annealing(value: Any, depth: int = 0) -> Any:
    """The state of SWALR has a function under older torch, which its constructor sets anyway.

    It lies in a list of schedulers' states, or in a callback's state.
    """
    if type(value) is dict and depth < 3:
        kept = {key: item for key, item in value.items() if not (callable(item) and key == "anneal_func")}
        return {key: without_annealing(item, depth + 1) for key, item in kept.items()}
    if type(value) is list and depth == 0:
        return [without_annealing(item, depth + 1) for item in value]
    return value


distckpt.register_type(AttributeDict, dict, AttributeDict)  # as format 1 holds it
