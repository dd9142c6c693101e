"""The benchmark runs under torchrun at a tiny size, and refuses a contender that restores wrong values."""

import json
import os
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import pytest
import torch

from tests.support.ranks import run_ranks

ROOT = Path(__file__).parents[2]
CONTENDERS = ["floor", "distckpt", "floor-copies", "distckpt-copies", "torch.save", "dcp-tuned", "torchsnapshot"]
CONTENDERS += ["torch_checkpointing"]

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc"),
    pytest.mark.skipif(torch.__version__ < "2.9", reason="the tuned peer needs DCP's DefaultStager"),
]


@pytest.mark.slow
def test_a_tiny_run_measures_every_contender_and_judges_the_targets(tmp_path):
    from benchmarks.report import markdown

    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command += ["--nproc-per-node", "2", "-m", "--", "benchmarks", "gpt2", "--tiny", "--repeats", "1"]
    command += ["--device", "cpu", "--folder", tmp_path / "data", "--json", tmp_path / "out.json", "--only"]
    run = subprocess.run(command + CONTENDERS, cwd=ROOT, capture_output=True, text=True, timeout=240)
    assert run.returncode == 0, run.stderr

    report = json.loads((tmp_path / "out.json").read_text())
    results = report["results"]["gpt2"]
    assert list(results) == CONTENDERS
    for name, figures in results.items():
        copies = 2 if name.endswith("-copies") else 1
        assert copies <= figures["written"][0] / figures["state"][0] < 1.3 * copies, name
        assert len(figures["stall"]) == len(figures["resume"]) == 1, name
    assert "broadcast" in results["distckpt"]

    targets = [(one["contender"], one["figure"], one["against"]) for one in report["targets"] if not one["guard"]]
    assert ("distckpt", "resume", "floor") in targets and ("distckpt-copies", "durable", "floor-copies") in targets
    (target,) = [one for one in report["targets"] if one["figure"] == "resume" and one["against"] == "dcp-tuned"]
    assert target["ratio"] == results["distckpt"]["resume"][0] / results["dcp-tuned"]["resume"][0]
    assert target["met"] == (target["ratio"] <= 0.7)
    assert markdown(report).split("### Targets")[1] in run.stdout
    assert not list((tmp_path / "data").iterdir())


class _CountingJob:
    """Stands for the ranks: it notes each trial, and returns as many samples as that asks for."""

    world = 2

    def __init__(self):
        self.resumes = []

    def run(self, measure, trial, *arguments, world=None):
        if arguments:
            self.resumes.append(trial.contender)
            return {"resume": [1.0], "download": [1.0]}
        figures = {f"{each.contender}/{name}": [1.0] * each.repeats for each in trial for name in ("stall", "durable")}
        return figures | {"digest": [""]}

    def barrier(self):
        pass


def test_every_target_gets_15_samples_and_resumes_alternate(tmp_path):
    from benchmarks.schedule import Schedule
    from benchmarks.targets import TARGETS

    options = Namespace(targets=True, only=None, repeats=None, tiny=False, no_resume=False, batch=(1, 8))
    for target in TARGETS:
        job = _CountingJob()
        results = Schedule(job, target.case, str(tmp_path / "data"), options).measure()
        assert [len(results[name][target.figure]) for name in (target.contender, target.peer)] == [15, 15], target
        if target.figure == "resume":
            pair = [name for name in job.resumes if name in (target.contender, target.peer)]
            assert all(first != second for first, second in zip(pair[::2], pair[1::2], strict=True)), target


def _resume_the_step_before(rank, folder):
    from benchmarks import trials
    from benchmarks.cases import CASES
    from benchmarks.contenders.peers import TorchSave

    os.environ["LOCAL_WORLD_SIZE"] = "1"
    TorchSave.tidy = lambda self, step: None
    trial, device = trials.Trial(CASES["gpt2"].tiny(), "torch.save", folder, 1, (1, 8)), torch.device("cpu")
    (digest,) = trials.saves(trial, device)["digest"]
    trials.resume(trial, device, "resume", digest)
    os.replace(f"{folder}/1/state.pt", f"{folder}/2/state.pt")
    with pytest.raises(RuntimeError, match="restored wrong values"):
        trials.resume(trial, device, "resume", digest)


def test_stale_values_fail_the_run(tmp_path):
    run_ranks(1, _resume_the_step_before, str(tmp_path))
