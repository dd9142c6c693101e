"""Fingerprints see every change, on either path, and cost a device little."""

import itertools
import math

import pytest
import torch

from distckpt.tensors import fingerprints as module
from distckpt.tensors import stored_fingerprints
from distckpt.tensors.fingerprints import fingerprints
from distckpt.tensors.stored_fingerprints import fingerprint_shares
from tests.state.test_values import random_bits
from tests.support.cuda import counted, needs_stand_in, run_on_cuda

DTYPES = [torch.uint8, torch.bfloat16, torch.float32, torch.float64, torch.complex128]


@pytest.fixture
def small_limits(monkeypatch):
    """Tensors of a few bytes then take the ways of large ones."""
    monkeypatch.setattr(module, "_SUMMED_ABOVE", 256)
    monkeypatch.setattr(stored_fingerprints, "_PRODUCT_BYTES", 800)
    monkeypatch.setattr(stored_fingerprints, "_WEIGHTS_AT_ONCE", 8)


def whole(values):
    return fingerprints(values, [False] * len(values))


def both(tensor):
    return whole([tensor])[0], fingerprint_shares([tensor])[0]


def assert_all_differ(variants):
    assert len(set(whole(variants))) == len(set(fingerprint_shares(variants))) == len(variants)


@pytest.mark.parametrize("side", [3, 17])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_bit_and_each_position_counts(path_taken, small_limits, dtype, side):
    tensor = random_bits((side, side), dtype)
    variants = [tensor, tensor.t().contiguous(), tensor.flip(0), tensor.flip(1)]
    for byte in {*range(0, tensor.nbytes, 1 + tensor.nbytes // 150 | 1), tensor.nbytes - 1}:
        for bit in (1, 128):
            variants.append(tensor.clone())
            variants[-1].view(torch.uint8).view(-1)[byte] ^= bit
    assert_all_differ(variants)
    assert both(tensor.clone()) == both(tensor)


def test_any_two_signs_and_any_swap_count(path_taken, small_limits):
    """A sign is the top bit of a word, where two changes cancel most easily."""
    tensor = torch.arange(1, 41, dtype=torch.float64)
    variants = [tensor]
    for pair in map(list, itertools.combinations(range(len(tensor)), 2)):
        variants += [tensor.clone(), tensor.clone()]
        variants[-2][pair] *= -1
        variants[-1][pair] = tensor[pair[::-1]]
    assert_all_differ(variants)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_changes_that_repeat_do_not_cancel(path_taken, dtype):
    ones = torch.ones(384, 256, dtype=dtype)
    places = torch.arange(ones.numel()).view(ones.shape)
    masks = [places % period == phase for period in (2, 3, 4, 8, 256) for phase in (0, 1)]
    assert_all_differ([ones, -ones, *(ones * mask for mask in masks), *(ones.where(mask, -ones) for mask in masks)])


def test_the_layouts_have_what_the_guarantee_needs():
    for words in [*range(16384, 18000), *(2**power for power in range(15, 34)), 50257 * 384]:
        steps = module._layouts(words)
        assert sum(steps) < words / 3
        for one, other in itertools.combinations(steps, 2):
            assert one * other > 2 * words
            assert math.gcd(one, other) == math.gcd(words // one, words // other) == 1


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_strides_and_alignment_do_not_count_on_a_device(monkeypatch, small_limits, dtype):
    monkeypatch.setattr("distckpt.tensors.sharding.is_host_memory", lambda tensor: False)
    tensor = random_bits((21, 23), dtype)
    for view in (tensor.t(), tensor[:, ::2], tensor[1:], tensor[:1, 2], tensor[0, 0], tensor[0, :1].expand(300)):
        copy = torch.empty(view.shape, dtype=dtype).copy_(view)
        assert both(view) == both(copy)
    assert both(tensor[:0]) == (0, 0)


def test_a_strided_tensor_counts_whole_when_it_is_copied_in_pieces(monkeypatch, small_limits):
    monkeypatch.setattr(module, "_COPY_BYTES", 500)
    variants = [torch.zeros(25, 27, dtype=torch.int16).t() for _ in range(25 * 27 + 1)]
    for number, variant in enumerate(variants[1:]):
        variant[divmod(number, 25)] = 1
    assert len(set(whole(variants))) == len(variants)


def test_a_sample_sees_a_change_to_all_elements(path_taken):
    tensor = torch.ones(100_000)
    first, same, other = fingerprints([tensor, tensor.clone(), tensor.nextafter(tensor * 2)], [True] * 3)
    assert first == same != other


@pytest.mark.parametrize("shape", [(128, 256), (128, 257), (1024, 64), (256, 384)])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32], ids=str)
def test_a_sample_is_spread_over_rows_and_columns(path_taken, shape, dtype):
    variants = [torch.zeros(shape, dtype=dtype) for _ in range(5)]
    variants[1][:, 1:] = variants[2][-shape[0] // 8 :] = variants[3][:, 1::2] = variants[4][1::2] = 77.7
    for views in (variants, [each.t() for each in variants], [each[:, 1:] for each in variants]):
        first, *others = fingerprints(views, [True] * len(views))
        assert first not in others


def cost(function, values):
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    with counted() as counts:
        function(values)
    assert counts.synchronizations == 1
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 64_000_000
    return counts.kernels


def count_kernels(rank):
    counters = [torch.zeros((), device="cuda") for _ in range(300)]
    large = torch.empty(4096, 4096, device="cuda")
    assert cost(whole, counters) <= 30
    assert cost(whole, [large]) == 3
    assert cost(whole, [large[:2048].t()]) == 4
    assert cost(lambda values: fingerprints(values, [True] * 300), [large] * 300) <= 30
    assert cost(whole, [*counters, large.view(torch.bfloat16), *large[:1024].split(8)]) <= 30

    assert cost(fingerprint_shares, [large[:2048]]) == 3  # 32 MB
    assert cost(fingerprint_shares, [large[:2048].view(torch.bfloat16)]) == 4
    assert cost(fingerprint_shares, large[:1024].split(64)) == 16 * 2 + 1

    # Enough to travel in several batches, each of which must have arrived when it is hashed.
    values = torch.arange(100, device="cuda").repeat_interleave(16_000).split(16_000)
    assert whole(values) == [whole([value])[0] for value in values]


@needs_stand_in
@pytest.mark.slow
def test_a_device_takes_few_kernels_one_wait_and_little_memory():
    run_on_cuda(1, count_kernels)
