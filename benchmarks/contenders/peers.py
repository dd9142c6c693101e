"""The peers: torch.save, torch.distributed.checkpoint (DCP) in four ways, torchsnapshot and torch_checkpointing."""

import os
import resource
import shutil
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchsnapshot
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

from benchmarks.contenders.base import Contender
from benchmarks.meters import files
from benchmarks.states import State


class TorchSave(Contender):
    """Rank 0 writes and syncs one file; every rank reads it."""

    def save(self, step):
        if self.rank == 0:
            os.makedirs(self.path(step))
            with open(f"{self.path(step)}/state.pt", "wb") as file:
                torch.save((self.state.module.state_dict(), self.state.optimizer.state_dict(), self.state.order), file)
                file.flush()
                os.fsync(file.fileno())
        done = Future()
        done.set_result(None)
        return done

    def allocates(self, step):
        return self.state.nbytes() // self.world

    def resume(self, step):
        # The unrestricted unpickler is the faster one. With mmap=True the optimizer's state would be left unread.
        model, optimizer, order = torch.load(f"{self.path(step)}/state.pt", self.state.device, weights_only=False)
        self.state.order[:] = order
        self.state.module.load_state_dict(model)
        self.state.optimizer.load_state_dict(optimizer)


class DcpDefault(Contender):
    """async_save as PyTorch's tutorial shows it, on a group of its own: it cannot share one with training."""

    def start(self):
        self.group = dist.new_group(backend="gloo")

    def save(self, step):
        return dcp.async_save(self._state_dict(), checkpoint_id=self.path(step), process_group=self.group)

    def allocates(self, step):
        return self.state.nbytes() // self.world + 3 * self.state.weight_bytes()

    def resume(self, step):
        loaded = self._state_dict()
        dcp.load(loaded, checkpoint_id=self.path(step))
        model, optimizer = loaded["model"], loaded["optimizer"]
        set_state_dict(self.state.model, self.state.optimizer, model_state_dict=model, optim_state_dict=optimizer)

    def _state_dict(self):
        model, optimizer = get_state_dict(self.state.model, self.state.optimizer)
        return {"model": model, "optimizer": optimizer}


class DcpTuned(DcpDefault):
    """A reused stager and a cached plan, over a flat dict of the live tensors: no dummy step, no tied weight twice.

    `process` writes from a child process. `overlap` stages in the background, until the next optimizer step.
    """

    def __init__(self, state: State, folder: str, *, process: bool = False, overlap: bool = False) -> None:
        super().__init__(state, folder)
        self.mode = AsyncCheckpointerType.PROCESS if process else AsyncCheckpointerType.THREAD
        self.overlap = overlap

    def start(self):
        super().start()
        if self.mode is AsyncCheckpointerType.PROCESS:  # the child logs every save; its errors come back by a pipe
            sys.stderr = os.fdopen(os.dup(2), "w", buffering=1)
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        cuda = self.state.device.type == "cuda"
        options = StagingOptions(
            use_pinned_memory=cuda,
            use_shared_memory=self.mode is AsyncCheckpointerType.PROCESS or self._shared_memory_fits(limit),
            use_async_staging=self.overlap,
            use_non_blocking_copy=cuda,
        )
        self.stager = DefaultStager(options)
        self.planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        self.state.optimizer.register_step_pre_hook(lambda *_: self.stager.synchronize_staging())

    def _shared_memory_fits(self, limit: int) -> bool:
        """Shared memory spares the stager the page faults after a fork, but takes a descriptor for each tensor."""
        needed = 3 * self.state.weight_bytes() * int(os.environ["LOCAL_WORLD_SIZE"])
        return 4 * len(self.state.trained()) < limit // 2 and needed < shutil.disk_usage("/dev/shm").total

    def save(self, step):
        response = dcp.async_save(
            self.state.tensors(),
            storage_writer=dcp.FileSystemWriter(self.path(step)),
            planner=self.planner,
            process_group=self.group,
            async_stager=self.stager,
            async_checkpointer_type=self.mode,
        )
        return response.upload_completion if self.overlap else response

    def allocates(self, step):
        return super().allocates(step) if step == 1 else self.state.nbytes() // self.world

    def resume(self, step):
        self.state.allocate_optimizer()
        dcp.load(self.state.tensors(), checkpoint_id=self.path(step))


class TorchSnapshot(Contender):
    """async_take of a flat dict of the live tensors, with replicas shared out among the ranks.

    It does not sync its files, so the ranks do that once it has written them. On CPU it writes a tensor of 128 MB or
    more from the live memory, with no copy. That shortens its stall, and is safe only since nothing trains meanwhile.
    """

    def __init__(self, state: State, folder: str) -> None:
        super().__init__(state, folder)
        self.syncer = ThreadPoolExecutor(1)

    def save(self, step):
        entries = {"state": torchsnapshot.StateDict(self.state.tensors())}
        pending = torchsnapshot.Snapshot.async_take(self.path(step), entries, replicated=["**"])
        return self.syncer.submit(self._sync, pending, step)

    def allocates(self, step):
        return 2 * self.state.nbytes() // self.world

    def resume(self, step):
        self.state.allocate_optimizer()
        torchsnapshot.Snapshot(self.path(step)).restore({"state": torchsnapshot.StateDict(self.state.tensors())})

    def _sync(self, pending, step: int) -> None:
        pending.wait()
        _sync_share(self.path(step))


class TorchCheckpointing(Contender):
    """Its asynchronous save, which stages in shared memory and writes from a child process.

    It writes whatever each rank gives it, so the ranks share out the replicas here, and broadcast them after a load.
    It has no checksum and no fsync, so the ranks sync its files. It is made to copy before `save` returns.
    """

    def start(self):
        from torch_checkpointing import config, staging

        stager = staging.CheckpointStagerConfig(use_async_staging=False)
        self.manager = self._manager(config.AsyncCheckpointSaverConfig(staging_config=stager))
        self.syncer = ThreadPoolExecutor(1)

    def save(self, step):
        return self.syncer.submit(
            self._sync, self.manager.save(self.path(step), {"state": self._shares()[self.rank]}), step
        )

    def allocates(self, step):
        return (2 if step == 1 else 1) * self.state.nbytes() // self.world

    def resume(self, step):
        from torch_checkpointing import config

        self.state.allocate_optimizer()
        self.manager, shares = self._manager(config.SyncCheckpointSaverConfig()), self._shares()
        self.manager.load(self.path(step), into={"state": shares[self.rank]})
        for rank, share in enumerate(shares):
            for tensor in share.values():
                dist.broadcast(tensor, rank)

    def close(self):
        self.manager.close()

    def _manager(self, saving):
        from torch_checkpointing import CheckpointManager
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

        storage = LocalFileSystemStorageConfig(use_direct_io=False)
        return CheckpointManager.Config(save=saving, storage_config=storage).build()

    def _shares(self) -> list[dict[str, torch.Tensor]]:
        """For each rank. The largest tensor that is left goes to the rank that has least."""
        shares, sizes = [{} for _ in range(self.world)], [0] * self.world
        for name, tensor in sorted(self.state.tensors().items(), key=lambda item: -item[1].nbytes):
            rank = sizes.index(min(sizes))
            shares[rank][name] = tensor
            sizes[rank] += tensor.nbytes
        return shares

    def _sync(self, pending: Future, step: int) -> None:
        pending.result()
        while not os.path.isdir(self.path(step)):  # rank 0 renames the folder
            time.sleep(0.001)
        _sync_share(self.path(step))


def _sync_share(folder: str) -> None:
    for path in sorted(files(folder))[dist.get_rank() :: dist.get_world_size()]:
        with path.open("rb") as file:
            os.fsync(file.fileno())
