"""Turn one entry of a checkpoint into files for other people."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from distckpt.errors import CheckpointError
from distckpt.publish.folder import earlier_export, plan_switch, split, write_shards
from distckpt.publish.output import Rename, in_the_way, install, local_path, require_room, staging
from distckpt.publish.sources import Location, Step, read_state
from distckpt.publish.writers import Weight, is_ours, total_size, write_pth, write_safetensors
from distckpt.state.lazy import LazyTensor

Progress = Callable[[int, int], None]  # bytes done, and bytes in all

WRITERS = {".safetensors": write_safetensors, ".pth": write_pth, ".pt": write_pth, ".bin": write_pth}
_DTYPES = {
    **dict.fromkeys(["float64", "fp64", "double"], torch.float64),
    **dict.fromkeys(["float32", "fp32", "float"], torch.float32),
    **dict.fromkeys(["float16", "fp16", "half"], torch.float16),
    **dict.fromkeys(["bfloat16", "bf16"], torch.bfloat16),
}


def export(
    source: Location | Sequence[Location],
    out: Location,
    *,
    step: Step = None,
    entry: str | None = None,
    dtype: torch.dtype | str | None = None,
    max_shard_size: int | str = "5GB",
    config: Location | None = None,
    progress: Progress | None = None,
) -> list[Path]:
    """Write one entry's weights as a Hugging Face folder, or as one file if `out` has a file's suffix.

    Returns the files. An earlier export in the same place is replaced; other files are never touched.
    """
    target, limit, dtype = local_path(out), _size(max_shard_size), parse_dtype(dtype)
    if target.suffix in WRITERS and not target.is_dir():
        if config is not None:
            raise CheckpointError(f"a config belongs in a Hugging Face folder, but {target} names a file")
        if target.exists() and not is_ours(target):
            raise in_the_way(target)
        weights = _weights(read_state(source, step, entry), dtype, progress)
        with staging(target.parent) as stage:
            require_room(stage, total_size(weights))
            WRITERS[target.suffix](stage / target.name, weights)
            install(stage, target.parent, [Rename(target.name, target.name)])
        return [target]

    settings = None if config is None else _read_config(config, dtype)
    old = earlier_export(target)
    # A model that is not told to tie its weights looks for each under its own name.
    tie = (settings or {}).get("tie_word_embeddings") is not False
    weights = _weights(read_state(source, step, entry), dtype, progress, tie)
    shards = split(weights, limit)
    replace = []
    with staging(target) as stage:
        require_room(stage, total_size(weights))
        if config is not None:
            (stage / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
            if (target / "config.json").exists():
                if not old and _read_config(target / "config.json", dtype) != settings:
                    raise in_the_way(target / "config.json")
                replace = ["config.json"]
        write_shards(stage, shards)
        files = sorted(target / path.name for path in stage.iterdir())
        install(stage, target, plan_switch(stage, shards, old), replace=replace)
    return files


def publish(
    source: Location | Sequence[Location],
    out: Location,
    *,
    step: Step = None,
    entry: str | None = None,
    dtype: torch.dtype | str | None = None,
    progress: Progress | None = None,
) -> Path:
    """Write the weights and nothing else as `<out>-<first 8 of its sha256>.safetensors`, and return that path.

    `out` may end in `.safetensors` or `.pth`, which chooses the format. In a folder, the file is named `model-...`.
    """
    target, dtype = local_path(out), parse_dtype(dtype)
    if target.is_dir() or os.fspath(out).endswith("/"):
        target /= "model"
    stem, suffix = (target.stem, target.suffix) if target.suffix in WRITERS else (target.name, ".safetensors")
    state = read_state(source, step, entry)
    with staging(target.parent) as stage:
        file, _ = write_hashed(state, stage, stem, suffix, dtype, progress)
        install(stage, target.parent)
    return target.parent / file.name


def write_hashed(
    state: Mapping[str, LazyTensor],
    folder: Path,
    stem: str,
    suffix: str,
    dtype: torch.dtype | None,
    progress: Progress | None,
) -> tuple[Path, str]:
    """Write `<stem>-<hash><suffix>`, and return it with its whole sha256. A failure leaves no file."""
    draft, digest = folder / ".draft", hashlib.sha256()
    weights = _weights(state, dtype, progress)
    require_room(folder, total_size(weights))
    try:
        WRITERS[suffix](draft, weights)
        with draft.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
        return draft.rename(folder / f"{stem}-{digest.hexdigest()[:8]}{suffix}"), digest.hexdigest()
    finally:
        draft.unlink(missing_ok=True)


def parse_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    if dtype is not None and (dtype := _DTYPES.get(str(dtype).lower().removeprefix("torch."))) is None:
        raise CheckpointError("the dtype must be float64, float32, float16 or bfloat16")
    return dtype


def _size(size: int | str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMGT])(I?))?B?", str(size).strip().upper())
    if not match or not float(match[1]):
        raise CheckpointError(f"{size!r} is not a shard size: give a number of bytes, or one like 500MB or 2GiB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " "))


def _weights(
    state: Mapping[str, LazyTensor], dtype: torch.dtype | None, progress: Progress | None, tie: bool = True
) -> dict[str, Weight]:
    if not state:
        raise CheckpointError("there are no tensors to write: choose another entry")
    done = 0

    def advance(nbytes: int) -> None:
        nonlocal done
        done += nbytes
        if progress:
            progress(done, total)

    unique: dict[object, Weight] = {}
    weights = {}
    for name, tensor in state.items():
        # Floats of one byte are quantized values, which mean nothing without their scales.
        converts = tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1
        weight = Weight(name, tensor, dtype if dtype and converts else tensor.dtype, advance)
        weights[name] = unique.setdefault(id(tensor) if tie else name, weight)
    total = total_size(weights)
    return weights


def _read_config(config: Location, dtype: torch.dtype | None) -> dict[str, Any]:
    path = Path(config).expanduser()
    try:
        settings = json.loads((path / "config.json" if path.is_dir() else path).read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(f"cannot read {path} as a model's config.json: {error}") from error
    if not isinstance(settings, dict):
        raise CheckpointError(f"{path} is not a model's config.json: it holds no JSON object")
    # transformers converts what it loads to the dtype that the config names.
    stated = settings.keys() & {"dtype", "torch_dtype"} if dtype else set()
    return settings | dict.fromkeys(stated, str(dtype).removeprefix("torch."))
