"""A DeepSpeed job that is killed inside an accumulation goes on from the snapshot of its last step."""

import pytest

from distckpt import CheckpointManager, list_checkpoints
from distckpt.integrations.deepspeed import state_of
from tests.frameworks.deepspeed.support import build, step
from tests.snapshots.jobs import Launcher, crashed, die_together, join_launcher
from tests.support.ranks import run_ranks

BATCHES = 12


def train(rank, name, folder, launcher, dies_after=None):
    """It asks the manager after every third micro-batch, and the engine steps after every second."""
    join_launcher(launcher)
    engine = build(name, seed=int(dies_after is None))
    with CheckpointManager(folder, state_of(engine), snapshot_every=1) as manager:
        start, losses = manager.resume(), []
        for number in range(start + 1, BATCHES + 1):
            losses.append(step(engine))
            if number == dies_after:
                die_together()
            if number % 3 == 0:
                manager.maybe_save(number)
    engine = build(name)
    return start, losses, [step(engine) for _ in range(BATCHES)]


@pytest.mark.parametrize("name", ["z2-bf16-gas2", "z3-bf16-gas2"])
def test_no_snapshot_falls_inside_an_accumulation(tmp_path, name):
    launcher = Launcher()
    try:
        crashed(2, train, name, tmp_path, launcher.pid, 11)
        assert list_checkpoints(tmp_path) == []
        for start, losses, undisturbed in run_ranks(2, train, name, tmp_path, launcher.pid):
            assert (start, losses) == (6, undisturbed[6:])
    finally:
        launcher.lose_memory()
        launcher.end()
