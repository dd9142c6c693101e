"""The Trainer and accelerate under DeepSpeed. The oracle is the same run, undisturbed and without distckpt."""

import os

import pytest
import torch
import torch.distributed as dist

import distckpt
from distckpt.publish import export
from tests.support.ranks import run_ranks

BEST = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "save_steps": 2}
BEST |= {"metric_for_best_model": "score", "greater_is_better": False, "label_names": ["labels"]}
OWN_OPTIMIZER = {"optimizer": {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto", "torch_adam": True}}}
OWN_SCHEDULER = {"scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}}}


def start():
    """accelerate ignores DeepSpeed on a CPU, so it is told that the CPU is a GPU. Returns the tests' Trainer runs."""
    import accelerate
    import transformers

    from tests.frameworks.deepspeed.support import join
    from tests.integrations import trainers

    join()
    transformers.logging.set_verbosity_error()
    os.environ.update(ACCELERATE_TORCH_DEVICE="cpu", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    accelerate.PartialState._prepare_backend = lambda *_, **__: ("gloo", accelerate.DistributedType.MULTI_GPU)
    accelerate.PartialState.set_device = torch.cuda.set_device = lambda *_: None
    accelerate.accelerator.is_bf16_available = transformers.training_args.is_torch_bf16_gpu_available = lambda *_: True
    barrier = dist.barrier
    dist.barrier = lambda *args, device_ids=None, **kwargs: barrier(*args, **kwargs)
    return trainers


def config(stage, **more):
    zero = {"stage": stage, "reduce_bucket_size": 10000, "allgather_bucket_size": 10000}
    automatic = ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"]
    settings = {"zero_optimization": zero | {"stage3_param_persistence_threshold": 20}, "bf16": {"enabled": "auto"}}
    return settings | dict.fromkeys(automatic, "auto") | more


def options(stage, *, bf16=True, **more):
    """Call it before the model is made, or that is made under the last run's `zero.Init`."""
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    unset_hf_deepspeed_config()
    arguments = {"use_cpu": False, "bf16": bf16, "optim": "adamw_torch", "max_steps": 6, "warmup_steps": 5}
    return arguments | {"deepspeed": config(stage, **more)}


def result(t, trainer):
    from tests.frameworks.deepspeed.support import working_weights

    return working_weights(trainer.model_wrapped), t.history(trainer)


def assert_same(found, expected):
    torch.testing.assert_close(found[0], expected[0], rtol=0, atol=0)
    assert found[1] == expected[1], f"{found[1]} is not {expected[1]}"


def interrupt_and_resume(rank, folder, stage, kind, more):
    t = start()
    stock, ours, model = t.scored(t.transformers.Trainer), t.scored(t.Trainer), getattr(t, kind)
    oracle = result(t, t.trained(folder / "stock", stock, **options(stage, **more), **BEST, model=model()))
    t.crash_after(2, folder / "run", stock, **options(stage, **more), **BEST, model=model())
    t.crash_after(4, folder / "run", ours, True, **options(stage, **more), **BEST, model=model())
    callbacks = [counter := t.At()]
    trainer = t.trained(folder / "run", ours, **options(stage, **more), **BEST, model=model(5), callbacks=callbacks)
    assert counter.steps == [5, 6]
    assert_same(result(t, trainer), oracle)
    return oracle[0]


@pytest.mark.parametrize(
    ("stage", "kind", "more"),
    [(2, "gpt", OWN_OPTIMIZER), (3, "gpt", {}), (3, "lora", OWN_OPTIMIZER | OWN_SCHEDULER)],
    ids=["ZeRO-2", "ZeRO-3", "ZeRO-3 with PEFT"],
)
def test_a_stock_run_is_taken_over_resumed_and_exported(tmp_path, stage, kind, more):
    import peft

    from tests.integrations import trainers as t

    best = run_ranks(2, interrupt_and_resume, tmp_path, stage, kind, more, timeout=280)[0]
    export(tmp_path / "run", tmp_path / "out", step="best")
    if kind == "lora":
        model = peft.PeftModel.from_pretrained(t.gpt(), tmp_path / "out")
        assert all("lora_" in name for name in distckpt.open_checkpoint(tmp_path / "run").read("model"))
    else:
        model = t.transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(dict(model.bfloat16().named_parameters()), best, rtol=0, atol=0)


def train_resized(rank, folder, stage, crash_after):
    """A step has 12 samples on any number of ranks."""
    t = start()
    sizes = {"data": t.rows(36), "per_device_train_batch_size": 6 // dist.get_world_size(), "save_steps": 2}
    if crash_after:
        t.crash_after(crash_after, folder / "run", **options(stage, bf16=False), **sizes, model=t.gpt(0, 0))
        stock = t.transformers.Trainer
        return result(t, t.trained(folder / "stock", stock, **options(stage, bf16=False), **sizes, model=t.gpt(0, 0)))
    callbacks = [counter := t.At()]
    trainer = t.trained(folder / "run", **options(stage, bf16=False), **sizes, model=t.gpt(5, 0), callbacks=callbacks)
    assert counter.steps == [5, 6]
    return result(t, trainer)


def test_a_run_goes_on_with_other_ranks_and_another_stage(tmp_path):
    expected = run_ranks(2, train_resized, tmp_path, 3, 4, timeout=140)[0]
    found = run_ranks(3, train_resized, tmp_path, 2, None, timeout=140)[0]
    torch.testing.assert_close(found[0], expected[0], rtol=0, atol=1e-3)  # the samples are summed in another order


def resume_without_moments(rank, folder):
    t = start()

    def rates(trainer):
        return [logs["learning_rate"] for logs in t.history(trainer)]

    for name, more in ("theirs", OWN_OPTIMIZER | OWN_SCHEDULER), ("ours", OWN_OPTIMIZER):
        arguments = {"save_only_model": True, "logging_steps": 1, "save_steps": 2, "max_steps": 4}
        expected = rates(t.trained(folder / "stock", t.transformers.Trainer, **options(2, **more) | arguments))
        t.crash_after(2, folder / name, **options(2, **more) | arguments)
        assert "optimizer" not in distckpt.open_checkpoint(folder / name).entries
        assert rates(t.trained(folder / name, **options(2, **more) | arguments)) == expected


def test_with_save_only_model_the_schedule_that_deepspeed_steps_goes_on(tmp_path):
    run_ranks(1, resume_without_moments, tmp_path)


def loop(stage, folder=None, stop_at=None, seed=0):
    """An epoch has 5 batches, so its last accumulation is short. Returns the weights, or the step that was saved."""
    from accelerate import Accelerator, DeepSpeedPlugin
    from accelerate.state import AcceleratorState

    from distckpt.integrations.accelerate import state_of
    from tests.frameworks.deepspeed.support import Net, schedule, working_weights

    AcceleratorState._reset_state()
    plugin = DeepSpeedPlugin(config(stage, gradient_accumulation_steps=2, gradient_clipping=1.0), zero3_init_flag=False)
    accelerator = Accelerator(deepspeed_plugin=plugin, mixed_precision="bf16", gradient_accumulation_steps=2)
    data = torch.randint(37, (20, 6), generator=torch.Generator().manual_seed(0))
    torch.manual_seed(seed)
    model = Net()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=0.01)
    prepared = accelerator.prepare(model, optimizer, schedule(optimizer), torch.utils.data.DataLoader(data, 2))
    model, optimizer, scheduler, loader = prepared
    manager = folder and distckpt.CheckpointManager(folder, state_of(accelerator), every=3)
    batches = manager.resume() if manager else 0
    while batches < 10:
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            batches += 1
            if manager and manager.maybe_save(batches) and stop_at and batches >= stop_at:
                manager.close()
                return batches
    if manager:
        manager.close()
    return working_weights(model)


def stop_and_resume(rank, folder):
    start()
    for stage in (2, 3):
        run = folder / str(stage)
        assert loop(stage, run, stop_at=3) == 4  # the save that was due has waited for the step
        assert loop(stage, run, stop_at=5, seed=1) == 7
        torch.testing.assert_close(loop(stage, run, seed=2), loop(stage), rtol=0, atol=0)


def test_a_loop_with_accelerate_resumes_bit_for_bit(tmp_path):
    run_ranks(2, stop_and_resume, tmp_path, timeout=280)
