"""`distckpt report`, on runs whose processes were really killed."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from tests.monitor.jobs import RECORDS, advance, train, train_and_end, wait_for_record
from tests.support.faults import Job, die, flip, saved
from tests.support.ranks import try_ranks


def fail():
    raise FloatingPointError("[red]loss\x1b[2J is nan")


def preempt():
    os.kill(os.getpid(), signal.SIGTERM)


def rows(report, *names):
    return [tuple(attempt[name] for name in names) for attempt in report["attempts"]]


@pytest.fixture(scope="module")
def _troubled(tmp_path_factory):
    run = tmp_path_factory.mktemp("troubled") / "run"
    try_ranks(1, train_and_end, run, 4, die)
    try_ranks(1, train_and_end, run, 17, die)
    try_ranks(2, train_and_end, run, 25, die, 1)
    try_ranks(1, train_and_end, run, 33, fail)
    try_ranks(1, train_and_end, run, 41, preempt)
    train(run, 50)
    return run


@pytest.fixture
def troubled(_troubled, tmp_path):
    return shutil.copytree(_troubled, tmp_path / "$x^{$ 検査")


def test_each_attempt_and_the_sums(cli, troubled):
    report = cli.json("report", troubled)
    assert rows(report, "number", "world_size", "from_step", "last_step", "ending", "steps_redone") == [
        (1, 1, 0, 4, "killed", 4),
        (2, 1, 0, 17, "killed", 7),
        (3, 2, 10, 25, "peer_lost", 5),
        (4, 1, 20, 33, "error", 3),
        (5, 1, 30, 42, "preempted", 0),
        (6, 1, 42, 50, "closed", None),
    ]
    assert (report["restarts"], report["steps_redone"], report["saves"], report["complete"]) == (5, 19, 6, True)
    assert 0 < report["down_seconds"] < report["lost_to_failures_seconds"] < report["wall_seconds"]
    assert {each["kind"] for each in report["alternatives"]} == {"every", "snapshot_every"}

    text = cli("report", troubled).out
    assert "with 5 restarts and 19 steps redone" in text and "Attempt 3: rank 1 died" in text
    assert r"Attempt 4: FloatingPointError: [red]loss\x1b[2J is nan" in text


def test_without_the_record_the_manifests_tell_what_they_can(cli, troubled):
    shutil.rmtree(troubled / RECORDS)
    report = cli.json("report", troubled)
    assert rows(report, "from_step", "last_step") == [(0, 10), (10, 20), (20, 30), (30, 42), (42, 50)]
    assert report["restarts"] == 4 and not report["complete"]
    assert report["steps_redone"] is report["lost_to_saves_seconds"] is report["lost_to_failures_seconds"] is None
    assert "left no record" in cli("report", troubled).out


def test_a_damaged_record_is_left_out(cli, troubled):
    flip(sorted((troubled / RECORDS).glob("*.json"))[2])
    assert "Leaving out the record" in cli("report", troubled).err
    report = cli.json("report", troubled)
    assert rows(report, "steps_redone")[1:4] == [(7,), (None,), (3,)] and report["restarts"] == 5


def test_a_run_of_format_1(cli):
    report = cli.json("report", Path(__file__).parents[1] / "format/fixtures/v1/ddp")
    assert (report["restarts"], report["steps_redone"], report["step"]) == (0, 0, 7)


def test_a_live_run(cli, tmp_path):
    with Job(tmp_path, every=10) as job:
        advance(job, job.resume(), 3)
        wait_for_record(tmp_path, 3)
        assert rows(cli.json("report", tmp_path), "last_step", "ending") == [(3, "running")]
        assert "At step 3" in cli("report", tmp_path).out


def test_a_rollback_within_one_process_is_no_restart(cli, tmp_path):
    with Job(tmp_path, every=10) as job:
        advance(job, job.resume(), 25)
        advance(job, job.resume(10), 30)
    report = cli.json("report", tmp_path)
    assert (report["restarts"], report["steps_redone"], report["saves"]) == (0, 15, 4)


def test_a_bucket(cli, s3_url):
    try_ranks(1, train_and_end, s3_url, 14, die)
    train(s3_url, 20)
    assert rows(cli.json("report", s3_url), "ending", "steps_redone") == [("killed", 4), ("closed", None)]


def test_a_resume_from_a_snapshot(cli, tmp_path):
    try_ranks(1, train_and_end, tmp_path, 18, die, 0, {"snapshot_every": 4})
    events = []
    train(tmp_path, 25, snapshot_every=4, on_event=events.append)
    assert [(event.kind, event.step) for event in events] == [("resumed", 16), ("saved", 20), ("saved", 25)]
    assert (events[0].details["tier"], events[0].details["restarts"]) == ("snapshot", 1)
    report = cli.json("report", tmp_path)
    assert rows(report, "source", "from_step", "steps_redone") == [("start", 0, 2), ("snapshot", 16, None)]
    assert report["restarts_from_snapshots"] == 1 and report["snapshots"] > 0
    assert "16 (snapshot) to 25" in cli("report", tmp_path).out


def test_nothing_to_report_is_an_error_and_makes_no_folder(cli, tmp_path):
    assert "does not exist" in cli.error("report", tmp_path / "typo")
    assert "no checkpoint and no record" in cli.error("report", tmp_path)
    assert "--plot takes" in cli.error("report", tmp_path, "--plot", tmp_path / "plot.txt", status=2)
    assert not os.listdir(tmp_path)


def test_the_plot_needs_its_extra(cli, tmp_path, monkeypatch):
    saved(tmp_path, 1)
    monkeypatch.delitem(sys.modules, "distckpt.monitor.plot", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.axes", None)
    assert "pip install 'distckpt[plot]'" in cli.error("report", tmp_path, "--plot", tmp_path / "plot.png")


def test_the_plot_has_the_steps_the_saves_and_the_crashes(cli, troubled, tmp_path, monkeypatch):
    from distckpt.monitor import plot

    figures, draw = [], plot.draw
    monkeypatch.setattr(plot, "draw", lambda *args: figures.append(draw(*args)) or figures[0])
    assert cli.json("report", troubled, "--plot", tmp_path / "plot.png")["restarts"] == 5
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    steps = {line.get_label(): list(line.get_ydata()) for line in figures[0].axes[0].lines}
    assert (steps["checkpoint"], steps["preempted"]) == ([10, 20, 30, 40, 42, 50], [42])
    assert steps["crash"] == [4, 17, 25, 33]
