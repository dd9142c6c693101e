"""What trains is saved without being asked for, or the save is refused. The oracle is the job without distckpt."""

import copy

import pytest
import torch
import torchmetrics
from torch import nn
from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC, MulticlassF1Score

import distckpt
from distckpt import CheckpointManager
from tests.state.common import Wrapper, resume, save
from tests.state.test_settings import Job
from tests.support.training import assert_same


def assert_continues(folder, make):
    """Returns the resumed job and the uninterrupted one."""
    expected = make().train(range(5))
    for until in (0, 2, 5):
        found = make().run(folder, until)
    assert_same(found.model.state_dict(), expected.model.state_dict())
    return found, expected


def with_temperature(holder=lambda job: {}):
    job = Job()
    job.temperature = nn.Parameter(torch.ones(5))
    job.optimizer.add_param_group({"params": [job.temperature]})
    job.model.register_forward_hook(lambda _, __, output: output * job.temperature)
    job.state |= holder(job)
    return job


def test_a_parameter_that_only_the_optimizer_holds(tmp_path, caplog):
    found, expected = assert_continues(tmp_path, with_temperature)
    assert_same(found.temperature, expected.temperature)
    assert not caplog.messages


class Copying(Wrapper):
    def state_dict(self):
        return {name: tensor.clone() for name, tensor in super().state_dict().items()}


@pytest.mark.parametrize("wrap", [lambda model: model, Wrapper, Copying])
def test_a_parameter_that_an_entry_holds_belongs_to_that_entry(tmp_path, wrap):
    def make():
        return with_temperature(lambda job: {"model": wrap(job.model), "more": {"temperature": job.temperature}})

    make().run(tmp_path, 2)
    resume(tmp_path, (job := make()).state, skip=["model", "more"])
    assert_same([job.temperature, job.model.state_dict()], [make().temperature, make().model.state_dict()])


class TwoPass(torch.optim.Optimizer):
    """Built as SAM is: it shares its groups with the optimizer that does the work, and has a state of its own."""

    def __init__(self, groups, lr):
        super().__init__(groups, {"rho": 0.05, "lr": lr})
        self.base = torch.optim.Adam(self.param_groups)
        self.param_groups = self.base.param_groups

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["before"] = parameter.detach().clone()
        self.base.step()


class Relinking(TwoPass):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.base.param_groups = self.param_groups


@pytest.mark.parametrize("kind", [TwoPass, Relinking])
@pytest.mark.parametrize("is_entry", [False, True])
def test_an_inner_optimizer(tmp_path, kind, is_entry, caplog):
    def make(**settings):
        job = Job(kind=kind, loop=lambda job, step: step == 1 and job.assign(lr=0.005), **settings)
        job.state["base"] = job.optimizer.base if is_entry else None
        return job

    assert_continues(tmp_path, make)
    assert not caplog.messages
    assert make(lr=0.02).run(tmp_path, 6).optimizer.base.param_groups[0]["lr"] == 0.01


class Distributed:
    """Built as Megatron's is. `export` makes its state dict from the inner one's."""

    def __init__(self, groups, lr, export):
        self.optimizer, self.export = torch.optim.Adam(groups, lr), export
        self.step, self.zero_grad = self.optimizer.step, self.optimizer.zero_grad

    @property
    def param_groups(self):
        return self.optimizer.param_groups

    def state_dict(self):
        return {"optimizer": self.export(self.optimizer.state_dict())}

    def load_state_dict(self, state):
        if "state" in state["optimizer"]:
            self.optimizer.load_state_dict(state["optimizer"])


def distributed(export):
    return Job(kind=lambda groups, lr: Distributed(groups, lr, export))


def only_groups(state):
    return {"param_groups": state["param_groups"], "step": torch.tensor(1.0)}


def test_an_optimizer_whose_state_dict_leaves_out_its_moments_is_refused(tmp_path):
    with pytest.raises(distckpt.UnsupportedValueError, match=r"leaves out the moments of optimizer/optimizer.* Add"):
        distributed(only_groups).run(tmp_path, 2)

    def mended():
        job = distributed(only_groups)
        job.state["inner"] = job.optimizer.optimizer
        return job

    assert_continues(tmp_path, mended)


@pytest.mark.parametrize("export", [lambda state: state, copy.deepcopy])
def test_one_that_returns_them_or_copies_of_them_is_not(tmp_path, export):
    assert_continues(tmp_path, lambda: distributed(export))


def new_metrics():
    counts = {"accuracy": MulticlassAccuracy(3), "f1": MulticlassF1Score(3), "area": MulticlassAUROC(3)}
    return torchmetrics.MetricCollection(counts)


def measure(metrics, seeds):
    for seed in seeds:
        generator = torch.Generator().manual_seed(seed)
        metrics.update(torch.rand(9, 3, generator=generator), torch.randint(3, [9], generator=generator))
    return metrics.compute()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("inside_a_model", [False, True])
def test_a_metric_goes_on_counting(tmp_path, inside_a_model, caplog):
    def start(until):
        job, metrics = Job(), new_metrics()
        job.state |= {"model": nn.ModuleList([job.model, metrics])} if inside_a_model else {"metrics": metrics}
        with CheckpointManager(tmp_path, job.state) as manager:
            result = measure(metrics, range(manager.resume(), until))
            manager.save(until)
        return result

    for until in (2, 2, 5):
        assert_same(start(until), measure(new_metrics(), range(until)))
    assert not caplog.messages
    assert not [
        name for name in distckpt.open_checkpoint(tmp_path).read("model") if not name.endswith(("weight", "bias"))
    ]


def test_an_evaluator_does_not_get_the_trainers_sums(tmp_path):
    def model():
        return nn.ModuleList([nn.Linear(1, 1), torchmetrics.SumMetric()])

    (trained := model())[1].update(5.0)
    save(tmp_path, {"model": trained, "optimizer": torch.optim.SGD(trained.parameters()), "total": trained[1]})
    resume(tmp_path, {"model": (found := model()), "total": (total := torchmetrics.SumMetric())})
    assert (found[1].sum_value, total.sum_value) == (0, 5)


def named_like(module, name, base):
    return type(name, (base,), {"__module__": module})


def test_deepspeed_is_refused_at_the_first_resume(tmp_path):
    engine = named_like("deepspeed.runtime.engine", "DeepSpeedEngine", nn.Sequential)(nn.Linear(1, 1))
    optimizer = named_like("deepspeed.runtime.base_optimizer", "DeepSpeedOptimizer", Wrapper)(engine)
    emptied = nn.Linear(1, 1)
    emptied.weight.ds_shape, emptied.weight.data = emptied.weight.shape, torch.empty(0)
    for entry in (engine, nn.ModuleDict({"inside": engine}), optimizer, emptied):
        with pytest.raises(distckpt.UnsupportedValueError, match=r"Use state_of\(engine\)"):
            resume(tmp_path, {"model": entry})
    assert resume(tmp_path, {"model": named_like("mine", "DeepSpeedEngine", nn.Sequential)(nn.Linear(1, 1))}) == 0
