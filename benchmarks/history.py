"""What a steady save costs in a run that has kept thousands of checkpoints, against one that has kept ten."""

import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median

import torch

from distckpt import CheckpointManager, Keep, open_checkpoint
from distckpt.format.manifest import dump_manifest
from distckpt.run.folder import MANIFEST, shard_name, step_folder

SHORT = 10
SAMPLES = 15
WARM_UP = 2  # the first save of a job looks at every checkpoint
RULES = {
    "keep all": lambda count: None,
    "keep every nth": lambda count: Keep(last=2, every=1),
    "keep the last": lambda count: count,
}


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


def steady_saves(count: int) -> dict[str, dict[str, float]]:
    """For each rule, the CPU time of a save and its garbage collection: medians of samples that alternate."""
    # So little state that the save's fixed cost is all there is to compare with.
    state = {"weights": {str(index): torch.ones(1024) for index in range(100)}}
    results = {}
    with tempfile.TemporaryDirectory() as root:
        folders = {SHORT: Path(root, "short"), count: Path(root, "long")}
        for kept, folder in folders.items():
            with CheckpointManager(folder, state) as manager:
                manager.save(1)
            lengthen_history(folder, kept)
        for name, rule in RULES.items():
            seconds: dict[int, list[float]] = {kept: [] for kept in folders}
            with ExitStack() as stack:
                managers = {
                    kept: stack.enter_context(CheckpointManager(folder, state, keep=rule(kept)))
                    for kept, folder in folders.items()
                }
                resumed = {kept: manager.resume() for kept, manager in managers.items()}
                for sample in range(WARM_UP + SAMPLES):
                    for kept, manager in managers.items():
                        began = time.process_time()
                        manager.save(resumed[kept] + sample + 1)
                        manager.wait()
                        seconds[kept].append(time.process_time() - began)
            short, long = (median(samples[WARM_UP:]) for samples in seconds.values())
            results[name] = {
                f"ms with {SHORT}": round(1000 * short, 1),
                f"ms with {count}": round(1000 * long, 1),
                "ratio": round(long / short, 2),
            }
    return results
