"""What DDP does not keep equal by itself: the order of its buckets, and rows that a forward pass rescales."""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from distckpt import CheckpointManager
from tests.state.common import Wrapper, resume, save
from tests.support.ranks import run_ranks
from tests.support.training import assert_same
from tests.test_setups import descend


class Shuffled(nn.Module):
    """Its gradients do not arrive in the reverse order of its parameters."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(33, 33) for _ in range(3))

    def forward(self, batch):
        for index in (1, 2, 0):
            batch = self.layers[index](batch).tanh()
        return batch.square().sum()


def bucketed(rank, folder):
    def start(**options):
        torch.manual_seed(0)
        model = DistributedDataParallel(Shuffled(), bucket_cap_mb=0.005, **options)
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=0.1)}

    def train(state, steps):
        for step in steps:
            batch = torch.randn(4, 33, generator=torch.Generator().manual_seed(10 * step + rank))
            descend(state["optimizer"], state["model"](batch))
        return state["model"].module.state_dict()

    for name, hold in (("entry", lambda model: model), ("wrapped", Wrapper)):
        done, hooked, as_view = 0, [], name == "wrapped"
        for stop in (1, 3, 3, 4, 7, 8):
            state = start(gradient_as_bucket_view=as_view)
            next(state["model"].parameters()).register_post_accumulate_grad_hook(hooked.append)
            with CheckpointManager(folder / name, state | {"model": hold(state["model"])}) as manager:
                assert manager.resume() == done
                assert all(parameter.grad is None for parameter in state["model"].parameters())
                weights = train(state, range(done, stop))
                manager.save(done := stop)
        assert_same(weights, train(start(gradient_as_bucket_view=as_view), range(8)))
        assert len(hooked) == 8
    # A rebuild is collective, so it must not begin where only one rank has the model in its state.
    state = start()
    resume(folder / "entry", state if rank == 0 else {"notes": None})
    train(state, [0])


def test_three_ranks_continue_bit_for_bit(tmp_path):
    run_ranks(3, bucketed, tmp_path)


def rescaled(rank, folder):
    def start(seed):
        torch.manual_seed(seed)
        return DistributedDataParallel(nn.Embedding(5000, 16, max_norm=1.0))

    (model := start(0))(torch.tensor([7 + rank])).sum().backward()
    save(folder, {"model": model})
    resume(folder, {"model": (resumed := start(1))})
    assert_same(resumed.state_dict(), model.state_dict())


def test_each_rank_gets_back_the_rows_that_max_norm_has_rescaled(tmp_path):
    run_ranks(2, rescaled, tmp_path)
