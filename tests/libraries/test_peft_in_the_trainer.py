"""A LoRA over new tokens, whose rows each start of the script draws anew."""

import pytest
import torch

from distckpt import Trainable
from distckpt.publish import export
from tests.state.common import resume, save
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.slow


def crash_resume_and_export(rank, folder):
    import peft
    import transformers

    from tests.integrations import trainers

    trainers.as_under_torchrun()
    trainers.gpt().save_pretrained(folder / "base")
    torch.distributed.barrier()

    def base(seed):
        model = transformers.GPT2LMHeadModel.from_pretrained(folder / "base")
        torch.manual_seed(seed)
        model.resize_token_embeddings(20, mean_resizing=False)
        return model

    def lora(seed):
        config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, trainable_token_indices=[17])
        return peft.get_peft_model(base(seed), config)

    oracle = trainers.trained(folder / "stock", transformers.Trainer, model=lora(1), max_steps=4, save_strategy="no")
    trainers.crash_after(2, folder / "run", model=lora(1), max_steps=4)
    resumed = trainers.trained(folder / "run", model=lora(2), max_steps=4)
    torch.testing.assert_close(trainers.weights(resumed.model), trainers.weights(oracle.model), rtol=0, atol=0)

    export(folder / "run", folder / f"out{rank}")
    opened, tokens = peft.PeftModel.from_pretrained(base(3), folder / f"out{rank}"), torch.arange(12, 20)[None]
    assert torch.equal(opened(tokens).logits, oracle.model.eval()(tokens).logits)


def test_it_resumes_and_exports_as_the_stock_trainers_model(tmp_path):
    run_ranks(2, crash_resume_and_export, tmp_path)


@pytest.mark.filterwarnings("ignore:The following rank_pattern")
@pytest.mark.parametrize("kind", ["P-tuning", "pruned AdaLoRA"])
def test_an_adapter_that_cannot_be_exported_still_resumes(tmp_path, kind):
    import peft

    from tests.integrations import trainers

    trainers.gpt().save_pretrained(tmp_path / "base")

    def adapted(seed):
        base = trainers.transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "base")
        torch.manual_seed(seed)
        base.resize_token_embeddings(20, mean_resizing=False)
        if kind == "P-tuning":
            config = peft.PromptEncoderConfig(num_virtual_tokens=2, encoder_hidden_size=4, task_type="CAUSAL_LM")
        else:
            config = peft.AdaLoraConfig(init_r=2, total_step=4, target_modules=["c_attn"], fan_in_fan_out=True)
            config.rank_pattern = {"transformer.h.0.attn.c_attn.lora_E": [True, False]}
        return peft.get_peft_model(base, config)

    save(tmp_path / "run", {"model": Trainable(saved := adapted(1))})
    resume(tmp_path / "run", {"model": Trainable(resumed := adapted(2))})
    torch.testing.assert_close(resumed.state_dict(), saved.state_dict(), rtol=0, atol=0)
