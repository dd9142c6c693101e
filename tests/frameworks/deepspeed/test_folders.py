"""Folders that the real DeepSpeed wrote on three ranks, read back against the state of the engine that wrote them."""

import shutil
from unittest import mock

import deepspeed
import fsspec
import pytest
import torch
import torch.distributed as dist
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import distckpt
from distckpt.integrations.deepspeed import state_of
from distckpt.publish import export
from tests.frameworks.deepspeed import support
from tests.frameworks.deepspeed.support import Net
from tests.support.ranks import run_ranks
from tests.weights import test_deepspeed_folders as by_hand

STEPS = 3
MOMENTS = ("exp_avg", "exp_avg_sq")
WITHOUT_ZERO = ["z0-fp32", "z0-bf16", "z0-fp16-fused"]
ZERO = ["z1-bf16-fp32grads", "z1-fp32", "z2-fp32", "z2-fp32-rr", "z2-fp16-aligned", "z3-bf16", "z3-fp32-offload-init"]


def build(name, seed=0):
    zero = support.config_of(name)["zero_optimization"] | {"parameter_alignment": "aligned" in name}
    zero["elastic_checkpoint"] = "elastic" in name
    # DeepSpeed flattens the groups only for its FusedAdam, which it would have to compile.
    with mock.patch("deepspeed.runtime.engine.FusedAdam", torch.optim.AdamW if "fused" in name else type(None)):
        return support.build(name, seed, zero_optimization=zero)


def state_without_zero(engine):
    wrapper, state = engine.optimizer, support.working_weights(engine)
    inner = getattr(wrapper, "optimizer", wrapper)
    names = {parameter: name for name, parameter in engine.module.named_parameters()}
    for parameters, group in zip(support.groups_of(engine.module), inner.param_groups, strict=True):
        for key in (None, *MOMENTS):
            flat = torch.cat([(inner.state[each][key] if key else each.detach()).flatten() for each in group["params"]])
            parts = flat.split([parameter.numel() for parameter in parameters["params"]])
            for parameter, part in zip(parameters["params"], parts, strict=True):
                state[names[parameter] + (f"/{key}" if key else "")] = part.view(parameter.shape).clone()
    return state


def write_folders(rank, root):
    written = {}
    build("z3-fp32").save_checkpoint(root / "untrained")
    support.step(engine := build("z2-fp32-elastic"))
    engine.save_checkpoint(root / "elastic")
    for name in (*WITHOUT_ZERO, *ZERO):
        engine = build(name)
        while engine.global_steps - engine.skipped_steps < STEPS:
            support.step(engine)
        engine.save_checkpoint(root / name, client_state={"epoch": 7, "best": 0.5})
        if name == "z3-bf16":
            engine.save_checkpoint(root / "without-frozen", exclude_frozen_parameters=True)
        if name in WITHOUT_ZERO:
            tensors = state_without_zero(engine)
        else:  # the order of the parameters changes only the rounding of the gradients' norm
            tensors = written["z2-fp32"]["tensors"] if "rr" in name else support.whole_state(engine)
        written[name] = {"tensors": tensors, "steps": engine.global_steps, "lr": engine.get_lr()}
        written[name]["scale"] = getattr(engine.optimizer, "loss_scale", None) if "fp16" in name else None
        inner = getattr(engine.optimizer, "optimizer", engine.optimizer)
        written[name]["updates"] = float(next(iter(inner.state.values()))["step"])
        written[name]["scheduler"] = engine.lr_scheduler.state_dict()
    return written


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("deepspeed")
    return root, run_ranks(3, write_folders, root, timeout=240)[0]


def plain_job(model=None):
    model = model or Net()
    optimizer = torch.optim.AdamW(support.groups_of(model), lr=1e-2)
    return {"model": model, "optimizer": optimizer, "scheduler": support.schedule(optimizer)}


def load(state, source, run, **options):
    with distckpt.CheckpointManager(run, state) as manager:
        return manager.load(source, **options)


def tensors_of(state):
    model, moments = state["model"], state["optimizer"].state
    tensors = dict(model.named_buffers()) | dict(model.named_parameters())
    for name, parameter in model.named_parameters():
        tensors |= {f"{name}/{key}": moments[parameter][key] for key in MOMENTS if parameter in moments}
    return {name: each.full_tensor() if hasattr(each, "full_tensor") else each for name, each in tensors.items()}


def assert_same(found, expected, name=""):
    tolerance = {"rtol": 1e-3, "atol": 1e-7} if "rr" in name else {"rtol": 0, "atol": 0}
    assert_close(found, expected, check_dtype=False, **tolerance)


@pytest.mark.parametrize("name", [*WITHOUT_ZERO, *ZERO])
def test_a_plain_job_takes_over_a_folder(folders, name, tmp_path, caplog):
    root, written = folders[0], folders[1][name]
    state = plain_job() | {"progress": {"epoch": 0, "best": None}, "engine": {}}
    assert load(state, root / name, tmp_path) == written["steps"]

    assert_same(tensors_of(state), written["tensors"], name)
    assert state["progress"] == {"epoch": 7, "best": 0.5}
    assert state["engine"]["loss_scaler"].get("cur_scale") == written["scale"]
    assert state["scheduler"].state_dict() == written["scheduler"]
    groups = state["optimizer"].param_groups
    assert [(group["lr"], group["weight_decay"]) for group in groups] == list(
        zip(written["lr"], [0.01, 0], strict=True)
    )
    state["model"](torch.randint(37, (4, 6))).backward()
    state["optimizer"].step()
    assert {float(each["step"]) for each in state["optimizer"].state.values()} == {written["updates"] + 1}
    assert "add 1" not in caplog.text


@pytest.mark.parametrize("name", [name for name in ZERO if "fp32grads" not in name])
def test_weights_are_those_of_zero_to_fp32(folders, name, tmp_path):
    folder = folders[0] / name
    expected = get_fp32_state_dict_from_zero_checkpoint(str(folder))
    if name.startswith("z1"):  # where it forgets what is frozen
        expected |= {key: each for key, each in folders[1][name]["tensors"].items() if key.startswith("frozen.")}
    distckpt.load_weights(model := Net(), folder / (folder / "latest").read_text())
    assert_same(dict(model.state_dict()), dict(expected))

    export(folder, tmp_path / "weights.pt")
    assert_same(dict(torch.load(tmp_path / "weights.pt")), dict(expected))
    export(folder, tmp_path / "release")
    exported = load_file(tmp_path / "release/model.safetensors")
    assert len(exported) >= len(expected) - 1  # the tied weight may be there once
    assert_same(exported, {key: expected[key] for key in exported})


def load_sharded(rank, root, names, run):
    found = {}
    for name in names:
        model = Net()
        fully_shard(model)
        load(state := plain_job(model), root / name, run / name)
        found[name] = {key: each.detach() for key, each in tensors_of(state).items()}
    return found


def test_fsdp2_takes_over_a_folder_on_other_ranks(folders, tmp_path):
    root, written = folders
    for name, tensors in run_ranks(2, load_sharded, root, ["z0-fp16-fused", "z2-fp16-aligned", "z3-bf16"], tmp_path)[
        1
    ].items():
        assert_same(tensors, written[name]["tensors"])


ENGINES = {"z0-bf16": "z3-bf16", "z2-fp32-rr": "z3-fp32", "z2-fp16-aligned": "z1-fp16", "z3-bf16": "z2-bf16"}
ENGINES |= {"z0-fp32": "z2-fp32", "z0-fp16-fused": "z2-fp16"}


def load_into_engines(rank, root, run):
    found = {}
    for name, layout in ENGINES.items():
        engine = build(layout, seed=1)
        assert load(state_of(engine), root / name, run / name) == engine.global_steps
        found[name] = {"tensors": support.whole_state(engine), "steps": engine.global_steps, "lr": engine.get_lr()}
        found[name]["scale"] = engine.optimizer.loss_scale if "fp16" in name else None
        for key, weight in support.working_weights(engine).items():
            assert torch.equal(weight, found[name]["tensors"][key].to(weight.dtype))
        support.step(engine)

    # DeepSpeed's fused optimizers count their steps in plain numbers, and torch's need tensors.
    engine = support.build("z3-fp32", model=lambda: torch.nn.Linear(7, 5))
    load(state_of(engine), run / "by-hand", run / "fused", skip=["scheduler"])
    assert torch.equal(support.whole_state(engine)["weight/exp_avg"], by_hand.WEIGHTS["weight"] * 2)
    assert [each["step"].item() for each in engine.optimizer.optimizer.state.values()] == [4, 4]
    return found


def test_an_engine_takes_over_a_folder_of_another_stage_on_other_ranks(folders, tmp_path):
    root, written = folders
    by_hand.write(tmp_path / "by-hand", 2)
    for name, found in run_ranks(2, load_into_engines, root, tmp_path)[1].items():
        assert_same(found.pop("tensors"), written[name]["tensors"], name)
        assert found == {key: written[name][key] for key in found}


@pytest.mark.parametrize("name", ["z0-fp32", "z0-bf16", "z2-fp32-rr", "z3-bf16"])
def test_the_optimizer_may_hold_frozen_parameters_that_deepspeed_dropped(folders, name, tmp_path):
    model = Net()
    groups = support.groups_of(model)
    groups[0]["params"].insert(1, model.frozen.weight)
    groups[1]["params"].insert(0, model.frozen.bias)
    state = {"model": model, "optimizer": torch.optim.AdamW(groups)}
    load(state, folders[0] / name, tmp_path)
    assert_same(tensors_of(state), folders[1][name]["tensors"], name)


def test_moments_are_never_paired_by_their_order_under_zero(folders, tmp_path):
    with pytest.raises(distckpt.StateMismatchError, match="Is its model in the state too"):
        load({"optimizer": plain_job()["optimizer"]}, folders[0] / "z2-fp32-rr", tmp_path)


def test_a_folder_without_its_frozen_parameters_needs_trainable(folders, tmp_path):
    root, written = folders
    state = plain_job()
    with pytest.raises(distckpt.StateMismatchError, match=r"missing +2 +frozen"):
        load(state, root / "without-frozen", tmp_path / "a")
    frozen = {f"frozen.{name}": each.clone() for name, each in state["model"].frozen.state_dict().items()}
    load(state | {"model": distckpt.Trainable(state["model"])}, root / "without-frozen", tmp_path / "b")
    assert_same(tensors_of(state), written["z3-bf16"]["tensors"] | frozen)


def test_a_folder_from_before_the_first_step_has_no_moments(folders, tmp_path):
    state = plain_job()
    assert load(state, folders[0] / "untrained", tmp_path) == 0
    torch.manual_seed(0)
    assert_same(tensors_of(state), tensors_of(plain_job()))


def test_an_elastic_folder_gives_only_its_weights(folders, tmp_path):
    folder = folders[0] / "elastic"
    with pytest.raises(distckpt.CheckpointError, match="elastic_checkpoint"):
        load(plain_job(), folder, tmp_path / "a")
    load(state := plain_job(), folder, tmp_path / "b", skip=["optimizer"])
    assert_same(dict(state["model"].state_dict()), dict(get_fp32_state_dict_from_zero_checkpoint(str(folder))))


def test_a_folder_is_read_from_a_store(folders, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    fsspec.filesystem("memory").put(str(folders[0] / "z3-bf16"), "/deepspeed-folder", recursive=True)
    load(state := plain_job(), "memory://deepspeed-folder", tmp_path / "run")
    assert_same(tensors_of(state), folders[1]["z3-bf16"]["tensors"])


def load_from_own_disk(rank, root, run):
    load(state := plain_job(), root / f"node{rank}", run)
    return {key: each.detach() for key, each in tensors_of(state).items()}


def test_the_files_may_be_spread_over_the_disks_of_several_nodes(folders, tmp_path):
    shutil.copytree(folders[0] / "z3-bf16", tmp_path / "node0")
    for path in (tmp_path / "node0").glob("*/*zero_pp_rank_2_*"):
        (target := tmp_path / "node1" / path.parent.name).mkdir(parents=True, exist_ok=True)
        path.rename(target / path.name)
    for tensors in run_ranks(2, load_from_own_disk, tmp_path, tmp_path / "run"):
        assert_same(tensors, folders[1]["z3-bf16"]["tensors"])


@pytest.mark.parametrize(
    ("name", "pattern"),
    [("z2-fp32", "*pp_rank_2_*optim*"), ("z3-bf16", "*pp_rank_0_*optim*"), ("z3-bf16", "*pp_rank_1_*model*")],
)
def test_a_missing_file_is_named(folders, name, pattern, tmp_path):
    shutil.copytree(folders[0] / name, tmp_path / name)
    (lost,) = (tmp_path / name).glob(f"*/{pattern}")
    lost.unlink()
    with pytest.raises(distckpt.CorruptCheckpointError, match=f"lacks global_step3/{lost.name}. Copy"):
        distckpt.load_weights(Net(), tmp_path / name)


def test_one_file_of_zero3_is_not_taken_for_the_weights(folders, tmp_path):
    (file,) = (folders[0] / "z3-bf16").glob("*/zero_pp_rank_0_*model_states.pt")
    with pytest.raises(distckpt.CheckpointError, match="Name its folder"):
        export(file, tmp_path / "weights.pt")


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = deepspeed.moe.layer.MoE(4, torch.nn.Linear(4, 4), num_experts=2, ep_size=2)


def write_parallel_folders(rank, root):
    support.join()
    config = {"train_micro_batch_size_per_gpu": 1}
    layers = [torch.nn.Linear(4, 4) for _ in range(2)]
    for name, make in ("expert", Experts), ("pipeline", lambda: deepspeed.PipelineModule(layers, num_stages=2)):
        optimizer = torch.optim.AdamW((model := make()).parameters())
        deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0].save_checkpoint(root / name)
        dist.barrier()


def test_model_parallel_folders_are_refused_by_name(tmp_path):
    run_ranks(2, write_parallel_folders, tmp_path)
    for kind in "expert", "pipeline":
        with pytest.raises(distckpt.CheckpointError, match=f"with {kind} parallelism"):
            distckpt.load_weights(Net(), tmp_path / kind)
