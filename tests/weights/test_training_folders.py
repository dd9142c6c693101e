"""`manager.load` from the folders of the Trainer, accelerate and torchtitan, and under other names."""

import os
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

import distckpt
from distckpt import CorruptCheckpointError, StateMismatchError, load_weights
from tests.support.ranks import run_ranks
from tests.weights.models import assert_same, net, sharded, take_over, train
from tests.weights.test_libraries import LORA, build
from tests.weights.test_ranks import own_disk

pytestmark = pytest.mark.filterwarnings("ignore")


def run(seed, wrap=lambda model: model):
    model = wrap(net(seed))
    groups = [{"params": model.backbone.parameters()}, {"params": model.head.parameters(), "weight_decay": 0.5}]
    optimizer = torch.optim.AdamW(groups, lr=0.1)
    return {"model": model, "optimizer": optimizer, "scheduler": schedule(optimizer)}


def schedule(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))


class Models:
    """Stands for a framework's wrapper of a rank's models."""

    def __init__(self, model):
        self.state_dict, self.load_state_dict = model.state_dict, model.load_state_dict


def from_torchtitan(rank, folder):
    old = run(0, sharded)
    train(old, range(3))
    flat = StateDictOptions(flatten_optimizer_state_dict=True)
    others = {
        "optimizer": get_optimizer_state_dict(old["model"], old["optimizer"], options=flat),
        "lr_scheduler": {"last_epoch": old["scheduler"].last_epoch},
        "train_state": {"step": 3, "ntokens_seen": 24},
        "dataloader": {f"dp_rank_{rank}": b"position"},
    }
    dcp.save(old["model"].state_dict() | others, checkpoint_id=folder)

    load_weights(model := net(1), folder)
    assert_same(model, old["model"])
    model = sharded(net(1))
    assert take_over({"model": Models(model)}, folder) == 3
    assert_same(model, old["model"])
    new, counters = run(1, sharded), {"ntokens_seen": 0}
    assert take_over(new | {"counters": counters}, folder) == 3
    assert (counters, new["scheduler"].get_last_lr()) == ({"ntokens_seen": 24}, old["scheduler"].get_last_lr())
    assert train(new, range(3, 7)) == train(old, range(3, 7))

    one_group = torch.optim.AdamW((model := net(1)).parameters())
    with pytest.raises(StateMismatchError, match="other settings"):
        take_over({"model": model, "optimizer": one_group}, folder)


def test_torchtitans_layout_continues_bit_for_bit(tmp_path):
    run_ranks(2, from_torchtitan, tmp_path / "step-3")


def from_sharded_parts(rank, folder):
    """As the Trainer and accelerate save under FSDP2."""
    old = run(0, sharded)
    train(old, range(3))
    dcp.save({"model": old["model"].state_dict()}, checkpoint_id=folder / "pytorch_model_fsdp_0")
    moments = get_optimizer_state_dict(old["model"], old["optimizer"])
    dcp.save({"optimizer": moments}, checkpoint_id=folder / "optimizer_0")
    torch.manual_seed(rank)
    torch.save({"cpu": torch.get_rng_state()}, folder / f"rng_state_{rank}.pth")
    expected = torch.rand(3)
    if rank == 0:
        torch.save(old["scheduler"].state_dict(), folder / "scheduler.pt")
        (folder / "trainer_state.json").write_text('{"epoch": 1.0, "global_step": 3}')
    torch.distributed.barrier()
    new = run(1, sharded)
    assert take_over(new, folder) == 3
    assert torch.equal(torch.rand(3), expected)
    assert train(new, range(3, 7)) == train(old, range(3, 7))


def test_a_folder_whose_parts_are_dcp_folders_continues_bit_for_bit(tmp_path):
    run_ranks(2, from_sharded_parts, tmp_path / "checkpoint-3")


def from_accelerate(rank, root):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # not used: the process group exists
    from accelerate import Accelerator

    def prepared(seed):
        accelerator, parts = Accelerator(cpu=True), run(seed)
        parts |= {"critic": net(seed + 5)}
        parts = dict(zip(parts, accelerator.prepare(*parts.values()), strict=True))
        accelerator.register_for_checkpointing(scale := torch.optim.lr_scheduler.StepLR(run(0)["optimizer"], seed + 1))
        return accelerator, parts | {"scale": scale}

    disk = own_disk(rank, root)  # so rank 1 has nothing but its random state
    torch.manual_seed(rank)
    accelerator, old = prepared(0)
    train(old, range(3))
    torch.manual_seed(10 + rank)
    accelerator.save_state(disk / "old")
    expected = torch.rand(3)
    _, new = prepared(1)
    assert take_over(new, disk / "old", rename={"critic": "model_1", "scale": "custom_checkpoint_0"}) == 3
    assert torch.equal(torch.rand(3), expected)
    assert new["scale"].step_size == 1
    assert_same(new["critic"], old["critic"])
    assert train(new, range(3, 7)) == train(old, range(3, 7))


@pytest.mark.slow
def test_accelerates_save_state_continues_bit_for_bit(tmp_path):
    run_ranks(2, from_accelerate, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["MixtralForCausalLM", "lora"])
def test_a_trainers_checkpoint_continues_as_the_trainer_did(tmp_path, kind):
    import peft
    import transformers

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss

    def start(seed):
        torch.manual_seed(seed)
        if kind == "lora":
            model = peft.get_peft_model(build("GPT2LMHeadModel", 1), peft.LoraConfig(**LORA, task_type="CAUSAL_LM"))
        else:
            model = build(kind, seed, attention_dropout=0.5)
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)
        return {"model": model, "optimizer": optimizer, "scheduler": schedule(optimizer)}

    old, new, ids = start(1), start(2), torch.arange(1, 8)
    quiet = {"report_to": [], "use_cpu": True, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=4, save_steps=2, per_device_train_batch_size=1, max_grad_norm=0, **quiet
    )
    data = [{"input_ids": ids, "labels": ids}] * 8
    optimizers = old["optimizer"], old["scheduler"]
    Trainer(old["model"], arguments, train_dataset=data, optimizers=optimizers).train()

    assert take_over(new, tmp_path / "checkpoint-2") == 2
    for _ in range(2):
        new["optimizer"].zero_grad()
        new["model"].train()(input_ids=ids[None], labels=ids[None]).loss.backward()
        new["optimizer"].step()
        new["scheduler"].step()
    assert_same(new["model"], old["model"])

    shutil.copytree(tmp_path / "checkpoint-2", tmp_path / "torn", ignore=lambda *_: ["trainer_state.json"])
    with pytest.raises(CorruptCheckpointError, match="stopped while saving"):
        take_over(new, tmp_path / "torn")


def test_entries_are_found_under_the_names_given(tmp_path):
    old = run(0)
    train(old, range(3))
    parts = {"state_dict": old["model"].state_dict(), "state_dict_ema": net(5).state_dict(), "epoch": 3}
    torch.save(parts | {"solvers": [{"adam": old["optimizer"].state_dict()}]}, tmp_path / "old")
    new = run(1)
    state = {"student": new["model"], "optimizer": new["optimizer"], "ema": nn.DataParallel(net(2))}
    with pytest.raises(StateMismatchError, match="ema: the file has no 'absent'"):
        take_over(state, tmp_path / "old", rename={"ema": "absent", "optimizer": "solvers.0.adam"})
    assert take_over(state, tmp_path / "old", rename={"ema": "state_dict_ema", "optimizer": "solvers.0.adam"}) == 3
    assert_same(state["ema"].module, net(5))
    assert_same(new["model"], old["model"])
    assert train({"model": new["model"], "optimizer": new["optimizer"]}, [3]) == train(old, [3])


def test_entries_of_a_distckpt_run_are_found_under_the_names_given(tmp_path):
    old = run(0)
    train(old, range(3))
    with distckpt.CheckpointManager(tmp_path / "old", old | {"ema": net(5)}) as manager:
        manager.save(3)
    new = run(1)
    state = {"student": new["model"], "adam": new["optimizer"], "scheduler": new["scheduler"]}
    state |= {"model": net(2), "teacher": net(3), "ema": net(4)}
    rename = {"student": "model", "adam": "optimizer", "model": "ema", "teacher": "ema"}
    assert take_over(state, tmp_path / "old", rename=rename, skip=["ema"]) == 3
    for name, seed in ("model", 5), ("teacher", 5), ("ema", 4):
        assert_same(state[name], net(seed))
    assert train(new, range(3, 7)) == train(old, range(3, 7))
    with pytest.raises(ValueError, match=r"which has no \['optimizer'"):
        take_over(state, tmp_path / "old", rename={"optimizer": "adam"})
    # The entry that does not fit is the second to take "model".
    state = {"model": net(6), "teacher": torch.nn.Linear(1, 1)}
    with pytest.raises(distckpt.StateMismatchError, match=r"skip=\['teacher'\]"):
        take_over(state, tmp_path / "old", rename={"teacher": "model"})
    assert_same(state["model"], net(6))
