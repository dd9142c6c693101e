"""The readers that have no state to bind to: a step that is pruned beside them, and ranks that differed."""

import json
import shutil

import numpy as np
import pytest
import torch
from torch import nn

import distckpt
from distckpt import CheckpointNotFoundError, CorruptCheckpointError, StateMismatchError, load_weights, open_checkpoint
from distckpt.cli import run as command
from distckpt.format.manifest import dump_manifest
from distckpt.publish import export
from tests.support.ranks import run_ranks
from tests.weights.models import assert_same, net


def test_a_step_that_was_pruned_meanwhile_is_not_found_and_one_that_lost_files_is_corrupt(tmp_path):
    model = net()
    state = {"model": model, "log": {"losses": np.ones(3)}, "large": {"table": torch.ones(1 << 19)}}
    with distckpt.CheckpointManager(tmp_path, state, keep=1) as manager:
        manager.save(1, blocking=True)
        pruned, extras = open_checkpoint(tmp_path), load_weights(net(), tmp_path).extras
        weight = pruned.lazy("model")["head.weight"]
        manager.save(2)
    for read in lambda: pruned.read("model"), lambda: pruned.lazy("log"), weight.read, pruned.verify:
        with pytest.raises(CheckpointNotFoundError, match="step 1 has been removed"):
            read()
    with pytest.raises(CheckpointNotFoundError, match="no checkpoint of step 1"):
        extras["large"]

    damaged = open_checkpoint(tmp_path)
    for shard in tmp_path.glob("step-*/*.safetensors"):
        shard.unlink()
    for read in lambda: damaged.read("model"), damaged.verify:
        with pytest.raises(CorruptCheckpointError):
            read()


class Routed(nn.Module):
    """The same backbone on all ranks, with statistics, an expert and a note of its own on each."""

    def __init__(self, seed):
        super().__init__()
        self.shared = net(0)
        self.shared.backbone.bn.running_mean.fill_(seed)
        self.expert = nn.Parameter(torch.full((3,), float(seed)))
        self.note = f"of {seed}"

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, note):
        self.note = note


def assert_is_routed(model, seed):
    assert (model.expert.tolist(), model.note) == ([seed] * 3, f"of {seed}")
    assert_same(model.shared, Routed(seed).shared)


def save_and_load(rank, root):
    model = Routed(rank)
    optimizer = torch.optim.SGD(model.parameters(), lr=0, momentum=0.9)
    model.expert.square().sum().backward()
    optimizer.step()
    log = {"loss": torch.tensor(rank + 0.5), **({"only": np.ones(2)} if rank else {})}
    with distckpt.CheckpointManager(root / "experts", {"model": model, "optimizer": optimizer, "log": log}) as manager:
        manager.save(1)
        with torch.no_grad():
            model.expert += rank  # so only rank 1's has changed
        manager.save(2)
    for options in {}, {"collective": False}, {"transform": dict}:
        report = load_weights(model := Routed(7), root / "experts", step=1, **options)
        assert_is_routed(model, rank)
        assert report.extras["log"].keys() == log.keys() and report.extras["log"]["loss"] == rank + 0.5
        assert report.extras["optimizer"]["state"]["expert"]["momentum_buffer"].tolist() == [2 * rank] * 3

    # Sound jobs that look alike: statistics that differ, with and without DDP, and DDP's replicas after local steps.
    model, drifted = Routed(rank).shared, nn.parallel.DistributedDataParallel(net(0))
    drifted.module.head.bias.data.fill_(rank)
    with distckpt.CheckpointManager(root / "replicas", {"model": model, "drifted": drifted, "log": log}) as manager:
        manager.save(1)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    run_ranks(2, save_and_load, root := tmp_path_factory.mktemp("ranks"))
    return root


def test_load_weights_gives_each_rank_its_own_on_the_same_layout_and_refuses_on_another(root):
    for options in {}, {"transform": dict}, {"strict": False}:
        with pytest.raises(StateMismatchError, match=r"model/expert differed .* on 2 ranks") as caught:
            load_weights(model := Routed(7), root / "experts", **options)
        assert "partly" not in str(caught.value)
        assert_is_routed(model, 7)
    load_weights(model.shared, root / "experts", prefix="shared")
    assert_same(model.shared, Routed(0).shared)


def test_read_needs_a_rank_for_experts_and_their_moments(root):
    for entry in "model", "optimizer":
        with pytest.raises(StateMismatchError, match="rank=0"):
            open_checkpoint(root / "experts").read(entry)
    assert open_checkpoint(root / "experts").read("log")["loss"] == 0.5
    for rank in range(2):
        (model := Routed(7)).load_state_dict(open_checkpoint(root / "experts", 1, rank=rank).read("model"))
        assert_is_routed(model, rank)
    with pytest.raises(distckpt.InvalidArgumentError, match="ranks 0 to 1"):
        open_checkpoint(root / "experts", rank=2)


def test_export_and_diff_do_not_take_one_ranks_experts_for_all(root, tmp_path, capsys):
    with pytest.raises(StateMismatchError, match="model/expert differed"):
        export(root / "experts", tmp_path / "model.safetensors")
    assert not list(tmp_path.iterdir())
    diff = ["diff", *map(str, sorted(root.glob("experts/step-*")))]
    assert command(diff) != 0
    assert "model/expert differed" in capsys.readouterr().err
    for rank, changed in enumerate([[], ["expert"]]):
        assert command([*diff, "--json", "--rank", str(rank)]) == 0
        assert [each["name"] for each in json.loads(capsys.readouterr().out)["changed"]] == changed
    assert command(["show", str(root / "experts")]) == 0


def test_buffers_and_the_replicas_of_ddp_are_the_lowest_ranks(root, tmp_path):
    load_weights(model := net(3), root / "replicas")
    assert_same(model, Routed(0).shared)
    assert open_checkpoint(root / "replicas").read("drifted")["head.bias"].tolist() == [0] * 3
    export(root / "replicas", tmp_path / "model.safetensors")
    load_weights(model := net(3), tmp_path / "model.safetensors")
    assert_same(model, Routed(0).shared)


def test_the_rule_holds_for_a_checkpoint_that_does_not_list_its_buffers(root, tmp_path):
    for name in "experts", "replicas":
        shutil.copytree(root / name, tmp_path / name)
        checkpoint = open_checkpoint(tmp_path / name)
        del checkpoint.manifest.entries["model"][1]["buffers"]
        next(tmp_path.glob(f"{name}/*{checkpoint.info.step}/manifest*")).write_bytes(dump_manifest(checkpoint.manifest))
    with pytest.raises(StateMismatchError, match="model/expert differed"):
        open_checkpoint(tmp_path / "experts").read("model")
    assert_same(open_checkpoint(tmp_path / "replicas").read("model"), Routed(0).shared)


def train_experts(rank, folder):
    from tests.integrations import trainers as t

    t.as_under_torchrun()
    model, seen = t.gpt(), []
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["transformer.ln_f.bias"])
    at_best = t.At(3, lambda: seen.append(model.transformer.ln_f.bias.tolist()))
    best = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True, "label_names": ["labels"]}
    best |= {"metric_for_best_model": "score", "greater_is_better": False}
    t.trained(folder, t.scored(t.Trainer), model=model, callbacks=[at_best], max_steps=4, **best)
    assert [model.transformer.ln_f.bias.tolist()] == seen
    return seen


@pytest.mark.slow
def test_the_trainer_ends_with_each_ranks_own_experts_of_the_best_step(tmp_path):
    first, second = run_ranks(2, train_experts, tmp_path, timeout=280)
    assert first != second
