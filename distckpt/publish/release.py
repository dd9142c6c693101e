"""Turn one entry of a checkpoint into files for other people."""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from distckpt.errors import CheckpointError
from distckpt.publish.contents import CONFIG, Contents, add_model, read_config
from distckpt.publish.folder import earlier_export, plan_switch, split, write_shards
from distckpt.publish.output import Rename, in_the_way, install, local_path, require_room, staging
from distckpt.publish.sources import Location, Step, as_list, description_of, open_any, read_state, state_of
from distckpt.publish.tokenizer import kept_tokenizer
from distckpt.publish.writers import Weight, is_ours, total_size, write_pth, write_safetensors
from distckpt.sizes import parse_size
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
    config: Location | Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> list[Path]:
    """Write one entry's weights as a Hugging Face folder, or as one file if `out` has a file's suffix.

    A run of a transformers or PEFT model gives the folder that its `save_pretrained` would. `config`, a path or a
    dict, takes the place of the run's own.

    Returns the files that were written. An earlier export in the same place is replaced; other files are never
    touched.
    """
    target, limit, dtype = local_path(out), parse_size(max_shard_size, "shard size"), parse_dtype(dtype)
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

    settings = None if config is None else read_config(config, dtype)
    opened, contents = open_any(source, step), Contents(target)
    state = state_of(opened, entry)
    add_model(contents, state, description_of(opened, entry, state), settings, dtype)
    old = [] if contents.adapters else earlier_export(target)
    if settings is not None:
        contents.put_config(CONFIG, settings, ours=bool(old), dtype=dtype)
    if opened.format == "distckpt":
        contents.offer(kept_tokenizer(as_list(source)))
    return _write_folder(contents, old, limit, dtype, progress)


def _write_folder(
    contents: Contents, old: list[str], limit: int, dtype: torch.dtype | None, progress: Progress | None
) -> list[Path]:
    with staging(contents.folder) as stage:
        for name, data in contents.files.items():
            (stage / name).parent.mkdir(parents=True, exist_ok=True)
            (stage / name).write_bytes(data)
        if contents.adapters:
            for name, tensors in contents.adapters.items():
                weights = _weights(tensors, dtype, progress)
                require_room(stage, total_size(weights))
                write_safetensors(stage / name, weights)
            names, switch = [*contents.adapters], [Rename(name, name) for name in contents.adapters]
        else:
            weights = _weights(contents.state, dtype, progress)
            require_room(stage, total_size(weights))
            shards = split(weights, limit)
            names, switch = write_shards(stage, shards), plan_switch(stage, shards, old)
        install(stage, contents.folder, switch, replace=contents.replace)
    return sorted(contents.folder / name for name in {*contents.files, *names})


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


def _weights(
    state: Mapping[str, LazyTensor], dtype: torch.dtype | None, progress: Progress | None
) -> dict[str, Weight]:
    if not state:
        raise CheckpointError("there are no tensors to write: choose another entry")
    done = 0

    def advance(nbytes: int) -> None:
        nonlocal done
        done += nbytes
        if progress:
            progress(done, total)

    unique: dict[int, Weight] = {}
    weights = {}
    for name, tensor in state.items():
        # Floats of one byte are quantized values, which mean nothing without their scales.
        converts = tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1
        weight = Weight(name, tensor, dtype if dtype and converts else tensor.dtype, advance)
        weights[name] = unique.setdefault(id(tensor), weight)
    total = total_size(weights)
    return weights
