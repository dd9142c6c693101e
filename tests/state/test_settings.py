"""What the script has changed wins, and what the run has changed is kept. The oracle is the job without distckpt."""

import argparse
import dataclasses
import logging
import types
import uuid
from functools import partial

import pydantic
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel
from torch.optim import lr_scheduler as lr

import distckpt
from distckpt import CheckpointManager
from tests.state.common import resume, save
from tests.support.ranks import run_ranks
from tests.support.training import assert_same


class Job:
    """A script. Each instance stands for a new process."""

    def __init__(self, schedule=None, *, loop=None, kind=torch.optim.AdamW, **settings):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1))
        groups = [{"params": layer.parameters()} for layer in self.model]
        self.optimizer = kind(groups, **{"lr": 0.01} | settings)
        self.scheduler = schedule and schedule(self.optimizer)
        self.state = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        self.loop, self.rates = loop, []

    def train(self, steps):
        for step in steps:
            if self.loop:
                self.loop(self, step)
            self.rates.append([float(group["lr"]) for group in self.optimizer.param_groups])
            self.model(torch.randn(4, 3)).square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            if isinstance(self.scheduler, lr.ReduceLROnPlateau):
                self.scheduler.step(1.0)
            elif self.scheduler:
                self.scheduler.step()
        return self

    def run(self, folder, until):
        with CheckpointManager(folder, self.state) as manager:
            self.train(range(manager.resume(), until))
            manager.save(until)
        return self

    def assign(self, **settings):
        for group in self.optimizer.param_groups:
            group.update(settings)


class AppState:
    """As in DCP's tutorial."""

    def __init__(self, model, optimizer):
        self.model, self.optimizer = model, optimizer

    def state_dict(self):
        return dict(zip(("model", "optim"), get_state_dict(self.model, self.optimizer), strict=True))

    def load_state_dict(self, state):
        set_state_dict(self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"])


def wrapped(job):
    job.state = {"app": AppState(job.model, job.optimizer), "scheduler": job.scheduler}
    return job


def linear(step, *, total):
    return 1 - step / total


class Linear:
    def __init__(self, total):
        self.total = total

    def __call__(self, step):
        return 1 - step / self.total


SCHEDULES = {
    "cosine": lambda total, o: lr.CosineAnnealingLR(o, total),
    "restarts": lambda total, o: lr.CosineAnnealingWarmRestarts(o, total // 4, 2),
    "closure": lambda total, o: lr.LambdaLR(o, lambda step: 1 - step / total),
    "partial": lambda total, o: lr.LambdaLR(o, partial(linear, total=total)),
    "callable": lambda total, o: lr.LambdaLR(o, Linear(total)),
    "warm-up from 0": lambda total, o: lr.LambdaLR(o, lambda step: step / total),
    "milestones": lambda total, o: lr.MultiStepLR(o, [total // 4, total // 2]),
    "one cycle": lambda total, o: lr.OneCycleLR(o, o.defaults["lr"], total),
    "cyclic": lambda total, o: lr.CyclicLR(o, 1e-5, o.defaults["lr"], 2, mode="exp_range", gamma=1 - 1 / total),
    "sequence": lambda total, o: lr.SequentialLR(o, [lr.LinearLR(o, 0.1, 1, 2), lr.CosineAnnealingLR(o, total)], [2]),
    "chain": lambda total, o: lr.ChainedScheduler([lr.ConstantLR(o, 0.5, total // 2), lr.ExponentialLR(o, 0.9)]),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_new_schedule_goes_on_from_the_saved_position(tmp_path, name):
    Job(partial(SCHEDULES[name], 8)).run(tmp_path, 4)
    for total, rate, done in ((16, 0.01, 4), (16, 1e-4, 6), (16, 1e-4, 8)):
        make = partial(Job, partial(SCHEDULES[name], total), lr=rate)
        expected, found = make().train(range(done + 2)), make().run(tmp_path, done + 2)
        assert found.rates == expected.rates[done:]
        assert found.scheduler.get_last_lr() == expected.scheduler.get_last_lr()
        assert_same(found.optimizer.state_dict()["param_groups"], expected.optimizer.state_dict()["param_groups"])


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize(("skipped", "position"), [("scheduler", 0), ("optimizer", 4)])
def test_the_rate_follows_the_scheduler_when_one_of_the_two_is_skipped(tmp_path, name, skipped, position):
    Job(partial(SCHEDULES[name], 8)).run(tmp_path, 4)
    make = partial(Job, partial(SCHEDULES[name], 12), lr=0.002)
    resume(tmp_path, (job := make()).state, skip=[skipped])
    assert job.train(range(3)).rates == make().train(range(position + 3)).rates[position:]


@pytest.mark.parametrize("wrap", [lambda job: job, wrapped])
def test_a_new_rate_trains_as_if_it_had_been_assigned(tmp_path, wrap, caplog):
    expected = Job(loop=lambda job, step: step == 3 and job.assign(lr=1e-4, weight_decay=0.5)).train(range(6))
    wrap(Job()).run(tmp_path, 3)
    with caplog.at_level(logging.INFO, "distckpt"):
        found = wrap(Job(lr=1e-4, weight_decay=0.5)).run(tmp_path, 6)
    assert_same(found.model.state_dict(), expected.model.state_dict())
    assert "(group 1): continuing with the script's new lr, weight_decay" in caplog.text


def test_a_rate_that_is_a_tensor_stays_that_tensor(tmp_path):
    def separate(rate):
        job = Job(kind=lambda groups, lr: torch.optim.Adam([g | {"lr": torch.tensor(lr)} for g in groups]), lr=rate)
        job.scheduler = job.state["scheduler"] = lr.CosineAnnealingLR(job.optimizer, 8)
        return job

    separate(0.5).run(tmp_path, 3)
    tensor = (job := separate(0.25)).optimizer.param_groups[0]["lr"]
    assert job.run(tmp_path, 6).rates == separate(0.25).train(range(6)).rates[3:]
    assert job.optimizer.param_groups[0]["lr"] is tensor


def test_a_rate_that_the_run_has_lowered_is_scaled(tmp_path):
    plateau = partial(lr.ReduceLROnPlateau, factor=0.5, patience=1)
    Job(plateau, lr=1.0).run(tmp_path, 4)
    found = Job(plateau, lr=0.25).run(tmp_path, 8)
    assert found.rates == Job(plateau, lr=0.25).train(range(8)).rates[4:]
    found = Job(partial(plateau, patience=50), lr=0.25).run(tmp_path, 12)
    assert found.rates == [[0.25 / 8] * 2] * 4 and found.scheduler.get_last_lr() == found.rates[0]


class Decay:
    """No `LRScheduler`: as in timm, its state is its attributes."""

    def __init__(self, optimizer, total):
        self.optimizer, self.total, self.done, self.base = optimizer, total, 0, optimizer.defaults["lr"]

    def step(self):
        self.done += 1
        for group in self.optimizer.param_groups:
            group["lr"] = self.base * (1 - self.done / self.total)

    def state_dict(self):
        return {key: value for key, value in vars(self).items() if key != "optimizer"}

    def load_state_dict(self, state):
        vars(self).update(state)


def test_a_scheduler_of_another_library_takes_its_new_arguments(tmp_path):
    Job(partial(Decay, total=8), lr=1.0).run(tmp_path, 4)
    make = partial(Job, partial(Decay, total=16), lr=0.5)
    assert make().run(tmp_path, 8).rates == [[0.25] * 2, *make().train(range(8)).rates[5:]]


def test_what_the_loop_assigns_stays(tmp_path, caplog):
    def loop(job, step):
        if step == 0:
            job.assign(weight_decay=0.3, note="added")
        if step % 2 == 0:
            job.assign(lr=0.1 / (step + 1))

    caplog.set_level(logging.INFO, "distckpt")
    for schedule in (None, partial(lr.ExponentialLR, gamma=0.9)):
        for until in (1, 3, 5):
            found = Job(schedule, loop=loop).run(tmp_path / str(bool(schedule)), until)
        assert_same(found.model.state_dict(), Job(schedule, loop=loop).train(range(5)).model.state_dict())
    assert "script's" not in caplog.text


def test_a_setting_that_both_have_changed_is_an_error_unless_they_agree(tmp_path):
    Job(loop=lambda job, step: job.assign(weight_decay=0.3)).run(tmp_path, 2)
    with pytest.raises(distckpt.StateMismatchError, match=r"\(group 0\).* another weight_decay .* after resume"):
        Job(weight_decay=0.2).run(tmp_path, 3)
    assert Job(weight_decay=0.3, eps=0.5).run(tmp_path, 3).optimizer.param_groups[0]["weight_decay"] == 0.3


def test_two_schedulers_on_one_optimizer_can_take_a_new_rate_but_no_new_shape(tmp_path):
    def make(gamma, rate):
        job = Job(
            partial(lr.ExponentialLR, gamma=gamma), lr=rate, loop=lambda job, step: step and job.state["b"].step()
        )
        job.state["b"] = lr.StepLR(job.optimizer, 2, 0.5)
        return job

    make(0.5, 1.0).run(tmp_path, 3)
    assert make(0.5, 0.25).run(tmp_path, 6).rates == make(0.5, 0.25).train(range(6)).rates[3:]
    with pytest.raises(distckpt.StateMismatchError, match=r"new gamma.*another scheduler"):
        make(0.9, 0.25).run(tmp_path, 7)


def test_groups_that_have_changed_places_keep_their_own_rates(tmp_path):
    def make(order, rates):
        def kind(groups, **_):
            return torch.optim.SGD([groups[index] | {"lr": rates[index]} for index in order])

        return Job(kind=kind, loop=lambda job, step: step == 0 and job.optimizer.param_groups[0].update(lr=0.125))

    make((0, 1), (1.0, 0.5)).run(tmp_path, 1)
    assert make((1, 0), (2.0, 0.5)).run(tmp_path, 2).rates == [[0.5, 0.25]]


def test_a_rollback_and_a_second_manager_see_no_edit(tmp_path):
    def make():
        job = Job(partial(lr.CosineAnnealingLR, T_max=8), loop=lambda job, step: setattr(job.state["args"], "at", step))
        job.state["args"] = argparse.Namespace(at=0)
        return job

    job = make().run(tmp_path, 1).run(tmp_path, 5)
    with CheckpointManager(tmp_path, job.state) as manager:
        assert (manager.resume(step=1), job.state["args"].at) == (1, 0)
    assert_same(job.train(range(1, 6)).model.state_dict(), make().train(range(6)).model.state_dict())


def test_a_checkpoint_that_was_saved_with_no_resume_wins_with_a_warning(tmp_path, caplog):
    save(tmp_path, Job().train(range(2)).state | {"args": argparse.Namespace(data="old")})
    resume(tmp_path, (job := Job(lr=0.5)).state | {"args": (args := argparse.Namespace(data="new"))})
    assert (job.optimizer.param_groups[0]["lr"], args.data) == (0.01, "old")
    assert sorted(line.partition(",")[0] for line in caplog.messages) == [
        "args: keeping the saved data",
        "optimizer: keeping the saved lr",
    ]


def test_what_a_rollback_finds_in_a_job_that_began_with_no_resume_is_not_the_scripts(tmp_path):
    def make():
        return Job(loop=lambda job, step: step < 2 and job.assign(lr=job.optimizer.param_groups[0]["lr"] / 2))

    job = make()
    with CheckpointManager(tmp_path, job.train(range(1)).state) as manager:
        manager.save(1)
        job.train(range(manager.resume(step=1), 2))
        manager.save(2)
    assert make().run(tmp_path, 3).rates == make().train(range(3)).rates[2:]


def test_a_fork_takes_its_own_settings(tmp_path):
    Job().run(tmp_path / "parent", 2)
    with CheckpointManager(tmp_path / "fork", (job := Job(lr=0.5)).state) as manager:
        assert (manager.resume(), manager.load(tmp_path / "parent")) == (0, 2)
    assert job.optimizer.param_groups[0]["lr"] == 0.5


def frozen_at_first(loop=None):
    job = Job(loop=loop)
    job.model[0].requires_grad_(False)
    return job


@pytest.mark.parametrize("wrap", [lambda job: job, wrapped])
def test_a_layer_that_was_thawed_or_frozen_in_mid_run_stays_so(tmp_path, wrap):
    thaw = partial(frozen_at_first, lambda job, step: step == 1 and job.model[0].requires_grad_(True))
    freeze = partial(Job, loop=lambda job, step: step == 1 and job.model[0].requires_grad_(False))
    for name, make in (("thaw", thaw), ("freeze", freeze)):
        for until in (1, 3, 4, 6):
            found = wrap(make()).run(tmp_path / name, until)
        assert_same(found.model.state_dict(), make().train(range(6)).model.state_dict())
        resume(tmp_path / name, found.state, step=1)
        assert found.model[0].weight.requires_grad is make().model[0].weight.requires_grad


def test_a_layer_that_the_script_thaws_trains(tmp_path):
    expected = frozen_at_first(lambda job, step: step == 2 and job.model[0].requires_grad_(True)).train(range(4))
    frozen_at_first().run(tmp_path, 2)
    assert_same(Job().run(tmp_path, 4).model.state_dict(), expected.model.state_dict())


def two_networks(folder, until, toggles):
    """The second network is frozen at each save: for the other's turn, or from step 2 on for good."""
    torch.manual_seed(0)
    networks = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    first, second = (torch.optim.Adam(network.parameters(), lr=0.1) for network in networks)
    with CheckpointManager(folder, {"networks": networks, "optimizers": [first, second]}) as manager:
        for step in range(manager.resume() + 1, until + 1):
            for optimizer in (second, first):
                networks.zero_grad()
                networks(torch.randn(3, 2)).square().sum().backward()
                optimizer.step()
                if toggles or step == 2:
                    networks[1].requires_grad_(False)
            if step == 3:
                manager.save(step)
            if toggles:
                networks[1].requires_grad_(True)
    return networks.state_dict()


@pytest.mark.parametrize("toggles", [True, False])
def test_a_network_that_waits_for_its_turn_is_told_from_one_that_is_frozen_for_good(tmp_path, toggles):
    uninterrupted = two_networks(tmp_path, 5, toggles)
    assert_same(two_networks(tmp_path, 5, toggles), uninterrupted)


def thaw_under_ddp(rank, folder):
    def make(built_frozen):
        job = Job(loop=lambda job, step: step == 1 and job.model[0].requires_grad_(True))
        job.model[0].requires_grad_(not built_frozen)
        job.state["model"] = DistributedDataParallel(job.model, find_unused_parameters=True)
        job.model[0].requires_grad_(False)
        return job

    make(built_frozen=False).run(folder, 2)
    resume(folder, (job := make(built_frozen=True)).state)
    job.model.requires_grad_(True)  # as a script does that then wraps its model anew
    job.train(range(2, 3))
    assert make(built_frozen=False).run(folder, 3).model[0].weight.requires_grad
    with pytest.raises(distckpt.StateMismatchError, match=r"had thawed 0\.weight, 0\.bias.*before you wrap"):
        make(built_frozen=True).run(folder, 4)


def test_a_layer_is_not_thawed_behind_the_back_of_ddp(tmp_path):
    run_ranks(2, thaw_under_ddp, tmp_path)


@dataclasses.dataclass
class Data:
    path: str


@dataclasses.dataclass
class Config:
    job: int
    batch: int
    data: Data = dataclasses.field(default_factory=lambda: Data(""))
    run_id: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)


class Model(pydantic.BaseModel):
    job: int
    batch: int
    data: Data


CONFIGS = {
    "dataclass": Config,
    "pydantic": Model,
    "argparse": argparse.Namespace,
    "namespace": types.SimpleNamespace,
    "omegaconf": lambda data, **fields: OmegaConf.create(fields | {"data": vars(data)}),
}


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("kind", CONFIGS)
def test_a_config_has_the_scripts_fields_but_for_those_that_the_run_changed(tmp_path, kind, nested, caplog):
    def start(job, batch, path):
        holder = {"config": CONFIGS[kind](job=job, batch=batch, data=Data(path)), "ids": {"run": uuid.uuid4().hex}}
        with CheckpointManager(tmp_path, {"all": holder} if nested else holder) as manager:
            step = manager.resume()
            holder["config"].batch *= 1 if step else 2
            manager.save(step + 1)
        config = holder["config"]
        return (config.job, config.batch, config.data.path), (holder["ids"], getattr(config, "run_id", None))

    caplog.set_level(logging.INFO, "distckpt")
    _, ids = start(1, 8, "old")
    assert start(2, 8, "hunter2") == ((2, 16, "hunter2"), ids)
    assert start(3, 4, "third") == ((3, 16, "third"), ids)
    assert "config: continuing with the script's new job, data.path" in caplog.text
    assert "hunter2" not in caplog.text


@dataclasses.dataclass(frozen=True)
class Best:
    loss: float


def test_a_frozen_config_is_edited_too_and_one_that_the_run_replaces_is_progress(tmp_path):
    with CheckpointManager(tmp_path, {"all": (holder := {"best": Best(9), "goal": Best(1)})}) as manager:
        manager.save(manager.resume() + 1)
        holder["best"] = Best(5)
        manager.save(2)
        holder["best"] = Best(3)
        assert (manager.resume(step=1), holder["best"]) == (1, Best(9))
        assert (manager.resume(step=2), holder["best"]) == (2, Best(5))
        manager.save(3)
    resume(tmp_path, {"all": (holder := {"best": Best(9), "goal": Best(0)})})
    assert holder == {"best": Best(5), "goal": Best(0)}
