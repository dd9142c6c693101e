"""Publish the best checkpoint of every run under a folder."""

import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from posixpath import basename, join, relpath
from typing import Any

import torch

from distckpt.errors import CheckpointError, CheckpointNotFoundError
from distckpt.publish.output import Rename, in_the_way, install, local_path, staging
from distckpt.publish.release import Progress, parse_dtype, write_hashed
from distckpt.publish.runs import INFO, RunFiles, Scores, distckpt_scores, find_runs, openmmlab_scores, read_note
from distckpt.publish.sources import Location, read_state
from distckpt.storage import Storage, open_storage

_LOWER_IS_BETTER = re.compile(
    r"loss|error|perplexity|(?<![a-z])(err|ppl|nll|bpc|[wc]er|fid|lpips|mae|r?mse|nme|epe|mpjpe)(?![a-z])"
)


@dataclass(frozen=True)
class Model:
    """A published checkpoint. Its files are named relative to the output folder."""

    run: str
    unit: str  # step, epoch or iter
    number: int
    results: dict[str, float]
    ranked_by: dict[str, str]  # the modes, by metric
    memory: float | None  # the peak in training, in MB, where the logs have it
    file: str
    sha256: str
    copied: list[str]  # configs and logs

    def plain(self) -> dict[str, Any]:
        rest = {name: value for name, value in vars(self).items() if name not in ("unit", "number")}
        return {"run": self.run, self.unit: self.number, **rest}


@dataclass(frozen=True)
class GatherResult:
    """What `gather` published, and why it skipped the other runs."""

    models: list[Model]
    skipped: dict[str, str]  # the reasons, by run

    def plain(self) -> dict[str, Any]:
        """The content of `model_info.json`."""
        return {"exporter": "distckpt", "models": [model.plain() for model in self.models], "skipped": self.skipped}


def gather(
    root: Location,
    out: Location,
    metric: str | Sequence[str],
    *,
    mode: str | Sequence[str] | None = None,
    entry: str | None = None,
    dtype: torch.dtype | str | None = None,
    format: str = "safetensors",
    progress: Progress | None = None,
) -> GatherResult:
    """Publish each run's best checkpoint into `out`, with its config and logs, and list them in `model_info.json`.

    The first metric decides and the others break ties. `mode` is "min" or "max", for all of them or for each. A run
    that cannot be published is skipped with the reason. If all are, nothing is written.
    """
    target, storage, wanted, dtype = local_path(out), open_storage(root), _wanted(metric, mode), parse_dtype(dtype)
    if format not in ("safetensors", "pth"):
        raise CheckpointError(f"the format must be safetensors or pth, not {format!r}")
    earlier, gathered = _earlier_files(target), GatherResult([], {})
    if not (runs := list(find_runs(storage))):
        raise CheckpointNotFoundError(f"{storage.url} holds no distckpt run and no OpenMMLab work folder")

    def release(run: RunFiles, name: str, stage: Path) -> Model:
        location = join(os.fspath(root), run.folder)
        scores = distckpt_scores(location) if run.logs is None else openmmlab_scores(storage, run)
        number, ranked_by = _best(scores, wanted)
        if number not in scores.checkpoints:
            raise CheckpointNotFoundError(f"its best checkpoint, of {scores.unit} {number}, is absent")
        state = read_state(join(location, scores.checkpoints[number]), None, entry)
        notes = {join(name, relpath(note, run.home or ".")): read_note(storage, note) for note in run.notes}
        file, sha256 = write_hashed(state, stage, basename(name), f".{format}", dtype, progress)
        # Nothing can skip the run from here on, so a skipped run leaves no files.
        (stage / name).mkdir(parents=True, exist_ok=True)
        file.rename(stage / name / file.name)
        for note, content in notes.items():
            (stage / note).parent.mkdir(parents=True, exist_ok=True)
            (stage / note).write_bytes(content)
        results, file_name = scores.results[number], join(name, file.name)
        return Model(name, scores.unit, number, results, ranked_by, scores.memory, file_name, sha256, list(notes))

    with staging(target) as stage:
        for run in runs:
            name = run.home or _root_name(storage)
            try:
                gathered.models.append(release(run, name, stage))
            except CheckpointError as error:  # A failure to write is an OSError, and ends the whole gather.
                gathered.skipped[name] = str(error).replace(storage.url.rstrip("/") + "/", "")
        if gathered.models:
            (stage / INFO).write_text(json.dumps(gathered.plain(), indent=2) + "\n")
            install(stage, target, [Rename(INFO, INFO)], replace=earlier)
    return gathered


def _root_name(root: Storage) -> str:
    return basename(os.path.normpath(root.url)) or "model"


def _wanted(metric: str | Sequence[str], mode: str | Sequence[str] | None) -> dict[str, str | None]:
    metrics = [metric] if isinstance(metric, str) else list(metric)
    modes: list[str | None] = [mode] if mode is None or isinstance(mode, str) else list(mode)
    if not metrics or len(modes) not in (1, len(metrics)) or not set(modes) <= {"min", "max", None}:
        raise CheckpointError("name at least one metric, and a mode, min or max, for all of them or for each")
    return dict(zip(metrics, modes * len(metrics), strict=False))


def _best(scores: Scores, wanted: Mapping[str, str | None]) -> tuple[int, dict[str, str]]:
    """The best checkpoint's number, and the modes that chose it. A full tie goes to the earlier one."""
    known = sorted({name for results in scores.results.values() for name in results})
    modes = {}
    for position, (metric, mode) in enumerate(wanted.items()):
        # mmengine puts the data set's name in front: `coco/bbox_mAP`.
        names = [metric] if metric in known else [name for name in known if name.endswith(f"/{metric}")]
        if len(names) > 1:
            raise CheckpointError(f"the metric {metric!r} could be any of {', '.join(names)}: name one in full")
        if not names and position == 0:
            raise CheckpointError(f"it has no value of {metric!r} (its metrics: {', '.join(known) or 'none'})")
        for name in names:
            modes[name] = mode or scores.modes.get(name) or ("min" if _LOWER_IS_BETTER.search(name.lower()) else "max")

    def cost(number: int) -> list[float]:
        results = scores.results[number]
        signs = {name: -1 if mode == "max" else 1 for name, mode in modes.items()}
        return [sign * results[name] if name in results else math.inf for name, sign in signs.items()]

    number = min(scores.results, key=cost)
    return number, {name: mode for name, mode in modes.items() if name in scores.results[number]}


def _earlier_files(folder: Path) -> list[str]:
    """What an earlier gather into this folder wrote, and this one may therefore replace."""
    try:
        info = json.loads((folder / INFO).read_bytes())
        if info["exporter"] == "distckpt":
            return [INFO, *(name for model in info["models"] for name in model["copied"])]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (ValueError, LookupError, TypeError):
        pass
    raise in_the_way(folder / INFO)
