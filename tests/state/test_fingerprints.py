"""Fingerprints see every change, on either path."""

import pytest
import torch

from distckpt.state import fingerprints as module
from distckpt.state.fingerprints import fingerprints, share_of_fingerprint
from tests.state.test_values import random_bits

DTYPES = [torch.uint8, torch.bfloat16, torch.float32, torch.float64, torch.complex128]


def both(tensor):
    return fingerprints([tensor], [False])[0], share_of_fingerprint(tensor)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_bit_and_each_position_counts(path_taken, monkeypatch, dtype):
    monkeypatch.setattr(module, "WORDS", 8)
    monkeypatch.setattr(module, "_word_weights", module._word_weights.__wrapped__)
    tensor = random_bits((3, 3), dtype)
    variants = [tensor, tensor.t().contiguous(), tensor.flip(0), tensor.flip(1)]
    for byte in range(tensor.nbytes):
        for bit in (1, 128):
            variants.append(tensor.clone())
            variants[-1].view(torch.uint8).view(-1)[byte] ^= bit
    for prints in zip(*map(both, variants), strict=True):
        assert len(set(prints)) == len(variants)
    assert both(tensor.clone()) == both(tensor)


def test_signs_that_flip_in_pairs_do_not_cancel(path_taken):
    for dtype in (torch.float32, torch.float64):
        tensor = torch.ones(4, dtype=dtype)
        assert all(a != b for a, b in zip(both(tensor), both(-tensor), strict=True))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_strides_do_not_count_on_a_device(monkeypatch, dtype):
    monkeypatch.setattr("distckpt.state.tensors.is_host_memory", lambda tensor: False)
    tensor = random_bits((4, 6), dtype)
    for view in (tensor.t(), tensor[:, ::2], tensor[:1, 2], tensor[0, 0], tensor[0, :1].expand(300), tensor[:0]):
        copy = torch.empty(view.shape, dtype=dtype).copy_(view)
        assert both(view) == both(copy)
        assert fingerprints([view], [True]) == fingerprints([view], [True])


def test_a_sample_sees_a_change_to_all_elements(path_taken):
    tensor = torch.ones(100_000)
    first, same, other = fingerprints([tensor, tensor.clone(), tensor.nextafter(tensor * 2)], [True] * 3)
    assert first == same != other
