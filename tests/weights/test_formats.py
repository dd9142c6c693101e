import argparse
import copyreg
import json
import os
import pickle
import random
import struct
import zipfile
from collections import Counter, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file, save_model
from torch import nn

from distckpt import CheckpointError, CheckpointNotFoundError, CorruptCheckpointError
from distckpt.weights import Opaque, open_source
from distckpt.weights.formats.blobs import Blob
from distckpt.weights.formats.torchfiles import read_pickled
from distckpt.weights.source import materialized
from tests.weights.models import assert_same, net, saved

pytestmark = pytest.mark.filterwarnings("ignore")


def deflated(model, path):
    torch.save(model.state_dict(), f"{path}.stored")
    with zipfile.ZipFile(f"{path}.stored") as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))


def scripted(model, path):
    model.head.mask = torch.ones(2)  # an attribute, and so no part of the state dict
    torch.jit.script(model).save(path)


def arrays(model):
    return {name: value.numpy() for name, value in model.state_dict().items()}


WRITERS = {
    "bare": lambda model, path: torch.save(model.state_dict(), path),
    "parameters": lambda model, path: torch.save(model.state_dict(keep_vars=True), path),
    "legacy": lambda model, path: torch.save({"net": model.state_dict()}, path, _use_new_zipfile_serialization=False),
    "protocol 5": lambda model, path: torch.save({"module": model.state_dict()}, path, pickle_protocol=5),
    "whole module": lambda model, path: torch.save({"model": nn.DataParallel(model)}, path),
    "whole legacy module": lambda model, path: torch.save(model, path, _use_new_zipfile_serialization=False),
    "nested wrappers": lambda model, path: torch.save(torch.compile(nn.DataParallel(model)).state_dict(), path),
    "deflated": deflated,
    "torchscript": scripted,
    "traced": lambda model, path: torch.jit.trace(model.eval(), torch.ones(2, 4)).save(path),
    "safetensors": lambda model, path: save_file(model.state_dict(), path),
    "detectron2 zoo": lambda model, path: path.write_bytes(pickle.dumps({"model": arrays(model), "__author__": "x"})),
    "numpy, protocol 2": lambda model, path: path.write_bytes(pickle.dumps(arrays(model), 2)),
    "numpy, protocol 5": lambda model, path: path.write_bytes(pickle.dumps(arrays(model), 5)),
    "tensors in a plain pickle": lambda model, path: path.write_bytes(pickle.dumps({"model": model.state_dict()})),
    "dcp": lambda model, path: dcp.save({"app": {"model": model.state_dict(), "step": 3}}, checkpoint_id=path),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_a_format_is_recognised_without_a_suffix(tmp_path, kind):
    model = net()
    WRITERS[kind](model, tmp_path / "weights")
    assert_same(open_source(tmp_path / "weights"), model)


@pytest.mark.parametrize("zipped", [True, False])
def test_values_come_back_as_torch_loads_them(tmp_path, zipped):
    base = torch.arange(24.0).view(4, 6)
    dtypes = torch.float16, torch.bfloat16, torch.float64, torch.int8, torch.uint8, torch.bool, torch.complex64
    views = [base.t(), base[1:, ::2], base[2, 3], base[:0], base[0].expand(3, 6), torch.complex(base, base).conj()]
    newer = [base.to(torch.uint16), base.to(torch.float8_e4m3fn)] if zipped else []
    plain = [Counter({30: 1}), defaultdict(list, a=[1]), deque([1], 3), {1}, b"\xff", b"", 1j, Path("a"), 2**80]
    plain += [torch.Size([2]), torch.device("cpu"), torch.bfloat16, np.float32(0.5), np.str_("é"), (None, True)]
    plain += [np.str_(""), np.bytes_(b"")]
    tree = {
        "tensors": [*views, *newer, *(base.to(dtype) for dtype in dtypes)],
        "plain": plain,
        "array": np.asfortranarray(np.arange(6, dtype=">i4").reshape(2, 3)),
    }
    torch.save(tree, tmp_path / "a", _use_new_zipfile_serialization=zipped)
    found = materialized(open_source(tmp_path / "a").tree)
    for actual, expected in zip(found["tensors"], tree["tensors"], strict=True):
        assert (actual.dtype, actual.shape, actual.tolist()) == (expected.dtype, expected.shape, expected.tolist())
    assert [(type(value), value) for value in found["plain"]] == [(type(value), value) for value in plain]
    assert found["array"].tolist() == tree["array"].tolist()


def test_a_few_columns_do_not_hold_the_whole_matrix(tmp_path):
    columns = torch.arange(6_000_000, dtype=torch.float32).view(3, 1000, 2000)[:, :, 5:7]
    torch.save({"w": columns}, tmp_path / "a")
    found = open_source(tmp_path / "a").state_dict()["w"].read()
    assert torch.equal(found, columns)
    assert found.untyped_storage().nbytes() == columns.numel() * 4


@pytest.mark.parametrize("write", [lambda model, path: torch.save(model.state_dict(), path), save_model])
def test_tied_names_share_one_lazy_tensor(tmp_path, write):
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3))
    model[1].weight = model[0].weight
    write(model, str(tmp_path / "a"))
    state = open_source(tmp_path / "a").state_dict()
    assert state["0.weight"] is state["1.weight"]


def python2_array(array):
    """As Python 2 pickled arrays: all text, and the data too, is of the one string type that Python 3 cannot write."""

    def text(data):
        return b"T" + struct.pack("<I", len(data)) + data

    dtype = (
        b"cnumpy\ndtype\n"
        + text(b"f4")
        + b"K\x00K\x01\x87R(K\x03"
        + text(b"<")
        + b"NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
    )
    start = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85" + text(b"b") + b"\x87R"
    return start + b"(K\x01K" + bytes([len(array)]) + b"\x85" + dtype + b"\x89" + text(array.tobytes()) + b"tb"


@pytest.mark.parametrize("under_blobs", [True, False])
def test_caffe2_files_from_python_2_load_without_their_momentum(tmp_path, under_blobs):
    weights = np.array([-1.5, 0.1, 3e-7], dtype="<f4")
    blobs = b"}(U\x07conv1_w" + python2_array(weights) + b"U\x10conv1_w_momentum" + python2_array(weights) + b"u"
    data = b"\x80\x02" + (b"}U\x05blobs" + blobs + b"s" if under_blobs else blobs) + b"."
    with pytest.raises(UnicodeDecodeError):
        pickle.loads(data)
    (tmp_path / "R-50.pkl").write_bytes(data)
    assert_same(open_source(tmp_path / "R-50.pkl"), {"conv1_w": torch.from_numpy(weights)})


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("write", [saved, pickle.dumps])
def test_unknown_objects_are_passed_over_and_never_run(tmp_path, write):
    circle = []
    circle.append(circle)
    others = {"args": argparse.Namespace(lr=1), "hook": MakesFolder(tmp_path / "ran"), "circle": circle}
    others["objects"] = np.array([MakesFolder(tmp_path / "ran")], dtype=object)
    (tmp_path / "a").write_bytes(write({"state_dict": net().state_dict(), **others}))
    source = open_source(tmp_path / "a")
    assert_same(source, net())
    assert all(isinstance(source.tree[name], Opaque) for name in ("args", "hook", "objects"))
    assert not (tmp_path / "ran").exists()


def test_a_tensor_that_cannot_be_rebuilt_is_not_dropped_in_silence(tmp_path):
    torch.save({"a": torch.ones(2), "b": torch.eye(2).to_sparse()}, tmp_path / "a")
    with pytest.raises(CheckpointError, match=r"b in .*sparse"):
        open_source(tmp_path / "a").state_dict()


@pytest.mark.parametrize(
    ("data", "named"),
    [
        (b"", "empty"),
        (b"\n<!DOCTYPE html><html>403</html>", "HTML"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 12\n", "Git LFS pointer"),
        (b'{"hidden_size": 4}', "JSON, but not an index"),
        (b'{"weight_map": {"w": "../other"}}', "outside its folder"),
        (b'{"weight_map": {"w": "shard-2"}}', "needs shard-2"),
        (b"hello", "no format"),
        (saved({"epoch": 3}), "no state dict"),
    ],
    ids=range(8),
)
def test_what_is_no_checkpoint_is_named(tmp_path, data, named):
    (tmp_path / "a.pth").write_bytes(data)
    with pytest.raises(CheckpointError, match=named):
        open_source(tmp_path / "a.pth").state_dict()


@pytest.mark.parametrize("kind", ["bare", "legacy", "safetensors", "detectron2 zoo"])
def test_truncation_is_found_on_opening_and_other_damage_never_crashes(tmp_path, kind):
    path, rng = tmp_path / "a", random.Random(0)
    WRITERS[kind](net(), path)
    data = path.read_bytes()
    for length in 20, len(data) // 2, len(data) - 1:
        path.write_bytes(data[:length])
        with pytest.raises(CorruptCheckpointError, match="truncated"):
            open_source(path)
    refused = 0
    for _ in range(100):
        damaged = bytearray(data)
        damaged[rng.randrange(min(len(data), 1200))] = rng.randrange(256)
        path.write_bytes(damaged)
        try:
            materialized(open_source(path).state_dict())
        except CheckpointError:
            refused += 1
    assert refused > 10


def test_a_file_that_is_replaced_while_open_is_not_blended(tmp_path):
    torch.save(net(0).state_dict(), tmp_path / "last.ckpt")
    state = open_source(tmp_path).state_dict()
    torch.save(net(1).state_dict(), tmp_path / "new")
    (tmp_path / "new").replace(tmp_path / "last.ckpt")
    with pytest.raises(CheckpointError, match="changed while"):
        state["head.weight"].read()


def test_an_index_of_torch_files(tmp_path):
    state = net().state_dict()
    places = {name: f"part-{number % 2}.bin" for number, name in enumerate(state)}
    for file in set(places.values()):
        torch.save({name: state[name] for name in state if places[name] == file}, tmp_path / file)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    assert_same(open_source(tmp_path), state)


def test_a_folder_without_weights_is_not_found(tmp_path):
    with pytest.raises(CheckpointNotFoundError, match=r"model\.safetensors"):
        open_source(tmp_path)
    (tmp_path / "last_checkpoint").write_text("model_9.pth")
    with pytest.raises(CheckpointNotFoundError, match=r"model_9\.pth"):
        open_source(tmp_path)


def test_entries_are_chosen_by_key_path_or_list(tmp_path):
    one, two = net(1), net(2)
    adam = torch.optim.Adam(one.parameters())
    one(torch.ones(2, 4)).sum().backward()
    adam.step()
    tree = {"G": one.state_dict(), "ema": {"0.999": [two.state_dict()]}, "none": None, "optimizer": adam.state_dict()}
    torch.save({**tree, "rng": {"cpu": torch.get_rng_state()}, "loss": torch.ones(())}, tmp_path / "a")
    source = open_source(tmp_path / "a")
    with pytest.raises(CheckpointError, match=r"`entry`: 'G', 'ema\.0\.999\.0'\.$"):
        source.state_dict()
    with pytest.raises(CheckpointError, match=r"no weights under 'D'.*'G'"):
        source.state_dict("D")
    assert_same(source.state_dict("ema.0.999.0"), two)
    assert_same(source.state_dict(["absent", "none", "G", "ema"]), one)


def test_state_dicts_inside_an_entry_get_dotted_names(tmp_path):
    model = net()
    torch.save({"model": {name: child.state_dict() for name, child in model.named_children()}}, tmp_path / "a")
    assert_same(open_source(tmp_path / "a").state_dict("model"), model)


class Config:
    class Model:
        width = 1

    class Table(dict):
        def __hash__(self):
            return 0


def test_objects_of_nested_classes_are_passed_over_too():
    tree = {"config": Config.Model(), "tables": [Config.Table(a=1), Config.Table(b=2)], "keys": {Config.Table(a=1): 1}}
    _, found = read_pickled(Blob.of_bytes("file", saved(tree)))
    assert all(isinstance(value, Opaque) for value in (found["config"], *found["keys"]))
    assert found["tables"] == [{"a": 1}, {"b": 2}]


def test_a_function_that_the_process_knows_by_number_is_not_run(tmp_path):
    copyreg.add_extension("posix", "mkdir", 240)
    try:
        pickle.loads(pickle.dumps(os.mkdir))
        (tmp_path / "a").write_bytes(pickle.dumps({"hook": MakesFolder(tmp_path / "ran")}))
        assert isinstance(open_source(tmp_path / "a").tree["hook"], Opaque)
    finally:
        copyreg.remove_extension("posix", "mkdir", 240)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"}", b"Ns"),
        (b"}(", b"Nu"),
        (b"(", b"Nd"),
        (b"\x8f(", b"\x90"),
        (b"(", b"\x91"),
        (b"ccollections\nOrderedDict\n)R", b"Ns"),
        (b"cbuiltins\nset\n]", b"a\x85R"),
    ],
    ids=range(7),
)
def test_a_key_that_would_overflow_the_stack_or_take_forever_to_hash_is_refused(tmp_path, before, after):
    for key in b")" + b"\x85" * 2000, b")" + b"2\x86" * 20:  # nested, and doubled
        (tmp_path / "a").write_bytes(b"\x80\x04" + before + key + after + b".")
        with pytest.raises(CorruptCheckpointError, match=r"key of more than|RecursionError|same values so often"):
            open_source(tmp_path / "a")


def test_a_usual_name_inside_one_of_several_entries_decides_nothing(tmp_path):
    torch.save({"generator": net(1).state_dict(), "ema": {"module": net(2).state_dict()}}, tmp_path / "a")
    with pytest.raises(CheckpointError, match=r"'generator', 'ema\.module'"):
        open_source(tmp_path / "a").state_dict()


def test_a_momentum_that_belongs_to_no_parameter_is_kept(tmp_path):
    (tmp_path / "a").write_bytes(pickle.dumps({"w": np.ones(1), "w_momentum": np.ones(1), "ema_momentum": np.ones(1)}))
    assert list(open_source(tmp_path / "a").state_dict()) == ["w", "ema_momentum"]
