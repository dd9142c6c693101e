"""Turn one entry of a checkpoint into files for other people."""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch

from distckpt.errors import CheckpointError
from distckpt.libraries.folders import ModelFolder
from distckpt.libraries.peft import ADAPTER_CONFIG
from distckpt.publish.average import averaged
from distckpt.publish.contents import ExportContents, Settings, plan_contents, read_config
from distckpt.publish.earlier import LISTING, EarlierExport
from distckpt.publish.folder import plan_switch, split, write_shards
from distckpt.publish.output import Rename, in_the_way, install, local_path, require_room, staging
from distckpt.publish.sources import Location, Selection, Step, as_list, open_any, read_state, select
from distckpt.publish.tokenizer import kept_tokenizer
from distckpt.publish.writers import Weight, is_ours, total_size, write_pth, write_safetensors
from distckpt.sizes import parse_size
from distckpt.tensors.lazy import LazyTensor

log = logging.getLogger("distckpt")

Progress = Callable[[int, int], None]  # bytes done, and bytes in all

WRITERS = {".safetensors": write_safetensors, ".pth": write_pth, ".pt": write_pth, ".bin": write_pth}
_NO_TENSORS = "there are no tensors to write: choose another entry"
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
    average: int | None = None,
    entry: str | None = None,
    dtype: torch.dtype | str | None = None,
    max_shard_size: int | str = "5GB",
    config: Location | Mapping[str, Any] | None = None,
    trained_only: bool = False,
    rank: int | None = None,
    progress: Progress | None = None,
) -> list[Path]:
    """Write one entry's weights as a Hugging Face folder, or as one file if `out` has a file's suffix.

    A run of a transformers, PEFT or sentence-transformers model gives the folder that its `save_pretrained` would.
    `config`, a path or a dict, takes the place of the run's own. `trained_only` accepts a checkpoint from which
    `Trainable` left weights out, and writes the rest under the model's own names. `rank` takes that rank's values
    where the ranks had different ones. `average=N` writes the mean of the checkpoint and the N - 1 that led to it.

    Returns the files that were written. An earlier export in the same place is replaced; other files are never
    touched.
    """
    target, limit, dtype = local_path(out), parse_size(max_shard_size, "shard size"), parse_dtype(dtype)
    is_file = target.suffix in WRITERS and not target.is_dir()
    if is_file and config is not None:
        raise CheckpointError(f"a config belongs in a Hugging Face folder, but {target} names a file")
    if is_file and target.exists() and not is_ours(target):
        raise in_the_way(target)
    settings = None if config is None else read_config(config, dtype)
    with ExitStack() as stack:
        if average is None:
            opened = open_any(source, step, rank)
            selection, is_run = select(opened, entry), opened.format == "distckpt"
        else:
            selection, is_run = stack.enter_context(averaged(source, step, average, entry, rank, dtype)), True
        if not trained_only:
            selection.require_whole()
        if is_file:
            return _export_file(target, _weights(selection.state, dtype, progress))
        model = _lay_out(selection, entry, dtype, settings, trained_only)
        tokenizer = kept_tokenizer(as_list(source)) if is_run else {}
        return _export_folder(target, model, settings, tokenizer, limit, dtype, progress)


def _export_file(target: Path, weights: dict[str, Weight]) -> list[Path]:
    with staging(target.parent) as stage:
        require_room(stage, total_size(weights))
        WRITERS[target.suffix](stage / target.name, weights)
        install(stage, target.parent, [Rename(target.name, target.name)])
    return [target]


def _lay_out(
    selection: Selection, entry: str | None, dtype: torch.dtype | None, settings: Settings | None, trained_only: bool
) -> ModelFolder:
    if selection.models and "" not in selection.models:
        inner = ".".join(filter(None, [entry, next(iter(selection.models))[:-1]]))
        log.warning("from_pretrained will not load these weights, which only contain its model: the entry %r", inner)
    # With no config beside them, from_pretrained cannot take a part of the weights for a model.
    model = ModelFolder(selection.state) if trained_only else selection.lay_out(dtype, settings)
    if not model.state and not model.weight_files:
        raise CheckpointError(_NO_TENSORS)
    return model


def _export_folder(
    target: Path,
    model: ModelFolder,
    settings: Settings | None,
    tokenizer: Mapping[str, bytes],
    limit: int,
    dtype: torch.dtype | None,
    progress: Progress | None,
) -> list[Path]:
    with staging(target) as stage:
        earlier = EarlierExport.in_folder(target)
        contents = plan_contents(target, model, settings, tokenizer, earlier)
        names, switch = _write_weights(stage, model, contents, earlier, limit, dtype, progress)
        for name, data in contents.files.items():
            (stage / name).parent.mkdir(parents=True, exist_ok=True)
            (stage / name).write_bytes(data)
        for name in contents.stale:
            # Its config alone makes from_pretrained apply an adapter, so that must never lie beside the new weights.
            switch.insert(0 if name == ADAPTER_CONFIG else len(switch), Rename(None, name))
        install(stage, target, switch, replace=contents.files)
    for subfolder in {Path(name).parent for name in contents.stale} - {Path()}:
        with suppress(OSError):  # It is not empty.
            (target / subfolder).rmdir()
    return sorted(target / name for name in {*contents.files, *names})


def _write_weights(
    stage: Path,
    model: ModelFolder,
    contents: ExportContents,
    earlier: EarlierExport,
    limit: int,
    dtype: torch.dtype | None,
    progress: Progress | None,
) -> tuple[list[str], list[Rename]]:
    """Returns the names of the files, and the renames that put them in the place of the earlier ones."""
    notes, names, switch = {LISTING: json.dumps(contents.listing, sort_keys=True)}, list[str](), list[Rename]()
    if model.state:
        weights = _weights(model.state, dtype, progress)
        require_room(stage, total_size(weights))
        shards = split(weights, limit)
        names, switch = write_shards(stage, shards, notes), plan_switch(stage, shards, earlier.weights)
    for name, tensors in model.weight_files.items():
        weights = _weights(tensors, dtype, progress)
        require_room(stage, total_size(weights))
        (stage / name).parent.mkdir(parents=True, exist_ok=True)
        write_safetensors(stage / name, weights, notes)
    return [*names, *model.weight_files], [*switch, *(Rename(name, name) for name in model.weight_files)]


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
        raise CheckpointError(_NO_TENSORS)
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
