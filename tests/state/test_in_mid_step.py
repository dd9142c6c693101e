"""`save` inside an accumulation, and what trains inside a wrapper of the user's. The oracle is the job alone."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import distckpt
from distckpt import CheckpointManager, StateMismatchError
from tests.state.common import resume, save, whole
from tests.support.ranks import run_ranks
from tests.support.training import assert_same


class App:
    def __init__(self, model, optimizer):
        self.model, self.optimizer = model, optimizer

    def state_dict(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state):
        assert list(state) == ["model", "optimizer"]
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])


class AppOnDcp(App):
    def state_dict(self):
        return dict(zip(("model", "optimizer"), get_state_dict(self.model, self.optimizer), strict=True))

    def load_state_dict(self, state):
        set_state_dict(self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


class TwoStage(torch.optim.Optimizer):
    """Like SAM, it leaves the moments to an optimizer inside."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {})
        self.base = torch.optim.Adam(self.param_groups, lr)

    def step(self):
        self.base.step()


class Job:
    def __init__(self, layout=None, wrapper=None, optimizer=torch.optim.Adam, loose=False, set_to_none=True):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
        self.model = {None: lambda same: same, "ddp": DistributedDataParallel, "fsdp": fully_shard}[layout](model)
        self.scale = nn.Parameter(torch.ones(())) if loose else 1
        self.parameters = [*model.parameters(), *[self.scale] * loose]
        self.optimizer = optimizer(self.parameters, 0.1)
        self.state = {"model": self.model, "optimizer": self.optimizer}
        if wrapper:
            self.state = {"app": wrapper(self.model, self.optimizer)}
        self.layout, self.set_to_none = layout, set_to_none
        torch.manual_seed(dist.get_rank() if layout else 0)

    def micro_batch(self, number):
        """The gradients of a step are left over until the next begins."""
        if number % 3 == 1:
            self.optimizer.zero_grad(self.set_to_none)
        with self.model.no_sync() if self.layout == "ddp" and number % 3 else nullcontext():
            (self.scale * self.model(torch.randn(3, 4))).square().sum().backward()
        if number % 3 == 0:
            self.optimizer.step()


def has_gradients(folder, step):
    return any(b"gradients" in path.read_bytes() for path in folder.glob(f"step*0{step}/*.json"))


def stopped_often(rank, folder, options):
    expected = Job(**options)
    for number in range(1, 10):
        expected.micro_batch(number)
    for stop in (3, 4, 4, 5, 8, 9):
        job = Job(**options)
        with CheckpointManager(folder, job.state) as manager:
            for number in range(manager.resume() + 1, stop + 1):
                job.micro_batch(number)
            manager.save(stop)
    assert_same(whole(job.parameters), whole(expected.parameters))
    assert [step for step in (3, 4, 5, 8, 9) if has_gradients(folder, step)] == [4, 5, 8]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"set_to_none": False},
        {"wrapper": AppOnDcp},
        {"wrapper": App, "loose": True},
        {"wrapper": App, "optimizer": TwoStage},
    ],
    ids=["plain", "zeroed", "dcp", "loose", "inner"],
)
def test_saves_between_micro_batches(tmp_path, options):
    stopped_often(0, tmp_path, options)


def sharded_and_replicated(rank, folder):
    for layout in ("ddp", "fsdp"):
        stopped_often(rank, folder / layout, {"layout": layout})


def test_saves_between_micro_batches_on_three_ranks(tmp_path):
    run_ranks(3, sharded_and_replicated, tmp_path)


def test_gradients_that_the_loop_will_not_use_are_not_saved(tmp_path):
    generator, discriminator = nn.Linear(4, 4), nn.Linear(4, 1)
    optimizers = [torch.optim.Adam(each.parameters()) for each in (discriminator, generator)]
    with CheckpointManager(tmp_path, {"g": generator, "d": discriminator, "optimizers": optimizers}) as manager:
        for optimizer in optimizers:
            optimizer.zero_grad()
            discriminator(generator(torch.ones(4))).backward()
            optimizer.step()
        manager.save(1)
        optimizer.zero_grad(set_to_none=False)
        manager.save(2)
        discriminator(generator(torch.ones(4))).backward()
        try:
            raise KeyboardInterrupt
        except KeyboardInterrupt:
            manager.save(3)
        manager.save(4)
        assert [step for step in range(1, 5) if manager.wait() or has_gradients(tmp_path, step)] == [4]
        manager.resume(step=1)
    assert generator.weight.grad is None


def test_a_metric_in_a_wrappers_model(tmp_path):
    def build():
        model = nn.ModuleDict({"layer": nn.Linear(1, 1), "total": pytest.importorskip("torchmetrics").SumMetric()})
        return App(model, torch.optim.Adam(model.parameters()))

    (saved := build()).model["total"].update(3.0)
    save(tmp_path, {"app": saved})
    resume(tmp_path, {"app": (resumed := build())})
    assert resumed.model["total"].compute() == 3


def wrapped(seed):
    torch.manual_seed(seed)
    model = nn.Linear(2, 2)
    return {"app": App(model, torch.optim.SGD(model.parameters()))}


def save_wrapped(rank, folder):
    save(folder / "experts", wrapped(rank))
    save(folder / "replicas", wrapped(0))
    resume(folder / "experts", state := wrapped(9))
    assert_same(state["app"].model.weight, wrapped(rank)["app"].model.weight)


def test_experts_in_a_wrapper_need_their_ranks(tmp_path):
    run_ranks(2, save_wrapped, tmp_path)
    with pytest.raises(StateMismatchError, match="needs as many ranks"):
        resume(tmp_path / "experts", wrapped(9))
    with pytest.raises(distckpt.CheckpointError, match="rank"):
        distckpt.open_checkpoint(tmp_path / "experts").read("app")
    resume(tmp_path / "replicas", state := wrapped(9))
    assert_same(state["app"].model.weight, wrapped(0)["app"].model.weight)


def test_a_new_rate_reaches_a_scheduler_that_is_built_after_the_resume(tmp_path):
    for rate in (0.1, 0.01, 0.01):
        model = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), rate)
        with CheckpointManager(tmp_path, {"model": model, "optimizer": optimizer}) as manager:
            step = manager.resume()
            scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda at: 1 - at / 10, last_epoch=step - 1)
            assert optimizer.param_groups[0]["lr"] == pytest.approx(rate * (1 - step / 10))
            optimizer.step()
            scheduler.step()
            manager.save(step + 1)


def test_scratch_memory_in_a_buffer_stops_no_job(tmp_path):
    for stale in (1e-41, 3e35, 0.0):
        model = nn.Linear(1, 1)
        model.register_buffer("scratch", torch.full((4,), stale), persistent=False)
        with CheckpointManager(tmp_path, {"model": model}) as manager:
            manager.save(step := manager.resume() + 1)
    assert step == 3


def test_an_empty_attention_mask_is_doubted(tmp_path):
    def build(hidden):
        model = nn.Linear(1, 1)
        model.register_buffer("mask", torch.full((4, 4), hidden).triu(1), persistent=False)
        return {"model": model}

    save(tmp_path, build(-torch.inf))
    resume(tmp_path, sound := build(-torch.inf))
    save(tmp_path / "sound", sound)
    resume(tmp_path, empty := build(0.0))
    with pytest.raises(StateMismatchError, match="look uninitialised"):
        save(tmp_path / "empty", empty)
