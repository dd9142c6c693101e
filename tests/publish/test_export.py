import errno
import hashlib
import itertools
import json
import os
import re
import resource
import shutil
import signal
from pathlib import Path

import pytest
import safetensors.torch
import torch

from distckpt import CheckpointError, CheckpointManager, Trainable, cli
from distckpt.publish import export, publish
from tests.support.ranks import run_ranks


def assert_same(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0, equal_nan=True)


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def load_folder(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in safetensors.torch.load_file(file).items()}


@pytest.fixture
def state():
    generator = torch.Generator().manual_seed(0)
    return {
        "a.flags": torch.tensor([True, False, True]),
        "a.weight": torch.randn(30, 20, generator=generator).t(),
        "a.bias": torch.randn(7, generator=generator).bfloat16(),
        "b.count": torch.tensor(2**60 + 1),
        "b.empty": torch.zeros(0, 3),
        "b.wave": torch.randn(5, dtype=torch.complex64, generator=generator),
        "b.weight": torch.randn(4, 3, 5, 5, generator=generator).to(memory_format=torch.channels_last),
        "c.small": torch.randn(9, generator=generator).to(torch.float8_e4m3fn),
        "c.wéight": torch.tensor([float("nan"), float("inf"), -0.0], dtype=torch.float64),
    }


@pytest.fixture
def source(tmp_path, state):
    optimizer = {"state": {0: {"exp_avg": torch.ones(3)}}, "param_groups": [{"lr": 0.1}]}
    torch.save({"state_dict": state, "optimizer": optimizer, "meta": {"host": "secret-host"}}, tmp_path / "in.pth")
    return tmp_path / "in.pth"


def test_the_safetensors_library_reads_an_export(source, state, tmp_path):
    assert export(source, tmp_path / "new" / "out") == [tmp_path / "new" / "out" / "model.safetensors"]
    assert_same(load_folder(tmp_path / "new" / "out"), state)


@pytest.mark.parametrize("mmap", [False, True])
def test_torch_reads_an_exported_pth(source, state, tmp_path, mmap):
    export(source, tmp_path / "out.pth")
    loaded = torch.load(tmp_path / "out.pth", weights_only=True, mmap=mmap)
    assert_same(loaded, state)
    assert list(loaded) == list(state)


def test_a_tensor_of_many_blocks_keeps_its_order(tmp_path):
    state = {"x.wide": torch.arange(9_000_000, dtype=torch.int32).reshape(-1, 2).t()}
    torch.save(state, tmp_path / "in.pth")
    export(tmp_path / "in.pth", tmp_path / "out.safetensors")
    assert torch.equal(safetensors.torch.load_file(tmp_path / "out.safetensors")["x.wide"], state["x.wide"])


def test_shards_respect_the_limit_and_the_index_names_them(source, state, tmp_path):
    export(source, out := tmp_path / "out", max_shard_size="1.3kB")
    index = json.loads((out / "model.safetensors.index.json").read_text())
    shards = {file.name: safetensors.torch.load_file(file) for file in out.glob("*.safetensors")}
    assert index["weight_map"] == {name: file for file, shard in shards.items() for name in shard}
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in state.values())
    assert all(len(shard) == 1 or sum(t.nbytes for t in shard.values()) <= 1300 for shard in shards.values())
    assert len(shards) > 2
    assert_same(load_folder(out), state)


def test_dtype_converts_only_ordinary_floats(source, state, tmp_path):
    export(source, tmp_path / "out", dtype="fp16")
    converted = {"a.weight", "a.bias", "b.empty", "b.weight", "c.wéight"}
    assert_same(load_folder(tmp_path / "out"), {n: t.half() if n in converted else t for n, t in state.items()})


def test_what_an_export_loses_is_reported(tmp_path, caplog):
    torch.save({"a.weight": torch.tensor([1e9, 1.0, torch.inf]), "a._extra_state": {"k": 1}}, tmp_path / "in.pth")
    with pytest.raises(CheckpointError, match=r"a.weight: 1 value\(s\) are too large .* bfloat16"):
        export(tmp_path / "in.pth", tmp_path / "out", dtype=torch.float16)
    assert [path.name for path in tmp_path.iterdir()] == ["in.pth"]
    export(tmp_path / "in.pth", tmp_path / "out", dtype=torch.bfloat16)
    assert "left out: a._extra_state" in caplog.text


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_mask_and_an_infinity_are_no_overflow(tmp_path, dtype):
    torch.save({"mask": torch.tensor([torch.finfo(torch.float32).min, 0.0, torch.inf])}, tmp_path / "in.pth")
    export(tmp_path / "in.pth", tmp_path / "out", dtype=dtype)
    assert load_folder(tmp_path / "out")["mask"].tolist() == [torch.finfo(dtype).min, 0.0, torch.inf]


def test_what_trainable_left_out_is_not_released_as_a_whole_model(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2).requires_grad_(False), torch.nn.Linear(2, 2))
    with CheckpointManager(run := tmp_path / "run", {"model": Trainable(model)}) as manager:
        manager.save(1)
    for release, name in [(export, "out"), (export, "out.pth"), (publish, "out")]:
        with pytest.raises(CheckpointError, match="left 2 of the model's 4 tensors out"):
            release(run, tmp_path / name)
    assert list(tmp_path.iterdir()) == [run]
    export(run, tmp_path / "head", entry="model.1")
    assert_same(load_folder(tmp_path / "head"), model[1].state_dict())
    export(run, tmp_path / "part", trained_only=True)
    assert sorted(load_folder(tmp_path / "part")) == ["1.bias", "1.weight"]


def test_an_earlier_exports_config_goes_and_the_users_own_stays(source, tmp_path):
    export(source, out := tmp_path / "out", config={"n": 1})
    export(source, out / "another", config={"n": 2})
    export(source, out)
    assert sorted(path.name for path in out.iterdir()) == ["another", "model.safetensors"]
    assert sorted(path.name for path in (out / "another").iterdir()) == ["config.json", "model.safetensors"]

    export(source, out, config={"n": 1})
    (out / "config.json").write_text('{"n": 3}')
    for config in (None, out / "config.json", None):
        export(source, out, config=config)
        assert json.loads((out / "config.json").read_text()) == {"n": 3}

    (out / "adapter_config.json").write_text("{}")
    with pytest.raises(CheckpointError, match=r"adapter_config\.json is in the way"):
        export(source, out)


def test_a_config_beside_an_export_without_a_listing_is_not_removed(source, tmp_path):
    (out := tmp_path / "out").mkdir()
    mark = {"format": "pt", "exporter": "distckpt"}  # all that the first releases wrote
    safetensors.torch.save_file({"weight": torch.ones(1)}, out / "model.safetensors", mark)
    (out / "config.json").write_text(config := '{"transformers_version": "5.0"}')
    export(source, out)
    assert (out / "config.json").read_text() == config


def test_tied_weights_are_stored_once_unless_the_config_unties_them(tmp_path):
    shared = torch.randn(4, 4)
    torch.save({"embed.weight": shared, "a_head.weight": shared}, source := tmp_path / "in.pth")
    export(source, tmp_path / "tied")
    assert list(load_folder(tmp_path / "tied")) == ["embed.weight"]
    loaded = torch.load(export(tmp_path / "tied", tmp_path / "out.pth")[0])
    assert loaded["embed.weight"].data_ptr() == loaded["a_head.weight"].data_ptr()
    (tmp_path / "config.json").write_text('{"tie_word_embeddings": false}')
    export(source, tmp_path / "untied", config=tmp_path / "config.json")
    assert_same(load_folder(tmp_path / "untied"), {"embed.weight": shared, "a_head.weight": shared})


def test_the_config_follows_the_dtype(source, tmp_path):
    (tmp_path / "config.json").write_text('{"dtype": "float32", "n": 1}', encoding="utf-8-sig")
    export(source, tmp_path / "out", dtype="bf16", config=tmp_path / "config.json")
    assert json.loads((tmp_path / "out" / "config.json").read_text()) == {"dtype": "bfloat16", "n": 1}


def test_an_export_replaces_all_of_an_earlier_one_and_nothing_else(source, tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / "tokenizer.json").write_text("mine")
    for limit in ("5GB", 100, 2000, "5GB"):
        files = export(source, out, max_shard_size=limit)
        assert set(out.iterdir()) == {*files, out / "tokenizer.json"}
        assert (out / "model.safetensors").exists() == (limit == "5GB")


@pytest.mark.parametrize(
    "name", ["model.safetensors", "model-00001-of-00009.safetensors", "model.safetensors.index.json", "config.json"]
)
def test_other_peoples_files_are_refused_not_replaced(source, tmp_path, name):
    (out := tmp_path / "out").mkdir()
    (tmp_path / "config.json").write_text('{"n": 1}')
    if name.endswith(".json"):
        (out / name).write_text('{"metadata": {}}')
    else:
        safetensors.torch.save_file({"x": torch.ones(1)}, out / name)
    before = contents(tmp_path)
    with pytest.raises(CheckpointError, match=f"{name} is in the way"):
        export(source, out, max_shard_size=100, config=tmp_path / "config.json")
    assert contents(tmp_path) == before


def test_the_source_is_not_overwritten(source):
    before = source.read_bytes()
    with pytest.raises(CheckpointError, match="in the way"):
        export(source, source)
    assert source.read_bytes() == before


@pytest.mark.parametrize("name", ["old", "new/deep", "old.pth", "new.pth"])
def test_an_interrupted_export_changes_nothing(source, tmp_path, name):
    export(source, tmp_path / "old")
    export(source, tmp_path / "old.pth")
    before = contents(tmp_path)

    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        export(source, tmp_path / name, dtype="fp16", max_shard_size=100, progress=interrupt)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space")], ids=["ctrl-c", "error"])
@pytest.mark.parametrize("afterwards", [False, True])
@pytest.mark.parametrize(("old", "new"), [(100, 100), (100, "5GB"), ("5GB", 100)])
def test_a_fault_at_any_rename_leaves_the_old_export_or_the_new(
    source, tmp_path, monkeypatch, fault, afterwards, old, new
):
    def run(name, limit, dtype):
        (tmp_path / "config.json").write_text(json.dumps({"for": dtype}))
        export(source, tmp_path / name, dtype=dtype, max_shard_size=limit, config=tmp_path / "config.json")
        return contents(tmp_path / name)

    before, after, real = run("out", old, "fp32"), run("expected", new, "fp16"), Path.replace
    for point in itertools.count():
        calls = itertools.count()

        def replace(path, target, calls=calls, point=point):
            if next(calls) != point:
                return real(path, target)
            if afterwards:
                real(path, target)
            raise fault

        with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, CheckpointError)):
            patch.setattr(Path, "replace", replace)
            run("out", new, "fp16")
            raise KeyboardInterrupt  # past the last rename
        if contents(tmp_path / "out") != before:
            break
    assert contents(tmp_path / "out") == after and point >= len(after) - 1


def open_as_transformers_does(folder):
    if (folder / "model.safetensors").exists():
        return safetensors.torch.load_file(folder / "model.safetensors")
    index = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    return {name: safetensors.torch.load_file(folder / file)[name] for name, file in index.items()}


@pytest.mark.parametrize("links", [True, False])
@pytest.mark.parametrize(("old", "new"), [(8, 8), (8, 16), (8, "5GB"), ("5GB", 8), ("5GB", "5GB")])
def test_a_kill_at_any_rename_leaves_an_export_that_loads_and_can_be_replaced(tmp_path, monkeypatch, links, old, new):
    """A kill runs no handler, so it leaves what the folder holds at that moment."""
    states = [{f"{name}.weight": torch.full([2], value) for name in "abc"} for value in (0.0, 1.0)]
    for number, state in enumerate(states):
        torch.save(state, tmp_path / f"{number}.pth")
    export(tmp_path / "0.pth", out := tmp_path / "out", max_shard_size=old)
    moments, real = [], Path.replace

    def replace(path, target):
        real(path, target)
        moments.append(shutil.copytree(out, tmp_path / f"moment-{len(moments)}", ignore=shutil.ignore_patterns(".*")))

    def refuse(*paths):
        raise OSError(errno.EPERM, "Operation not permitted")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace)
        patch.setattr(os, "link", os.link if links else refuse)
        files = export(tmp_path / "1.pth", out, max_shard_size=new)
    assert sorted(out.iterdir()) == files
    seen = [int(open_as_transformers_does(folder)["a.weight"][0]) for folder in moments]
    assert seen == sorted(seen) and seen[-1] == 1
    for folder, number in zip(moments, seen, strict=True):
        assert_same(open_as_transformers_does(folder), states[number])
        export(tmp_path / "1.pth", folder, max_shard_size=new)
        assert contents(folder) == contents(out)


@pytest.mark.parametrize(
    ("size", "message"), [(1 << 58, "has only .* free"), (1 << 40, "free|expand"), (3 << 27, "expand")]
)
def test_a_small_file_cannot_fill_the_disk(tmp_path, size, message):
    torch.save({"a.weight": torch.ones(1).expand(size)}, source := tmp_path / "in.pth")
    for function, name in [(export, "folder"), (export, "file.pth"), (publish, "name")]:
        with pytest.raises(CheckpointError, match=message):
            function(source, tmp_path / name)
    assert list(tmp_path.iterdir()) == [source]


def _write_with_no_room(rank, source, out):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1500, resource.RLIM_INFINITY))
    for function, name in [(export, "folder"), (export, "file.pth"), (publish, "name")]:
        with pytest.raises(CheckpointError, match="could not write"):
            function(source, out / name)


def test_a_failed_write_is_an_error_and_leaves_nothing(source, tmp_path):
    run_ranks(1, _write_with_no_room, source, tmp_path)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int8"}, "dtype must be"),
        ({"max_shard_size": "big"}, "not a shard size"),
        ({"max_shard_size": 0}, "not a shard size"),
        ({"entry": "ema"}, "ema"),
        ({"config": "/nonexistent/config.json"}, "config.json"),
        ({"out": "s3://bucket/model"}, "local path"),
    ],
)
def test_bad_options_are_named(source, tmp_path, options, message):
    with pytest.raises(CheckpointError, match=message):
        export(source, **{"out": tmp_path / "out", **options})
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(("name", "suffix"), [("net-1.5", ".safetensors"), ("net-1.5.pth", ".pth")])
def test_publishing_names_the_file_by_its_hash_and_keeps_nothing_private(source, state, tmp_path, name, suffix):
    file = publish(source, tmp_path / "out" / name)
    raw = file.read_bytes()
    assert file == tmp_path / "out" / f"net-1.5-{hashlib.sha256(raw).hexdigest()[:8]}{suffix}"
    assert not re.search(b"secret-host|exp_avg|" + re.escape(os.fsencode(tmp_path)), raw)
    assert_same(torch.load(file) if suffix == ".pth" else safetensors.torch.load(raw), state)

    torch.save({"model": {n: t.contiguous() for n, t in state.items()}, "epoch": 3}, tmp_path / "other.pth")
    assert publish(tmp_path / "other.pth", tmp_path / "out" / name) == file
    assert list(file.parent.iterdir()) == [file]
    assert file.stat().st_mode == source.stat().st_mode


def save_interleaved_chunks(rank, folder):
    layers = {str(number): torch.nn.ParameterDict({"w": torch.full((2,), float(number))}) for number in range(4)}
    chunks = [torch.nn.ModuleDict({name: layers[name]}) for name in ("02", "13")[rank]]
    with CheckpointManager(folder, {"model": chunks, "ema": chunks}) as manager:
        manager.save(1)


def test_pipeline_chunks_are_exported_as_one_model(tmp_path):
    run_ranks(2, save_interleaved_chunks, tmp_path / "run")
    for entry, numbers in (None, range(4)), ("ema", range(4)), ("model.1", [2, 3]):
        export(tmp_path / "run", tmp_path / "out", entry=entry)
        assert_same(load_folder(tmp_path / "out"), {f"{n}.w": torch.full((2,), float(n)) for n in numbers})


def save_experts(rank, folder):
    expert = torch.nn.Linear(2, 2, bias=False)
    torch.nn.init.constant_(expert.weight, rank)
    with CheckpointManager(folder, {"model": expert}) as manager:
        manager.save(1)


def test_of_weights_that_differ_between_ranks_one_ranks_are_chosen(tmp_path):
    run_ranks(2, save_experts, tmp_path / "run")
    with pytest.raises(CheckpointError, match="rank"):
        export(tmp_path / "run", tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert cli.run(["export", str(tmp_path / "run"), str(tmp_path / "out"), "--rank", "1"]) == 0
    assert load_folder(tmp_path / "out")["weight"].tolist() == [[1, 1], [1, 1]]
