"""Real training set-ups, each against its own uninterrupted run.

A set-up is a function of a seed that gives the state and a function that trains one step.
"""

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import distckpt
from tests.state.common import resume, save, whole
from tests.support.ranks import run_ranks
from tests.support.training import assert_same, seed_everything, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def snapshot(state):
    objects = {
        name: getattr(obj, "module", obj) if isinstance(obj, distckpt.Trainable) else obj for name, obj in state.items()
    }
    return whole({name: obj.state_dict() if hasattr(obj, "state_dict") else obj for name, obj in objects.items()})


def check_exact(folder, setup, rank=0, steps=3):
    """Returns the state as it was saved."""
    state, step = setup(1)
    seed_everything(rank)
    with distckpt.CheckpointManager(folder, state) as manager:
        manager.resume()
        for _ in range(steps):
            step()
        manager.save(steps)
        saved = snapshot(state)
        expected = [step() for _ in range(3)], snapshot(state)
    state, step = setup(2)
    assert resume(folder, state) == steps
    assert_same(([step() for _ in range(3)], snapshot(state)), expected)
    return saved


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def simple(model, after=lambda: None, **more):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    def step():
        loss = descend(optimizer, model(torch.randn(6, 4)).square().mean())
        after()
        return loss

    return {"model": model, "optimizer": optimizer, **more}, step


class Shadow:
    def __init__(self, model):
        self.model, self.updates = model, 0
        self.weights = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}

    def update(self):
        self.updates += 1
        for name, parameter in self.model.named_parameters():
            self.weights[name].lerp_(parameter.detach(), 1 / (1 + self.updates))

    def state_dict(self):
        return {"updates": self.updates, "weights": self.weights}

    def load_state_dict(self, state):
        self.updates, self.weights = state["updates"], state["weights"]


def averaged(seed):
    ema = AveragedModel(model := tiny_model(seed), multi_avg_fn=get_ema_multi_avg_fn(0.5), use_buffers=True)
    return simple(model, lambda: ema.update_parameters(model), ema=ema)


def shadowed(seed, wrap=lambda model: model):
    ema = Shadow(model := wrap(tiny_model(seed)))
    return simple(model, ema.update, ema=ema)


def gan(seed):
    torch.manual_seed(seed)
    maker, judge = nn.Sequential(nn.Linear(4, 4)), nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 4)))
    optimizers = [torch.optim.Adam(maker.parameters()), torch.optim.RMSprop(judge.parameters())]

    def step():
        fake = maker(torch.randn(6, 4))
        first = descend(optimizers[1], judge(torch.cat([fake.detach(), -torch.rand(6, 4)])).mean())
        return first, descend(optimizers[0], -judge(fake).mean())

    return {"maker": maker, "judge": judge, "first": optimizers[0], "second": optimizers[1]}, step


def one_optimizer_for_two_models(seed):
    models = [tiny_model(seed), tiny_model(seed + 5)]
    temperature = nn.Parameter(torch.tensor(1.0 * seed))
    optimizer = torch.optim.Adam([*models[0].parameters(), temperature, *models[1].parameters()])

    def step():
        return descend(optimizer, sum(model(torch.randn(6, 4)) for model in models).square().mean() * temperature)

    return {"a": models[0], "b": models[1], "temperature": temperature, "optimizer": optimizer}, step


def mixed_precision(seed):
    state, _ = simple(tiny_model(seed), scaler=torch.amp.GradScaler("cpu", init_scale=2.0**18, growth_interval=2))
    model, optimizer, scaler = state.values()

    def step():
        with torch.autocast("cpu", torch.float16):
            loss = model(torch.randn(6, 4)).float().square().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return scaler.get_scale()

    return state, step


def accumulating(seed, wrap=lambda model: model):
    state, _ = simple(model := wrap(tiny_model(seed)))

    def step():
        model.zero_grad()
        for last in (False, False, True):
            model.require_backward_grad_sync = last  # what DDP's no_sync() sets
            model(torch.randn(6, 4)).square().mean().backward()
        state["optimizer"].step()

    return state, step


def quantization_aware(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return simple(quantization.prepare_qat(model))


@pytest.mark.parametrize(
    "setup", [averaged, shadowed, gan, one_optimizer_for_two_models, mixed_precision, accumulating, quantization_aware]
)
def test_a_set_up_continues_exactly(tmp_path, setup):
    check_exact(tmp_path, setup)


def test_evaluation_from_the_averaged_weights_alone(tmp_path):
    saved = check_exact(tmp_path, averaged)["ema"]
    resume(tmp_path, {"ema": (ema := AveragedModel(tiny_model(5)))})
    assert_same(dict(ema.state_dict()), saved)
    distckpt.load_weights(model := tiny_model(6), tmp_path, entry="ema", prefix="module.")
    assert_same(model.state_dict(), ema.module.state_dict())


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compilation_and_activation_checkpointing_come_and_go(tmp_path, backend):
    def make(seed, wrapped):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
        if wrapped:
            apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, nn.Linear))
        return simple(torch.compile(model, backend=backend) if wrapped else model)

    _, step = make(0, False)
    expected, losses = [step() for _ in range(6)], []
    for seed, wrapped in enumerate([False, True, False]):
        state, step = make(seed, wrapped)
        with distckpt.CheckpointManager(tmp_path, state) as manager:
            done = manager.resume()
            losses += [step(), step()]
            manager.save(done + 2)
    assert losses == expected


def on_two_ranks(rank, root):
    check_exact(root / "accumulating", lambda seed: accumulating(seed, DistributedDataParallel), rank)
    saved = check_exact(root / "sharded", lambda seed: shadowed(seed, fully_shard), rank)
    resume(root / "sharded", state := shadowed(3)[0])
    assert_same(snapshot(state)["ema"], saved["ema"])
    save(root / "plain", state)
    state, step = shadowed(4, fully_shard)
    resume(root / "plain", state)
    assert_same(snapshot(state)["ema"], saved["ema"])
    step()


def test_accumulation_under_ddp_and_averaging_under_fsdp(tmp_path):
    run_ranks(2, on_two_ranks, tmp_path)
