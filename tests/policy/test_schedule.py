"""When to save and when to stop."""

import json
import math
from dataclasses import asdict
from datetime import timedelta
from itertools import permutations

import pytest

from distckpt.policy import RankStatus, Schedule

MINUTE = Schedule(timedelta(minutes=1))


def test_an_interval_in_steps_ignores_the_clock():
    assert [step for step in range(1, 10) if Schedule(4).due(step)] == [4, 8]
    assert not Schedule(4).decide([RankStatus(since_save=1e9)]).save
    assert not MINUTE.due(60)


def test_a_save_by_the_clock_waits_until_no_rank_is_writing():
    assert not MINUTE.decide([RankStatus(since_save=59), RankStatus(since_save=58)]).save
    assert MINUTE.decide([RankStatus(since_save=59), RankStatus(since_save=60)]).save
    assert not MINUTE.decide([RankStatus(since_save=600), RankStatus(since_save=600, busy=True)]).save


@pytest.mark.parametrize(
    ("statuses", "stop"),
    [
        ([RankStatus(request="save")], None),
        ([RankStatus(signal="SIGUSR1")], "SIGUSR1"),
        ([RankStatus(signal="SIGUSR1"), RankStatus(signal="SIGTERM", seconds_left=0)], "SIGTERM"),
        ([RankStatus(seconds_left=-5), RankStatus(seconds_left=1e6, request="save")], "deadline"),
        ([RankStatus(signal="SIGTERM"), RankStatus(request="stop")], "request"),
    ],
)
def test_one_rank_is_enough_in_any_order_even_behind_a_busy_disk(statuses, stop):
    received = [RankStatus(**json.loads(json.dumps(asdict(status)))) for status in [*statuses, RankStatus(busy=True)]]
    (decision,) = {MINUTE.decide(order) for order in permutations(received)}
    assert (decision.save, decision.stop) == (True, stop)


@pytest.mark.parametrize("step_seconds", [0.001, 0.02, 3, 200])
@pytest.mark.parametrize("save_seconds", [0.1, 100])
@pytest.mark.parametrize("busy", [False, True])
def test_the_last_save_ends_before_the_deadline_but_not_long_before(step_seconds, save_seconds, busy):
    left, calls = 1000.0, 1
    while True:
        left -= calls * step_seconds
        status = RankStatus(0, step_seconds, calls, busy, seconds_left=left, total_seconds=save_seconds)
        decision = Schedule(10**9).decide([status])
        if decision.stop:
            break
        calls = decision.calls_to_next_vote
    saving = save_seconds * (1 + busy)
    assert saving + 5 < left < 2 * (saving + step_seconds) + 15


def test_until_a_save_is_measured_the_deadline_goes_by_its_size():
    assert MINUTE.decide([RankStatus(seconds_left=300, nbytes=10**9)]).stop is None
    assert MINUTE.decide([RankStatus(seconds_left=300, nbytes=10**11)]).stop == "deadline"
    assert MINUTE.decide([RankStatus(seconds_left=300, nbytes=10**11, total_seconds=20)]).stop is None


def test_the_deadline_leaves_time_for_the_mirror_measured_or_not():
    def stop(**mirror):
        return MINUTE.decide([RankStatus(seconds_left=300, nbytes=10**11, total_seconds=20, **mirror)]).stop

    assert [stop(), stop(mirrored=True)] == [None, "deadline"]
    assert [stop(mirrored=True, upload_seconds=100, uploading=busy) for busy in (False, True)] == [None, "deadline"]


def test_votes_spread_out_gradually_to_one_a_second_and_close_up_at_once():
    gaps = [1]
    for seconds in [None, *[0.02] * 7, 2.0]:
        statuses = [RankStatus(call_seconds=seconds, calls=gaps[-1]), RankStatus(calls=gaps[-1])]
        gaps.append(MINUTE.decide(statuses).calls_to_next_vote)
    assert gaps == [1, 1, 2, 4, 8, 16, 32, 50, 50, 1]


@pytest.mark.parametrize(("cost", "restarts", "hours"), [(0.5, 0, 0), (30, 0, 100), (30, 50, 100)])
def test_auto_loses_the_least_time(cost, restarts, hours):
    def lost(interval):
        return cost / interval + interval / 2 * (restarts + 1) / (3600 * (hours + 6))

    def saves(seconds):
        record = {"stall_seconds": cost, "total_seconds": cost, "restarts": restarts, "trained_seconds": 3600 * hours}
        return Schedule("auto").decide([RankStatus(since_save=seconds, **record)]).save

    optimum = min(range(1, 10_000), key=lost)
    assert saves(optimum + 1) and not saves(optimum - 1)
    assert 60 < Schedule("auto").interval([RankStatus()]) < math.inf


@pytest.mark.parametrize("every", [0, -1, True, 1.5, None, "10", timedelta(0)])
def test_an_interval_that_makes_no_sense_is_refused(every):
    with pytest.raises((TypeError, ValueError), match="every"):
        Schedule(every)
