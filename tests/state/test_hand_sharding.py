"""Pieces as a trainer that shards by hand gives them."""

from collections import deque, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn

import distckpt
from distckpt import Piece
from tests.state.common import read, resume, save
from tests.support.ranks import run_ranks
from tests.support.training import assert_same

WHOLE = torch.arange(42.0).view(6, 7)


class DistributedAdam:
    """Columns are cut among `parts` ranks, and each of those boxes, flattened, among its replicas."""

    def __init__(self, rank, parts, weight):
        box = weight.chunk(parts, 1)[rank % parts]
        ranges = box.flatten().chunk(dist.get_world_size() // parts)
        self.box, self.offsets = box.shape, (0, rank % parts * -(-7 // parts))
        self.start = rank // parts * len(ranges[0])
        self.master = nn.Parameter(ranges[rank // parts].clone())
        self.optimizer = torch.optim.Adam([self.master], lr=0.1)
        moments = {key: torch.zeros_like(self.master) for key in ("exp_avg", "exp_avg_sq")}
        self.optimizer.state[self.master] = {"step": torch.tensor(0.0), **moments}

    def piece(self, flat):
        return Piece(Piece(flat, self.box, start=self.start), WHOLE.shape, offsets=self.offsets)

    def state_dict(self):
        state = {"master": self.master, **self.optimizer.state[self.master]}
        return {key: each if key == "step" else self.piece(each) for key, each in state.items()}

    def load_state_dict(self, state):
        self.optimizer.state[self.master]["step"].copy_(state["step"])


def step(optimizer, parameter):
    parameter.grad = parameter.detach() * 2 - 9
    optimizer.step()


def training(rank, root, parts, steps):
    adam = DistributedAdam(rank, parts, WHOLE)
    with distckpt.CheckpointManager(root, {"adam": adam}, overlap=True, every=2, snapshot_every=1) as manager:
        for number in range(manager.resume() + 1, steps + 1):
            step(adam.optimizer, adam.master)
            manager.maybe_save(number)


def test_a_distributed_optimizer_under_tensor_parallelism_goes_on_in_another_layout(tmp_path):
    run_ranks(4, training, tmp_path, 2, 3)
    run_ranks(3, training, tmp_path, 1, 5)
    optimizer = torch.optim.Adam([weight := nn.Parameter(WHOLE.clone())], lr=0.1)
    for _ in range(5):
        step(optimizer, weight)
    assert_same(read(tmp_path, "adam"), {"master": weight.detach(), **optimizer.state[weight]})


def test_a_piece_of_a_box_is_copied_like_any_other():
    piece = Piece(Piece(torch.zeros(4), (6, 3), start=2), (6, 7), offsets=(0, 4))
    assert torch.zeros_like(piece).copy_(piece.copy_(WHOLE)).tensor.tolist() == [6, 11, 12, 13]


Pair = namedtuple("Pair", "piece count")


@dataclass(frozen=True)
class Record:
    piece: object


class Stateful:
    def __init__(self, piece):
        self.piece = piece

    def state_dict(self):
        return {"record": Record(self.piece)}

    def load_state_dict(self, state):
        assert state["record"].piece is self.piece


class WithMasters(torch.optim.SGD):
    def __init__(self, piece):
        super().__init__([nn.Parameter(torch.zeros(2))], lr=1)
        self.piece = piece

    def state_dict(self):
        return super().state_dict() | {"masters": {"w": self.piece}}


class WithExtraState(nn.Module):
    def __init__(self, piece):
        super().__init__()
        self.piece = piece

    def get_extra_state(self):
        return {"w": self.piece}

    def set_extra_state(self, state):
        assert state["w"] is self.piece


def test_a_piece_is_filled_in_place_whatever_holds_it(tmp_path):
    holders = {
        "tuple": lambda piece: {"in": (piece, 1)},
        "namedtuple": lambda piece: {"in": Pair(piece, 1)},
        "deque": lambda piece: {"in": deque([piece])},
        "namespace": lambda piece: {"in": SimpleNamespace(piece=piece)},
        "frozen": lambda piece: {"in": Record(piece)},
        "stateful": Stateful,
        "optimizer": WithMasters,
        "module": WithExtraState,
    }
    save(tmp_path, {name: hold(Piece(WHOLE.clone(), (6, 7), start=0)) for name, hold in holders.items()})
    found = {name: torch.zeros(6, 2) for name in holders}
    resume(tmp_path, {name: hold(Piece(found[name], (6, 7), offsets=(0, 3))) for name, hold in holders.items()})
    assert_same(found, dict.fromkeys(holders, WHOLE[:, 3:5].clone()))
