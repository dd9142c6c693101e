"""Folders with a file for each part of a training run: the Trainer's `checkpoint-N`, and accelerate's `save_state`."""

import json
import posixpath
import re
from collections.abc import Callable
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from distckpt.errors import CorruptCheckpointError
from distckpt.weights.formats import dcp
from distckpt.weights.formats.blobs import Blob, parsing
from distckpt.weights.formats.files import RUN_FILES, WEIGHTS_FILES, Files, files_beside, read_files

FORMAT = "training-folder"
TRAINER_STATE = "trainer_state"
GENERATORS = "rng_by_rank"

_TRAINER_STATE_FILE = "trainer_state.json"
_MARKS = (_TRAINER_STATE_FILE, "optimizer.pt", "optimizer.bin", "random_states_0.pkl")
_GENERATOR_FILE = re.compile(r"rng_state\.pth|rng_state_(\d+)\.pth|random_states_(\d+)\.pkl")
# accelerate numbers the objects of each kind. In a name, {n} is the number, and {suffix} is "", "_1", "_2" and so on.
_PARTS = {
    "model{suffix}": (
        "pytorch_model_fsdp{suffix}.bin",
        "pytorch_model_fsdp_{n}/.metadata",
        "model{suffix}.safetensors",
        "pytorch_model{suffix}.bin",
    ),
    "optimizer{suffix}": ("optimizer{suffix}.pt", "optimizer{suffix}.bin", "optimizer_{n}/.metadata"),
    "scheduler{suffix}": ("scheduler{suffix}.pt", "scheduler{suffix}.bin"),
    "scaler{suffix}": ("scaler{suffix}.pt",),
    "dataloader{suffix}": ("dl_state_dict{suffix}.bin",),
    "custom_checkpoint_{n}": ("custom_checkpoint_{n}.pkl",),
}

Has = Callable[[str], bool]


def is_training_folder(has: Has) -> bool:
    """Not if the folder says by itself which file has the whole run, as DCP's, fvcore's and Lightning's do."""
    return any(map(has, _MARKS)) and not any(map(has, RUN_FILES))


def generator_files(rank: int) -> list[str]:
    """The names under which a rank may have saved its random state."""
    return [f"rng_state_{rank}.pth", f"random_states_{rank}.pkl", *(["rng_state.pth"] if rank == 0 else [])]


def training_files(folder: object, has: Has, get: Callable[[str], Path]) -> Files:
    """All files of the run. `has` says whether the folder has a file, and `get` where that is on this machine."""
    if has("training_args.bin") and not has(_TRAINER_STATE_FILE):  # the Trainer writes these first and last
        raise CorruptCheckpointError(
            f"{folder} lacks {_TRAINER_STATE_FILE}, so the Trainer was stopped while saving it. Take the one before."
        )
    files: Files = {}
    for main in _main_files(has).values():
        files |= {_beside(main, name): path for name, path in _part(main, get).items()}
    by_rank = (next(filter(has, generator_files(rank)), "") for rank in count())
    names = [*takewhile(bool, by_rank), *filter(has, [_TRAINER_STATE_FILE])]
    return files | {name: get(name) for name in names}


def read_training_files(files: Files) -> dict[str, Any]:
    """The parts by name, as if they had been saved in one dict."""
    tree: dict[str, Any] = {}
    for name, main in _main_files(files.__contains__).items():
        kind, value = read_files(_part(main, files.__getitem__))
        tree[name] = next(iter(value.values())) if kind == dcp.FORMAT and len(value) == 1 else value  # {"model": ...}
    if _TRAINER_STATE_FILE in files:
        with parsing(files[_TRAINER_STATE_FILE]):
            tree[TRAINER_STATE] = json.loads(Blob.of_file(files[_TRAINER_STATE_FILE]).read())
    tree[GENERATORS] = {}
    for name, path in files.items():
        if match := _GENERATOR_FILE.fullmatch(name):
            tree[GENERATORS][int(match[1] or match[2] or 0)] = read_files({name: path})[1]
    return tree


def _main_files(has: Has) -> dict[str, str]:
    """For each part that the folder has, the name of its main file."""
    found = {}
    for part, patterns in _PARTS.items():
        for number in count():
            fields = {"n": number, "suffix": f"_{number}" if number else ""}
            name, options = part.format(**fields), [pattern.format(**fields) for pattern in patterns]
            if name == "model":  # what FSDP saved, else what `load_weights` would take
                options = [*options[:2], *WEIGHTS_FILES]
            if not (main := next(filter(has, options), None)):
                break
            found[name] = main
    return found


def _part(main: str, get: Callable[[str], Path]) -> Files:
    """The files of one part, by their names beside its main file."""
    return files_beside(get(main), lambda name: get(_beside(main, name)), posixpath.basename(main))


def _beside(main: str, name: str) -> str:
    return posixpath.join(posixpath.dirname(main), name)
