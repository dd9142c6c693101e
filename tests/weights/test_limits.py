"""A small file that describes something enormous is refused, and for that reason."""

import json
import pickle
import struct
import zipfile
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

from distckpt import CheckpointError, load_weights
from distckpt.weights import open_source
from tests.weights.models import assert_same, net, saved


class Call:
    def __init__(self, function, *args):
        self.reduced = function, args

    def __reduce__(self):
        return self.reduced


def safetensors_with(path, name="weight", shape=(1,)):
    header = json.dumps({name: {"dtype": "F32", "shape": shape, "data_offsets": [0, 4]}}).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + bytes(4))


def zipped(path, members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in members.items():
            archive.writestr(f"archive/{name}", data)


def doubled(pair):
    value = None
    for _ in range(40):
        value = pair(value)
    return value


def module_with_twice(child):
    return nn.Sequential(child, child)


def pickled_shape(path):
    storage = torch.ones(1).untyped_storage()
    ones = (1,) * 100_000
    torch.save({"weight": Call(torch._utils._rebuild_tensor_v2, storage, 0, ones, ones, False, OrderedDict())}, path)


def many_calls(path, function, *args):
    path.write_bytes(pickle.dumps([Call(function, *args) for _ in range(2000)]))


def many_arrays(path):
    function, args, state = np.zeros(100_000).__reduce__()
    arrays = [Call(function) for _ in range(2000)]
    for array in arrays:
        array.reduced = function, args, state
    path.write_bytes(pickle.dumps(arrays))


SCRIPT = (
    b"c__torch__\nM\n)\x81}Vw\nctorch._utils\n_rebuild_tensor\n((Vstorage\nctorch\nFloatStorage\nV0\nNK\1tQK\0))tRsb."
)
STORAGE = pickle.loads(pickle.dumps(torch.ones(1000).untyped_storage().__reduce__()))
CASES = {
    "safetensors shape": (lambda path: safetensors_with(path, shape=[1] * 100_000), "100,000 dimensions"),
    "pickled shape": (pickled_shape, "100,000 dimensions"),
    "name": (lambda path: safetensors_with(path, name="a." * 50_000), "100,000 characters"),
    "inflating pickle": (lambda path: zipped(path, {"data.pkl": b"N0" * 5_000_000 + b"N."}), "data.pkl inflates"),
    "inflating code": (
        lambda path: zipped(
            path, {"data.pkl": SCRIPT, "data/0": bytes(4), "constants.pkl": b"", "code/__torch__.py": bytes(10**7)}
        ),
        "__torch__.py inflates",
    ),
    "bzip2": (lambda path: zipped(path, {"data.pkl": b"N."}, zipfile.ZIP_BZIP2), "compressed in a way"),
    "lists": (lambda path: torch.save({"log": doubled(lambda x: [x, x])}, path), "same values so often"),
    "dicts": (lambda path: torch.save({"log": doubled(lambda x: {"a": x, "b": x})}, path), "same values so often"),
    "modules": (lambda path: torch.save(doubled(module_with_twice), path), "same values so often"),
    "sets of one list": (lambda path: many_calls(path, set, list(range(10_000))), "same values so often"),
    "arrays of one text": (many_arrays, "same values so often"),
    "storages of one text": (lambda path: many_calls(path, STORAGE[0], *STORAGE[1]), "same bytes"),
    "arguments": (lambda path: path.write_bytes(pickle.dumps(Call(print, *range(1000)))), "arguments"),
    "classes": (lambda path: path.write_bytes(b"".join(b"cm\n%d\n" % n for n in range(20_000)) + b"."), "classes"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_file_is_refused(tmp_path, case):
    write, reason = CASES[case]
    write(tmp_path / "a")
    with pytest.raises(CheckpointError, match=reason):
        load_weights(net(), tmp_path / "a")


def test_a_tensor_with_a_stride_of_0_is_expanded_only_if_it_is_small(tmp_path):
    torch.save({"small": torch.ones(1).expand(1000), "vast": torch.ones(1).expand(10**6, 10**6)}, tmp_path / "a")
    state = open_source(tmp_path / "a").state_dict()
    assert state["small"].read().sum() == 1000
    with pytest.raises(CheckpointError, match="4,000,000,000,000 bytes"):
        state["vast"].read()


def test_values_that_are_merely_shared_still_load(tmp_path):
    classes = [str(number) for number in range(1000)]
    log = [{"epoch": epoch, "classes": classes} for epoch in range(2000)]
    (tmp_path / "a").write_bytes(saved({"model": net(1).state_dict(), "log": log}))
    model = net()
    assert load_weights(model, tmp_path / "a").extras["log"][-1] == log[-1]
    assert_same(model, net(1))
