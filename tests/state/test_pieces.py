"""Pieces: any cut loads into any other, and pieces that do not make up their tensor are refused."""

import json
import time

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import distckpt
from distckpt import Piece
from distckpt.cli import run as run_command
from distckpt.publish import export
from distckpt.save import tilings
from distckpt.save.copies import ShardCopy
from distckpt.tensors import sharding
from tests.format.reader import Reader
from tests.state.common import read, resume, save
from tests.state.cuts import Holder, cut_at_random, locals_of, originals
from tests.support.cuda import run_on_cuda
from tests.support.ranks import run_ranks
from tests.support.training import assert_same


def version_of(folder):
    return json.loads(next(folder.glob("step-*/manifest.json")).read_text())["version"]


def read_sorted(folder, entry):
    return dict(sorted(read(folder, entry).items()))


def loads_as(folder, seed, rank, world, place=lambda tensor: tensor):
    found = [cut_at_random(seed, rank, world, lambda tensor: place(torch.zeros_like(tensor))) for _ in range(2)]
    resume(folder, {"dict": found[0], "holder": Holder(found[1])})
    for each in found:
        assert_same(locals_of(each), locals_of(cut_at_random(seed, rank, world)))


def saves_as(folder, seed, rank, world, place=torch.clone, **options):
    first, second = (cut_at_random(seed, rank, world, place, **options) for _ in range(2))
    save(folder, {"dict": first, "holder": Holder(second)})


def recutting(rank, root, seeds):
    for seed in seeds:
        if seed == 4:
            sharding.is_host_memory = lambda tensor: False
        if seed:
            loads_as(root / str(seed - 1), seed, rank, dist.get_world_size())
        saves_as(root / str(seed), seed, rank, dist.get_world_size())


def test_any_cut_loads_into_any_other(tmp_path):
    for world, seeds in (4, range(3)), (3, range(3, 5)), (2, range(5, 6)):
        run_ranks(world, recutting, tmp_path, seeds)
    for seed in range(6):
        assert_same([read_sorted(tmp_path / str(seed), entry) for entry in ("dict", "holder")], [originals()] * 2)
    loads_as(tmp_path / "0", 8, 0, 1)


def in_both_formats(rank, root):
    saves_as(root / "ranges", 1, rank, 3, kinds=("ranges", "chunks", "rows"), count=40)
    saves_as(root / "boxes", 1, rank, 3, kinds=("boxes", "mixed"), count=40)
    columns = torch.arange(12.0).view(2, 6)[:, 2 * rank : 2 * rank + 2]
    save(root / "grid", {"dict": {"t": Piece(columns, (2, 6), offsets=(0, 2 * rank))}})
    tilings.FEW_RANGES = 1
    saves_as(root / "flat", 1, rank, 3, kinds=("chunks",), count=82)
    loads_as(root / "flat", 2, rank, 3)

    ranges = {str(i): Piece(torch.ones(4 - rank // 2 * 2), (2, 5), start=4 * rank) for i in range(50)}
    save(root / "zero3", {"dict": ranges})


def test_only_odd_boxes_and_many_ranges_need_format_3_and_the_page_describes_them(tmp_path):
    run_ranks(3, in_both_formats, tmp_path)
    assert [version_of(tmp_path / name) for name in ("ranges", "grid", "boxes", "flat")] == [1, 1, 3, 3]
    shards = Reader(tmp_path / "zero3" / "step-00000001").manifest["shards"]
    assert sum(len(shard["runs"]) for shard in shards) < 15  # a few for each rank, and not one for each tensor
    for name, count in ("ranges", 40), ("boxes", 40), ("flat", 82):
        expected = originals(count)
        found = Reader(tmp_path / name / "step-00000001").entry("dict")
        for key, tensor in expected.items():
            assert found[key][2] == tensor.reshape(-1).view(torch.uint8).numpy().tobytes()
        assert run_command(["verify", "--finite", str(tmp_path / name)]) == 0
        export(tmp_path / name, tmp_path / f"{name}.safetensors", entry="dict")
        assert_same(dict(sorted(load_file(tmp_path / f"{name}.safetensors").items())), expected)
    assert run_command(["diff", str(tmp_path / "ranges"), str(tmp_path / "boxes"), "--entry", "dict"]) == 0


def model_of(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 5))
    model[2].weight = model[0].weight
    return model


def in_one_buffer(model, rank, world):
    """As ZeRO cuts: all parameters end to end, of which each rank has a stretch. Its empty views are all alike."""
    flat = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
    size, starts, at = -(-len(flat) // world), {}, 0
    own = flat[rank * size : (rank + 1) * size].clone()
    for parameter in model.parameters():
        starts[parameter], at = at - rank * size, at + parameter.numel()
    pieces = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        first, end = max(starts[parameter], 0), min(starts[parameter] + parameter.numel(), len(own))
        view = own[first:end] if first < end else own[:0]
        pieces[name] = Piece(view, parameter.shape, start=max(-starts[parameter], 0))
    return own, pieces


def to_and_from_other_kinds(rank, root):
    def sharded(seed):
        return {name: distribute_tensor(each, mesh, [Shard(-1)]) for name, each in model_of(seed).state_dict().items()}

    mesh = init_device_mesh("cpu", (3,))
    rank = 2 - rank  # so that the lowest rank, whose tree counts, has none of the tied weight
    expected, pieces = in_one_buffer(model_of(1), rank, 3)
    with distckpt.CheckpointManager(root / "pieces", {"model": Holder(pieces)}) as manager:
        manager.save(1)
        manager.save(2)
    resume(root / "pieces", {"model": Holder(found := sharded(2))})
    assert_same(*({name: each.to_local() for name, each in side.items()} for side in (found, sharded(1))))

    found, pieces = in_one_buffer(model_of(2), rank, 3)
    resume(root / "pieces", {"model": Holder(pieces)})
    assert_same(found, expected)

    save(root / "dtensors", {"model": {name: each for name, each in sharded(1).items() if name != "2.weight"}})
    for source in root / "dtensors", root / "foreign.pt":
        found, pieces = in_one_buffer(model_of(2).double(), rank, 3)
        del pieces["2.weight"]
        distckpt.load_checkpoint(source, {"model": pieces})
        assert_same(found, expected.double())


def test_pieces_resume_in_dtensors_and_modules_and_the_reverse_with_their_ties(tmp_path):
    torch.save({"model": dict(model_of(1).state_dict())}, tmp_path / "foreign.pt")
    run_ranks(3, to_and_from_other_kinds, tmp_path)
    found = read(tmp_path / "pieces", "model")
    assert found["0.weight"] is found["2.weight"]
    distckpt.load_weights(model := model_of(2), tmp_path / "pieces")
    assert_same(model.state_dict(), model_of(1).state_dict())


def refusals(rank, root):
    def flat(start, stop, shape=(2, 4), dtype=torch.float32):
        return Piece(torch.ones(stop - start, dtype=dtype), shape, start=start)

    def box(offsets, sizes):
        return Piece(torch.ones(sizes), (2, 4), offsets=offsets)

    cases = [
        ([flat(0, 3), flat(4, 8)], r"of t/w leave a gap: no rank has the element \[0, 3\]"),
        ([flat(0, 0), flat(0, 0)], "leave a gap"),
        ([flat(0, 5), flat(4, 8)], r"overlap .* \[1, 0\] .* in one of rank 0 and one of rank 1"),
        ([box((0, 0), (2, 2)), box((0, 1), (2, 2))], "overlap"),  # as many elements as the whole has
        ([box((0, 0), (2, 2)), flat(4, 8)], "leave a gap"),
        ([torch.ones(2, 4), flat(4, 8)], "overlap"),
        ([flat(0, 4), flat(4, 8, shape=(4, 2))], r"gap.*as float32 \(2, 4\) and as float32 \(4, 2\)"),
        ([flat(0, 4), flat(4, 8, dtype=torch.int8)], "gap.*as int8"),
        ([flat(0, 8), torch.zeros(2, 4)], "without being replicas: rank 0 and rank 1"),
        ([flat(0, 8), Piece(torch.ones(8, device="meta"), (2, 4), start=0)], "meta device"),
    ]
    with distckpt.CheckpointManager(root, state := {"t": {}}) as manager:
        for pieces, complaint in cases:
            state["t"]["w"] = pieces[rank]
            with pytest.raises(distckpt.UnsupportedValueError, match=complaint):
                manager.save(1)
        assert distckpt.list_checkpoints(root) == []

        state["t"]["w"] = [torch.ones(2, 4), flat(0, 0, dtype=torch.int8)][rank]
        state["t"]["replicas"] = replicas = Piece(torch.ones(100_000), (100, 1000), start=0)
        manager.save(1).result()
        replicas.tensor[77_777] = rank
        with pytest.raises(distckpt.UnsupportedValueError, match="t/replicas overlap without being replicas"):
            manager.save(2)
    assert [each.step for each in distckpt.list_checkpoints(root)] == [1]
    with pytest.raises(distckpt.StateMismatchError, match=r"has the shape \(4, 2\) here and \(2, 4\)"):
        resume(root, {"t": {"w": flat(0, 8, shape=(4, 2))}})


def test_gaps_and_overlaps_are_refused_on_all_ranks_before_a_commit(tmp_path):
    run_ranks(2, refusals, tmp_path)
    assert_same(read(tmp_path, "t")["w"], torch.ones(2, 4))


@pytest.mark.parametrize(
    ("tensor", "place", "complaint"),
    [
        (torch.ones(2), {}, "either offsets"),
        (torch.ones(2), {"offsets": (0, 0), "start": 0}, "either offsets"),
        (torch.ones(2), {"start": 7}, "padding"),
        (torch.ones(2), {"start": -1}, "negative"),
        (torch.ones(2), {"start": 1.0}, "whole numbers"),
        (torch.ones(2), {"offsets": (0, 0)}, "does not lie in"),
        (torch.ones(2, 2), {"offsets": (0, 3)}, "does not lie in"),
        (torch.ones(2, 2).t(), {"start": 0}, "contiguous"),
        (torch.ones(2).to_sparse(), {"start": 0}, "dense"),
        ([1, 2], {"start": 0}, "not of a list"),
    ],
)
def test_a_piece_that_cannot_be_is_refused(tensor, place, complaint):
    with pytest.raises(distckpt.InvalidArgumentError, match=complaint):
        Piece(tensor, (2, 4), **place)


def test_a_piece_copies_from_its_like_or_the_whole_and_computes_nothing():
    piece = Piece(nn.Parameter(torch.zeros(3)), (2, 4), start=3)
    assert piece.copy_(torch.arange(8.0).view(2, 4)).tensor.tolist() == [3, 4, 5]
    assert torch.zeros_like(piece).copy_(piece.double()).tensor.tolist() == [3, 4, 5]
    with pytest.raises(distckpt.InvalidArgumentError, match="same part"):
        piece.copy_(Piece(torch.zeros(3), (2, 4), start=2))
    with pytest.raises(TypeError, match=r"compute with its \.tensor"):
        torch.zeros(2, 4).copy_(piece)


class FlatTraining:
    """An optimizer of one flat parameter, of which the state holds only pieces."""

    def __init__(self, rank, seed=1):
        own, self.pieces = in_one_buffer(model_of(seed), rank, 2)
        self.flat = nn.Parameter(own)
        self.optimizer = torch.optim.SGD([self.flat], lr=1)
        self.state = {"model": Holder(self.pieces), "optimizer": self.optimizer}

    def step(self, gradient=1.0):
        self.flat.grad = torch.full_like(self.flat, gradient)
        self.optimizer.step()


def behind_the_step(rank, root):
    late, run = [], ShardCopy.run

    def slowly(copy, leaves, held=None):
        if held is not None:
            time.sleep(0.05)
        run(copy, leaves, held)
        late.extend(each.data_ptr() for each in held or ())

    ShardCopy.run = slowly
    training = FlatTraining(rank)
    options = {"overlap": True, "mirror": root / "mirror"}
    with distckpt.CheckpointManager(root / "run", training.state, **options) as manager:
        manager.resume()
        manager.save(1)
        training.step()
        manager.wait()
        assert {piece.tensor.data_ptr() for piece in training.pieces.values()} - {0} <= set(late)
        training.step(float("nan") if rank else 1.0)
        manager.save(2)
        with pytest.raises(distckpt.DivergedError, match=r"model/1\.weight"):
            manager.wait()


def test_pieces_of_a_flat_parameter_are_copied_behind_the_step_mirrored_and_watched_for_nans(tmp_path):
    run_ranks(2, behind_the_step, tmp_path)
    found = distckpt.open_checkpoint(tmp_path / "mirror", step=1).read("model")
    assert_same(found, dict(model_of(1).state_dict()))


def on_the_device(rank, root):
    saves_as(root, 1, rank, 2, torch.Tensor.cuda)
    loads_as(root, 2, rank, 2, torch.Tensor.cuda)


@pytest.mark.slow
def test_pieces_on_a_gpu(tmp_path):
    run_on_cuda(2, on_the_device, tmp_path)
    assert_same(read_sorted(tmp_path, "holder"), originals())
