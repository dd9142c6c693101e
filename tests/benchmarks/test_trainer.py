"""The Trainer's benchmark, with a tiny model."""

import json
import os
import sys

import pytest
import torch.distributed as dist

from tests.support.ranks import run_ranks


def run_benchmark(rank, folder):
    from benchmarks import trainer
    from tests.integrations import trainers as t

    t.as_under_torchrun()
    t.gpt().save_pretrained(folder / "model")  # on rank 0
    dist.barrier()
    trainer.CONTEXT = t.LENGTH
    os.environ["TORCHELASTIC_RUN_ID"] = "test"
    dist.init_process_group = lambda _: None  # it exists
    sys.argv[1:] = [f"--model={folder}/model", "--saves=2", "--every=2", "--resumes=1", f"--folder={folder}"]
    sys.argv.append(f"--json={folder}/out.json")
    trainer.main()


@pytest.mark.slow
def test_it_measures_both_trainers_and_leaves_nothing_behind(tmp_path):
    run_ranks(2, run_benchmark, tmp_path, timeout=280)
    report = json.loads((tmp_path / "out.json").read_text())
    stalls, resumes = report["seconds"]["stall"], report["seconds"]["resume"]
    assert {name: len(values) for name, values in stalls.items()} == {"stock": 2, "distckpt": 2}
    assert report["ratios"]["resume"] == resumes["distckpt"][0] / resumes["stock"][0]
    assert not list(tmp_path.glob("trainer-*"))
