"""The examples of docs/ray.md."""

import os

import pytest

import distckpt
from tests.frameworks.ray.cluster import ROOT
from tests.frameworks.ray.job import listed
from tests.test_docs import blocks


def test_the_examples_run_and_pbts_new_learning_rate_takes_effect(cluster, tmp_path):
    cluster.call(run_examples, tmp_path)


def run_examples(folder):
    os.chdir(folder)
    page, names = ROOT / "docs/ray.md", {"__name__": "__main__"}
    for block in blocks(page.read_text().replace("<!-- run with ray -->", "")):
        exec(compile(block, str(page), "exec"), names)
    assert listed(names["result"]) == [20, 25]

    changed = 0
    for trial in names["results"]:
        assert trial.error is None and trial.metrics["step"] == 5
        first, last = trial.metrics_dataframe["config/lr"].iloc[[0, -1]]
        changed += first != last
        # SGD's last step shows the rate that it was taken with.
        before, after = (distckpt.open_checkpoint(each.path) for each, _ in trial.best_checkpoints[-2:])
        moved = before.read("model")["weight"] - after.read("model")["weight"]
        momentum = after.read("optimizer")["state"]["weight"]["momentum_buffer"]
        assert moved.norm() / momentum.norm() == pytest.approx(last, rel=0.01)
    assert changed
