"""Objects from torchdata, accelerate, transformers and peft, each against its uninterrupted run."""

import os

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import distckpt
from tests.state.common import read, resume, save
from tests.support.ranks import run_ranks
from tests.support.training import assert_same, tiny_model
from tests.test_setups import check_exact, descend, simple, snapshot


def streaming(rank, folder):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def start():
        generator = torch.Generator().manual_seed(rank)
        loader = StatefulDataLoader(range(100 * rank, 100 * rank + 20), 2, shuffle=True, generator=generator)
        return loader, distckpt.CheckpointManager(folder, {"loader": distckpt.PerRank(loader)})

    loader, manager = start()
    with manager:
        manager.resume()
        seen = []
        for step, batch in enumerate(loader, 1):
            seen.append(batch)
            if step == 4:
                manager.save(step)
    loader, manager = start()
    with manager:
        assert_same((manager.resume(), list(loader)), (4, seen[4:]))


def test_a_stateful_data_loader_goes_through_per_rank(tmp_path):
    run_ranks(2, streaming, tmp_path)


def accelerated(rank, folder):
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1"
    )
    from accelerate import Accelerator

    def setup(seed):
        accelerator, model = Accelerator(cpu=True), tiny_model(seed)
        optimizer = torch.optim.AdamW(model.parameters())
        prepared = accelerator.prepare(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3))
        model, optimizer, scheduler = prepared
        assert isinstance(model, DistributedDataParallel)

        def step():
            return descend(optimizer, model(torch.randn(6, 4)).square().mean()), scheduler.step()

        return dict(zip(["model", "optimizer", "scheduler"], prepared, strict=True)), step

    return check_exact(folder, setup, rank)["optimizer"]["state"]


def test_objects_from_accelerate_resume_with_it_and_without(tmp_path):
    saved = run_ranks(2, accelerated, tmp_path)[0]
    resume(tmp_path, state := simple(tiny_model(5))[0])
    assert_same(state["optimizer"].state_dict()["state"], saved)


def language_model(seed):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(seed)
    return GPT2LMHeadModel(GPT2Config(vocab_size=2001, n_positions=8, n_embd=16, n_layer=1, n_head=2, use_cache=False))


def on_text(model, entry):
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=0.01)

    def step():
        tokens = torch.randint(2001, (2, 8))
        return descend(optimizer, model(input_ids=tokens, labels=tokens).loss)

    return {"model": entry, "optimizer": optimizer}, step


def test_a_hugging_face_model_with_tied_weights(tmp_path):
    saved = check_exact(tmp_path, lambda seed: on_text(model := language_model(seed), model))["model"]
    resume(tmp_path, {"model": (model := language_model(3))})
    assert model.lm_head.weight is model.transformer.wte.weight
    assert_same(dict(read(tmp_path, "model")), saved)
    assert distckpt.list_checkpoints(tmp_path)[0].nbytes < 3 * sum(p.nbytes for p in model.parameters()) + 50_000


def adapted(seed, base=0):
    from peft import LoraConfig, get_peft_model

    model = language_model(base)
    torch.manual_seed(seed)
    return get_peft_model(model, LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, lora_dropout=0.1))


def sharded_adapter(rank, source, target):
    state, step = on_text(model := fully_shard(adapted(3)), distckpt.Trainable(model))
    resume(source, state)
    loaded = snapshot(state)
    step()
    save(target, state)
    return loaded, snapshot(state)


def test_a_lora_adapter_is_saved_without_its_base_and_follows_any_sharding(tmp_path):
    saved = check_exact(tmp_path / "one", lambda seed: on_text(model := adapted(seed), distckpt.Trainable(model)))
    with pytest.raises(distckpt.StateMismatchError, match=r"wte\.weight was frozen"):
        resume(tmp_path / "one", {"model": distckpt.Trainable(adapted(1, base=9))})
    loaded, trained = run_ranks(2, sharded_adapter, tmp_path / "one", tmp_path / "two")[0]
    assert_same(loaded, saved)
    resume(tmp_path / "two", state := on_text(model := adapted(4), distckpt.Trainable(model))[0])
    assert_same(snapshot(state), trained)
    for folder in ("one", "two"):
        assert [name.split(".")[-3] for name in read(tmp_path / folder, "model")] == ["lora_A", "lora_B"]
