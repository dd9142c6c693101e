"""State that the ranks divide among themselves, on another number of ranks."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from distckpt import StateMismatchError
from tests.state.common import resume, save
from tests.support.ranks import run_ranks
from tests.support.training import assert_same


class ByBlocks(torch.optim.Optimizer):
    """As in Distributed Shampoo, each row's momentum lies on one rank. Rank 0 may have none of a parameter."""

    def __init__(self, parameters, eager):
        super().__init__(parameters, {})
        for parameter in self.param_groups[0]["params"] if eager else ():
            self.state[parameter] = {row: {"momentum": torch.zeros(2)} for row in self.rows(parameter)}

    def rows(self, parameter):
        return [row for row in range(len(parameter)) if (row + 1) % dist.get_world_size() == dist.get_rank()]

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            update, state = torch.zeros_like(parameter), self.state[parameter]
            for row in self.rows(parameter):
                update[row] = state.setdefault(row, {"momentum": torch.zeros(2)})["momentum"].add_(parameter[row])
            dist.all_reduce(update)
            parameter -= 0.1 * update


def blocked(seed, eager, steps=0):
    torch.manual_seed(seed)
    model = nn.ParameterList([torch.randn(5, 2), torch.randn(1, 2)])
    optimizer = ByBlocks(model.parameters(), eager)
    for _ in range(steps):
        optimizer.step()
    return {"model": model, "optimizer": optimizer}


class Sliced(torch.optim.SGD):
    """Each rank keeps its own slice under the same key, or its own items in a list."""

    def __init__(self, parameters, kind):
        super().__init__(parameters)
        rank = dist.get_rank()
        own = torch.full((2,), float(rank))
        self.state[parameters[0]]["own"] = own if kind == "slice" else [own if at == rank else None for at in range(3)]


def sliced(kind):
    model = nn.ParameterList([torch.ones(4)])
    return {"model": model, "optimizer": Sliced(list(model), kind)}


def stream():
    from torchdata.stateful_dataloader import StatefulDataLoader

    loader = StatefulDataLoader(range(dist.get_rank(), 24, dist.get_world_size()), batch_size=2)
    return {"loader": loader, "own": Cursor(), "elastic": Cursor(), "norm": nn.BatchNorm1d(2), "meter": Meter()}


class Meter:
    loss = 0.0

    def state_dict(self):
        return {"loss": self.loss}

    def load_state_dict(self, state):
        self.loss = state["loss"]


class Cursor(torch.utils.data.IterableDataset):
    offset = 0

    def __iter__(self):
        return iter(range(self.offset, 24))

    def state_dict(self):
        return {"offset": self.offset}

    def load_state_dict(self, state):
        self.offset = state["offset"]


def saving(rank, root):
    for eager in (True, False):
        save(root / str(eager), blocked(0, eager, steps=2))
    for kind in ("slice", "list"):
        save(root / kind, sliced(kind))
        resume(root / kind, sliced(kind))
    drifted = sliced("slice")  # as under local SGD, whose replicas each have the moments of their own weights
    drifted["model"] = DistributedDataParallel(drifted["model"])
    drifted["model"].module[0].data += rank
    save(root / "drifted", drifted)
    state = stream()
    first = next(iter(state["loader"])).tolist()
    state["norm"].running_mean += rank + 1
    state["meter"].loss, state["own"].offset, state["elastic"].offset = rank + 1.0, rank, 5
    save(root / "stream", state)
    resume(root / "stream", state := stream())
    assert [*first, *torch.cat(list(state["loader"])).tolist()] == list(range(rank, 24, 2))


def continuing(rank, root):
    for eager in (True, False):
        resume(root / str(eager), state := blocked(1, eager))
        state["optimizer"].step()
        expected = blocked(0, eager, steps=3)
        assert_same(state["model"].state_dict(), expected["model"].state_dict())
        if eager:
            assert_same(state["optimizer"].state_dict(), expected["optimizer"].state_dict())
    for kind in ("slice", "list"):
        with pytest.raises(StateMismatchError, match=r"optimizer had spread its state.*needs the 2 ranks"):
            resume(root / kind, sliced(kind))
    resume(root / "drifted", state := sliced("slice"))
    assert state["optimizer"].state[state["model"][0]]["own"].tolist() == [0, 0]
    with pytest.raises(StateMismatchError, match=r"(?s)loader is a rank's position.*skip=\['loader', 'own'\]"):
        resume(root / "stream", stream())
    resume(root / "stream", state := stream(), skip=["loader", "own"])
    assert (state["norm"].running_mean.tolist(), state["meter"].loss, state["elastic"].offset) == ([1, 1], 1, 5)


def test_blocks_go_to_their_new_owners_and_what_cannot_is_refused(tmp_path):
    run_ranks(2, saving, tmp_path)
    run_ranks(3, continuing, tmp_path)
    run_ranks(1, continuing, tmp_path)
