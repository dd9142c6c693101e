"""What happens in the course of a DeepSpeed job: accumulations, rollbacks, divergence, new settings and snapshots."""

import copy
import traceback
from functools import partial

import deepspeed
import pytest
import torch
from torch import nn

import distckpt
from distckpt import CheckpointManager, Keep, UnsupportedValueError
from distckpt.integrations.deepspeed import state_of
from distckpt.state.capture import capture
from tests.frameworks.deepspeed.support import Net, build, config_of, join, step, whole_state, working_weights
from tests.support.ranks import run_ranks

ACCUMULATING = (
    "z0-fp32-gas3",
    "z0-bf16-gas3",
    "z1-bf16-gas3",
    "z1-bf16-fp32grads-gas3",
    "z2-bf16-gas3",
    "z2-bf16-offload-gas3",
    "z3-bf16-gas3",
    "z3-bf16-offload-gas3",
)
assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)


def steps_in(folder):
    return [each.step for each in distckpt.list_checkpoints(folder)]


def a_save_waits_for_the_step_and_a_rollback_drops_what_was_summed(name, folder):
    engine = build(name)
    expected, weights = [step(engine) for _ in range(9)], working_weights(engine)

    engine = build(name)
    with CheckpointManager(folder, state_of(engine), every=4) as manager:
        for number in range(1, 8):
            step(engine)
            manager.maybe_save(number)
        manager.wait()
        assert steps_in(folder) == [6]
        with pytest.raises(distckpt.CheckpointError, match="inside a gradient accumulation"):
            manager.save(7)
        step(engine)
        assert manager.resume() == 6
        assert [step(engine) for _ in range(3)] == expected[6:]
    assert_equal(working_weights(engine), weights)


def a_loop_may_set_the_boundaries_itself(name, folder):
    """As accelerate does. It steps only there, so the engine's count of micro-batches says nothing."""
    engine = build(name)
    with CheckpointManager(folder, state_of(engine), every=1, keep=Keep(last=9)) as manager:
        for number in range(1, 7):
            engine.set_gradient_accumulation_boundary(number % 2 == 0)
            engine.backward(engine(torch.randint(37, (4, 6))))
            if number % 2 == 0:
                engine.step()
            manager.maybe_save(number)
    assert steps_in(folder) == [2, 4, 6]


def a_job_that_ends_inside_an_accumulation_keeps_its_weights(name, folder):
    engine = build(name)
    with CheckpointManager(folder, state_of(engine), every=100) as manager:
        for number in range(1, 5):
            step(engine)
            manager.maybe_save(number)
    other = build(name, seed=1)
    with CheckpointManager(folder, state_of(other)) as manager:
        assert manager.resume() == 4
    assert_equal(whole_state(other), whole_state(engine))
    assert other.micro_steps == 4
    for number in range(5, 10):
        step(other)
        assert other.global_steps == number // 3
        assert state_of(other)["model"].is_accumulating() == bool(number % 3)
    assert all(each.isfinite().all() for each in whole_state(other).values())

    longer = build(name, gradient_accumulation_steps=5)
    with CheckpointManager(folder, state_of(longer)) as manager:
        manager.resume()
    assert longer.micro_steps == 0


def a_divergence_is_raised_and_the_job_goes_back(name, folder):
    engine = build(name)
    with CheckpointManager(folder, state_of(engine)) as manager:
        step(engine)
        manager.save(1)
        expected = step(engine)
        engine.optimizer.param_groups[0]["lr"] = float("inf")
        step(engine)
        with pytest.raises(distckpt.DivergedError, match=r"embedding\.weight"):
            manager.save(3, blocking=True)
        assert manager.resume() == 1
        assert step(engine) == expected


def a_new_rate_in_the_script_is_taken(name, folder):
    for rate in (0.01, 0.5):
        engine = build(name, lr=rate)
        with CheckpointManager(folder, state_of(engine)) as manager:
            start = manager.resume()
            assert engine.get_lr() == pytest.approx([rate * 0.7 ** (start // 2)] * 2)
            for _ in range(3):
                step(engine)
            manager.save(start + 3)


def a_new_rate_in_the_config_is_taken(name, folder):
    def engine_with(rate):
        settings = {"warmup_max_lr": rate, "warmup_num_steps": 9, "warmup_type": "linear"}
        return build(name, scheduler={"type": "WarmupLR", "params": settings})

    rates = []
    for rate in (0.01, 0.05):
        engine = engine_with(rate)
        with CheckpointManager(folder, state_of(engine)) as manager:
            for number in range(manager.resume(), 4):
                step(engine)
                manager.save(number + 1)
        rates.append(engine.get_lr()[0])
    assert rates[1] == pytest.approx(5 * rates[0])

    engine = engine_with(0.01)
    with CheckpointManager(folder, state_of(engine)) as manager:
        manager.resume(skip=["scheduler"])
    assert engine.get_lr() == [0, 0]  # the warmup begins anew


def moments_take_the_dtype_of_master_weights_in_16_bits(name, folder):
    engine = build(name)
    step(engine)
    distckpt.save_checkpoint(folder, state_of(engine))
    other = build(name, bf16={"enabled": True, "bf16_master_weights_and_grads": True, "bf16_optimizer_states": True})
    distckpt.load_checkpoint(folder, state_of(other))
    saved, loaded = (
        each.state[each.param_groups[0]["params"][0]] for each in (engine.basic_optimizer, other.basic_optimizer)
    )
    assert_equal(loaded["exp_avg"], saved["exp_avg"].bfloat16())
    step(other)


def the_mirror_stands_in_for_the_directory(name, folder):
    engine = build(name)
    with CheckpointManager(folder / "first", state_of(engine), mirror=folder / "mirror") as manager:
        step(engine)
        manager.save(1)
    other = build(name, seed=1)
    with CheckpointManager(folder / "second", state_of(other), mirror=folder / "mirror") as manager:
        assert manager.resume() == 1
    assert_equal(whole_state(other), whole_state(engine))


def an_overlapped_save_holds_its_own_step(name, folder):
    engine, expected = build(name), {}
    with CheckpointManager(folder, state_of(engine), overlap=True, keep=Keep(last=9)) as manager:
        for number in range(1, 4):
            step(engine)
            expected[number] = whole_state(engine)
            manager.save(number)
        step(engine)
        captured = capture(state_of(engine), 2)
        leaves = zip(captured.leaves, captured.stepped, strict=True)
        copied_at_once = [leaf.name for leaf, is_stepped in leaves if leaf.local.numel() > 1 and not is_stepped]
        assert all(name.startswith(("model/frozen", "rng")) for name in copied_at_once), copied_at_once
        for number in (3, 2, 1):
            manager.resume(number)
            assert_equal(whole_state(engine), expected[number])


def state_that_is_not_per_element_is_refused_after_the_first_step(name, folder):
    class Blockwise(torch.optim.SGD):
        def step(self):
            for group in self.param_groups:
                self.state.update({each: {"scales": torch.ones(3)} for each in group["params"]})
            super().step()

    engine = build(name, optimizer=Blockwise)
    with CheckpointManager(folder, state_of(engine), every=1) as manager:
        step(engine)
        with pytest.raises(UnsupportedValueError, match="'scales' of Blockwise is neither one number nor one for each"):
            manager.maybe_save(1)


def a_parameter_outside_the_optimizer_does_not_hold_up_saves(name, folder):
    """Nobody clears its gradient."""
    engine = build(name, optimizer=lambda groups, lr: torch.optim.AdamW(groups[:1], lr=lr))
    with CheckpointManager(folder, state_of(engine), every=1) as manager:
        step(engine)
        assert engine.module.gain.grad is not None
        assert manager.maybe_save(1)


def a_checkpoint_from_before_the_first_step_has_no_moments(name, folder):
    engine = build(name)
    distckpt.save_checkpoint(folder, state_of(engine))
    expected = [step(engine) for _ in range(3)]
    distckpt.load_checkpoint(folder, state_of(engine))
    assert [step(engine) for _ in range(3)] == expected


def the_engine_itself_is_told_of_state_of(name, folder):
    engine = build(name)
    for entry in (engine, engine.optimizer, engine.module):
        refusal = pytest.raises(UnsupportedValueError, match=r"state_of\(engine\)")
        with CheckpointManager(folder, {"model": entry}) as manager, refusal:
            manager.resume()
    with pytest.raises(UnsupportedValueError, match="not a Net"):
        state_of(engine.module)


def a_module_without_master_weights_takes_a_load(name, folder):
    """A copy, as for an average, keeps the engine's hooks."""
    engine = build(name)
    distckpt.save_checkpoint(folder, state_of(engine))
    copied = copy.deepcopy(build(name, seed=1).module)
    without_optimizer = deepspeed.initialize(model=Net(), config=config_of(name))[0].module
    for module in (copied, without_optimizer):
        distckpt.load_weights(module, folder)
        assert_equal(module.state_dict(), engine.module.state_dict())


def what_cannot_be_saved_is_refused_by_name(name, folder):
    join()
    config = config_of(name, optimizer={"type": "AdamW", "params": {"torch_adam": True}})
    models = {
        "pipeline engine": deepspeed.PipelineModule([nn.Linear(4, 4), nn.Linear(4, 4)], num_stages=1),
        "MoE": nn.Sequential(deepspeed.moe.layer.MoE(4, nn.Linear(4, 4), num_experts=2)),
    }
    for feature, model in models.items():
        engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
        with pytest.raises(UnsupportedValueError, match=f"DeepSpeed's {feature} is not supported"):
            state_of(engine)
    engine = build("z3-bf16-offload")
    engine._config.zero_config.offload_optimizer.device = "nvme"  # the real thing needs libaio and a compiler
    with pytest.raises(UnsupportedValueError, match="NVMe offload"):
        state_of(engine)


ZERO = ("z2-bf16", "z3-bf16")
CASES = {
    f"{scenario.__name__}[{name}]": partial(scenario, name)
    for scenario, names in {
        a_save_waits_for_the_step_and_a_rollback_drops_what_was_summed: ACCUMULATING,
        a_loop_may_set_the_boundaries_itself: ("z2-bf16-gas3", "z3-bf16-gas3"),
        a_job_that_ends_inside_an_accumulation_keeps_its_weights: ("z2-bf16-offload-gas3", "z3-bf16-gas3"),
        a_divergence_is_raised_and_the_job_goes_back: ZERO,
        a_new_rate_in_the_script_is_taken: ("z0-bf16", *ZERO),
        a_new_rate_in_the_config_is_taken: ZERO,
        moments_take_the_dtype_of_master_weights_in_16_bits: ["z2-bf16"],
        the_mirror_stands_in_for_the_directory: ["z3-bf16"],
        an_overlapped_save_holds_its_own_step: ("z2-bf16-offload", "z3-fp32"),
        state_that_is_not_per_element_is_refused_after_the_first_step: ["z2-bf16"],
        the_engine_itself_is_told_of_state_of: ("z0-bf16", *ZERO),
        a_module_without_master_weights_takes_a_load: ["z0-bf16"],
        a_parameter_outside_the_optimizer_does_not_hold_up_saves: ["z0-bf16"],
        a_checkpoint_from_before_the_first_step_has_no_moments: ZERO,
        what_cannot_be_saved_is_refused_by_name: ["z0-fp32"],
    }.items()
    for name in names
}


def run_cases(rank, folder):
    """One start of the ranks for all. Returns the traceback of each that failed."""
    failures = {}
    for number, (name, case) in enumerate(CASES.items()):
        try:
            case(folder / str(number))
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    return failures


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return run_ranks(2, run_cases, tmp_path_factory.mktemp("runs"), timeout=280)


@pytest.mark.parametrize("case", CASES)
def test_that(failures, case):
    for each in failures:
        assert case not in each, each[case]
