"""`LoaderPosition` on a plain DataLoader. The oracle is the same loop with no manager."""

import torch
from torch.utils.data import DataLoader

import distckpt
from distckpt.extend import LoaderPosition


def test_a_plain_loader_goes_on_in_the_order_that_it_had(tmp_path):
    def loader(seed):
        torch.manual_seed(seed)
        return DataLoader(range(10), 2, shuffle=True)

    expected = [batch.tolist() for batch in loader(0)]
    first = loader(0)
    with distckpt.CheckpointManager(tmp_path, {"loader": LoaderPosition.of(first)}) as manager:
        batches = iter(first)
        seen = [next(batches).tolist() for _ in range(3)]
        manager.save(3)
    second = loader(1)
    with distckpt.CheckpointManager(tmp_path, {"loader": LoaderPosition.of(second)}) as manager:
        manager.resume()
        assert seen + [batch.tolist() for batch in second] == expected
