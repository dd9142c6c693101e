"""Quantized bases, optimizers and metrics of other libraries, each against its uninterrupted run."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import distckpt
from tests.state.common import read, resume, save
from tests.support.faults import warnings_logged
from tests.support.ranks import run_ranks
from tests.support.training import assert_same
from tests.test_setups import check_exact, descend

pytestmark = pytest.mark.slow


@pytest.fixture
def told():
    """Only distckpt's warnings: these libraries log some of their own."""
    with warnings_logged() as messages:
        yield messages


def llama(seed):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=32, tie_word_embeddings=True, use_cache=False, **sizes))


@pytest.mark.parametrize(
    "quantization",
    [{"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}, {"load_in_8bit": True}],
    ids=["4-bit", "8-bit"],
)
def test_qlora_whole_and_with_trainable(tmp_path, quantization, told):
    from peft import LoraConfig, get_peft_model
    from transformers import BitsAndBytesConfig, LlamaForCausalLM

    def setup(seed, base, wrap):
        model = LlamaForCausalLM.from_pretrained(
            tmp_path / f"base{base}", quantization_config=BitsAndBytesConfig(**quantization), device_map="cpu"
        )
        torch.manual_seed(seed)
        model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "v_proj"], lora_dropout=0.1)).train()
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)

        def step():
            tokens = torch.randint(32, (2, 8))
            return descend(optimizer, model(input_ids=tokens, labels=tokens).loss)

        return {"model": wrap(model), "optimizer": optimizer}, step

    for base in (1, 2):
        llama(base).save_pretrained(tmp_path / f"base{base}")
    # The whole model brings its base along, whichever was there before.
    check_exact(tmp_path / "whole", lambda seed: setup(seed, seed, lambda model: model))
    check_exact(tmp_path / "adapter", lambda seed: setup(seed, 1, distckpt.Trainable))
    assert all("lora_" in name for name in read(tmp_path / "adapter", "model"))
    with pytest.raises(distckpt.StateMismatchError, match="same base model"):
        resume(tmp_path / "adapter", setup(1, 2, distckpt.Trainable)[0])

    state, step = setup(3, 1, lambda model: model)
    for folder in ("whole", "adapter"):  # rollbacks, after the layers have rearranged themselves in a forward pass
        step()
        resume(tmp_path / folder, state)
    assert not told

    # From torch.save: a whole model onto another base, and an adapter alone.
    saved = state["model"].state_dict()
    adapter = {name: value for name, value in saved.items() if "lora_" in name}
    for base, wrap, weights in (2, lambda model: model, saved), (1, distckpt.Trainable, adapter):
        torch.save({"model": weights}, tmp_path / "old.pt")
        entry = setup(4, base, wrap)[0]["model"]
        with distckpt.CheckpointManager(tmp_path / "taken", {"model": entry}) as manager:
            manager.load(tmp_path / "old.pt")
        assert_same(getattr(entry, "module", entry).state_dict(), saved)


def training(make_optimizer, wrap=lambda model: model):
    def setup(seed):
        torch.manual_seed(seed)
        model = wrap(nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 4)))
        optimizer = make_optimizer(model.parameters())
        getattr(optimizer, "train", model.train)()
        return {"model": model, "optimizer": optimizer}, lambda: descend(optimizer, model(torch.randn(6, 64)).std())

    return setup


def test_optimizers_that_keep_progress_in_their_groups_raise_no_false_alarm(tmp_path, told):
    from prodigyopt import Prodigy
    from schedulefree import AdamWScheduleFree

    for kind in (Prodigy, AdamWScheduleFree):
        check_exact(tmp_path / kind.__name__, training(kind))
        assert not told
        folder, groups = tmp_path / f"edited {kind.__name__}", []
        for settings in ({}, {"eps": 0.5}):
            state, step = training(partial(kind, **settings))(1)
            with distckpt.CheckpointManager(folder, state) as manager:
                if not manager.resume():
                    step()
                    manager.save(1)
            groups.append({key: value for key, value in state["optimizer"].param_groups[0].items() if key != "params"})
        assert groups[1] == groups[0] | {"eps": 0.5} and groups[1]["k"] == 1


def sharded_prodigy(rank, root):
    from prodigyopt import Prodigy

    for stride in (1, 3):
        setup = training(lambda parameters, stride=stride: Prodigy(parameters, slice_p=stride), fully_shard)
        check_exact(root / str(stride), setup, rank)


def test_prodigy_under_fsdp(tmp_path):
    run_ranks(2, sharded_prodigy, tmp_path)


def test_the_moments_of_an_8_bit_optimizer_follow_their_parameters(tmp_path):
    from bitsandbytes.optim import AdamW8bit

    check_exact(tmp_path, training(AdamW8bit))
    results = []
    for order in (1, -1):
        state, step = training(lambda parameters, order=order: AdamW8bit(list(parameters)[::order]))(5)
        resume(tmp_path, state)
        results.append([step() for _ in range(3)])
    assert results[0] == results[1]


def test_a_metric_that_is_persistent_resumes_too(tmp_path, told):
    from torchmetrics import MeanMetric

    saved, metric = MeanMetric(), MeanMetric()
    for each in (saved, metric):
        each.persistent(True)
    saved.update(torch.randn(5))
    save(tmp_path, {"loss": saved})
    resume(tmp_path, {"loss": metric})
    for each in (saved, metric):
        each.update(1.0)
    assert_same(metric.compute(), saved.compute())
    assert not told


def test_a_llama_from_the_meta_device(tmp_path, told):
    save(tmp_path, {"model": (saved := llama(1))})
    with torch.device("meta"):
        model = llama(2)
    with pytest.raises(distckpt.StateMismatchError, match=r"inv_freq.*lm_head\.weight to model\.embed_tokens"):
        resume(tmp_path, {"model": model})
    model.to_empty(device="cpu")
    model.model.rotary_emb.inv_freq.zero_()  # as fresh memory often is
    resume(tmp_path, {"model": model})
    tokens = torch.randint(32, (1, 8))
    assert_same(model(tokens).logits, saved(tokens).logits)
    assert not told
