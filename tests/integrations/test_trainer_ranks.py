"""The Trainer on several ranks. The oracle is the stock Trainer's uninterrupted run on the same ranks."""

import os
import signal
from contextlib import suppress

import pytest
import torch

import distckpt
from distckpt.publish import export
from tests.snapshots.jobs import Launcher, join_launcher
from tests.support.faults import die
from tests.support.ranks import run_ranks, try_ranks

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

BEST = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "save_steps": 2}
BEST |= {"metric_for_best_model": "score", "greater_is_better": False, "label_names": ["labels"]}


def interrupt_and_resume(rank, folder, fsdp):
    """Returns the weights of the runs that `folder` then holds, for the checks that need another number of ranks."""
    from tests.integrations import trainers as t

    t.as_under_torchrun()
    stock, ours, results = t.scored(t.transformers.Trainer), t.scored(t.Trainer), {}
    parallel = {"fsdp": True} if fsdp else {}

    for name, model in ("whole", t.gpt), ("adapter", t.lora):
        options = parallel | BEST | {"trainer_arguments": {"data_collator": t.masking if name == "adapter" else None}}
        oracle = t.trained(folder / f"stock-{name}", stock, model=model(), **options)
        if name == "whole":
            t.crash_after(2, folder / name, stock, model=model(), **options)
        t.crash_after(4, folder / name, ours, True, model=model(), **options)
        terminate = t.At(5, lambda: rank == 1 and os.kill(os.getpid(), signal.SIGTERM))
        with pytest.raises(distckpt.Preempted) as stop:
            t.trained(folder / name, ours, model=model(), callbacks=[terminate], **options)
        trainer = t.trained(folder / name, ours, model=model(seed=5), callbacks=[counter := t.At()], **options)
        assert counter.steps == list(range(stop.value.step + 1, 10))
        assert counter.steps
        t.assert_same_run(trainer, oracle)
        results[name] = t.weights(oracle.model)

    options = parallel | {"data": t.rows(24), "num_train_epochs": 2}
    results["resized"] = t.weights(t.trained(folder / "stock", stock, model=t.gpt(dropout=0), **options).model)
    t.crash_after(4, folder / "resized", model=t.gpt(dropout=0), **options)
    return results


@pytest.mark.parametrize("fsdp", [False, True], ids=["DDP", "FSDP2"])
def test_two_ranks_take_over_crash_are_terminated_export_and_become_one(tmp_path, fsdp):
    import peft

    from tests.integrations import trainers as t

    expected = run_ranks(2, interrupt_and_resume, tmp_path, fsdp, timeout=280)[0]
    assert len(list(tmp_path.glob("resized/step-00000004/*.safetensors"))) >= 2  # each rank has written

    for name in "whole", "adapter":
        export(tmp_path / name, tmp_path / f"out-{name}", step="best")
    whole = t.transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out-whole")
    torch.testing.assert_close(t.weights(whole), expected["whole"], rtol=0, atol=0)
    adapted = peft.PeftModel.from_pretrained(t.gpt(), tmp_path / "out-adapter")
    torch.testing.assert_close(t.weights(adapted), expected["adapter"], rtol=0, atol=0)

    # A step has the same samples as before, which are only summed in another order.
    options = {"data": t.rows(24), "num_train_epochs": 2, "per_device_train_batch_size": 4}
    alone = t.trained(tmp_path / "resized", model=t.gpt(seed=5, dropout=0), callbacks=[counter := t.At()], **options)
    assert counter.steps == [5, 6]
    torch.testing.assert_close(t.weights(alone.model), expected["resized"], rtol=0, atol=1e-3)


def train_with_snapshots(rank, folder, launcher, killed_after):
    """Two batches make a step. Returns the steps that were run."""
    from tests.integrations import trainers as t

    t.as_under_torchrun()
    join_launcher(launcher)
    options = BEST | {"save_steps": 4}
    parts = {"data_collator": t.masking, "checkpoint_options": {"snapshot_every": 1}}
    counter = t.At(killed_after, die)
    trainer = t.trained(folder / "run", t.scored(t.Trainer), callbacks=[counter], trainer_arguments=parts, **options)
    parts = {"data_collator": t.masking}
    t.assert_same_run(trainer, t.trained(folder, t.scored(t.transformers.Trainer), trainer_arguments=parts, **options))
    return counter.steps


def test_with_snapshots_a_kill_costs_at_most_one_completed_step(tmp_path):
    launcher = Launcher()
    try:
        killed = try_ranks(2, train_with_snapshots, tmp_path, launcher.pid, 7, timeout=140)
        assert -signal.SIGKILL in [outcome.status for outcome in killed], killed
        steps = run_ranks(2, train_with_snapshots, tmp_path, launcher.pid, None, timeout=140)[0]
    finally:
        launcher.lose_memory()
        launcher.end()
    assert steps in ([8, 9], [7, 8, 9])
    assert [info.step for info in distckpt.list_checkpoints(tmp_path / "run")] == [4, 8, 9]


def train_on_32_samples(rank, folder, crash_after):
    """Returns this rank's samples, and the last step."""
    from tests.integrations import trainers as t

    t.as_under_torchrun()
    seen, counter = [], t.At(crash_after)

    class Recording(t.Trainer):
        def training_step(self, model, inputs, *args):
            if self.state.global_step != crash_after:
                seen.extend(map(tuple, inputs["labels"].tolist()))
            return super().training_step(model, inputs, *args)

    with suppress(t.Crash):
        t.trained(folder, Recording, data=t.rows(32), num_train_epochs=1, callbacks=[counter])
    return seen, counter.steps


def test_on_other_numbers_of_ranks_the_epoch_has_each_sample_once(tmp_path):
    samples, steps = [], []
    for world, crash_after in (2, 1), (1, 4), (2, None):
        results = run_ranks(world, train_on_32_samples, tmp_path, crash_after)
        samples += [sample for seen, _ in results for sample in seen]
        steps.append(results[0][1])
    assert steps == [[1], [3, 4], [3, 4]]
    assert len(samples) == len(set(samples)) == 32


def roll_back_past_another_batch_size(rank, folder):
    from tests.integrations import trainers as t

    t.as_under_torchrun()
    run, options = folder / "run", {"max_steps": 4}
    oracle = t.trained(folder / "stock", t.transformers.Trainer, save_strategy="no", **options)
    t.crash_after(1, run, **options)
    t.trained(run, per_device_train_batch_size=1, **options)
    t.assert_same_run(t.trained(run, resume=run / "step-00000001", **options), oracle)


def test_all_ranks_roll_back_to_a_step_that_had_another_batch_size(tmp_path):
    run_ranks(2, roll_back_past_another_batch_size, tmp_path)


def crash_and_resume(rank, folder):
    from tests.integrations import trainers as t

    t.as_under_torchrun()
    options = {"max_steps": 4, "ddp_find_unused_parameters": False}
    t.crash_after(2, folder / "run", **options)
    oracle = t.trained(folder / "stock", t.transformers.Trainer, save_strategy="no", **options)
    t.assert_same_run(t.trained(folder / "run", **options), oracle)


def test_three_ranks_sum_their_gradients_in_the_order_that_they_had(tmp_path):
    run_ranks(3, crash_and_resume, tmp_path, timeout=280)
