"""Tensors that every rank can make by itself, and random ways to cut them into pieces."""

import random
from itertools import pairwise
from math import prod

import torch

from distckpt import Piece

KINDS = ("ranges", "chunks", "rows", "boxes", "mixed", "whole")


def original(index):
    draw = random.Random(index)
    shape = [draw.choice([0, *[1, 2, 3, 5, 12, 37] * 5]) for _ in range(draw.randint(0, 3))]
    shape = [300, 701] if index % 41 == 40 else shape  # several blocks, and shared out among replicas
    values = torch.randn(shape, generator=torch.Generator().manual_seed(index)) * 50
    return values.to(draw.choice([torch.float32, torch.bfloat16, torch.int8, torch.float64]))


def cut(shape, parts, kind, draw):
    """`parts` regions that make up the shape, each a range or a tuple of slices. Some are empty."""
    count = prod(shape)
    if kind == "chunks":
        size = -(-count // parts)
        return [range(min(at * size, count), min((at + 1) * size, count)) for at in range(parts)]
    if kind == "ranges" or not shape or (kind == "mixed" and parts == 1):
        return [range(*ends) for ends in pairwise([0, *sorted(draw.choices(range(count + 1), k=parts - 1)), count])]
    if kind == "mixed":  # a range that ends within a row, the rest of that row, and boxes of the later rows
        row = draw.randint(0, shape[0])
        end = row * prod(shape[1:])
        head = cut((end,), parts // 2, "ranges", draw)
        return head + split((slice(row, shape[0]), *(slice(0, n) for n in shape[1:])), parts - len(head), kind, draw)
    return split(tuple(slice(0, size) for size in shape), parts, kind, draw)


def split(box, parts, kind, draw):
    boxes = [box]
    while len(boxes) < parts:
        box = boxes.pop(draw.randrange(len(boxes)))
        dim = 0 if kind == "rows" else draw.randrange(len(box))
        at = draw.randint(box[dim].start, box[dim].stop)
        boxes += [(*box[:dim], half, *box[dim + 1 :]) for half in (slice(box[dim].start, at), slice(at, box[dim].stop))]
    return boxes


def piece_of(tensor, region, strided=False):
    """With memory of its own."""
    if isinstance(region, range):
        local = tensor.reshape(-1)[region.start : region.stop]
        return Piece(local.repeat_interleave(2)[::2] if strided else local.clone(), tensor.shape, start=region.start)
    local = tensor[region].clone(memory_format=torch.contiguous_format)
    local = local.transpose(0, -1).contiguous().transpose(0, -1) if strided else local
    return Piece(local, tensor.shape, offsets=[each.start for each in region])


def cut_at_random(seed, rank, world, fill=torch.clone, *, count=82, kinds=KINDS):
    """This rank's pieces by name. Some have replicas, some are strided, and some empty ones are left out."""
    draw, own, result = random.Random(seed), random.Random(f"{seed} {rank}"), {}
    for index in range(count):
        tensor, kind, parts = fill(original(index)), draw.choice(kinds), draw.randint(1, world)
        if kind == "whole":
            result[f"t{index}"] = tensor
            continue
        regions = cut(tuple(tensor.shape), parts, kind, draw)
        regions += draw.choices([*regions, range(0)], k=world - parts)
        draw.shuffle(regions)
        piece = piece_of(tensor, regions[rank], strided=own.random() < 0.2)
        if piece.tensor.numel() or not tensor.numel() or own.random() < 0.6:
            result[f"t{index}"] = piece
    return result


def locals_of(tensors):
    return {name: (each.tensor if isinstance(each, Piece) else each).cpu() for name, each in sorted(tensors.items())}


def originals(count=82):
    return dict(sorted((f"t{index}", original(index)) for index in range(count)))


class Holder:
    """Makes new pieces whenever it is asked, and relies on their being filled in place."""

    def __init__(self, tensors):
        self.tensors = tensors

    def state_dict(self):
        return {name: each.detach() for name, each in self.tensors.items()}

    def load_state_dict(self, state):
        assert state.keys() == self.tensors.keys()
        for name, each in self.tensors.items():
            if not isinstance(each, Piece):
                each.copy_(state[name])
