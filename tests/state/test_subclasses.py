"""Tensor subclasses with `__tensor_flatten__` continue bit for bit, alone and under FSDP2."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

import distckpt
from tests.state.common import read, resume, save
from tests.support.ranks import run_ranks
from tests.support.training import assert_same


class Scaled(torch.Tensor):
    """A subclass of which distckpt knows nothing: integers with one scale for all."""

    def __new__(cls, integers, scale, note):
        return torch.Tensor._make_wrapper_subclass(cls, integers.shape, dtype=torch.float32)

    def __init__(self, integers, scale, note):
        self.integers, self.scale, self.note = integers, scale, note

    def __tensor_flatten__(self):
        return ["integers", "scale"], self.note

    @classmethod
    def __tensor_unflatten__(cls, inner, note, size, stride):
        return cls(inner["integers"], inner["scale"], note)

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        first = args[0]
        if function is torch.ops.aten.copy_.default:
            first.integers.copy_(args[1].integers), first.scale.copy_(args[1].scale)
            return first
        assert function in (torch.ops.aten.detach.default, torch.ops.aten.view.default)
        return cls(first.integers.detach(), first.scale.detach(), first.note)


def scaled(number):
    return Scaled(torch.full((2, 3), number, dtype=torch.int8), torch.tensor([number / 2]), ("note", torch.int8))


def spelled_out(value):
    """With each subclass as its type, its context and its inner tensors, and each DTensor as this rank's part."""
    if isinstance(value, DTensor):
        return value.placements, value.shape, spelled_out(value._local_tensor)
    if hasattr(value, "__tensor_flatten__"):
        names, context = value.__tensor_flatten__()
        return type(value), repr(context), {name: getattr(value, name).detach().clone() for name in names}
    if isinstance(value, dict):
        return {key: spelled_out(item) for key, item in value.items()}
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def holding(weight):
    layer = nn.Linear(3, 2)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer


def test_a_subclass_is_read_in_place_or_built_anew(tmp_path):
    save(tmp_path, {"model": holding(scaled(1)), "entry": scaled(2), "items": {"new": scaled(3)}})
    state = {"model": holding(scaled(0)), "entry": scaled(0), "items": {}}
    resume(tmp_path, state)
    found = [state["model"].weight, state["entry"], state["items"]["new"], read(tmp_path, "entry")]
    assert_same(list(map(spelled_out, found)), [spelled_out(scaled(number)) for number in (1, 2, 3, 2)])
    assert distckpt.open_checkpoint(tmp_path).lazy("model")["weight"]["scale"].read().item() == 0.5
    with pytest.raises(distckpt.StateMismatchError, match="model/weight is a Tensor here and a Scaled in the"):
        resume(tmp_path, {"model": nn.Linear(3, 2)})


def test_trainable_checks_each_inner_tensor_of_a_frozen_subclass(tmp_path):
    save(tmp_path, {"model": distckpt.Trainable(holding(scaled(1)))})
    assert list(read(tmp_path, "model")) == ["bias"]
    assert resume(tmp_path, {"model": distckpt.Trainable(holding(scaled(1)))}) == 1
    for inner in ("integers", "scale"):
        getattr(weight := scaled(1), inner).add_(1)
        with pytest.raises(distckpt.StateMismatchError, match="model/weight was frozen"):
            resume(tmp_path, {"model": distckpt.Trainable(holding(weight))})


def own_parts(rank, folder):
    def sharded(number):
        return DTensor.from_local(scaled(number), init_device_mesh("cpu", (2,)), [Shard(0)])

    save(folder, {"entry": sharded(rank + 1), "items": {"replaced": sharded(rank + 3)}})
    resume(folder, state := {"entry": sharded(0), "items": {"replaced": sharded(0)}})
    assert_same(spelled_out(state), spelled_out({"entry": sharded(rank + 1), "items": {"replaced": sharded(rank + 3)}}))


def test_a_sharded_subclass_of_unknown_blocks_needs_its_layout(tmp_path):
    run_ranks(2, own_parts, tmp_path)
    lazy = distckpt.open_checkpoint(tmp_path).lazy("entry")
    for call in (lambda: resume(tmp_path, {"items": {}}), lambda: read(tmp_path, "entry"), lazy.read):
        with pytest.raises(distckpt.StateMismatchError, match=r"(entry|items/replaced) is a Scaled, whose blocks"):
            call()


def torchao_state(kind, seed, *, shard=False, rows=None):
    import torchao.optim
    from torchao.prototype.quantized_training import int8_weight_only_quantized_training
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    torch.manual_seed(0 if kind == "adapter" else seed)
    rows = rows or (96 if kind == "int8" else 64)  # torchao cannot shard int8 weights unevenly
    model = nn.Sequential(nn.Linear(256, rows), nn.Linear(rows, 6))
    if kind == "int8":
        quantize_(model, int8_weight_only_quantized_training())
    if kind in ("base", "adapter"):
        quantize_(model[0].requires_grad_(False), Int8WeightOnlyConfig())
        torch.manual_seed(seed)
        model[1].reset_parameters()
    if shard:
        fully_shard(model, mesh=init_device_mesh("cpu", (torch.distributed.get_world_size(),)))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = getattr(torchao.optim, kind if kind.startswith("Adam") else "_AdamW")(trained)
    return model, {"model": distckpt.Trainable(model) if kind == "adapter" else model, "optimizer": optimizer}


def train(model, state, steps):
    with torch.compiler.set_stance("force_eager"):  # torchao compiles its step, which takes minutes
        for _ in range(steps):
            model(torch.randn(2, 256)).square().sum().backward()
            state["optimizer"].step()
            state["optimizer"].zero_grad()
    return spelled_out({"model": model.state_dict(), "optimizer": state["optimizer"].state_dict()["state"]})


def continue_exactly(_, folder, kinds, shard, rows=None):
    for kind in kinds:
        train(*(run := torchao_state(kind, 1, shard=shard, rows=rows)), 2)
        save(folder / kind, run[1])
        expected = train(*run, 2)
        for each in (torchao_state(kind, 2, shard=shard, rows=rows), run):  # a restart, and a rollback
            resume(folder / kind, each[1])
            assert_same(train(*each, 2), expected)


OPTIMIZERS = ["AdamW8bit", "AdamW4bit", "AdamWFp8"]


@pytest.mark.slow
def test_torchao_continues_exactly(tmp_path):
    continue_exactly(0, tmp_path, [*OPTIMIZERS, "int8", "base", "adapter"], shard=False)
    assert list(read(tmp_path / "adapter", "model")) == ["1.weight", "1.bias"]


def dequantized(optimizer):
    moment = next(iter(optimizer.state.values()))["exp_avg"]
    return (moment.to_local() if isinstance(moment, DTensor) else moment).dequantize()


def save_sharded(rank, folder):
    continue_exactly(rank, folder / "uneven", ["AdamW4bit"], shard=True, rows=65)
    continue_exactly(rank, folder / "mixed", ["AdamW8bit"], shard=True, rows=31)  # only 16 rows are enough to quantize
    continue_exactly(rank, folder, [*OPTIMIZERS, "int8"], shard=True)
    resume(folder / "uneven/AdamW4bit", state := torchao_state("AdamW4bit", 2, shard=True, rows=65)[1])
    return load_parts(rank, folder) | {"uneven": dequantized(state["optimizer"]).tolist()}


def load_parts(_, folder):
    found = {}
    for kind in (*OPTIMIZERS, "int8"):
        model, state = torchao_state(kind, 2, shard=True)
        resume(folder / kind, state)
        found[kind] = model[0].weight.to_local().dequantize() if kind == "int8" else dequantized(state["optimizer"])
        train(model, state, 1)
    return {kind: part.detach().tolist() for kind, part in found.items()}


@pytest.mark.slow
def test_torchao_under_fsdp2_continues_exactly_and_is_resharded(tmp_path):
    halves, thirds = run_ranks(2, save_sharded, tmp_path), run_ranks(3, load_parts, tmp_path)
    for kind in (*OPTIMIZERS, "int8"):
        model, state = torchao_state(kind, 2)
        resume(tmp_path / kind, state)
        whole = model[0].weight.dequantize() if kind == "int8" else dequantized(state["optimizer"])
        for parts in (halves, thirds):
            assert [row for part in parts for row in part[kind]] == whole.tolist()
    resume(tmp_path / "uneven/AdamW4bit", state := torchao_state("AdamW4bit", 2, rows=65)[1])
    assert dequantized(state["optimizer"]).tolist() == halves[0]["uneven"] + halves[1]["uneven"]
    with pytest.raises(distckpt.StateMismatchError, match=r"optimizer/0\.weight/exp_avg is a OptimState8bit, whose"):
        resume(tmp_path / "mixed/AdamW8bit", torchao_state("AdamW8bit", 2, rows=31)[1])


@pytest.mark.slow
def test_galore_continues_exactly_once_its_projector_is_registered(tmp_path):
    from galore_torch import GaLoreAdamW

    def make(seed):
        torch.manual_seed(seed)
        model = nn.Linear(256, 8, bias=False)
        group = {"params": [model.weight], "rank": 2, "update_proj_gap": 3, "scale": 0.25, "proj_type": "std"}
        return model, {"model": model, "optimizer": GaLoreAdamW([group], no_deprecation_warning=True)}

    train(*(run := make(1)), 2)
    with pytest.raises(distckpt.CheckpointError, match="optimizer/weight/projector") as caught:
        save(tmp_path, run[1])
    exec(str(caught.value).split("`")[1], {"distckpt": distckpt})
    save(tmp_path, run[1])
    expected = train(*run, 3)["model"]
    resume(tmp_path, (other := make(2))[1])
    assert_same(train(*other, 3)["model"], expected)


def test_a_subclass_in_a_torch_save_file_is_taken_over(tmp_path):
    file, expected = tmp_path / "old.pt", spelled_out(scaled(3))
    torch.save({"model": holding(scaled(3)).state_dict(), "extras": {"held": [scaled(3)]}}, file)
    state = {"model": holding(scaled(1)), "extras": {}}
    with distckpt.CheckpointManager(tmp_path / "run", state) as manager:
        manager.load(file)
    distckpt.load_weights(other := holding(scaled(1)), file)
    for found in state["model"].weight, state["extras"]["held"][0], other.weight:
        assert_same(spelled_out(found), expected)
    with pytest.raises(distckpt.CheckpointError, match=r"weight in .* does not rebuild"):
        distckpt.load_weights(nn.Linear(3, 2), file)


def test_load_weights_says_what_puts_a_runs_subclass_together(tmp_path):
    save(tmp_path, {"model": holding(scaled(3))})
    with pytest.raises(distckpt.StateMismatchError, match=r"manager\.load"):
        distckpt.load_weights(holding(scaled(1)), tmp_path)
