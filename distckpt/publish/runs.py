"""Find the training runs under a folder, with their scores, checkpoints, configs and logs."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from posixpath import basename, dirname, join

from distckpt.errors import CheckpointError
from distckpt.publish.openmmlab import read_history
from distckpt.redaction import redact
from distckpt.run import run as stored_runs
from distckpt.storage import Storage

INFO = "model_info.json"

_STEP = re.compile(r"step-[0-9]{8,}")
_CHECKPOINT = re.compile(r"(?:best_.*_)?(epoch|iter)_(\d+)\.pth")
_NOTE = re.compile(r"[^.].*\.(py|ya?ml|toml|log|log\.json|jsonl)|.*(config|args|hparams).*\.json")
# Such a file holds nothing but credentials, under any names.
_SECRETS = re.compile(r"(?i)(.*[._-])?(secret|credential|cred|password|api.?key)s?[._-].*|(auth|token|key)s?\.\w+")
# A script keeps its config and logs beside a folder of such a name.
_INNER = re.compile(r"(checkpoint|ckpt)s?")


@dataclass(frozen=True)
class RunFiles:
    """Where one training run keeps its files."""

    folder: str  # under the root, as are the names in `notes`
    home: str  # the folder that names the run and holds the notes
    notes: list[str]  # configs and logs
    logs: list[str] | None  # OpenMMLab's JSON-lines logs, oldest first; None for a distckpt run


@dataclass(frozen=True)
class Scores:
    """A run's metrics and checkpoints, by the number of the step, epoch or iteration."""

    unit: str  # step, epoch or iter
    results: dict[int, dict[str, float]]  # earlier ones first
    checkpoints: dict[int, str]  # the names of those that are in the run's folder
    memory: float | None = None
    modes: dict[str, str] = field(default_factory=dict)  # by metric, where the run says which way is better


def find_runs(root: Storage, folder: str = "", above: tuple[str, ...] = ()) -> Iterator[RunFiles]:
    items = root.list(folder)
    if INFO in items and folder and not _has_checkpoints(items):  # the output of a gather
        return
    # Links can lead in a circle, and then a listing repeats itself on the way down.
    if (signature := repr(sorted(items.items()))) in above and not root.remote:
        return
    folders = sorted(name for name, item in items.items() if item.is_folder and not name.startswith("."))
    files = sorted(name for name, item in items.items() if not item.is_folder)
    beside = any(map(_CHECKPOINT.fullmatch, files))
    starts = [name for name in folders if _is_start(root, join(folder, name), beside)]
    logs = [name for name in files if name.endswith(".log.json")]
    logs += [join(name, "" if name == "vis_data" else "vis_data", "scalars.json") for name in starts]
    if any(map(_STEP.fullmatch, folders)):
        home = dirname(folder) if _INNER.fullmatch(basename(folder)) else folder
        yield RunFiles(folder, home, _notes(root, home), None)
    elif logs or beside:
        logs = [join(folder, name) for name in sorted(logs)]  # They are named by the time at which they began.
        notes = [note for name in ["", *starts] for note in _notes(root, join(folder, name))]
        yield RunFiles(folder, folder, sorted({*notes, *logs}), logs)
    for name in folders:
        if name not in starts and not _STEP.fullmatch(name):
            yield from find_runs(root, join(folder, name), (*above, signature))


def _has_checkpoints(names: Iterable[str]) -> bool:
    return any(_STEP.fullmatch(name) or _CHECKPOINT.fullmatch(name) or _INNER.fullmatch(name) for name in names)


def _is_start(root: Storage, folder: str, beside_checkpoints: bool) -> bool:
    """mmengine logs each start of a run in `<time>/vis_data`."""
    if basename(folder) == "vis_data":
        return "scalars.json" in root.list(folder)
    if not beside_checkpoints and not re.fullmatch(r"\d{8}_\d{6}", basename(folder)):
        return False
    items = root.list(folder)
    if "vis_data" not in items or _has_checkpoints(items):
        return False
    return "scalars.json" in root.list(join(folder, "vis_data"))


def _notes(root: Storage, folder: str) -> list[str]:
    files = [name for name, item in root.list(folder).items() if not item.is_folder]
    return sorted(join(folder, name) for name in files if _NOTE.fullmatch(name) and not _SECRETS.fullmatch(name))


def read_note(root: Storage, name: str) -> bytes:
    """A config or a log, fit to be published. One with no credential keeps its very bytes."""
    content = read_file(root, name)
    text = content.decode(json.detect_encoding(content), errors="replace")
    return content if (clean := redact(text, is_python=name.endswith(".py"))) == text else clean.encode()


def read_file(root: Storage, name: str) -> bytes:
    try:
        return root.read(name, 1 << 31)
    except OSError as error:
        raise CheckpointError(f"cannot read {root.path(name)}: {error}") from error


def distckpt_scores(location: str) -> Scores:
    catalog = stored_runs.Run.open(location).survey()
    commits = catalog.current_line()
    if not commits and catalog.problems:
        raise CheckpointError(catalog.problems[0])
    results = {c.step: {name: value for name, value in c.metrics.items() if math.isfinite(value)} for c in commits}
    checkpoints = {commit.step: catalog.folders[commit.id] for commit in commits}
    return Scores("step", results, checkpoints, modes=dict(commit.ranked_by for commit in commits if commit.ranked_by))


def openmmlab_scores(root: Storage, run: RunFiles) -> Scores:
    # `epoch_3.pth` comes after `best_mAP_epoch_3.pth`, and so wins over it.
    matches = [match for name in sorted(root.list(run.folder)) if (match := _CHECKPOINT.fullmatch(name))]
    unit = "iter" if {match[1] for match in matches} == {"iter"} else "epoch"
    history = read_history(((root.path(name), read_file(root, name)) for name in run.logs or []), unit)
    checkpoints = {int(match[2]): match[0] for match in matches if match[1] == unit}
    return Scores(unit, dict(sorted(history.results.items())), checkpoints, history.memory)
