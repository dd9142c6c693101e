"""Tensors that describe their own parts are saved as whole tensors, and are filled in place."""

import warnings
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributed._shard.sharded_tensor import Shard as LocalShard
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor._shards_wrapper import LocalShardsWrapper
from torch.distributed.tensor.placement_types import _StridedShard

import distckpt
from distckpt import Piece
from distckpt.tensors.stored_fingerprints import fingerprint_shares
from distckpt.tensors.subclasses import plain_parts
from tests.state.common import read, resume, save
from tests.support.ranks import run_ranks
from tests.support.training import assert_same

WHOLE = torch.arange(1.0, 55).view(9, 6)
COLUMNS = [[(0, 1), (4, 6)], [], [(1, 4)], []]  # by rank


def on_mesh(local, mesh, placements):
    return DTensor.from_local(local, mesh, placements, shape=WHOLE.shape, stride=WHOLE.stride())


def of_each_kind(whole, rank, meshes):
    """Each sharded tensor, with the ordinary tensors in which this rank holds its values."""

    def columns():
        return [whole[:, start:stop].clone() for start, stop in COLUMNS[rank]]

    def placed(mesh, placements):
        local = whole
        for size, index, placement in zip(mesh.shape, mesh.get_coordinate(), placements, strict=True):
            if not placement.is_replicate():
                local = placement._split_tensor(local, size, with_padding=False)[0][index]
        return on_mesh(local := local.clone(), mesh, placements), [local]

    line, square = meshes
    offsets, kinds = [(0, start) for start, _ in COLUMNS[rank]], {}
    rows = whole.split([2, 3, 0, 4])[rank].clone()  # rank 1 has the usual size, in an unusual place
    kinds["uneven"] = on_mesh(rows if len(rows) else torch.empty(0), line, [Shard(0)]), [rows]
    block = whole.split([2, 7])[rank // 2].split([5, 1], dim=1)[rank % 2].clone()
    kinds["uneven twice"] = on_mesh(block, square, [Shard(0), Shard(1)]), [block]
    kinds["strided"] = placed(line, [_StridedShard(0, split_factor=2)])
    kinds["strided with replicas"] = placed(square, [Replicate(), _StridedShard(1, split_factor=3)])
    kinds["strided twice"] = placed(square, [_StridedShard(0, split_factor=2), _StridedShard(1, split_factor=2)])

    held = columns()
    shards = [LocalShard.from_tensor_and_offsets(each, list(at), rank) for each, at in zip(held, offsets, strict=True)]
    kinds["ShardedTensor"] = ShardedTensor._init_from_local_shards(shards, WHOLE.shape), held
    wrapper = LocalShardsWrapper(held := columns(), offsets)
    kinds["chunk list"] = DTensor(wrapper, on_mesh(rows, line, [Shard(1)])._spec, requires_grad=False), held

    hooked = on_mesh(local := whole.split([3, 3, 3, 0])[3 - rank].clone(), line, [Shard(0)])  # in reverse order
    chunks = [ChunkStorageMetadata(torch.Size([9 - 3 * rank, 0]), local.shape)]
    hooked._local_tensor.__create_chunk_list__ = lambda: chunks
    kinds["chunk list of an instance"] = hooked, [local]

    packed = torch.cat([torch.full((9, 1), -1.0), *columns()], dim=1)
    packed.global_shape, packed.global_offsets = tuple(WHOLE.shape), tuple(offsets)
    packed.local_sizes = tuple((9, stop - start) for start, stop in COLUMNS[rank])
    packed.local_offsets = ((0, 1), (0, 2))[: len(offsets)]
    kinds["attributes"] = packed, [packed]
    return {name: each for name, (each, _) in kinds.items()}, {name: each for name, (_, each) in kinds.items()}


def take(tensors, state):
    """Ordinary DTensors must be copied, as ever. The others have been filled in place."""
    for name in (name for name in tensors if name.startswith(("uneven", "strided"))):
        tensors[name].to_local().copy_(state[name].to_local())
    state.clear()


def as_module(tensors):
    """As torchrec's modules do, it puts them into its state dict and takes them out again by hooks."""
    module = nn.Module()
    module.register_state_dict_post_hook(lambda _, state, *__: state.update(tensors))
    module.register_load_state_dict_pre_hook(lambda _, state, *__: take(tensors, state))
    return module


def as_stateful(tensors):
    return SimpleNamespace(state_dict=lambda: dict(tensors), load_state_dict=lambda state: take(tensors, state))


def self_described(rank, root):
    warnings.filterwarnings("ignore", ".*deprecating ShardedTensor")
    meshes = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    tensors, expected = of_each_kind(WHOLE, rank, meshes)
    for holder in dict, as_module, as_stateful:
        save(folder := root / holder.__name__, {"model": holder(tensors)})
        tensors, found = of_each_kind(torch.zeros_like(WHOLE), rank, meshes)
        resume(folder, {"model": holder(tensors)})
        assert_same(found, expected)
    tensors, found = of_each_kind(torch.zeros_like(WHOLE), rank, meshes)
    distckpt.load_weights(as_module(tensors), root / "dict")
    assert_same(found, expected)

    parameter = nn.Parameter(tensors["uneven"])
    optimizer = torch.optim.SGD([parameter], momentum=0.9)
    optimizer.state[parameter]["momentum_buffer"] = tensors["uneven"]
    save(root / "optimizer", {"optimizer": optimizer})
    optimizer.state.clear()
    resume(root / "optimizer", {"optimizer": optimizer})
    assert optimizer.state[parameter]["momentum_buffer"].to_local().tolist() == expected["uneven"][0].tolist()


@pytest.mark.skipif(torch.__version__ < "2.9", reason="these placements and wrappers were still changing")
def test_tensors_that_describe_their_parts_are_recognised(tmp_path):
    run_ranks(4, self_described, tmp_path)
    for holder in "dict", "as_module", "as_stateful":
        found = read(tmp_path / holder, "model")
        assert_same(list(found.values()), [WHOLE] * 9)


def test_the_attributes_are_those_that_torch_checkpointing_asks_for():
    protocol = pytest.importorskip("torch_checkpointing.checkpointable").CheckpointableTensor
    assert set(protocol.__annotations__) == {"global_shape", "global_offsets", "local_offsets", "local_sizes"}


def test_the_fingerprint_of_a_frozen_tensor_does_not_depend_on_its_pieces():
    pieces = [Piece(WHOLE.flatten()[start:stop], WHOLE.shape, start=start) for start, stop in [(0, 8), (8, 8), (8, 54)]]
    _, views, offsets = zip(*(part for piece in pieces for part in plain_parts(piece)), strict=True)
    assert sum(fingerprint_shares(views, offsets)) % 2**64 == fingerprint_shares([WHOLE])[0]
