"""The weights of a Hugging Face folder: their files, and how they take the place of an earlier export's."""

import os
import re
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path

from distckpt.publish.output import Rename, in_the_way
from distckpt.publish.writers import INDEX, Weight, is_ours, write_index, write_safetensors

SINGLE = "model.safetensors"
_SHARD = re.compile(r"model-\d{5}-of-\d{5}(\.[0-9a-f]{8})?\.safetensors")  # with the digits, a stand-in

Shards = dict[str, dict[str, Weight]]  # by file name


def split(weights: Mapping[str, Weight], limit: int) -> Shards:
    """In the model's order. Only a single tensor makes a shard larger than `limit`."""
    shards: list[dict[str, Weight]] = []
    homes: dict[Weight, dict[str, Weight]] = {}
    size = 0
    for name, weight in weights.items():
        if weight not in homes:
            if not shards or size + weight.nbytes > limit:
                shards.append({})
                size = 0
            homes[weight] = shards[-1]
            size += weight.nbytes
        homes[weight][name] = weight
    if len(shards) == 1:
        return {SINGLE: shards[0]}
    return {f"model-{n:05d}-of-{len(shards):05d}.safetensors": shard for n, shard in enumerate(shards, 1)}


def weight_files_in(folder: Path) -> list[str]:
    """The weight files that must go, first those that readers start from."""
    names = os.listdir(folder) if folder.is_dir() else []
    old = [name for name in (SINGLE, INDEX) if name in names] + sorted(filter(_SHARD.fullmatch, names))
    for name in old:
        if not is_ours(folder / name):
            raise in_the_way(folder / name)
    return old


def write_shards(stage: Path, shards: Shards, notes: Mapping[str, str]) -> list[str]:
    """Returns the names of the files. `notes` go into each one's header."""
    for name, shard in shards.items():
        write_safetensors(stage / name, shard, notes)
    if len(shards) == 1:
        return [*shards]
    write_index(stage / INDEX, shards)
    return [*shards, INDEX]


def plan_switch(stage: Path, shards: Shards, old: list[str]) -> list[Rename]:
    """The renames that lead from the `old` files to the staged ones. After each, the folder holds one whole export.

    Readers take `model.safetensors` if there is one, and otherwise the shards that the index names.
    """
    if len(shards) == 1:
        return [Rename(SINGLE, SINGLE), *(Rename(None, name) for name in old if name != SINGLE)]
    stale = [Rename(None, name) for name in old if name != INDEX and name not in shards]
    if old == [SINGLE]:  # The index can arrive with the shards, since nobody reads it yet.
        return stale
    if shards.keys().isdisjoint(old):
        return [Rename(INDEX, INDEX), *stale]

    # The old index names these very files. While they are replaced, another leads to the new ones by second names.
    suffix = f".{secrets.token_hex(4)}.safetensors"
    stand_ins = {name: name.removesuffix(".safetensors") + suffix for name in shards}
    for name, stand_in in stand_ins.items():
        _duplicate(stage / name, stage / stand_in)
    write_index(stage / f"{INDEX}.interim", {stand_ins[name]: shard for name, shard in shards.items()})
    return [
        Rename(f"{INDEX}.interim", INDEX),
        *stale,
        *(Rename(name, name) for name in [*shards, INDEX]),
        *(Rename(None, name) for name in stand_ins.values()),
    ]


def _duplicate(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # FAT and many FUSE mounts have no hard links, and each says so in its own way.
        shutil.copyfile(source, target)
