"""A DeepSpeed job that is killed and resumed, against the same job undisturbed and without distckpt."""

import os
import signal
from functools import partial

import pytest
import torch
import torch.distributed as dist
from deepspeed.ops.adam import DeepSpeedCPUAdam

from distckpt import CheckpointManager
from distckpt.integrations.deepspeed import state_of
from tests.frameworks.deepspeed.support import build, step, working_weights
from tests.support.ranks import run_ranks, try_ranks

WARMUP = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 9}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 16, "loss_scale_window": 2, "hysteresis": 1}}
AUTOCAST = {"enabled": True, "dtype": "float16"}
STEPS, SAVED = 12, 6
# Each is a name for `build`, with more of its arguments and those of the manager.
JOBS = {
    "no ZeRO": ("z0-fp32", {}, {}),
    "no ZeRO in bf16": ("z0-bf16-gas2", {}, {}),
    "no ZeRO in fp16": ("z0-fp16", FP16, {}),
    "no ZeRO in fp16, fused": ("z0-fp16-fused", FP16, {}),
    "no ZeRO with factored state": ("z0-bf16", {"optimizer": torch.optim.Adafactor}, {}),
    "stage 1": ("z1-fp32", {}, {}),
    "stage 1 with float32 gradients": ("z1-bf16-fp32grads-gas2", {}, {}),
    "stage 1 with autocast": ("z1-fp32", {"torch_autocast": AUTOCAST}, {}),
    "stage 2": ("z2-bf16", {}, {"overlap": True}),
    "stage 2 in fp16": ("z2-fp16", FP16, {}),
    "stage 2 round robin": ("z2-bf16-rr-offload-gas3", {}, {}),
    "stage 2 with SGD": ("z2-fp32", {"optimizer": partial(torch.optim.SGD, momentum=0.9)}, {}),
    "stage 2 with Adagrad": ("z2-bf16", {"optimizer": torch.optim.Adagrad}, {}),
    "stage 2 with its own schedule": ("z2-bf16", {"scheduler": WARMUP}, {}),
    "stage 3": ("z3-fp32", {}, {"overlap": True}),
    "stage 3 under zero.Init": ("z3-bf16-init-gas2", {}, {}),
    "stage 3 in fp16": ("z3-fp16", FP16, {}),
    "stage 3 offloaded": ("z3-bf16-offload", {}, {"overlap": True}),
    "stage 3 with its own Adam": ("z3-bf16-offload", {"optimizer": DeepSpeedCPUAdam}, {"overlap": True}),
    "stage 3 with NAdam": ("z3-bf16", {"optimizer": torch.optim.NAdam}, {}),
}


def outcome(engine, losses):
    return {
        "losses": losses,
        "weights": {name: each.tolist() for name, each in working_weights(engine).items()},
        "counters": [engine.global_steps, engine.global_samples, engine.skipped_steps, engine.micro_steps],
        "rate": engine.get_lr(),
        "scale": engine.fp16_enabled() and engine._get_optimizer_loss_scale(),
    }


def undisturbed_and_killed(rank, folder):
    """Returns nothing, so the outcomes go into files."""
    outcomes, managers = {}, []
    for job, (name, arguments, options) in JOBS.items():
        engine = build(name, **arguments)
        outcomes[job] = outcome(engine, [step(engine) for _ in range(STEPS)])

        engine = build(name, **arguments)
        managers.append(manager := CheckpointManager(folder / job, state_of(engine), every=SAVED, **options))
        assert manager.resume() == 0
        for number in range(1, SAVED + 3):
            assert step(engine) == outcomes[job]["losses"][number - 1], job
            manager.maybe_save(number)
        manager.wait()
    torch.save(outcomes, folder / f"expected-{rank}")
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def resumed(rank, folder):
    outcomes = {}
    for job, (name, arguments, options) in JOBS.items():
        engine = build(name, seed=1, **arguments)
        with CheckpointManager(folder / job, state_of(engine), **options) as manager:
            start = manager.resume()
            outcomes[job] = outcome(engine, [step(engine) for _ in range(start, STEPS)])
    return outcomes


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    killed = try_ranks(2, undisturbed_and_killed, folder, timeout=280)
    assert [(each.error, each.status) for each in killed] == [(None, -signal.SIGKILL)] * 2, killed[0].error
    expected = [torch.load(folder / f"expected-{rank}") for rank in range(2)]
    return list(zip(run_ranks(2, resumed, folder, timeout=280), expected, strict=True))


@pytest.mark.parametrize("job", JOBS)
def test_a_killed_job_goes_on_bit_for_bit(outcomes, job):
    for found, expected in outcomes:
        assert found[job] == expected[job] | {"losses": expected[job]["losses"][SAVED:]}


@pytest.mark.parametrize("job", [job for job, (name, _, _) in JOBS.items() if "fp16" in name])
def test_the_loss_scale_has_moved(outcomes, job):
    """Or those jobs would say little about it. Without ZeRO, DeepSpeed's backward pass applies no scale to overflow."""
    expected = outcomes[0][1][job]
    assert expected["scale"] != 2**16
    assert "no ZeRO" in job or 0 < expected["counters"][2] < SAVED
