"""Each field of torchtitan's checkpoint config keeps its meaning, or is refused before training."""

import gc
import inspect
import re
import shutil
import weakref
from dataclasses import fields
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torchdata.stateful_dataloader import StatefulDataLoader
from torchtitan.components.checkpointer import BaseCheckpointManager
from torchtitan.components.checkpointer import CheckpointManager as DcpManager
from torchtitan.config import ConfigManager

import distckpt
from distckpt import CheckpointNotFoundError, InvalidArgumentError, Preempted, StateMismatchError
from distckpt.integrations.torchtitan import CheckpointManager, internals
from distckpt.integrations.torchtitan.config import manager_options
from distckpt.publish import export
from tests.frameworks.torchtitan.jobs import assert_continues, digest_of, steps_in, train, weights_in
from tests.support.ranks import run_ranks
from tests.support.training import assert_same

HONOURED = """enable folder interval initial_load_path initial_load_model_only initial_load_in_hf
    initial_load_in_hf_quantized last_save_model_only last_save_in_hf export_dtype keep_latest_k load_step
    exclude_from_loading enable_first_step_checkpoint create_seed_checkpoint load_only async_mode"""


def test_torchtitan_has_no_field_or_hook_that_we_do_not_know():
    assert {field.name for field in fields(DcpManager.Config)} == set(HONOURED.split())
    assert BaseCheckpointManager.__abstractmethods__ == {
        name for name in vars(internals.CheckpointerHooks) if re.match("_(?!_|abc)", name)
    }


def test_torchdatas_private_names():
    loader = StatefulDataLoader(range(2))
    assert not internals.has_begun(loader)
    assert len(list(loader)) == 2 and internals.has_begun(loader)
    position = loader.state_dict()
    for state, batches in (position, 2), (internals.unfinished(position), 0):
        loader.load_state_dict(state)
        assert len(list(loader)) == batches


def test_the_manuals_example_has_a_flag_for_each_option_and_logs_no_credential(tmp_path, monkeypatch):
    page = (Path(__file__).parents[3] / "docs/torchtitan.md").read_text()
    (tmp_path / "my_configs.py").write_text(re.search(r"(?s)```python\n(.*?)```", page)[1])
    monkeypatch.syspath_prepend(tmp_path)
    flags = re.search(r"(?s)torchtitan.train (.*?)```", page)[1].replace("\\", "").split()
    config = ConfigManager().parse_args([*flags, "--checkpoint.mirror", "s3://key:secret@bucket/run"]).checkpoint
    options = inspect.signature(distckpt.CheckpointManager).parameters.keys() - {"directory", "state", "process_group"}
    assert manager_options(config).keys() == options
    assert manager_options(config)["snapshot_every"] == 1
    assert config.to_dict()["mirror"] == "s3://bucket/run"
    added = {field.name for field in fields(CheckpointManager.Config)} - set(HONOURED.split())
    assert {name for name in added if f"`{name}`" not in page} == set()


def when_to_save(rank, folder, stock):
    events, durable = [], {}

    def look(trainer):
        durable[trainer.step] = steps_in(folder / "run")

    flags = "--checkpoint.enable_first_step_checkpoint --checkpoint.interval 2 --checkpoint.async_mode disabled"
    flags += f" --checkpoint.keep_latest_k 2 --checkpoint.keep_every 4 --checkpoint.mirror {folder}/mirror/checkpoint"
    trace = train(
        folder / "run", flags, before_step=look, edit=lambda it: setattr(it.checkpoint, "on_event", events.append)
    )
    assert_continues(trace, stock, 0)
    assert (durable[2], durable[3], durable[7][-1]) == ([1], [1, 2], 6)
    assert steps_in(folder / "run") == [4, 6, 8]
    assert steps_in(folder / "mirror")[-1] == 8
    assert {1, 2, 4, 6, 8} <= {event.step for event in events}

    before = sorted((folder / "run/checkpoint").glob("step-*/*"))
    assert train(folder / "run", "--checkpoint.load_only --checkpoint.load_step 4", idle=True).first == stock.states[4]
    assert sorted((folder / "run/checkpoint").glob("step-*/*")) == before
    train(folder / "off", "--checkpoint.no-enable", idle=True)
    assert not (folder / "off/checkpoint").exists()
    with pytest.raises(Preempted, match="deadline"):
        train(folder / "late", "--checkpoint.deadline_seconds 0.001 --checkpoint.interval_seconds auto")


def test_when_it_saves_and_what_it_keeps(stock, tmp_path):
    run_ranks(2, when_to_save, tmp_path, stock)
    export(tmp_path / "run/checkpoint", tmp_path / "model.safetensors")
    weights = load_file(tmp_path / "model.safetensors")
    assert {name: digest_of(each) for name, each in weights.items()} == weights_in(stock.last)


def initial_loads(rank, folder, stock):
    dcp, ours = folder / "stock/checkpoint/step-6", folder / "whole/checkpoint"
    whole = "--checkpoint.no-initial-load-model-only"
    assert_continues(train(folder / "whole", f"--checkpoint.initial_load_path {dcp} {whole}"), stock, 6)
    # The run's own folder comes first.
    assert train(folder / "whole", f"--checkpoint.initial_load_path {dcp}").start == 8

    def start(flags):
        trace = train(folder / "new", f"--checkpoint.load_only {flags}", idle=True)
        return trace.start, trace.first

    for path, step in (dcp, 6), (ours, 8), (ours / "step-8", 8), (ours / "step-00000008", 8):
        assert start(f"--checkpoint.initial_load_path {path}") == (0, weights_in(stock.states[step]))
    assert start(f"--checkpoint.initial_load_path {ours} {whole}") == (8, stock.last)
    for path, step in (dcp, 6), (ours, 8):
        flags = f"--checkpoint.initial_load_path {path} {whole} --checkpoint.exclude_from_loading optimizer"
        assert start(flags) == (step, weights_in(stock.states[step]))

    flags = "--checkpoint.exclude_from_loading dataloader,optimizer --training.steps 9"
    trace = train(folder / "whole", flags)
    assert (trace.first, trace.batches) == (weights_in(stock.last), {9: stock.batches[1]})

    def add_a_layer(config):
        config.model_spec.model.layers.append(config.model_spec.model.layers[0])

    for path in dcp, ours:
        with pytest.raises(StateMismatchError):
            train(folder / "new", f"--checkpoint.initial_load_path {path}", edit=add_a_layer)


def test_initial_loads_and_exclusions(stock, tmp_path):
    run_ranks(2, initial_loads, tmp_path, stock)


def exclude(rank, folder, name):
    flags = "--lr_scheduler.total_steps 8 --checkpoint.no-last-save-model-only --training.steps"
    ends = []
    for ours in False, True:
        run = folder / f"{name}-{ours}"
        train(run, f"{flags} 1", ours=ours)
        trace = train(run, f"{flags} 3 --checkpoint.exclude_from_loading {name}", ours=ours)
        ends.append((trace.start, trace.batches, trace.last))
    return ends


@pytest.mark.parametrize("name", ["optimizer", "lr_scheduler", "train_state"])
def test_an_exclusion_trains_on_as_with_torchtitans_own_checkpointer(stock, tmp_path, name):
    theirs, ours = run_ranks(1, exclude, tmp_path, name)[0]
    assert ours == theirs


def edit_the_optimizer(rank, folder):
    def edit(config):
        config.optimizer.param_groups[0].optimizer_kwargs.update(lr=0.05, weight_decay=0.5)

    def settings(run, flags, **options):
        seen = {}

        def look(trainer):
            seen[trainer.step] = [trainer.optimizers.optimizers[0].param_groups[0][n] for n in ("lr", "weight_decay")]

        train(folder / run, f"--lr_scheduler.total_steps 8 {flags}", before_step=look, **options)
        return seen

    expected = settings("fresh", "--training.steps 5", edit=edit, ours=False)
    settings("run", "--training.steps 3")
    assert settings("run", "--training.steps 5", edit=edit) == {step: pytest.approx(expected[step]) for step in (4, 5)}


def test_edited_settings_apply_at_the_saved_place_in_the_schedule(stock, tmp_path):
    run_ranks(1, edit_the_optimizer, tmp_path)


def hugging_face(rank, folder, stock):
    flags = f"--checkpoint.initial_load_path {folder}/stock/checkpoint/step-8 --checkpoint.last_save_in_hf"
    flags += " --training.steps 1"
    for name in "theirs", "ours":
        train(folder / name, f"{flags} --checkpoint.export_dtype bfloat16", ours=name == "ours", idle=True)
    flags += f" --checkpoint.folder file://{folder}/remote --checkpoint.export_folder checkpoint"
    train(folder / "exact", flags, idle=True)
    flags = f"--checkpoint.initial_load_in_hf --checkpoint.initial_load_path {folder}/exact/checkpoint/step-1"
    assert train(folder / "new", f"{flags} --checkpoint.load_only", idle=True).first == weights_in(stock.last)


def test_the_last_save_and_the_initial_load_in_hugging_faces_format(stock, tmp_path):
    run_ranks(2, hugging_face, tmp_path, stock)
    (ours,), (theirs,) = ((tmp_path / name).glob("checkpoint/step-1/*.safetensors") for name in ("ours", "theirs"))
    assert_same(load_file(ours), load_file(theirs))
    assert load_file(ours)["model.layers.0.self_attn.q_proj.weight"].dtype == torch.bfloat16


def seed(rank, folder):
    flags = "--checkpoint.create_seed_checkpoint --debug.seed 7"
    train(folder / "theirs", flags, ours=False)
    train(folder / "ours", flags)
    expected = train(folder / "theirs", "--training.steps 2", ours=False)
    assert train(folder / "ours", "--training.steps 2").last == expected.last
    assert train(folder / "ours", "--checkpoint.load_step 0 --training.steps 2").first == expected.first
    assert train(folder / "unseeded", "--checkpoint.load_only", idle=True).first != expected.first


def test_a_seed_checkpoint(stock, tmp_path):
    run_ranks(1, seed, tmp_path)


def refusals(rank, folder):
    def must_not_train(trainer):
        raise AssertionError("it has begun to train")

    def without_adapter(config):
        config.model_spec.state_dict_adapter = None

    for flags, error, text in [
        ("--checkpoint.exclude_from_loading loader", InvalidArgumentError, "has only"),
        ("--checkpoint.last_save_in_hf", InvalidArgumentError, "state_dict_adapter"),
        ("--checkpoint.load_step 5", CheckpointNotFoundError, "5"),
        ("--checkpoint.load_step 0", CheckpointNotFoundError, "no seed checkpoint"),
        (f"--checkpoint.initial_load_path {folder}/absent", distckpt.CheckpointError, "absent"),
        (f"--checkpoint.folder {folder}/node-{rank}", InvalidArgumentError, "--checkpoint.export_folder"),
    ]:
        with pytest.raises(error, match=text):
            train(folder / "run", flags, before_step=must_not_train, edit=without_adapter)


def test_what_cannot_be_done_is_refused_before_training(stock, tmp_path):
    run_ranks(2, refusals, tmp_path)


def on_local_disks(rank, folder, stock):
    flags = f"--checkpoint.folder {folder}/node-{rank} --checkpoint.export_folder {folder}/shared"
    initial = f"--checkpoint.initial_load_path {folder}/stock/checkpoint/step-3 --checkpoint.no-initial-load-model-only"
    train(folder / "run", f"{flags} {initial} --training.steps 6 --lr_scheduler.total_steps 8")
    dist.barrier()
    if rank == 0:
        shutil.rmtree(folder / "node-0")
    assert_continues(train(folder / "run", flags), stock, 6)
    assert (folder / "shared/step-8/.metadata").exists()


def test_local_disks_of_which_one_is_lost(stock, tmp_path):
    run_ranks(2, on_local_disks, tmp_path, stock)


def watch_split_weights(rank, folder):
    copies, most = [], []

    def watch(trainer):
        if trainer.step == 1:
            name = "layers.0.attention.qkv_linear.wq.weight"
            model = trainer.model_parts[0]
            model.register_state_dict_post_hook(lambda _, state, *__: copies.append(weakref.ref(state[name])))
        assert not gc.isenabled()
        most.append(sum(copy() is not None for copy in copies))

    train(folder, "--checkpoint.snapshot_every 1 --checkpoint.interval 100", before_step=watch)
    return len(copies), max(most)


def test_copies_of_fused_weights_do_not_pile_up_although_torchtitan_turns_the_collector_off(stock, tmp_path):
    made, most = run_ranks(1, watch_split_weights, tmp_path / "run")[0]
    assert made >= 8 and most <= 1
