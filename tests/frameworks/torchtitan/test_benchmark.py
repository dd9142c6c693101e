"""torchtitan's benchmark, with a tiny model."""

import json
import os
import statistics
import sys
from unittest import mock

import torch.distributed as dist

from benchmarks import titan
from tests.support.ranks import run_ranks


def run_benchmark(rank, folder):
    os.environ.update(TORCHELASTIC_RUN_ID="test", RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    sys.argv[1:] = ["--tiny", "--saves=2", f"--folder={folder}", f"--json={folder}/out.json"]
    with mock.patch.object(dist, "init_process_group"):  # it exists
        titan.main()


def test_it_measures_both_checkpointers_and_leaves_nothing_behind(tmp_path):
    run_ranks(2, run_benchmark, tmp_path)
    report = json.loads((tmp_path / "out.json").read_text())
    theirs, ours = (report["seconds"]["stall"][name] for name in ("torchtitan async", "distckpt"))
    assert len(theirs) == len(ours) == 2
    assert report["ratios"]["distckpt"] == statistics.median(ours) / statistics.median(theirs)
    assert not list(tmp_path.glob("titan-*"))
