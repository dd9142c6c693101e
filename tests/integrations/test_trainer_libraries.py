"""TRL and sentence-transformers with the mixin. The oracle is the stock class's undisturbed run on the same ranks."""

import inspect
import logging
import re

import pytest
import torch

import distckpt
from distckpt.publish import export
from tests.support.ranks import run_ranks

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

KINDS = ["SFT", "DPO with a synchronised reference", "GRPO with adaptive entropy", "GRPO within its iterations"]
KINDS += ["RLOO within its iterations", "softmax loss"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    from tests.integrations import library_trainers

    library_trainers.save_models(folder := tmp_path_factory.mktemp("models"))
    return folder


def train(kind, models, folder, *, ours=True, crash_after=None, resume=None, **arguments):
    from tests.integrations import library_trainers
    from tests.integrations import trainers as t

    counter = t.At(crash_after)
    trainer = library_trainers.build(kind, models, folder, ours=ours, callbacks=[counter], **arguments)
    if crash_after is None:
        trainer.train(resume)
    else:
        with pytest.raises(t.Crash):
            trainer.train()
    return trainer, counter.steps


def assert_same(trainer, oracle, kind):
    from tests.integrations import trainers as t

    def logs(trainer):
        return [{key: repr(value) for key, value in each.items() if "time" not in key} for each in t.history(trainer)]

    for name in "model", "ref_model", "loss":
        if getattr(oracle, name, None) is not None:
            ours, theirs = (t.weights(getattr(each, name)) for each in (trainer, oracle))
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0, msg=lambda text: f"{kind}: {text}")
    assert logs(trainer) == logs(oracle), f"{kind}: {logs(trainer)} is not {logs(oracle)}"


def crash_twice_with_each(rank, models, folder):
    from tests.integrations import trainers as t

    t.as_under_torchrun()
    warnings = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("distckpt").addHandler(handler)
    for kind in KINDS:
        oracle, _ = train(kind, models, folder / "stock", ours=False, save_strategy="no")
        for step in 3, 4:
            train(kind, models, folder / kind, crash_after=step)
        trainer, steps = train(kind, models, folder / kind)
        assert steps == [5, 6]
        assert_same(trainer, oracle, kind)
    return warnings


@pytest.mark.parametrize("world", [1, 2])
def test_each_trainer_resumes_exactly_and_without_a_warning(models, tmp_path, world):
    assert run_ranks(world, crash_twice_with_each, models, tmp_path, timeout=280) == [[]] * world
    assert (tmp_path / "SFT" / "README.md").exists()  # TRL's model card


def test_grpo_takes_its_entropy_from_a_stock_checkpoint_and_another_beta_is_another_experiment(models, tmp_path):
    kind = "GRPO with adaptive entropy"
    oracle, _ = train(kind, models, tmp_path / "stock", ours=False, save_strategy="no")
    train(kind, models, tmp_path / "run", ours=False, crash_after=2)
    trainer, steps = train(kind, models, tmp_path / "run", resume=True)
    assert (steps[0], trainer.entropy_coef) == (3, oracle.entropy_coef)
    torch.testing.assert_close(trainer.model.state_dict(), oracle.model.state_dict(), rtol=0, atol=0)
    with pytest.raises(distckpt.StateMismatchError, match=r"beta was 0\.0 and is 0\.1"):
        train(kind, models, tmp_path / "run", beta=0.1)


def test_the_best_sentence_transformer_is_the_stock_trainers(models, tmp_path):
    kind = "softmax loss"
    options = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True, "greater_is_better": True}
    oracle, _ = train(kind, models, tmp_path / "stock", ours=False, **options)
    train(kind, models, tmp_path / "run", crash_after=3, **options)
    trainer, _ = train(kind, models, tmp_path / "run", **options)
    assert_same(trainer, oracle, kind)
    assert trainer.model.model_card_data.best_model_step == oracle.model.model_card_data.best_model_step < 6
    export(tmp_path / "run", tmp_path / "out", step="best")
    opened = type(oracle.model)(str(tmp_path / "out"), device="cpu", local_files_only=True)
    assert (opened.encode(["a b c"]) == oracle.model.encode(["a b c"])).all()


def test_the_libraries_have_the_private_names_and_no_state_that_we_do_not_know():
    import sentence_transformers.base.trainer as sentences
    import trl

    from distckpt.integrations.transformers.subclasses import trl as ours

    source = inspect.getsource(trl.GRPOTrainer)
    assert all(f"self.{name} " in source for name in [*ours.COUNTERS, "_step", "_buffered_inputs", "_metrics"])
    assert ours.ENTROPY_FILE in source
    assert all(
        any(name in config.__dataclass_fields__ for config in (trl.SFTConfig, trl.DPOConfig, trl.GRPOConfig))
        for name in ours.ARGUMENTS
    )
    for name in "SFT", "DPO", "RLOO", "KTO", "Reward":
        lines = inspect.getsource(getattr(trl, f"{name}Trainer")._save_checkpoint).strip().splitlines()
        assert re.findall(r"(\w+)\(model", "".join(lines[1:])) == ["create_model_card", "_save_checkpoint"]
    assert "self.accum_loss_components = " in inspect.getsource(sentences)
