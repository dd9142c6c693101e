"""Real kills, against the run that nothing disturbs."""

import pytest

from tests.launcher.jobs import running
from tests.snapshots.jobs import SNAPSHOTS, Crash, Loop, keepers_of, records, train, written
from tests.support.faults import steps_in
from tests.support.ranks import run_ranks, try_ranks


def fail():
    raise RuntimeError("out of luck")


def resumed_steps(record):
    return [each["first"] for each in records(record) if "first" in each]


@pytest.mark.parametrize(
    ("loop", "overlap"),
    [
        (Loop("ddp"), False),
        (Loop("fsdp"), True),
        pytest.param(Loop("ddp"), True, marks=pytest.mark.slow),
        pytest.param(Loop("fsdp"), False, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_crash_costs_one_step(tmp_path, launcher, oracle, loop, overlap):
    run, record, launchers, options = tmp_path / "run", tmp_path / "record", [launcher.pid] * 2, {"overlap": overlap}
    for crash in (Crash(3, (1,)), Crash(5, (0, 1)), Crash(7, (0,), how=fail)):
        try_ranks(2, train, run, loop, options, crash, launchers, record)
        assert written(run) == []  # it is in memory
    results = run_ranks(2, train, run, loop, options, None, launchers, record)

    assert resumed_steps(record) == [0, 2, 4, 6]
    assert [digest for _, digest in results] == oracle(loop)
    assert steps_in(run) == [8]
    assert not list(run.glob("*snapshots*"))
    assert not running(keepers_of(launcher.pid))


def test_none_falls_inside_an_accumulation_and_a_skipped_step_counts(tmp_path, launcher, oracle):
    loop = Loop(accumulate=3, overflows=(1, 4, 5))
    run, record, launchers = tmp_path / "run", tmp_path / "record", [launcher.pid] * 2
    for crash in (Crash(2, (0,), inside=True), Crash(5, (1,)), Crash(6, (1,), inside=True)):
        try_ranks(2, train, run, loop, {}, crash, launchers, record)
    results = run_ranks(2, train, run, loop, {}, None, launchers, record)
    assert resumed_steps(record) == [0, 1, 4, 5]
    assert [digest for _, digest in results] == oracle(loop)


def test_ranks_without_a_launcher_leave_the_snapshot_in_the_run_folder(tmp_path, oracle):
    loop, options = Loop("fsdp"), {"every": 3}
    try_ranks(2, train, tmp_path, loop, options, Crash(6))
    results = run_ranks(2, train, tmp_path, loop, options)  # at once, so it must wait for the keepers
    assert results == [(5, digest) for digest in oracle(loop)]
    assert steps_in(tmp_path) == [3, 6, 8]
    assert not (tmp_path / SNAPSHOTS).exists()
