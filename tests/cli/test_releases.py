import json
import re
import shutil
import signal
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import safetensors.torch
import torch

import distckpt
from tests.cli.conftest import flip, model_at, shard_of
from tests.publish.test_export import assert_same
from tests.support.ranks import run_ranks, try_ranks


def test_publishing_does_not_depend_on_the_sharding(cli, run, nodes, tmp_path):
    file = cli("publish", run, tmp_path / "out/net", "--step", "best").out.strip()
    assert cli.json("publish", *nodes, tmp_path / "out/net")["file"] == file
    assert_same(safetensors.torch.load_file(file), model_at(20).state_dict())
    distckpt.load_weights(model := model_at(0), file)
    assert_same(model.state_dict(), model_at(20).state_dict())
    found = cli.json("diff", run, file, "--step", 20, "--entry", "model")
    assert (found["equal"], found["changed"]) == (4, [])


def test_an_entry_may_name_a_submodule(cli, tmp_path):
    state = {"model": model_at(1), "ema": torch.optim.swa_utils.AveragedModel(model_at(2))}
    with distckpt.CheckpointManager(run := tmp_path / "run", state) as manager:
        manager.save(1)
    out = tmp_path / "ema.pth"
    assert "'ema.module'" in cli("export", run, out, "--entry", "ema").err
    assert_same(torch.load(out), state["ema"].state_dict())
    assert not cli("export", run, out, "--entry", "ema.module").err
    assert_same(torch.load(out), model_at(2).state_dict())
    assert "'ema.model'" in cli.error("export", run, out, "--entry", "ema.model")


@pytest.mark.parametrize("command", ["export", "publish", "copy", "show", "verify", "pin", "unpin"])
def test_a_second_step_is_refused_not_taken(cli, run, tmp_path, command):
    out = [tmp_path / "out"] if command in ("export", "publish", "copy") else []
    assert "--step was given 2 times" in cli.error(command, run, *out, "--step", 30, "--step=40", status=2)
    assert list(tmp_path.iterdir()) == [run]


def test_a_damaged_checkpoint_is_not_exported(cli, run, tmp_path):
    flip(shard_of(run, 50), 300_000)
    assert shard_of(run, 50).name in cli.error("export", run, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [run]


def test_gather_reads_distckpt_runs(cli, run, tmp_path):
    shutil.copytree(run, tmp_path / "runs/a/checkpoints")
    (tmp_path / "runs/a/config.yaml").write_text("lr: 1")
    with distckpt.CheckpointManager(tmp_path / "runs/b", {"model": model_at(1)}) as manager:
        manager.save(1)
    out = cli("gather", tmp_path / "runs", tmp_path / "zoo", "--metric", "loss").out
    assert "min loss=0.2" in out and "no value of 'loss'" in out
    (model,) = json.loads((tmp_path / "zoo/model_info.json").read_text())["models"]
    assert (model["run"], model["step"], model["copied"]) == ("a", 20, ["a/config.yaml"])
    assert_same(safetensors.torch.load_file(tmp_path / "zoo" / model["file"]), model_at(20).state_dict())
    assert not cli.json("gather", tmp_path / "runs", tmp_path / "zoo", "--metric", "none", status=1)["models"]


def _save_sharded(rank, folder, file):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    state, mesh, sharded = torch.load(file), init_device_mesh("cpu", (3,)), {}
    for tensor in state.values():
        sharded.setdefault(tensor.data_ptr(), distribute_tensor(tensor, mesh, [Shard(tensor.dim() - 1)]))
    with distckpt.CheckpointManager(folder, {"model": {n: sharded[t.data_ptr()] for n, t in state.items()}}) as manager:
        manager.save(1)


def test_transformers_loads_an_export_of_a_sharded_tied_model(cli, tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 20, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=50, tie_word_embeddings=True, **sizes)).eval()
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "state.pth")
    run_ranks(3, _save_sharded, tmp_path / "run", tmp_path / "state.pth")
    tokens = torch.arange(12).view(2, 6)
    for limit in ("5GB", "4kB"):
        cli(
            "export", tmp_path / "run", tmp_path / "hf", "--config", tmp_path / "config.json", "--max-shard-size", limit
        )
        loaded, report = LlamaForCausalLM.from_pretrained(tmp_path / "hf", output_loading_info=True)
        assert not any(report.values())
        assert torch.equal(loaded(tokens).logits, model(tokens).logits)
        assert loaded.lm_head.weight is loaded.model.embed_tokens.weight


def _export_until_signalled(rank, number, *arguments):
    from distckpt.cli import display, main

    # The first report of progress comes in mid-write.
    display.progress = lambda action: nullcontext(lambda done, total: signal.raise_signal(number))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.argv = ["distckpt", "export", *map(str, arguments)]
    main()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_no_partial_output(run, tmp_path, number):
    (outcome,) = try_ranks(1, _export_until_signalled, number, run, tmp_path / "out")
    assert (outcome.status, outcome.error, list(tmp_path.iterdir())) == (128 + number, None, [run])


def _memory(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def _peak_of_export(rank, source, out):
    from distckpt.publish import export

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _memory("VmRSS")
    export(source, out, dtype="bfloat16")
    return _memory("VmHWM") - before


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="reads the peak from Linux's /proc")
def test_export_holds_one_tensor_at_a_time(tmp_path):
    state = {f"{layer}.weight": torch.full([1 << 23], float(layer)) for layer in range(12)}
    with distckpt.CheckpointManager(tmp_path / "run", {"model": state}) as manager:
        manager.save(1)
    (peak,) = run_ranks(1, _peak_of_export, tmp_path / "run", tmp_path / "out")
    assert peak < (32 + 128) << 20  # of 384 MB
    with safetensors.safe_open(tmp_path / "out/model.safetensors", "pt") as file:
        assert file.get_tensor("11.weight")[-1] == 11
