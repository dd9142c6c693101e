"""DeepSpeed's own Adams, which it takes on GPUs and for offload, and torch's go on from each other's checkpoints."""

import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam

from distckpt import load_checkpoint, save_checkpoint
from distckpt.integrations.deepspeed import state_of
from tests.frameworks.deepspeed.support import build, step, whole_state
from tests.support.ranks import run_ranks

ENGINES = [
    ("z2-bf16-offload", DeepSpeedCPUAdam),
    ("z3-bf16-offload", DeepSpeedCPUAdam),
    ("z3-bf16", torch.optim.AdamW),
    ("z2-bf16", FusedAdam),
    ("z2-bf16-offload", DeepSpeedCPUAdam),
]


def hand_on(rank, folder):
    counts, saved = [], None
    for seed, (name, optimizer) in enumerate(ENGINES):
        engine = build(name, seed, optimizer=optimizer)
        state = state_of(engine)
        if saved:
            load_checkpoint(folder / "latest", state)
            torch.testing.assert_close(whole_state(engine), saved, rtol=0, atol=0)
        step(engine)
        save_checkpoint(folder / "latest", state)
        saved = whole_state(engine)
        counts.append({int(each["step"]) for each in state["optimizer"].state.values()})
    return counts, hand_on_without_flat_buffers(folder)


def hand_on_without_flat_buffers(folder):
    """FusedAdam then counts for only one parameter of each group."""
    fused = build("z0-fp32", optimizer=FusedAdam)
    for _ in range(3):
        step(fused)
    save_checkpoint(folder / "fused", state_of(fused))
    load_checkpoint(folder / "fused", state := state_of(build("z0-fp32")))
    return {int(each["step"]) for each in state["optimizer"].state.values()}


def test_the_moments_and_the_count_of_steps_are_handed_on(tmp_path):
    assert run_ranks(2, hand_on, tmp_path, timeout=280) == [([{1}, {2}, {3}, {4}, {5}], {3})] * 2
