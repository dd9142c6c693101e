"""Reusing the outline of a module, or the encoding of a table of tensors, misses no change between two saves."""

import gc
import random
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard

import distckpt
from distckpt.state.capture import CaptureCache, capture
from distckpt.values.encode import Encoder
from tests.state.common import read
from tests.support.ranks import run_ranks

MARK = torch.ones(1)


def with_a_mark(method):
    def marking(module, *arguments, **options):
        result = method(module, *arguments, **options)
        (arguments[0] if result is None else result)["mark"] = MARK
        return result

    return marking


PATCHES = {
    "state_dict": with_a_mark(nn.Module.state_dict),
    "_save_to_state_dict": with_a_mark(nn.Module._save_to_state_dict),
    "get_extra_state": lambda module: 7,
}


class Job:
    """A small training state. Each method but the constructor changes it, as a program might between two saves."""

    def __init__(self, chance):
        self.chance = chance
        self.model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
        self.model[3].requires_grad_(False)
        self.optimizer = torch.optim.AdamW(self.model[:3].parameters())
        for parameter in self.optimizer.param_groups[0]["params"]:
            self.optimizer.state[parameter] = {"step": torch.ones(()), "moment": torch.rand(3, 3)}
        self.loose = {"epoch": 0}
        self.state = {"loose": self.loose, "model": self.model, "optimizer": self.optimizer}
        self.hooks = []

    def _parameter(self):
        return self.chance.choice(list(self.model.parameters()))

    def _row(self):
        return self.chance.choice(list(self.optimizer.state.values()))

    def _odd_tensor(self, old):
        """Many of these lie at the address of `old`, and differ from it in one property."""
        kinds = [
            old.clone,
            old.detach,
            old.t,
            old.flatten,
            old.double,
            old.to_sparse,
            lambda: old[:2],
            lambda: old[:0],
            lambda: old[1:],
            lambda: old[None, None],
            lambda: old.view(torch.int32),
            lambda: old.to("meta"),
            lambda: old.detach().requires_grad_(),
            lambda: torch._neg_view(old),
            lambda: nn.Parameter(old),
            lambda: torch.nested.nested_tensor([old, old]),
            lambda: self._parameter().detach(),
            lambda: 7,
        ]
        return self.chance.choice(kinds)()

    def replace_storage(self):
        parameter = self._parameter()
        parameter.data = torch.rand_like(parameter)

    def transpose_parameter(self):
        parameter = self._parameter()
        parameter.data = parameter.data.t()

    def tie_or_untie(self):
        tied = self.model[1].weight is self.model[0].weight
        self.model[1].weight = nn.Parameter(torch.rand(3, 3)) if tied else self.model[0].weight

    def thaw_or_freeze(self):
        parameter = self._parameter()
        parameter.requires_grad_(not parameter.requires_grad)
        if all(parameter is not other for group in self.optimizer.param_groups for other in group["params"]):
            self.optimizer.add_param_group({"params": [parameter]})
            self.optimizer.state[parameter] = {"moment": torch.rand(3, 3)}

    def add_or_remove_buffer(self):
        self.model[0].register_buffer("mask", self.chance.choice([None, torch.ones(2)]), self.chance.random() < 0.7)

    def change_hooks(self):
        def rename(module, state, prefix, metadata):
            state[f"{prefix}renamed"] = state.pop(f"{prefix}bias")

        if self.hooks:
            self.hooks.pop().remove()
        else:
            self.hooks.append(self.model[1].register_state_dict_post_hook(rename))

    def patch_a_method(self):
        module, name = self.chance.choice([self.model, self.model[1]]), self.chance.choice(list(PATCHES))
        owner = self.chance.choice([module, type(module), nn.Module])
        if name == "get_extra_state" or isinstance(owner, type):
            patch = mock.patch.object(type(module) if owner is module else owner, name, PATCHES[name])
        else:
            patch = mock.patch.object(module, name, partial(PATCHES[name], module))
        with patch:
            yield

    def add_a_pre_hook(self):
        with self.model[1].register_state_dict_pre_hook(lambda module, *_: module.register_buffer("late", MARK)):
            yield
        del self.model[1].late

    def change_version(self):
        self.model[1]._version += 1

    def hide_another_buffer(self):
        """The same names in the same order, and as many hidden."""
        for hidden in "ab":
            for name in "ab":
                self.model[1].register_buffer(name, torch.rand(2), persistent=name != hidden)
            yield

    def change_children(self):
        """Several of these have the same names, or the same classes, in the same order."""
        shared = nn.Linear(2, 2)
        for children in self.chance.sample(
            [
                {"a": shared, "b": shared},
                {"a": nn.Linear(2, 2), "b": shared},
                {"b": nn.Linear(2, 2), "a": shared},
                {"a": None, "b": shared},
                {"a": nn.Linear(2, 2, bias=False), "b": shared},
                {"a": checkpoint_wrapper(shared), "b": nn.ReLU()},
                {"a": nn.ModuleDict({"module": shared}), "b": nn.ModuleDict()},
                {"a": nn.ModuleDict(), "b": nn.ModuleDict({"module": shared})},
                {"a": nn.DataParallel(shared), "b": nn.ModuleDict()},
            ],
            4,
        ):
            self.model[1].inner = nn.ModuleDict(children)
            yield

    def change_buffer(self):
        self.model[1].register_buffer("odd", torch.rand(3, 3))
        yield
        if isinstance(odd := self._odd_tensor(self.model[1].odd), torch.Tensor):
            self.model[1].odd = odd
            yield
        del self.model[1].odd

    def turn_a_buffer_into_a_parameter(self):
        self.model[1].register_buffer("last", values := torch.rand(2))
        yield
        self.model[1].last = nn.Parameter(values, requires_grad=False)
        yield
        del self.model[1].last

    def change_state_tensor(self):
        row = self._row()
        row["moment"] = torch.rand(3, 3)
        yield
        row["moment"] = self._odd_tensor(row["moment"])
        yield
        row["moment"] = torch.rand(3, 3)

    def conjugate(self):
        row = self._row()
        row["phase"] = torch.rand(2, dtype=torch.complex64)
        yield
        row["phase"] = row["phase"].conj()
        yield
        del row["phase"]

    def move_key_to_next_row(self):
        """All keys and all tensors stay in their order."""
        first, second = list(self.optimizer.state)[:2]
        self.optimizer.state[first]["last"] = torch.rand(1)
        yield
        self.optimizer.state[second] = {"last": self.optimizer.state[first].pop("last"), **self.optimizer.state[second]}
        yield
        del self.optimizer.state[second]["last"]

    def change_key(self):
        row, tensor = self._row(), torch.rand(1)
        for key in self.chance.sample(["a", "b", 1, True], 2):
            row[key] = tensor
            yield
            del row[key]

    def change_plain_values(self):
        self.loose["epoch"] += 1
        self.optimizer.param_groups[0]["lr"] = self.chance.random()

    def share_with_other_entry(self):
        """The entry `loose` comes before the optimizer in the walk, and `later` after it."""
        holder = self.chance.choice([self.loose, self.state.setdefault("later", {})])
        holder["shared"] = self.chance.choice([self._row(), self._row()["moment"], self._parameter(), None])

    def take_a_name(self):
        self.state = {"optimizer/0.weight/moment": torch.rand(1), **self.state}
        yield
        del self.state["optimizer/0.weight/moment"]

    def change_wrapper(self):
        self.state["model"] = self.chance.choice([distckpt.PerRank, distckpt.Trainable, lambda same: same])(self.model)


CHANGES = [method for name, method in vars(Job).items() if not name.startswith("_")]


def summary(captured):
    leaves = [(*leaf[1:], leaf.local.stride(), leaf.local.flatten()[:9].tolist()) for leaf in captured.leaves]
    return repr(captured.trees), leaves, captured.frozen, captured.synchronised, captured.stepped


def check_against_a_fresh_walk(state, cache):
    first = summary(capture(state, 1, cache))  # before the fresh walk, whose hooks may change the state
    assert first == summary(capture(state, 1)) == summary(capture(state, 1, cache))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("seed", range(2))
def test_after_random_changes_a_capture_equals_one_with_no_cache(seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    for _ in range(30):
        job, cache = Job(chance), CaptureCache()
        check_against_a_fresh_walk(job.state, cache)
        for change in chance.choices([*CHANGES, *[Job.change_state_tensor] * 6], k=4):
            for _ in change(job) or ():
                check_against_a_fresh_walk(job.state, cache)
            check_against_a_fresh_walk(job.state, cache)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_each_change_of_a_module_is_seen():
    changes = Job.patch_a_method, Job.change_children, Job.change_buffer, Job.hide_another_buffer, Job.change_version
    job, cache = Job(random.Random(0)), CaptureCache()
    for change in (Job.add_a_pre_hook, Job.turn_a_buffer_into_a_parameter, *changes * 20):
        check_against_a_fresh_walk(job.state, cache)
        for _ in change(job) or ():
            check_against_a_fresh_walk(job.state, cache)


def test_a_steady_save_encodes_no_tensor_of_a_module_or_an_optimizer(monkeypatch):
    job, cache, paths = Job(random.Random(0)), CaptureCache(), []
    job.tie_or_untie()
    job._row()["empty"] = torch.ones(0)
    capture(job.state, 1, cache)
    encode = Encoder.tensor
    monkeypatch.setattr(Encoder, "tensor", lambda self, tensor, path: paths.append(path) or encode(self, tensor, path))
    capture(job.state, 1, cache)
    assert paths == ["rng/torch", "rng/numpy", "rng/python"]


def test_the_cache_keeps_no_memory_alive():
    job, cache = Job(random.Random(0)), CaptureCache()
    capture(job.state, 1, cache)
    storages = [weakref.ref(job._parameter().untyped_storage()), weakref.ref(job._row()["moment"].untyped_storage())]
    capture(job.state, 1, cache)
    model = weakref.ref(job.model[0])
    del job
    gc.collect()
    assert [model(), *(storage() for storage in storages)] == [None, None, None]


def test_a_parametrized_module_that_is_replaced_after_a_save_is_freed(tmp_path):
    """Its class, which torch makes for it alone, holds it."""
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)))
    with distckpt.CheckpointManager(tmp_path, {"model": model}) as manager:
        for step in (1, 2):
            manager.save(step, blocking=True)
        replaced, model[0] = weakref.ref(model[0]), nn.Linear(2, 2)
        gc.collect()
        assert replaced() is None


def test_each_checkpoint_of_one_manager_holds_the_state_of_its_moment(tmp_path):
    job = Job(random.Random(0))
    changes = [Job.replace_storage, Job.tie_or_untie, Job.change_hooks, Job.transpose_parameter] * 2
    with distckpt.CheckpointManager(tmp_path, job.state) as manager:
        for step, change in enumerate(changes):
            change(job)
            for repeat in range(2):
                job.model[0].bias.data.add_(1)
                manager.save(2 * step + repeat, blocking=True)
                torch.testing.assert_close(dict(read(tmp_path, "model")), dict(job.model.state_dict()), rtol=0, atol=0)


def _place_one_tensor_in_many_ways(rank):
    meshes = init_device_mesh("cpu", (2,)), init_device_mesh("cpu", (2, 1))
    local, cache = torch.rand(2, 2), CaptureCache()
    optimizer = torch.optim.SGD([parameter := nn.Parameter(torch.ones(1))])
    placed = [DTensor.from_local(local, meshes[0], [each]) for each in (Shard(0), Shard(1), Replicate())]
    placed += [DTensor.from_local(local, meshes[1], [Shard(0), each]) for each in (Replicate(), Shard(1))]
    placed += [DTensor.from_local(local.clone(), meshes[0], [Shard(0)]), nn.Parameter(placed[0], False), local]
    for before in placed:
        for after in placed:
            for tensor in (before, after):
                optimizer.state[parameter] = {"moment": tensor}
                check_against_a_fresh_walk({"optimizer": optimizer}, cache)
    dist.barrier()


def test_a_new_placement_of_the_same_memory_is_seen():
    run_ranks(2, _place_one_tensor_in_many_ways)


def _capture_under_fsdp2(rank):
    model = nn.Sequential(checkpoint_wrapper(nn.Linear(3, 3)), nn.BatchNorm1d(3), nn.Linear(3, 1))
    for part in (model[0], model):
        fully_shard(part, reshard_after_forward=False)
    optimizer, cache = torch.optim.AdamW(model.parameters()), CaptureCache()
    state = {"model": model, "optimizer": optimizer}
    for _ in range(2):
        model(torch.rand(2, 3)).sum().backward()
        optimizer.step()
        model(torch.rand(2, 3))  # which leaves the gathered parameters in the modules
        check_against_a_fresh_walk(state, cache)
    with mock.patch("distckpt.state.outlines.ModuleView", None), mock.patch.object(Encoder, "_sharded", None):
        capture(state, 1, cache)


def test_a_steady_capture_under_fsdp2_reshards_and_calls_no_state_dict():
    run_ranks(2, _capture_under_fsdp2)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    "wrap",
    [
        torch.jit.script,
        torch.fx.symbolic_trace,
        partial(torch.compile, backend="eager"),
        nn.utils.parametrizations.weight_norm,
    ],
    ids=["script", "fx", "compile", "parametrized"],
)
def test_modules_that_torch_has_rebuilt(wrap):
    inner, cache = wrap(nn.Linear(2, 2)), CaptureCache()
    for model in (inner, nn.Sequential(inner)):
        check_against_a_fresh_walk({"model": model}, cache)
