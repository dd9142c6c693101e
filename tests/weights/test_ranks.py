import gc
import os
import socket
import tempfile
import threading
from pathlib import Path

import fsspec
import psutil
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

import distckpt
from distckpt import CheckpointError, CheckpointNotFoundError, StateMismatchError, load_weights
from tests.support.ranks import run_ranks
from tests.weights.models import assert_same, net, saved, sharded


def own_disk(rank, root):
    """Each rank works in a folder of its own, where the same relative path means another file."""
    for name in "", "tmp":
        (root / str(rank) / name).mkdir(exist_ok=True)
    os.chdir(root / str(rank))
    tempfile.tempdir = str(root / str(rank) / "tmp")
    return root / str(rank)


def from_one_holder(rank, root, wrap):
    disk = own_disk(rank, root)
    socket.gethostname = lambda: "ab"[rank % 2]
    if rank == 1:
        torch.save({"model": net(7).state_dict(), "ema": {"x": torch.ones(5_000_000)}}, "weights.pth")
    model = net(rank)
    report = load_weights(wrap(model), disk / "weights.pth")
    assert_same(model, net(7))
    inodes = [path.stat().st_ino for path in disk.glob("tmp/distckpt-*/*")]
    if rank == 2:  # long after the rank that received the file for this host is done with it
        assert report.extras["ema"]["x"].sum() == 5_000_000
    del report
    gc.collect()
    assert not list(disk.glob("tmp/distckpt-*"))
    return inodes


@pytest.mark.parametrize("wrap", [nn.parallel.DistributedDataParallel, sharded])
def test_ranks_without_the_file_get_it_once_per_host_from_any_holder(tmp_path, wrap):
    first, holder, second = run_ranks(3, from_one_holder, tmp_path, wrap)
    assert (len(first), holder, second) == (1, [], first)


def from_spread_folders(rank, root):
    disk, source = own_disk(rank, root), sharded(net(7))
    dcp.save({"model": source.state_dict()}, checkpoint_id=disk / "dcp")
    with distckpt.CheckpointManager(disk / "run", {"model": source}, copies=1) as manager:
        manager.save(1)
    assert len(list(disk.glob("dcp/*.distcp"))) == len(list(disk.glob("run/*/*.safetensors"))) == 1
    for name in "dcp", "run":
        load_weights(model := net(rank), disk / name)
        assert_same(model, net(7))


def test_folders_that_are_spread_over_nodes_come_together(tmp_path):
    run_ranks(2, from_spread_folders, tmp_path)


def tied_and_column_sharded(rank, path):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Embedding(1, 5), nn.Linear(5, 1), nn.Linear(6, 3))
        model[1].weight = model[0].weight
        return model

    model, mesh = build(1), init_device_mesh("cpu", (2,))
    fully_shard(model[2], mesh=mesh, shard_placement_fn=lambda parameter: Shard(parameter.ndim - 1))
    fully_shard(model, mesh=mesh)
    if rank == 0:
        save_file({name: value for name, value in build(7).state_dict().items() if name != "1.weight"}, path)
    load_weights(model, path)
    assert_same(model, build(7))


def test_fsdp2_with_tied_weights_empty_shards_and_sharded_columns(tmp_path):
    run_ranks(2, tied_and_column_sharded, tmp_path / "a")


def from_url(rank, root, url):
    os.environ["TORCH_HOME"] = str(own_disk(rank, root))
    load_weights(model := net(rank), url)
    assert_same(model, net(7))


def test_a_url_is_fetched_once(tmp_path, server):
    server.files["/a.pth"] = saved(net(7).state_dict())
    run_ranks(3, from_url, tmp_path, f"{server.url}/a.pth")
    assert len(server.requests) == 1


def beside_a_manager(rank, root, url):
    model = net(rank)
    with distckpt.CheckpointManager(root / "run", {"model": model}) as manager:
        manager.resume()
        load_weights(model, root / "a.pth")
        manager.save(1)
        assert manager.load(url) == 9
        assert_same(model, net(8))
        manager.wait()
        load_weights(model, root / "run")
        assert_same(model, net(7))


def test_loads_work_inside_an_open_manager(tmp_path, server):
    torch.save(net(7).state_dict(), tmp_path / "a.pth")
    server.files["/b.pth"] = saved({"model": net(8).state_dict(), "step": 9})
    run_ranks(2, beside_a_manager, tmp_path, f"{server.url}/b.pth")
    assert server.requests == ["/b.pth"]


def test_files_folders_and_runs_in_s3(s3_url):
    model, url = net(7), s3_url
    with distckpt.CheckpointManager(f"{url}/run", {"model": model}) as manager:
        manager.save(1)
    fsspec.filesystem("s3", skip_instance_cache=True).pipe(
        f"{url}/folder/pytorch_model.bin", saved(net(8).state_dict())
    )
    for name, seed in ("folder", 8), ("run", 7), ("folder/pytorch_model.bin", 8):
        load_weights(model, f"{url}/{name}")
        assert_same(model, net(seed))
    with pytest.raises(CheckpointNotFoundError):
        load_weights(model, f"{url}/absent.pth")


def failures(rank, root):
    disk, model = own_disk(rank, root), net(rank, classes=3 + rank)
    with pytest.raises(CheckpointNotFoundError, match="No rank has"):
        load_weights(model, "weights.pth")
    torch.save(net(7).state_dict(), "weights.pth")
    with pytest.raises(StateMismatchError, match="rank 1"):
        load_weights(model, "weights.pth")
    torch.save(net(7 + rank).state_dict(), "weights.pth")
    with pytest.raises(CheckpointError, match=r"differs between rank 0 and rank 1.*collective=False"):
        load_weights(model, "weights.pth", strict=False)
    padded = {"a": torch.zeros(500_000), "b": torch.zeros(500_000)}
    padded["b"][-12_000] = rank  # between two samples
    torch.save({"model": net(7).state_dict(), **padded}, "large.pth")
    with pytest.raises(CheckpointError, match="differs between"):
        load_weights(model, "large.pth", strict=False)
    if rank == 1:
        Path("weights.pth").unlink()
        (disk / "tmp").rename(disk / "gone")
    with pytest.raises(CheckpointError, match="rank 1"):
        load_weights(model, disk / "weights.pth", strict=False)
    assert_same(model, net(rank, classes=3 + rank))
    if rank == 0:
        load_weights(model, "weights.pth", collective=False)
        assert_same(model, net(7))


def test_failures_reach_all_ranks_before_any_changes(tmp_path):
    run_ranks(2, failures, tmp_path)


def extra_memory(rank, path, write):
    def build(value):
        return nn.ParameterList(torch.full((2_000_000,), value) for _ in range(24))

    write(build(1.0).state_dict(), path)
    model, process, done = build(0.0), psutil.Process(), threading.Event()
    load_weights(nn.ParameterList([torch.zeros(2_000_000)]), path, strict=False)  # imports are not the load's cost
    sizes = [process.memory_info().rss]

    def watch():
        while not done.wait(0.002):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch).start()
    try:
        load_weights(model, path)
    finally:
        done.set()
    assert all(parameter.eq(1).all() for parameter in model)
    assert len(sizes) > 3
    return max(sizes) - sizes[0]


@pytest.mark.parametrize("write", [torch.save, save_file])
def test_loading_192_mb_needs_the_memory_of_a_few_8_mb_tensors(tmp_path, write):
    assert run_ranks(1, extra_memory, tmp_path / "a", write)[0] < 48e6
    (tmp_path / "a").unlink()


def from_a_run_in_a_store(rank, root):
    os.environ["TORCH_HOME"] = str(own_disk(rank, root))
    alone = torch.distributed.new_group([0])
    if rank == 0:  # no other process can reach this store
        with distckpt.CheckpointManager("memory://run", {"model": net(7)}, process_group=alone) as manager:
            manager.save(1)
    load_weights(model := sharded(net(rank)), "memory://run")
    assert_same(model, net(7))


def test_a_run_in_an_object_store_is_read_by_one_rank(tmp_path):
    run_ranks(2, from_a_run_in_a_store, tmp_path)
