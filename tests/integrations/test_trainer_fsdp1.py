"""The Trainer and accelerate under FSDP1. The oracle is the same run, undisturbed and without distckpt."""

import os
from contextlib import nullcontext

import pytest
import torch
from torch.distributed.fsdp._flat_param import FlatParamHandle

import distckpt
from distckpt.publish import export
from tests.integrations.test_trainer_ranks import BEST
from tests.state.test_fsdp1 import fsdp
from tests.support.ranks import run_ranks

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def fsdp1(**config):
    """`sync_module_states` needs a GPU."""
    return {"fsdp": True, "fsdp_config": {"version": 1, "sync_module_states": False, **config}}


def interrupt_and_resume(rank, folder):
    from tests.integrations import trainers as t

    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"  # FSDP takes "cpu:0" for another device
    FlatParamHandle.to_cpu = lambda _: nullcontext()  # on a CPU it frees what the stock Trainer is about to save
    t.as_under_torchrun()

    class Weights(t.transformers.TrainerCallback):
        def __init__(self):
            self.by_step = {}

        def on_step_end(self, args, state, control, model, **_):
            self.by_step[state.global_step] = {name: value.clone() for name, value in model.state_dict().items()}

    stock, ours, results = t.scored(t.transformers.Trainer), t.scored(t.Trainer), {}
    cases = {
        "whole": (t.gpt, {"use_orig_params": False}, False),
        "adapter": (t.lora, {"use_orig_params": True}, False),
        # accelerate casts the flat parameters back to float32.
        "bf16": (lambda seed=0: t.gpt(seed).bfloat16(), {"use_orig_params": True}, True),
    }
    for name, (model, config, bf16) in cases.items():

        def options(config=config, bf16=bf16):
            return BEST | fsdp1(**config) | {"bf16": bf16, "max_steps": 6}

        oracle = t.trained(folder / f"stock-{name}", stock, model=model(), callbacks=[seen := Weights()], **options())
        if name == "whole":
            t.crash_after(2, folder / name, stock, model=model(), **options())
        t.crash_after(4, folder / name, ours, True, model=model(), **options())
        trainer = t.trained(folder / name, ours, model=model(5), callbacks=[resumed := Weights()], **options())
        torch.testing.assert_close(resumed.by_step, {step: seen.by_step[step] for step in (5, 6)}, rtol=0, atol=0)
        assert t.history(trainer) == t.history(oracle)
        results[name] = seen.by_step[4]  # the best, which the stock Trainer fails to load into an adapter
        torch.testing.assert_close(t.weights(trainer.model), results[name], rtol=0, atol=0)

    options = fsdp1() | {"data": t.rows(24), "num_train_epochs": 2, "save_steps": 4}
    results["resized"] = t.weights(t.trained(folder / "stock", stock, model=t.gpt(dropout=0), **options).model)
    t.crash_after(4, folder / "resized", model=t.gpt(dropout=0), **options)
    stop_and_resume_a_loop(folder / "loop")
    load_a_layer_with_a_constant(folder / "gemma")
    resume_an_adapter_with_new_tokens(folder / "tokens")
    load_quantized_weights(folder / "quantized")
    return results


def loop(folder=None, stop_at=None, seed=0):
    """Two batches make a step. Returns the weights, or the batch after which it has saved."""
    from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState
    from accelerate.state import AcceleratorState

    from distckpt.integrations.accelerate import state_of

    AcceleratorState._reset_state()
    PartialState(cpu=True).distributed_type = DistributedType.MULTI_GPU
    accelerator = Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin(), gradient_accumulation_steps=2)
    data = torch.randn(20, 4, generator=torch.Generator().manual_seed(0))
    torch.manual_seed(seed)
    model = accelerator.prepare(torch.nn.Sequential(torch.nn.Linear(4, 7), torch.nn.Dropout(), torch.nn.Linear(7, 1)))
    assert isinstance(model, torch.distributed.fsdp.FullyShardedDataParallel)
    optimizer, loader = accelerator.prepare(torch.optim.AdamW(model.parameters()), torch.utils.data.DataLoader(data, 2))
    manager = folder and distckpt.CheckpointManager(folder, state_of(accelerator), every=3)
    batches = manager.resume() if manager else 0
    while batches < 10:
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch).square().mean())
                optimizer.step()
                optimizer.zero_grad()
            batches += 1
            if manager and manager.maybe_save(batches) and stop_at:
                manager.close()
                return batches
    if manager:
        manager.close()
    return model.state_dict()


def stop_and_resume_a_loop(folder):
    assert loop(folder, stop_at=True) == 4  # the save that was due has waited for the step
    torch.testing.assert_close(loop(folder, seed=1), loop(), rtol=0, atol=0)


def load_a_layer_with_a_constant(folder):
    """A load has transformers compute the scale of Gemma's embedding, by the code that also draws its weights."""
    from transformers import Gemma3ForCausalLM, Gemma3TextConfig

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
    config, tokens = Gemma3TextConfig(vocab_size=8, num_hidden_layers=1, head_dim=4, **sizes), torch.arange(8)[None]
    torch.manual_seed(0)
    distckpt.save_checkpoint(folder, {"model": (saved := Gemma3ForCausalLM(config))})
    # In the first the layer has a view of the live weights. In the second, rank 1 has none of them.
    for options in {"strategy": "NO_SHARD"}, {"use_orig_params": True}:
        model = fsdp(Gemma3ForCausalLM(config), **options)
        model.get_input_embeddings().embed_scale.zero_()
        distckpt.load_checkpoint(folder, {"model": model})
        torch.testing.assert_close(model(tokens).logits, saved(tokens).logits, rtol=0, atol=0)


def resume_an_adapter_with_new_tokens(folder):
    """The new rows of the frozen output layer are drawn at each start, so they are saved."""
    import peft
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 16, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}

    def build(seed):
        torch.manual_seed(0)
        base = GPT2LMHeadModel(GPT2Config(**sizes, tie_word_embeddings=False))
        torch.manual_seed(seed)
        base.resize_token_embeddings(20, mean_resizing=False)
        base.name_or_path = str(folder.parent)  # it has no config, so any vocabulary counts as resized
        return fsdp(peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["wte"])), use_orig_params=True)

    saved, resumed = build(1), build(2)
    distckpt.save_checkpoint(folder, {"model": distckpt.Trainable(saved)})
    distckpt.load_checkpoint(folder, {"model": distckpt.Trainable(resumed)})
    torch.testing.assert_close(resumed.state_dict(), saved.state_dict(), rtol=0, atol=0)


def load_quantized_weights(folder):
    """bitsandbytes keeps the scales on the parameter."""
    from bitsandbytes.nn import Linear4bit

    def build(seed):
        torch.manual_seed(seed)
        layer = Linear4bit(64, 64, bias=False, quant_type="nf4", quant_storage=torch.float32).to("cpu")
        return fsdp(layer, use_orig_params=True)

    saved, resumed = build(1), build(2)
    distckpt.save_checkpoint(folder, {"model": saved})
    distckpt.load_checkpoint(folder, {"model": resumed})
    assert torch.equal(resumed(torch.ones(2, 64)), saved(torch.ones(2, 64)))


def test_two_ranks_take_over_crash_export_and_become_one(tmp_path):
    import peft

    from tests.integrations import trainers as t

    expected = run_ranks(2, interrupt_and_resume, tmp_path, timeout=280)[0]
    for name in "whole", "adapter":
        export(tmp_path / name, tmp_path / f"out-{name}", step="best")
    whole = t.transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out-whole")
    torch.testing.assert_close(t.weights(whole), dict(expected["whole"]), rtol=0, atol=0)
    adapted = peft.PeftModel.from_pretrained(t.gpt(), tmp_path / "out-adapter")
    torch.testing.assert_close(t.weights(adapted), dict(expected["adapter"]), rtol=0, atol=0)

    # A step has the same samples as before, which are only summed in another order.
    options = {"data": t.rows(24), "num_train_epochs": 2, "per_device_train_batch_size": 4}
    alone = t.trained(tmp_path / "resized", model=t.gpt(seed=5, dropout=0), callbacks=[counter := t.At()], **options)
    assert counter.steps == [5, 6]
    torch.testing.assert_close(t.weights(alone.model), dict(expected["resized"]), rtol=0, atol=1e-3)
