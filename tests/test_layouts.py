"""A checkpoint of any layout and world size resumes in any other."""

import itertools
import shutil

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from tests.state.common import read, resume, save, whole
from tests.support.ranks import run_ranks
from tests.support.training import assert_same

LAYOUTS = {
    2: ["ddp", "fsdp", "tp", "zero", "pipeline"],
    3: ["fsdp", "zero", "pipeline"],
    4: ["ddp", "fsdp", "hsdp", "tp", "fsdp+tp"],
}
SOURCES = [("plain", 1), *((layout, world) for world, layouts in LAYOUTS.items() for layout in layouts)]


class Network(nn.Module):
    """No size divides by three, and the head's one row leaves most shards empty."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        super().__init__()
        self.stem, self.up, self.down, self.head = nn.Linear(5, 5), nn.Linear(5, 8), nn.Linear(8, 5), nn.Linear(5, 1)
        self.stem.register_buffer("table", torch.randn(7))

    def forward(self, batch):
        for layer in self.children():
            batch = layer(batch).tanh()
        return batch


def build(layout, seed=0, kind=torch.optim.AdamW):
    model, world = Network(seed), 1 if layout == "plain" else dist.get_world_size()
    if layout == "pipeline":
        for index, (name, _) in enumerate(list(model.named_children())):
            if index * world // 4 != dist.get_rank():
                delattr(model, name)
    elif layout in ("ddp", "zero"):
        # Without this option DDP reorders its sums after the first step of each process.
        model = DistributedDataParallel(model, find_unused_parameters=True)
    elif layout != "plain":
        mesh = mesh_for(layout, world)
        if "tp" in layout:
            parallelize_module(model, mesh["inner"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        if layout != "tp":
            for module in (model.up, model.down, model):
                fully_shard(module, mesh=mesh["outer"] if layout == "fsdp+tp" else mesh)
    groups = [{"params": [p for p in model.parameters() if p.ndim == ndim], "lr": 0.01 * ndim} for ndim in (1, 2)]
    optimizer = ZeroRedundancyOptimizer(groups, kind) if layout == "zero" else kind(groups)
    return {"model": model, "optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)}


def mesh_for(layout, world, known={}):  # noqa: B006 (a process makes each mesh once)
    shape, names = ((2, 2), ("outer", "inner")) if layout in ("hsdp", "fsdp+tp") else ((world,), ("inner",))
    return known.get(shape) or known.setdefault(shape, init_device_mesh("cpu", shape, mesh_dim_names=names))


def train(state, layout, steps):
    """Pipeline stages train on inputs of their own, since only what they hold matters here."""
    first = next(parameter for parameter in state["model"].parameters())
    for step in steps:
        seed = step if "tp" in layout or layout == "plain" else 10 * step + dist.get_rank()
        batch = torch.randn(4, first.shape[1], generator=torch.Generator().manual_seed(seed))
        state["model"](batch).square().sum().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["scheduler"].step()


def held(state):
    """What this rank holds, as whole tensors under plain names, found with torch's own means."""
    model, optimizer = getattr(state["model"], "module", state["model"]), state["optimizer"]
    found, states = model.state_dict(), getattr(optimizer, "optim", optimizer).state
    rates = {p: group["lr"] for group in optimizer.param_groups for p in group["params"]}
    for name, parameter in model.named_parameters():
        found |= {f"{name}:{key}": value for key, value in states.get(parameter, {}).items()}
        found[f"{name}:lr"] = rates[parameter]
    return as_text(whole(found) | {"scheduler": state["scheduler"].state_dict()})


def as_text(values):
    """Exact, and far quicker to pass between processes than thousands of tensors."""
    return {key: repr((v.dtype, v.tolist()) if isinstance(v, torch.Tensor) else v) for key, v in values.items()}


def united(parts):
    result = {}
    for name, value in itertools.chain.from_iterable(part.items() for part in parts):
        assert_same(value, result.setdefault(name, value), name)
    return dict(sorted(result.items()))


def saving(rank, root, layouts):
    result = {}
    for layout in layouts:
        state, folder = build(layout), root / f"{layout}-{1 if layout == 'plain' else dist.get_world_size()}"
        train(state, layout, [1, 2])
        save(folder, state, 2)
        saved = held(state)
        train(state, layout, [3, 4])
        result[folder.name] = saved, held(state)
    return result


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """The root of all checkpoints, and for each its contents when saved and two steps later."""
    root = tmp_path_factory.mktemp("layouts")
    runs = [[saving(0, root, ["plain"])], *(run_ranks(world, saving, root, LAYOUTS[world]) for world in LAYOUTS)]
    return root, {name: [united(each[name][i] for each in run) for i in (0, 1)] for run in runs for name in run[0]}


def loading(rank, root, layouts, names):
    result = {}
    for layout, name in itertools.product(layouts, names):
        resume(root / name, state := build(layout, seed=1))
        loaded = held(state)
        continues = name in (
            "plain-1",
            "fsdp+tp-4",
            f"{layout}-{dist.get_world_size() if dist.is_initialized() else 1}",
        )
        train(state, layout, [3, 4] * continues)
        result[name, layout] = loaded, held(state) if continues else loaded
    return result


@pytest.mark.parametrize("world", [1, *LAYOUTS])
def test_every_layout_resumes_in_every_other(sources, world):
    root, expected = sources
    assert list(expected) == [f"{layout}-{world}" for layout, world in SOURCES]
    layouts = LAYOUTS.get(world, ["plain"])
    arguments = root, layouts, list(expected)
    run = run_ranks(world, loading, *arguments, timeout=250) if world > 1 else [loading(0, *arguments)]
    for layout, (name, (saved, later)) in itertools.product(layouts, expected.items()):
        assert united(each[name, layout][0] for each in run) == saved, f"{name} in {layout}"
        if name == f"{layout}-{world}":
            assert united(each[name, layout][1] for each in run) == later != saved, f"{name} continued"


def test_every_layout_reads_as_whole_tensors_in_one_process(sources):
    root, expected = sources
    for name, (saved, _) in expected.items():
        assert as_text(read(root / name, "model")) == {key: saved[key] for key in Network(0).state_dict()}, name


def saving_on_nodes(rank, root):
    train(state := build("fsdp+tp"), "fsdp+tp", [1])
    save(root / f"node{rank}", state)
    return held(state)


def loading_on_nodes(rank, root):
    result = []
    for layout in LAYOUTS[3]:
        resume(root / f"node{3 - rank}", state := build(layout, seed=1))
        result.append(held(state))
    return result


def test_resharding_from_local_disks_after_losing_a_node(tmp_path):
    expected = united(run_ranks(4, saving_on_nodes, tmp_path))
    shutil.rmtree(tmp_path / "node0")
    for parts in zip(*run_ranks(3, loading_on_nodes, tmp_path), strict=True):
        assert_same(united(parts), expected)


class OwnStateDict(torch.optim.AdamW):
    def state_dict(self):
        return super().state_dict()


class Factored(torch.optim.SGD):
    """Keeps row and column statistics, as Adafactor does, whose own step fails on a DTensor that is cut by rows."""

    @torch.no_grad()
    def step(self):
        for parameter in (p for group in self.param_groups for p in group["params"]):
            state, square = self.state[parameter], parameter.grad.square()
            state["count"] = state.get("count", torch.zeros((1,) if len(parameter) > 1 else ())) + 1
            for dim in range(2) if parameter.ndim == 2 else ():
                sums = square.sum(dim, keepdim=True)
                if isinstance(sums, DTensor) and sums.placements[0].is_partial():
                    sums = sums.redistribute(placements=[Replicate()])
                state[f"sums {dim}"] = state[f"sums {dim}"] + sums if f"sums {dim}" in state else sums
            parameter.sub_(parameter.grad * state["count"].item())


def other_optimizers(rank, root):
    for kind in (Factored, torch.optim.NAdam, OwnStateDict):
        for layout, other in itertools.permutations(["fsdp", "ddp"]):
            folder = root / f"{kind.__name__}-{layout}"
            train(state := build(layout, kind=kind), layout, [1, 2])
            save(folder, state)
            saved = held(state)
            train(state, layout, [3, 4])
            for target in (other, layout):
                resume(folder, again := build(target, 1, kind))
                assert_same(held(again), saved, f"{folder.name} in {target}")
                train(again, target, [3, 4])
            assert_same(held(again), held(state), folder.name)


def test_state_of_other_shapes_than_its_parameter_is_resharded(tmp_path):
    run_ranks(2, other_optimizers, tmp_path)


def staged_groups(rank, root, stages):
    """The first group of each stage has other settings."""
    model = nn.ModuleDict({name: nn.Linear(2, 2) for name in stages[rank]})
    groups = [
        {"params": layer.parameters(), "lr": ord(name) if len(stages) == 2 else 0} for name, layer in model.items()
    ]
    state = {"model": model, "optimizer": torch.optim.SGD(groups)}
    (save if len(stages) == 2 else resume)(root, state)
    return [group["lr"] for group in state["optimizer"].param_groups]


def test_each_pipeline_stage_keeps_its_own_settings(tmp_path):
    run_ranks(2, staged_groups, tmp_path, ["ab", "c"])
    assert run_ranks(3, staged_groups, tmp_path, ["a", "b", "c"]) == [[97], [98], [99]]
    assert staged_groups(0, tmp_path, ["abc"]) == [97, 98, 99]
    groups = read(tmp_path, "optimizer")["param_groups"]
    assert [(group["lr"], group["params"][0]) for group in groups] == [
        (97, "a.weight"),
        (98, "b.weight"),
        (99, "c.weight"),
    ]
