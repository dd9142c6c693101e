"""Each private name of torch that distckpt relies on still means what it did."""

import importlib

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper, offload_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.nn.parallel import DistributedDataParallel

from distckpt.state.wrappers import unwrap
from distckpt.tensors import internals
from tests.support.ranks import run_ranks
from tests.support.training import assert_same


@pytest.mark.parametrize("name", [internals.ZERO, *internals.WRAPPERS])
def test_classes_are_where_they_were(name):
    module, _, cls = name.rpartition(".")
    assert internals.lineage(getattr(importlib.import_module(module), cls))[0] == name


def test_wrappers_keep_their_module_where_they_did():
    layer = nn.Linear(1, 1)
    for wrap in (nn.DataParallel, checkpoint_wrapper, offload_wrapper, lambda m: torch.compile(m, backend="eager")):
        assert unwrap(wrap(layer)) is layer


def test_placements():
    placements = [Replicate(), Shard(1), _StridedShard(0, split_factor=2)]
    assert [(internals.sharded_dim(p), internals.split_factor(p)) for p in placements] == [(None, 1), (1, 1), (0, 2)]


def test_versions():
    tensor = torch.zeros(1)
    before = internals.version_of(tensor)
    assert internals.version_of(tensor.detach().add_(1)) == internals.version_of(tensor) > before
    with torch.inference_mode():
        assert internals.version_of(torch.zeros(1)) == 0


def test_children_are_named_as_in_a_state_dict():
    model = nn.Sequential(layer := nn.Linear(1, 1), layer)
    model.add_module("absent", None)
    assert internals.children_of(model) == [("0", layer), ("1", layer)]


def test_code_that_runs_on_loading_is_noticed():
    hooked = nn.Linear(1, 1)
    hooked.register_load_state_dict_pre_hook(lambda *_: None)
    modules = [nn.Linear(1, 1), nn.BatchNorm1d(1), nn.LazyLinear(1), checkpoint_wrapper(nn.ReLU())]
    assert not any(map(internals.loads_its_own_way, modules))
    assert all(map(internals.loads_its_own_way, [hooked, torch.ao.quantization.MinMaxObserver()]))


@pytest.mark.parametrize("hook", ["state_dict_pre", "state_dict_post", "load_state_dict_pre", "load_state_dict_post"])
def test_hooks_of_optimizers_are_noticed(hook):
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    assert not internals.has_state_dict_hooks(optimizer)
    getattr(optimizer, f"register_{hook}_hook")(print)
    assert internals.has_state_dict_hooks(optimizer)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_parts_of_sparse_and_quantized_tensors():
    sparse = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (2,))
    assert [part.tolist() for part in internals.sparse_parts(sparse)] == [[[1, 1]], [2, 3]]
    values, scales, zeros = torch.tensor([[1.0], [2.0]]), torch.tensor([0.5, 0.25]).double(), torch.tensor([1, 2])
    for quantize, parameters in (
        (torch.quantize_per_tensor, (0.5, 1)),
        (torch.quantize_per_channel, (scales, zeros, 0)),
    ):
        tensor = quantize(values, *parameters, torch.qint8)
        assert_same(internals.quantized(tensor.int_repr(), torch.qint8, tensor.shape, *parameters), tensor)


def test_non_persistent_buffers_and_placements():
    module = nn.BatchNorm1d(2)
    module.register_buffer("table", table := torch.ones(1), persistent=False)
    module.register_buffer("absent", None, persistent=False)
    assert internals.non_persistent_buffers(module) == [("table", table)]
    for pair in ((None, 1), (1, 1), (0, 2)):
        placement = internals.placement(*pair)
        assert (internals.sharded_dim(placement), internals.split_factor(placement)) == pair


def test_the_count_of_autograd_and_a_schedulers_last_rates():
    layer, before = nn.Linear(1, 1), internals.autograd_count()
    with torch.no_grad():
        layer(torch.ones(1))
    assert internals.autograd_count() == before
    layer(torch.ones(1))
    assert internals.autograd_count() > before
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD(layer.parameters(), lr=0.5), 1)
    assert [getattr(scheduler, name) for name in internals.SCHEDULER_RATES] == [[0.5], [0.5]]
    scheduler.optimizer.param_groups[0]["lr"] = 0.25
    internals.refresh_last_lr(scheduler)
    assert scheduler.get_last_lr() == [0.25]


def distributed_names(rank):
    dtensor = distribute_tensor(torch.arange(4.0), init_device_mesh("cpu", (2,)), [Shard(0)])
    assert internals.is_dtensor_type(type(dtensor)) and not internals.is_dtensor_type(torch.Tensor)
    assert internals.local_of(dtensor).data_ptr() == dtensor.to_local().data_ptr()
    sharded = fully_shard(nn.Linear(2, 2))
    assert not internals.loads_its_own_way(sharded)
    ddp = DistributedDataParallel(layer := nn.Linear(2, 2))
    assert unwrap(ddp) is layer and not ddp.parameters_to_ignore
    partly_frozen = nn.Linear(2, 2)
    partly_frozen.bias.requires_grad_(False)
    (reduced,) = internals.reduced_parameters(DistributedDataParallel(partly_frozen))
    assert reduced is partly_frozen.weight
    for overlap in (False, True):
        zero = ZeroRedundancyOptimizer(ddp.parameters(), torch.optim.SGD, overlap_with_ddp=overlap, lr=1)
        assert internals.steps_inside_ddp(zero) is overlap


def test_names_of_distributed_classes():
    run_ranks(2, distributed_names)


def bucket_orders(rank):
    def ddp():
        return DistributedDataParallel(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))

    trained, fresh = ddp(), ddp()
    assert internals.arrival_order(trained) == internals.rebuilt_order(trained) == []
    for _ in range(3):
        trained(torch.ones(2)).sum().backward()
    assert internals.arrival_order(trained) == internals.rebuilt_order(trained) == [3, 2, 1, 0]
    assert internals.can_rebuild_buckets(fresh, [2, 0, 3, 1]) and not internals.can_rebuild_buckets(fresh, [1, 0])
    internals.rebuild_buckets(fresh, [2, 0, 3, 1])
    fresh(torch.ones(2)).sum().backward()
    assert internals.rebuilt_order(fresh) == [2, 0, 3, 1]
    (hooked := ddp()).register_comm_hook(None, lambda state, bucket: None)
    assert not internals.can_rebuild_buckets(hooked, [2, 0, 3, 1])


def test_ddp_tells_the_order_of_its_buckets_and_takes_another():
    run_ranks(1, bucket_orders)
