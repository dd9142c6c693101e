"""The benchmark beside DeepSpeed's own checkpoints, with a tiny model."""

import json
import subprocess
import sys
from pathlib import Path


def test_it_measures_both_and_leaves_nothing_behind(tmp_path):
    options = [
        "--tiny",
        "--stages=3",
        "--saves=1",
        "--resumes=1",
        f"--folder={tmp_path}",
        f"--json={tmp_path}/out.json",
    ]
    command = [sys.executable, "-m", "benchmarks.deepspeed_zero", *options]
    table = subprocess.check_output(command, cwd=Path(__file__).parents[3], text=True, timeout=280)
    figures = json.loads((tmp_path / "out.json").read_text())["zero3"]
    assert (
        f"| 3 | resume | {figures['resume']['deepspeed'][0]:.3f} s | {figures['resume']['distckpt'][0]:.3f} s" in table
    )
    assert figures["one rank"].keys() == {"distckpt", "takeover", "conversion", "universal"}
    assert [path.name for path in tmp_path.iterdir()] == ["out.json"]
