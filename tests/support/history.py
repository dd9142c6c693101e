"""A run with thousands of checkpoints, made quickly."""

from dataclasses import replace
from pathlib import Path

from distckpt import open_checkpoint
from distckpt.format.manifest import dump_manifest
from distckpt.run.folder import MANIFEST, shard_name, step_folder


def lengthen_history(directory: Path, count: int) -> None:
    """Add steps 2 to `count` to a run that has step 1, much faster than by saving them."""
    manifest = open_checkpoint(directory, 1).manifest
    parent = manifest.commit.id
    for step in range(2, count + 1):
        commit = replace(manifest.commit, id=f"{step:08x}", parent=parent, step=step, sequence=step)
        (directory / step_folder(step)).mkdir()
        for number in range(commit.shard_count):
            original = directory / shard_name(step_folder(1), manifest.commit.id, number)
            (directory / shard_name(step_folder(step), commit.id, number)).hardlink_to(original)
        (directory / step_folder(step) / MANIFEST).write_bytes(dump_manifest(replace(manifest, commit=commit)))
        parent = commit.id
