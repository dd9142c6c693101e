"""The check's round trip on each GPU."""

import tempfile

import torch

from distckpt.check import check_on, gpus, hosts
from distckpt.comm import Cluster
from distckpt.save import cuda
from tests.support.cuda import memory_limit, needs_stand_in, run_on_cuda


def check(rank, folder):
    hosts._COPY_BYTES, gpus._ROWS, tempfile.tempdir = 1 << 20, 20, str(folder)
    with Cluster.join(None, 100) as cluster:
        return check_on(cluster, folder / "run", size=1_000_000), torch.cuda.device_count()


def test_the_ranks_share_out_the_gpus_and_leave_nothing_behind(tmp_path):
    (report, count), (other, _) = run_on_cuda(2, check, tmp_path)
    assert report == other and report.ok
    assert {each.name for each in report.findings["gpus"]} == {f"cuda:{index}" for index in range(count)}
    for finding in report.findings["gpus"]:
        assert finding.status == "ok" and "come back bit for bit" in finding.text
        assert list(finding.values) == [f"{way}_stall_seconds" for way in ("save", "save_with_overlap", "snapshot")]
    assert not [path for path in tmp_path.iterdir() if "distckpt" in path.name or path.name == "run"]


def check_with_copies_that_stop_arriving(rank, folder):
    """The first into each memory arrives, so the save's own check passes."""
    copy_all, seen = cuda.copy_all, []

    def copy_once(targets, sources):
        if not any(targets is each for each in seen):
            seen.append(targets)
            copy_all(targets, sources)

    cuda.copy_all = copy_once
    return check(rank, folder)[0]


def test_other_bytes_fail_the_check(tmp_path):
    [report] = run_on_cuda(1, check_with_copies_that_stop_arriving, tmp_path)
    assert not report.ok
    assert {each.text for each in report.findings["gpus"]} == {"after a save: the state came back with other bytes"}


def check_a_full_gpu(rank, folder):
    with memory_limit(1000):
        return check(rank, folder)[0]


@needs_stand_in
def test_a_full_gpu_is_only_a_warning(tmp_path):
    [report] = run_on_cuda(1, check_a_full_gpu, tmp_path)
    assert report.ok and {each.status for each in report.findings["gpus"]} == {"warning"}
