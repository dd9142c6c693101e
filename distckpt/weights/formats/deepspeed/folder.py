"""Which files make up a checkpoint of DeepSpeed's.

`latest` names a tag, which is a folder. It has a *model file*, with the module's state dict and the counters, and under
ZeRO an *optimizer file* for each rank. Under ZeRO-3 each rank has a model file too, with its part of what is frozen.
"""

import posixpath
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from distckpt.errors import CheckpointError, CheckpointNotFoundError
from distckpt.weights.formats.blobs import Blob, parsing
from distckpt.weights.formats.files import SINGLE, Files, read_files

MODEL_SUFFIX = "mp_rank_00_model_states.pt"
OPTIMIZER_SUFFIX = "mp_rank_00_optim_states.pt"
_LATEST = "latest"
_MOST_RANKS = 1 << 20


def _of_rank(rank: int, suffix: str) -> str:
    return f"zero_pp_rank_{rank}_{suffix}"


_MODEL_FILES = (MODEL_SUFFIX, _of_rank(0, MODEL_SUFFIX))


def is_model_file(name: str) -> bool:
    return posixpath.basename(name) in _MODEL_FILES


def is_zero3(main: str) -> bool:
    return posixpath.basename(main) != MODEL_SUFFIX


def model_file(folder: object, has: Callable[[str], bool], get: Callable[[str], Path], *, is_sure: bool) -> str | None:
    """The first model file of a tag's folder, or of the tag that `latest` names. None if this is not DeepSpeed's.

    With `is_sure`, a folder that has `latest` can be nothing else, so it is an error if that leads nowhere.
    """
    tag = Blob.of_file(get(_LATEST)).read(4096).decode(errors="replace").strip() if has(_LATEST) else ""
    is_inside = not tag.startswith("/") and ".." not in tag.split("/") and tag.isprintable()
    main = next((name for file in _MODEL_FILES if is_inside and has(name := posixpath.join(tag, file))), None)
    if tag and is_sure and not main:
        raise CheckpointNotFoundError(
            f"{folder}: `latest` names {tag!r:.100}, which is no folder of DeepSpeed's there. Name a tag's own folder."
        )
    return main


def deepspeed_files(folder: object, main: str, has: Callable[[str], bool], get: Callable[[str], Path]) -> Files:
    """`main` and the files of all ranks, in their order. Those of other nodes may be absent here."""
    tag, path = posixpath.dirname(main), get(main)
    with parsing(path):
        saved = read_files({SINGLE: path})[1]
        _refuse_model_parallelism(saved, folder)
        if not saved.get("param_shapes") and not is_zero3(main):
            return {main: path}
        if not 0 < (world := saved["dp_world_size"]) <= _MOST_RANKS:
            raise ValueError(f"it names {world} ranks")

    def of_ranks(suffix: str, prefix: str = "") -> list[str]:
        return [posixpath.join(tag, prefix + _of_rank(rank, suffix)) for rank in range(world)]

    names = of_ranks(MODEL_SUFFIX)[1:] if is_zero3(main) and saved.get("frozen_param_shapes") else []
    if saved.get("param_shapes"):
        in_bfloat16 = of_ranks(OPTIMIZER_SUFFIX, "bf16_")
        names += in_bfloat16 if has(in_bfloat16[0]) or has(in_bfloat16[-1]) else of_ranks(OPTIMIZER_SUFFIX)
    return {main: path} | {name: get(name) for name in names}


def _refuse_model_parallelism(saved: Mapping[str, Any], folder: object) -> None:
    """Only the model's own code knows how such parts fit together."""
    if saved["module"] is None:
        kind = "pipeline parallelism"
    elif "ds_autoep_layers" in saved or any("deepspeed_moe." in name for name in saved["module"]):
        kind = "expert parallelism (MoE)"
    elif saved.get("mp_world_size", 1) > 1:
        kind = "tensor or sequence parallelism"
    else:
        return
    raise CheckpointError(
        f"DeepSpeed wrote {folder} with {kind}, and distckpt reads only its data-parallel checkpoints. "
        "Load it with DeepSpeed, and save the whole model's weights."
    )
