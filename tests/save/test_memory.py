"""The staging buffer: prepared beforehand, the size of a rank's share, and bounded when that does not fit."""

import errno
import logging
import os
import time
import weakref

import pytest
import torch

from distckpt import CheckpointError, CheckpointManager, list_checkpoints, open_checkpoint
from distckpt.save import memory
from distckpt.save.copies import ShardCopy
from tests.support.ranks import run_ranks
from tests.support.training import assert_same

MB = 1 << 20


def big_state():
    generator = torch.Generator().manual_seed(0)
    shapes = {"rows": (3000, 1000), "one long row": (1, 2_000_000), "transposed": (700, 900), "scalar": ()}
    weights = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return {"weights": {**weights, "transposed": weights["transposed"].t(), "bytes": torch.ones(77, dtype=torch.int8)}}


def save_with_little_memory(rank, folder):
    memory.available_memory = lambda: 16 * MB
    warnings = []
    logging.getLogger("distckpt").addFilter(lambda record: warnings.append(record.getMessage()))
    state = big_state()
    with CheckpointManager(folder / str(rank), state, overlap=True) as manager:
        for step in (1, 2):
            manager.save(step)
            for tensor in state["weights"].values():
                tensor += 1
        return manager._checkpointer.stager.buffer.nbytes, warnings


def test_a_share_that_does_not_fit_is_streamed_with_one_warning(tmp_path):
    (held, warnings), (_, others) = run_ranks(2, save_with_little_memory, tmp_path)
    assert held < 2.1 * MB
    assert len(warnings + others) == 1
    assert "16.8 MB are available" in warnings[0]
    expected = big_state()["weights"]
    for step in (1, 2):
        for disk in "01":  # the copies were streamed too
            assert_same(open_checkpoint(tmp_path / disk, step).read("weights"), expected)
        expected = {name: tensor + 1 for name, tensor in expected.items()}


@pytest.mark.parametrize("available", [16 * MB, 1 << 40])
@pytest.mark.parametrize("culprit", ["copy", "write"])
def test_a_failure_in_mid_save_leaves_nobody_waiting(tmp_path, monkeypatch, available, culprit):
    def fail(*_):
        raise OSError(errno.ENOSPC, "out of luck")

    monkeypatch.setattr(memory, "available_memory", lambda: available)
    with CheckpointManager(tmp_path, big_state()) as manager:
        manager.save(1, blocking=True)
        with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="out of luck"):
            patch.setattr(*((ShardCopy, "run") if culprit == "copy" else (os, "pwrite")), fail)
            manager.save(2, blocking=True)
        manager.save(3)
    assert [info.step for info in list_checkpoints(tmp_path)] == [1, 3]


def test_the_buffer_is_ready_before_the_first_save_and_is_used_again(tmp_path):
    model = torch.nn.Linear(1000, 1000, bias=False)
    optimizer = torch.optim.AdamW(model.parameters())
    with CheckpointManager(tmp_path, {"model": model, "optimizer": optimizer}) as manager:
        buffer = manager._checkpointer.stager.buffer
        manager.resume()
        assert buffer.nbytes == 0
        model(torch.ones(1000)).sum().backward()
        optimizer.step()
        wait_until(lambda: buffer.nbytes >= 12e6)
        prepared = [slab.address for slab in buffer.slabs]
        for step in (1, 2):
            manager.save(step)
            assert [slab.address for slab in buffer.slabs] == prepared
            assert 12e6 < buffer.nbytes < 12.1e6


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/task", {"job/memory.max": 1000, "job/memory.current": 700, "job/memory.stat": "inactive_file 50",
                          "job/task/memory.max": "max", "job/task/memory.current": 1, "job/task/memory.stat": ""}),
        ("5:cpu:/x\n4:memory:/hidden/by/the/container", {"memory/memory.limit_in_bytes": 1000,
                          "memory/memory.usage_in_bytes": 700, "memory/memory.stat": "total_inactive_file 50"}),
    ],
)  # fmt: skip
def test_the_limit_of_any_enclosing_cgroup_counts(tmp_path, membership, files):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n" if text else "")
    assert list(memory._cgroup_headroom(tmp_path, tmp_path / "membership")) == [350]


def test_the_buffer_grows_with_each_optimizer_that_takes_its_first_step(tmp_path):
    models = [torch.nn.Linear(1000, 1000, bias=False) for _ in range(2)]
    optimizers = [torch.optim.AdamW(model.parameters()) for model in models]
    with CheckpointManager(tmp_path, {"models": models, "optimizers": optimizers}) as manager:
        for model, optimizer, nbytes in zip(models, optimizers, (16e6, 24e6), strict=True):
            model(torch.ones(1000)).sum().backward()
            optimizer.step()
            wait_until(lambda nbytes=nbytes: manager._checkpointer.stager.buffer.nbytes > nbytes)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_closing_frees_the_buffer_but_never_empties_it_under_a_reader(tmp_path):
    with CheckpointManager(tmp_path, big_state()) as manager:
        manager.save(1, blocking=True)
        view = manager._checkpointer.stager.buffer.slabs[0].memory[:MB]  # as a writer has that Ctrl-C left behind
        staged, pages = bytes(view), weakref.ref(view.obj)
    assert any(staged) and view == staged
    del view
    wait_until(lambda: pages() is None)


def use_freed_memory(rank, folder):
    state = {"weights": torch.ones(1 << 16)}
    with CheckpointManager(folder, state) as manager:
        manager.save(1, blocking=True)
        state["weights"].untyped_storage().resize_(0)
        for call in (lambda: manager.save(2, blocking=True), manager.resume):
            with pytest.raises(CheckpointError, match="freed"):
                call()
    with CheckpointManager(folder, state) as manager, pytest.raises(CheckpointError, match="freed"):
        manager.load(folder)


def test_a_tensor_whose_memory_was_freed_is_an_error_and_no_crash(tmp_path):
    run_ranks(2, use_freed_memory, tmp_path)


def test_a_cgroups_page_cache_gives_way_unless_it_is_mapped(tmp_path):
    files = {"memory.max": 1000, "memory.current": 1000, "membership": "0::/"}
    for name, text in {**files, "memory.stat": "inactive_file 50\nactive_file 700\nfile_mapped 100"}.items():
        (tmp_path / name).write_text(f"{text}\n")
    assert list(memory._cgroup_headroom(tmp_path, tmp_path / "membership")) == [650]
