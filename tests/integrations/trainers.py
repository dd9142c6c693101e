"""Tiny Trainer runs, for ranks that `run_ranks` has started."""

import os
from contextlib import suppress

import torch
import torch.distributed as dist
import transformers
from accelerate import DistributedType

from distckpt.integrations.transformers import Trainer

VOCABULARY, LENGTH = 16, 8


def as_under_torchrun():
    """accelerate goes by these variables, and then finds that the process group exists."""
    rank, world = str(dist.get_rank()), str(dist.get_world_size())
    transformers.logging.set_verbosity_error()
    if world == "1":
        return dist.destroy_process_group()
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=world, LOCAL_WORLD_SIZE=world)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")


def gpt(seed=0, dropout=0.1):
    torch.manual_seed(seed)
    sizes = {"vocab_size": VOCABULARY, "n_positions": LENGTH, "n_embd": 8, "n_layer": 1, "n_head": 2}
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=0))


def lora(seed=0):
    import peft

    base = gpt()
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=2, lora_dropout=0.1, target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(base, config)


def rows(count, seed=0):
    ids = torch.randint(VOCABULARY, (count, LENGTH), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": row, "labels": row} for row in ids]


def masking(examples):
    """A collator that draws random numbers, as that for masked language models does."""
    batch = transformers.default_data_collator(examples)
    batch["input_ids"] = batch["input_ids"].masked_fill(torch.rand(batch["input_ids"].shape) < 0.2, 0)
    return batch


SCORES = {1: 5.0, 2: 4.0, 3: 1.0, 4: 3.0, 5: 6.0, 6: 7.0, 7: 8.0, 8: 9.0, 9: 9.0}


def scored(cls):
    class Scored(cls):
        def evaluation_loop(self, *args, **kwargs):
            output = super().evaluation_loop(*args, **kwargs)
            output.metrics["eval_score"] = SCORES[self.state.global_step]
            return output

    return Scored


class Crash(Exception):
    pass


class At(transformers.TrainerCallback):
    """Does something in the middle of the step that follows `step`, and counts the steps that were run."""

    def __init__(self, step=None, action=None):
        self.step, self.action, self.steps = step, action, []

    def on_pre_optimizer_step(self, args, state, control, **_):
        if state.global_step == self.step:
            if self.action is None:
                raise Crash
            self.action()
        self.steps.append(state.global_step + 1)


def build(folder, cls=Trainer, model=None, data=None, callbacks=(), trainer_arguments=(), **arguments):
    """By default an epoch has 5 batches on one rank, and with 2 to a step its last step is short."""
    defaults = {"num_train_epochs": 3, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    defaults |= {"learning_rate": 0.05, "logging_steps": 2, "save_steps": 1, "use_cpu": True, "report_to": []}
    defaults |= {"disable_tqdm": True, "dataloader_pin_memory": False}
    args = transformers.TrainingArguments(str(folder), **defaults | arguments)
    if args.fsdp:  # accelerate would ignore FSDP on a CPU. Its sharding needs nothing else of a GPU
        args.distributed_state.distributed_type = DistributedType.MULTI_GPU
    trainer = cls(
        model or gpt(),
        args,
        train_dataset=rows(10 * args.world_size) if data is None else data,
        eval_dataset=rows(4, seed=1),
        callbacks=list(callbacks),
        **dict(trainer_arguments),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def trained(folder, cls=Trainer, resume=None, **options):
    trainer = build(folder, cls, **options)
    trainer.train(resume)
    return trainer


def crash_after(step, folder, cls=Trainer, resume=None, callbacks=(), **options):
    with suppress(Crash):
        trained(folder, cls, resume, callbacks=[*callbacks, At(step)], **options)
        raise AssertionError(f"the run ended before step {step + 1}")


def weights(model):
    state = model.state_dict()
    return {name: (value.full_tensor() if hasattr(value, "full_tensor") else value) for name, value in state.items()}


def history(trainer):
    """What was logged, but for times and for the summary of the last `train` call."""
    timed = ("runtime", "per_second")
    logs = (logs for logs in trainer.state.log_history if "train_loss" not in logs)
    return [{key: value for key, value in each.items() if not key.endswith(timed)} for each in logs]


def assert_same_run(trainer, oracle):
    torch.testing.assert_close(weights(trainer.model), weights(oracle.model), rtol=0, atol=0)
    assert history(trainer) == history(oracle), f"{history(trainer)} is not {history(oracle)}"
    assert trainer.state.total_flos == oracle.state.total_flos
