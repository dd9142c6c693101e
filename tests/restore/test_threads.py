"""One opened checkpoint, read from several threads."""

import sys
from concurrent.futures import ThreadPoolExecutor

import torch

from distckpt import CheckpointManager, open_checkpoint


def test_lazy_tensors_can_be_read_on_several_threads_at_once(tmp_path):
    state = {str(index): torch.full((3,), index) for index in range(2000)}
    with CheckpointManager(tmp_path, {"state": state}) as manager:
        manager.save(1)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        lazy = open_checkpoint(tmp_path).lazy("state")
        with ThreadPoolExecutor(8) as threads:
            found = list(threads.map(lambda name: lazy[name].read().tolist(), list(state)[::50]))
    finally:
        sys.setswitchinterval(interval)
    assert found == [[index] * 3 for index in range(0, 2000, 50)]
