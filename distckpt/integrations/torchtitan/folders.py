"""The `step-N` folders that torchtitan's own checkpointer writes. They are never pruned."""

import re
import uuid
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path

import torch.distributed as dist
from fsspec.core import url_to_fs
from torchtitan.tools import filesystem

from distckpt.integrations.torchtitan.data import from_all_ranks

DCP_MARK = ".metadata"  # each format writes its mark last
HF_MARK = "model.safetensors.index.json"


def step_path(folder: str, step: int) -> str:
    return str(filesystem.join(folder, f"step-{step}"))


def is_dcp(path: str) -> bool:
    """Collective. Whether any rank sees DCP's mark in the folder."""
    return any(from_all_ranks(filesystem.isfile(filesystem.join(path, DCP_MARK))))


def is_finished_since(path: str, mark: str, since: datetime) -> bool:
    """Collective. Whether rank 0 sees that mark in the folder, and it is not older than `since`."""
    time = _finished_at(path, mark) if _is_first_rank() else None
    return bool(from_all_ranks(time is not None and time >= since.timestamp())[0])


def dcp_steps(folder: str) -> dict[int, float]:
    """Collective. The steps of the whole DCP checkpoints that rank 0 sees, with the time at which each was written."""
    steps = {}
    if _is_first_rank() and filesystem.isdir(folder):
        for match in filter(None, map(re.compile(r"step-(0|[1-9][0-9]*)").fullmatch, filesystem.listdir(folder))):
            if (time := _finished_at(step_path(folder, int(match[1])), DCP_MARK)) is not None:
                steps[int(match[1])] = time
    return dict(from_all_ranks(steps)[0])


def is_shared(folder: str) -> bool:
    """Collective. Whether all ranks see a file that rank 0 puts there."""
    if filesystem.is_remote(folder):
        return True
    probe = Path(folder, from_all_ranks(f".probe-{uuid.uuid4().hex}")[0])
    with ExitStack() as cleanup:
        if _is_first_rank():
            probe.parent.mkdir(parents=True, exist_ok=True)
            probe.touch()
            cleanup.callback(probe.unlink)
        from_all_ranks(None)  # the file is there now
        return all(from_all_ranks(probe.exists()))


def _finished_at(path: str, mark: str) -> float | None:
    storage, file = url_to_fs(filesystem.join(path, mark))
    return storage.modified(file).timestamp() if storage.isfile(file) else None


def _is_first_rank() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0
