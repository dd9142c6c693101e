"""DeepSpeed's own Adam, which it takes for offload, and torch's go on from each other's checkpoints.

DeepSpeed compiles it at its first use, and keeps it in torch's folder for extensions.
"""

import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam

from distckpt import load_checkpoint, save_checkpoint
from distckpt.integrations.deepspeed import state_of
from tests.frameworks.deepspeed.support import build, step, whole_state
from tests.support.ranks import run_ranks

ENGINES = [
    ("z2-bf16-offload", DeepSpeedCPUAdam),
    ("z3-bf16-offload", DeepSpeedCPUAdam),
    ("z3-bf16", torch.optim.AdamW),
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
    return counts


def test_the_moments_and_the_count_of_steps_are_handed_on(tmp_path):
    assert run_ranks(2, hand_on, tmp_path, timeout=280) == [[{1}, {2}, {3}, {4}]] * 2
