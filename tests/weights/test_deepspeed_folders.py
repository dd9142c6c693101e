"""Folders in DeepSpeed's layout, made by hand so that DeepSpeed is not needed. tests/frameworks has the real ones."""

import os
from pathlib import Path

import pytest
import torch
from torch import nn

import distckpt
from distckpt.format.geometry import Box
from distckpt.weights import open_source

WEIGHTS = {"weight": torch.arange(35.0).view(5, 7), "bias": -torch.arange(5.0)}
WORLD = 3


def partitions(stage):
    def cut(flat, multiple):
        return nn.functional.pad(flat, (0, -len(flat) % multiple)).view(WORLD, -1)

    if stage == 3:
        return torch.cat([cut(each.flatten(), WORLD) for each in WEIGHTS.values()], dim=1)
    return cut(torch.cat([each.flatten() for each in WEIGHTS.values()]), 2 * WORLD)


def write(folder, stage, *, steps=(4,) * WORLD, state=lambda part: {}, **more):
    (tag := folder / "global_step4").mkdir(parents=True, exist_ok=True)
    (folder / "latest").write_text(tag.name)
    module = {name: torch.empty(0) if stage == 3 else each.bfloat16() for name, each in WEIGHTS.items()}
    shapes = [{name: each.shape for name, each in WEIGHTS.items()}]
    model = {"module": module, "param_shapes": shapes, "buffer_names": [], "dp_world_size": WORLD, "global_steps": 4}
    torch.save(model | more, tag / f"{'zero_pp_rank_0_' * (stage == 3)}mp_rank_00_model_states.pt")
    for rank, part in enumerate(partitions(stage)):
        # As its fused Adam once did, this counts the steps in the group, and in a plain number.
        group = {"params": [0], "lr": 0.5, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0, "step": steps[rank]}
        inner = {"state": {0: {"exp_avg": part * 2, "exp_avg_sq": part**2, **state(part)}}, "param_groups": [group]}
        masters, moments = "single_partition_of_fp32_groups", "base_optimizer_state"
        if stage == 3:
            masters, moments = "fp32_flat_groups", "optimizer_state_dict"
        saved = {masters: [part.clone()], moments: inner, "partition_count": WORLD}
        torch.save({"optimizer_state_dict": saved}, tag / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
    return folder


def load(folder, **options):
    model = nn.Linear(7, 5)
    optimizer = torch.optim.AdamW(model.parameters())
    with distckpt.CheckpointManager(folder / "run", {"model": model, "optimizer": optimizer}) as manager:
        assert manager.load(folder, **options) == 4
    return model, optimizer


@pytest.mark.parametrize("stage", [2, 3])
def test_weights_and_moments_are_made_whole(stage, tmp_path):
    model, optimizer = load(write(tmp_path, stage))
    for name, parameter in model.named_parameters():
        state = optimizer.state[parameter]
        assert torch.equal(parameter, WEIGHTS[name])
        assert torch.equal(state["exp_avg"], WEIGHTS[name] * 2)
        assert state["step"].item() == 4
    assert optimizer.param_groups[0]["lr"] == 0.5


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("box", [Box((1, 0), (3, 7)), Box((0, 2), (5, 3)), Box((4, 6), (1, 1)), Box((1, 3), (1, 4))])
def test_any_box_is_read_by_itself(stage, box, tmp_path):
    weight = open_source(write(tmp_path, stage)).state_dict()["weight"]
    for target in torch.empty(box.sizes), torch.empty(box.sizes[::-1], dtype=torch.float64).T:
        weight.read_part(box, target)
        assert torch.equal(target.float(), WEIGHTS["weight"][box.slices()])


def test_lightnings_folder_has_its_step_and_scheduler_in_the_client_state(tmp_path):
    model = nn.Linear(7, 5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer := torch.optim.AdamW(model.parameters()), 3)
    client_state = {"global_step": 4, "epoch": 1, "lr_schedulers": [scheduler.state_dict() | {"last_epoch": 4}]}
    folder = write(tmp_path / "last.ckpt", 3, lr_scheduler=None, **client_state)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    assert distckpt.load_checkpoint(folder, state) == scheduler.last_epoch == 4
    assert torch.equal(model.weight, WEIGHTS["weight"])


def test_a_parameter_that_zero3_did_not_save_is_missing_and_not_empty(tmp_path, caplog):
    module = {name: torch.empty(0) for name in (*WEIGHTS, "unused")}
    write(tmp_path, 3, module=module, frozen_param_shapes={})
    assert open_source(tmp_path).state_dict().keys() == WEIGHTS.keys()
    assert "no values for unused" in caplog.text


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_no_pickle_is_run(tmp_path):
    load(write(tmp_path, 2, ds_config=MakesAFolder(tmp_path / "made")))
    assert not (tmp_path / "made").exists()


def test_state_that_is_not_for_each_element_is_refused_and_can_be_skipped(tmp_path):
    write(tmp_path, 2, state=lambda part: {"absmax": part[:2].clone()})
    with pytest.raises(distckpt.CheckpointError, match="state of a whole ZeRO partition"):
        load(tmp_path)
    assert torch.equal(load(tmp_path, skip=["optimizer"])[0].weight, WEIGHTS["weight"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mp_world_size": 2}, "tensor or sequence parallelism"),
        ({"steps": (4, 4, 3)}, "of different steps"),
        ({"dp_world_size": 2}, "two different runs"),
        ({"dp_world_size": 10**12}, "names 1000000000000 ranks"),
        ({"param_shapes": [{"weight": (5, 7), "bias": (50,)}]}, "parameters have 85 elements"),
    ],
)
def test_a_folder_that_cannot_be_read_rightly_is_refused(changes, message, tmp_path):
    with pytest.raises(distckpt.CheckpointError, match=message):
        distckpt.load_weights(nn.Linear(7, 5), write(tmp_path, 2, **changes))


@pytest.mark.parametrize("tag", ["global_step9", "../other/global_step4"])
def test_latest_must_name_a_tag_in_its_folder(tag, tmp_path):
    write(tmp_path / "other", 2)
    Path(write(tmp_path / "ours", 2), "latest").write_text(tag)
    with pytest.raises(distckpt.CheckpointNotFoundError, match="`latest` names"):
        distckpt.load_weights(nn.Linear(7, 5), tmp_path / "ours")
