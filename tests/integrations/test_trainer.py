"""The Trainer on one process. The oracle is the stock Trainer's uninterrupted run."""

import os
import shutil
import signal
import time
from datetime import timedelta

import pytest
import torch

import distckpt
from distckpt.publish import export

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module")
def t():
    """The helpers, imported late so that collecting the tests does not import transformers."""
    from tests.integrations import trainers

    return trainers


@pytest.fixture(scope="module")
def stock(t):
    return t.transformers.Trainer


def steps_in(folder):
    return [info.step for info in distckpt.list_checkpoints(folder)]


def contents(folder):
    return {path: path.read_bytes() for path in folder.glob("checkpoint-*/*")}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def settings(t, name):
    masking = {"trainer_arguments": {"data_collator": t.masking}}
    return {
        "random collator, evaluated each epoch": masking | {"eval_strategy": "epoch"},
        "saved each epoch": {
            "eval_strategy": "steps",
            "eval_steps": 2,
            "save_strategy": "epoch",
            "eval_on_start": True,
        },
        "grouped by length": {"train_sampling_strategy": "group_by_length", "gradient_accumulation_steps": 1},
        "a stream of several epochs": {"data": Stream(t.rows(10)), "max_steps": 9},
        "random workers": masking | {"dataloader_num_workers": 2},
        "persistent workers": {
            "dataloader_num_workers": 1,
            "dataloader_persistent_workers": True,
            "eval_strategy": "epoch",
            "gradient_accumulation_steps": 3,
            "num_train_epochs": 5,
        },
    }[name]


@pytest.mark.parametrize(
    ("name", "crashes"),
    [
        ("random collator, evaluated each epoch", range(1, 9)),
        ("saved each epoch", [2, 4, 6]),
        ("grouped by length", [1, 2, 4, 5, 8]),
        ("a stream of several epochs", [2, 3, 5]),
        ("random workers", [5]),
        ("persistent workers", [3, 4]),
    ],
)
def test_a_run_that_crashes_again_and_again_ends_as_the_stock_run(t, stock, tmp_path, name, crashes):
    options = settings(t, name)
    oracle = t.trained(tmp_path / "stock", stock, **options)
    for step in crashes:
        t.crash_after(step, tmp_path / "run", **options)
    saved, counter = steps_in(tmp_path / "run")[-1], t.At()
    t.assert_same_run(t.trained(tmp_path / "run", model=t.gpt(seed=5), callbacks=[counter], **options), oracle)
    assert counter.steps[0] == saved + 1
    assert steps_in(tmp_path / "run") == sorted(int(path.name[11:]) for path in (tmp_path / "stock").glob("check*"))


def test_resume_from_checkpoint_chooses_the_start(t, stock, tmp_path):
    run, options = tmp_path / "run", {"max_steps": 4}

    def steps_of(resume, folder=run):
        trainer = t.trained(folder, resume=resume, callbacks=[counter := t.At()], **options)
        t.assert_same_run(trainer, oracle)
        return counter.steps

    oracle = t.trained(tmp_path / "stock", stock, **options)
    assert steps_of(True) == [1, 2, 3, 4]
    assert steps_of(None) == []  # it had finished, in mid-epoch
    assert steps_of(False) == [1, 2, 3, 4]
    assert steps_of(run / "step-00000002") == [3, 4]
    t.crash_after(3, tmp_path / "fork", resume=str(run / "step-00000001"), **options)
    assert steps_of(str(run / "step-00000001"), tmp_path / "fork") == [4]
    with pytest.raises(distckpt.CheckpointNotFoundError, match="no checkpoint of distckpt"):
        steps_of(str(tmp_path / "absent"))


@pytest.mark.parametrize("change", [{"per_device_train_batch_size": 1}, {"save_only_model": True}], ids=str)
@pytest.mark.parametrize("cause", ["rollback", "damage"])
def test_an_older_step_is_loaded_whole_though_the_newest_had_other_arguments(t, stock, tmp_path, change, cause):
    run = tmp_path / "run"
    t.crash_after(4, run)
    newest = 5 if "save_only_model" in change else 8  # in steps of half the size, step 4 counts as 7
    t.crash_after(newest, run, **change)
    assert steps_in(run)[-1] == newest
    if cause == "damage":
        weight = distckpt.open_checkpoint(run).read("model")["transformer.wte.weight"].numpy().tobytes()
        (shard,) = run.glob(f"step-{newest:08}/*.safetensors")
        shard.write_bytes(shard.read_bytes().replace(weight, bytes(len(weight))))
    trainer = t.trained(run, resume=run / "step-00000004" if cause == "rollback" else None)
    t.assert_same_run(trainer, t.trained(tmp_path / "stock", stock))


def test_a_moved_run_does_not_go_back_to_the_stock_checkpoint_that_it_began_from(t, stock, tmp_path):
    run = tmp_path / "run"
    t.crash_after(2, run, stock)
    t.crash_after(6, run, resume=run / "checkpoint-2")
    run = run.rename(tmp_path / "moved")
    t.trained(run, resume=run / "checkpoint-2", callbacks=[counter := t.At()])
    assert counter.steps == [7, 8, 9]


def test_a_best_checkpoint_that_is_gone_is_a_warning_as_in_the_stock_trainer(t, stock, tmp_path, caplog):
    options = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    options |= {"metric_for_best_model": "score", "greater_is_better": False}
    t.crash_after(6, tmp_path / "run", t.scored(stock), **options)
    shutil.rmtree(tmp_path / "run" / "checkpoint-3")
    shutil.copytree(tmp_path / "run", tmp_path / "stock")
    trainer = t.trained(tmp_path / "run", t.scored(t.Trainer), True, **options)
    t.assert_same_run(trainer, t.trained(tmp_path / "stock", t.scored(stock), True, **options))
    assert trainer.state.best_model_checkpoint is None
    assert "best checkpoint is gone" in caplog.text


def test_an_epoch_that_a_callback_has_ended_does_not_go_on_after_a_resume(t, stock, tmp_path):
    class EndEpoch(t.transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_epoch_stop = state.global_step == 1

    options = {"callbacks": [EndEpoch()], "trainer_arguments": {"data_collator": t.masking}}
    t.crash_after(1, tmp_path / "run", **options)
    t.assert_same_run(t.trained(tmp_path / "run", **options), t.trained(tmp_path / "stock", stock, **options))


def test_it_continues_from_the_newest_whole_stock_checkpoint_and_leaves_them_alone(t, stock, tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True, "greater_is_better": True}
    oracle = t.trained(tmp_path / "stock", stock, **options)
    run = tmp_path / "run"
    t.crash_after(6, run, stock, **options)
    (run / "checkpoint-6" / "trainer_state.json").unlink()
    os.truncate(run / "checkpoint-5" / "optimizer.pt", 100)
    before = contents(run)

    t.crash_after(7, run, resume=True, callbacks=[counter := t.At()], save_total_limit=1, **options)
    assert counter.steps[0] == 5
    trainer = t.trained(run, save_total_limit=1, **options)
    t.assert_same_run(trainer, oracle)
    assert trainer.state.best_global_step == oracle.state.best_global_step
    assert contents(run) == before

    for folder in [*run.glob("step-*"), *run.glob("checkpoint-[1-4]")]:
        shutil.rmtree(folder)
    with pytest.raises(distckpt.CorruptCheckpointError, match="none that can be used"):
        t.trained(run, resume=True, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"save_total_limit": 3},
        {"save_total_limit": 2, "save_steps": 2},  # the best evaluation is not saved
        {"save_total_limit": 2, "save_strategy": "best"},
    ],
    ids=str,
)
def test_the_best_model_early_stopping_and_the_limit_are_the_stock_trainers(t, stock, tmp_path, options):
    options = options | {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    options |= {"metric_for_best_model": "score", "greater_is_better": False}

    def stopping():
        return [t.transformers.EarlyStoppingCallback(5)]

    oracle = t.trained(tmp_path / "stock", t.scored(stock), callbacks=stopping(), **options)
    assert oracle.state.global_step == 8
    t.crash_after(6, tmp_path / "run", t.scored(t.Trainer), callbacks=stopping(), **options)
    (tmp_path / "run").rename(run := tmp_path / "moved")
    for _ in range(2):  # the second finds that the run has stopped
        trainer = t.trained(run, t.scored(t.Trainer), callbacks=stopping(), **options)
        t.assert_same_run(trainer, oracle)
    assert steps_in(run) == sorted(int(path.name[11:]) for path in (tmp_path / "stock").glob("checkpoint-*"))
    best = distckpt.open_checkpoint(run, "best").info
    assert trainer.state.best_model_checkpoint == best.path
    assert oracle.state.best_model_checkpoint.endswith(f"-{best.step}")
    assert best.metrics["eval_score"] == t.SCORES[best.step]


@pytest.mark.parametrize("first", ["stock", "ours"])
def test_with_save_only_model_the_schedule_goes_on(t, stock, tmp_path, caplog, first):
    options = {"optim": "sgd", "warmup_steps": 2, "logging_steps": 1}  # an optimizer that has no state to lose
    oracle = t.trained(tmp_path / "stock", stock, model=t.gpt(dropout=0), **options)
    options["save_only_model"] = True
    t.crash_after(4, tmp_path / "run", stock if first == "stock" else t.Trainer, model=t.gpt(dropout=0), **options)
    resume = True if first == "stock" else None
    t.assert_same_run(t.trained(tmp_path / "run", resume=resume, model=t.gpt(dropout=0), **options), oracle)
    assert "optimizer" not in distckpt.open_checkpoint(tmp_path / "run").entries
    assert "moments start afresh" in caplog.text
    longer = t.trained(tmp_path / "run", model=t.gpt(dropout=0), num_train_epochs=4, optim="sgd", warmup_steps=2)
    assert longer.state.global_step == 12


def test_with_save_only_model_a_rate_that_a_plateau_has_lowered_stays_low(t, stock, tmp_path):
    options = {"optim": "sgd", "lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0}}
    options |= {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "score", "greater_is_better": False}
    oracle = t.trained(tmp_path / "stock", t.scored(stock), **options)
    t.crash_after(5, tmp_path / "run", t.scored(t.Trainer), save_only_model=True, **options)
    t.assert_same_run(t.trained(tmp_path / "run", t.scored(t.Trainer), save_only_model=True, **options), oracle)


@pytest.mark.parametrize(("options", "steps"), [({"every": 4}, [4, 8, 9]), ({}, [])])
def test_with_save_strategy_no_only_an_every_of_the_managers_saves_and_the_last_step_too(t, tmp_path, options, steps):
    t.trained(tmp_path, save_strategy="no", trainer_arguments={"checkpoint_options": options})
    assert steps_in(tmp_path) == steps


def test_a_run_goes_on_from_that_last_step_in_mid_epoch(t, stock, tmp_path):
    options = {"save_strategy": "no", "lr_scheduler_type": "constant"}
    ours = options | {"trainer_arguments": {"checkpoint_options": {"every": 100}}}
    t.trained(tmp_path / "run", max_steps=4, **ours)
    t.assert_same_run(t.trained(tmp_path / "run", **ours), t.trained(tmp_path / "stock", stock, **options))


def test_peft_saves_only_the_adapter_and_exports_it(t, stock, tmp_path):
    import peft

    options = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True, "label_names": ["labels"]}
    options |= {"metric_for_best_model": "score", "greater_is_better": False}
    stock, ours = t.scored(stock), t.scored(t.Trainer)
    oracle = t.trained(tmp_path / "stock", stock, model=t.lora(), **options)
    t.crash_after(2, tmp_path / "run", stock, model=t.lora(), **options)
    t.crash_after(4, tmp_path / "run", ours, True, model=t.lora(), **options)
    t.assert_same_run(t.trained(tmp_path / "run", ours, model=t.lora(seed=5), **options), oracle)
    assert all("lora_" in name for name in distckpt.open_checkpoint(tmp_path / "run").read("model"))
    export(tmp_path / "run", tmp_path / "adapter", step="best")
    exported = peft.PeftModel.from_pretrained(t.gpt(), tmp_path / "adapter")
    torch.testing.assert_close(t.weights(exported), t.weights(oracle.model), rtol=0, atol=0)


def test_the_export_has_the_model_and_its_tokenizer(t, tmp_path):
    from tokenizers import Tokenizer, models

    words = {f"w{number}": number for number in range(t.VOCABULARY)}
    tokenizer = t.transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel(words, "w0")))
    parts = {"processing_class": tokenizer, "data_collator": t.transformers.default_data_collator}
    trainer = t.trained(tmp_path / "run", max_steps=2, trainer_arguments=parts)
    export(tmp_path / "run", tmp_path / "out")
    model = t.transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(t.weights(model), t.weights(trainer.model), rtol=0, atol=0)
    assert t.transformers.AutoTokenizer.from_pretrained(tmp_path / "out").encode("w7") == [7]


def test_the_managers_options_stats_and_more_entries(t, stock, tmp_path):
    class Counting(t.Trainer):
        def checkpoint_entries(self):
            self.counters = {"batches": 0}
            return {"counters": self.counters}

        def training_step(self, *args):
            self.counters["batches"] += 1
            return super().training_step(*args)

    class Logger(t.transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            logged.update(logs)

    logged, events = {}, []
    options = {"mirror": tmp_path / "mirror", "overlap": True, "on_event": events.append}
    arguments = {"trainer_arguments": {"checkpoint_options": options}, "save_steps": 4}
    with pytest.raises(distckpt.Preempted, match="saved step 5") as stop:
        t.trained(tmp_path / "run", Counting, callbacks=[t.At(4, lambda: signal.raise_signal(15))], **arguments)
    assert stop.value.code == 143
    shutil.rmtree(tmp_path / "run")
    trainer = t.trained(tmp_path / "run", Counting, callbacks=[Logger()], **arguments)
    t.assert_same_run(trainer, t.trained(tmp_path / "stock", stock))
    assert trainer.counters == {"batches": 15}
    assert (logged["distckpt/resumed_step"], logged["distckpt/durable_step"]) == (5, 9)
    assert [event.step for event in events if event.kind == "saved"] == [4, 5, 8, 9]


def evaluate_slowly(rank, folder):
    from tests.integrations import trainers as t

    t.as_under_torchrun()
    t.trained(folder / "warm", max_steps=1)
    options = {"checkpoint_options": {"step_timeout": timedelta(seconds=3)}}
    own = type("Own", (t.Trainer,), {"evaluate": lambda *_, **__: time.sleep(4.5) or {}})  # without `super()`
    hang = t.At(3, lambda: time.sleep(60))
    t.trained(folder / "run", own, callbacks=[hang], eval_strategy="steps", eval_steps=2, trainer_arguments=options)


def test_step_timeout_ends_a_step_that_hangs_but_not_an_evaluation(tmp_path):
    from tests.support.ranks import try_ranks

    (outcome,) = try_ranks(1, evaluate_slowly, tmp_path)
    assert (outcome.status, steps_in(tmp_path / "run")) == (1, [1, 2, 3])


@pytest.mark.parametrize(
    ("changes", "alternative"),
    [
        ({"push_to_hub": True}, "hub_strategy='end'"),
        ({"enable_jit_checkpoint": True}, "SIGTERM"),
        ({"report_to": ["wandb"]}, "distckpt export"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(t, tmp_path, monkeypatch, changes, alternative):
    monkeypatch.setenv("WANDB_LOG_MODEL", "checkpoint")
    monkeypatch.setattr(t.transformers.Trainer, "init_hf_repo", lambda *_: pytest.fail("it went on to the Hub"))
    args = t.transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    vars(args).update(changes)
    with pytest.raises(ValueError, match=alternative):
        t.Trainer(t.gpt(), args)


def test_mistakes_in_using_the_mixin_are_named(t, stock, tmp_path):
    from distckpt.integrations.transformers import DistckptMixin

    with pytest.raises(TypeError, match="must come before"):
        type("Mine", (stock, DistckptMixin), {})
    with pytest.raises(ValueError, match=r"\['miror'\].*'mirror'"):
        t.build(tmp_path, trainer_arguments={"checkpoint_options": {"miror": "x"}})
    best = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    with pytest.raises(ValueError, match="must keep the best by 'eval_loss'"):
        t.trained(tmp_path, trainer_arguments={"checkpoint_options": {"keep": distckpt.Keep(last=1)}}, **best)


@pytest.mark.parametrize("name", ["_save_checkpoint", "_save_optimizer_and_scheduler", "_load_from_checkpoint"])
def test_a_base_class_with_files_of_its_own_is_refused_until_its_state_is_named(t, stock, tmp_path, name):
    from distckpt.integrations.transformers import DistckptMixin

    bases = DistckptMixin, type("Theirs", (stock,), {name: lambda *_: None})
    with pytest.raises(ValueError, match=f"Theirs overrides {name}.*Give Mine a method checkpoint_entries"):
        t.trained(tmp_path, type("Mine", bases, {}), callbacks=[t.At(0)])
    t.trained(tmp_path, type("Mine", bases, {"checkpoint_entries": lambda _: {}}), max_steps=1)
    assert steps_in(tmp_path) == [1]


def test_a_subclass_writes_its_own_files_after_a_save(t, stock, tmp_path):
    class Mine(t.Trainer):
        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            (tmp_path / "run" / f"checkpoint-{self.state.global_step}" / "note").write_text("mine")

    t.crash_after(2, tmp_path / "run", Mine)
    last = t.transformers.trainer_utils.get_last_checkpoint(tmp_path / "run")
    t.assert_same_run(t.trained(tmp_path / "run", Mine, last), t.trained(tmp_path / "stock", stock))
    assert len(list(tmp_path.glob("run/checkpoint-*/note"))) == 9


def test_a_push_of_the_trained_model_names_the_checkpoints_as_ignored(t, stock, tmp_path, monkeypatch):
    import subprocess

    def upload(trainer, **_):
        """The Hub applies the folder's .gitignore as git does."""
        trainer.save_model(_internal_call=True)
        subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
        listing = ["git", "ls-files", "--others", "--exclude-standard"]
        return subprocess.run(listing, cwd=tmp_path, check=True, capture_output=True, text=True).stdout.split()

    monkeypatch.setattr(stock, "push_to_hub", upload)
    (tmp_path / ".gitignore").write_text("training_args.bin")
    pushed = t.trained(tmp_path, max_steps=1).push_to_hub()
    assert pushed == [".gitignore", "config.json", "generation_config.json", "model.safetensors"]


def test_the_private_names_are_there_and_a_version_without_them_is_refused(t, stock):
    from distckpt.integrations.transformers import trainer

    trainer.check_version()
    overridden = {name for name in vars(trainer.DistckptMixin) if name[0] == "_" != name[1] and hasattr(stock, name)}
    assert overridden <= set(trainer.METHODS)
    assert all(hasattr(stock, name) for name in trainer.BYPASSED)
    assert getattr(t.transformers.PreTrainedModel, trainer.ADAPTER_FLAG) is False
    changed = {"_run_epoch": None, "_save_checkpoint": lambda self, model, metrics: None}
    with pytest.raises(ImportError, match=r"transformers \d.*_run_epoch, _save_checkpoint"):
        trainer.check_version(type("Later", (stock,), changed))
    loop = {"_inner_training_loop": lambda self, batch_size, args, resume_from_checkpoint, trial: None}
    with pytest.raises(ImportError, match="_tr_loss"):
        trainer.check_version(type("Later", (stock,), loop))
