"""DCP's async_save, tuned: a reused stager and a cached plan, over a flat dict of the live tensors."""

from concurrent.futures import Future
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from benchmarks.goodput.savers.peer import PeerSaver


class Saver(PeerSaver):
    def __init__(self, *arguments) -> None:
        super().__init__(*arguments)
        self.group = dist.new_group(backend="gloo")  # it cannot share one with training
        self.planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        # Shared memory helps only after a fork, and this job makes none.
        options = StagingOptions(
            use_pinned_memory=False, use_shared_memory=False, use_async_staging=False, use_non_blocking_copy=False
        )
        self.stager = DefaultStager(options)

    def save(self, path: Path) -> Future:
        return dcp.async_save(
            self._tensors(),
            storage_writer=dcp.FileSystemWriter(path),
            planner=self.planner,
            process_group=self.group,
            async_stager=self.stager,
        )

    def load(self, path: Path) -> None:
        for parameter in self.model.parameters():  # AdamW's state, without the dummy step of `get_state_dict`
            moments = {key: torch.empty_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
            self.optimizer.state[parameter] = {"step": torch.zeros(()), **moments}
        dcp.load(self._tensors(), checkpoint_id=path)

    def _tensors(self) -> dict[str, torch.Tensor]:
        tensors = {}
        for name, parameter in self.model.named_parameters():
            tensors[name] = parameter.detach()
            tensors |= {f"{name}/{key}": value for key, value in self.optimizer.state[parameter].items()}
        return tensors
