"""The report's arithmetic, on attempts whose times are made up: a step takes two seconds."""

from dataclasses import replace

import pytest

from distckpt.monitor.attempts import Attempt, Costs, Point, Process
from distckpt.monitor.history import AttemptHistory
from distckpt.monitor.report import summarize

ELSEWHERE = Process("another machine", 1, 0.0)


def attempt(number, began, first, last, ending=None, *, source="directory", warm_up=0, saves=1, **fields):
    """It resumes in 5 s, and `warm_up` passes before its steps begin. A save stalls for 1 s."""
    training = began + 5 + warm_up
    progress = Point(training + 2, first + 1), Point(training + 2 * (last - first), last)
    costs = Costs(saves=saves, stall_seconds=saves, durable_seconds=4 * saves)
    made = Attempt(
        *(f"attempt {number}", "run", number - 1, 1, began, source if first else "start", 5.0, Point(began + 5, first)),
        *(progress, True, (), costs, progress[-1].time, ending, "", ELSEWHERE),
    )
    return replace(made, **fields)


def report(*attempts, now=1e9):
    return summarize(AttemptHistory.of(attempts, [], now))


def test_a_crash_costs_the_steps_redone_and_the_time_until_training_goes_on():
    found = report(attempt(1, 0, 0, 150), attempt(2, 400, 100, 300, "closed", warm_up=60, saves=2))
    assert [each["ending"] for each in found["attempts"]] == ["killed", "closed"]
    assert (found["restarts"], found["steps_redone"], found["redone_seconds"]) == (1, 50, 100)
    assert found["down_seconds"] == 465 - 305 and found["lost_to_saves_seconds"] == 3
    assert found["wall_seconds"] == 5 + 2 * 300 + found["lost_to_failures_seconds"]


def test_a_pause_or_a_rollback_that_the_user_chose_is_no_failure():
    found = report(attempt(1, 0, 0, 100, "stopped"), attempt(2, 9000, 50, 300, "closed"))
    assert (found["restarts"], found["steps_redone"], found["lost_to_failures_seconds"]) == (1, 50, 0)
    assert found["attempts"][0]["down_seconds"] == 9005 - 205


def test_a_snapshot_shows_how_far_a_killed_attempt_got():
    found = report(attempt(1, 0, 0, 150), attempt(2, 320, 152, 300, "closed", source="snapshot"))
    assert (found["attempts"][0]["last_step"], found["steps_redone"], found["down_seconds"]) == (152, 0, 325 - 309)


def test_from_another_machine_a_fresh_record_means_running():
    assert [report(attempt(1, 0, 0, 100), now=now)["running"] for now in (215, 300)] == [True, False]


def test_attempts_that_left_no_record_are_counted_but_not_guessed_at():
    found = report(attempt(1, 0, 0, 150), attempt(4, 5000, 900, 1000, "closed"))
    assert [each["number"] for each in found["attempts"]] == [1, 4] and found["attempts"][0]["last_step"] == 150
    assert (found["restarts"], found["steps_redone"], found["complete"]) == (3, None, False)


def test_a_second_job_that_never_saved_is_no_restart():
    assert report(attempt(1, 0, 0, 500, "closed"), attempt(2, 300, 100, 110, "error", saves=0))["restarts"] == 0


def test_an_emptied_folder_begins_a_new_run():
    found = report(attempt(1, 0, 0, 150), attempt(1, 900, 0, 20, "closed", id="new", run="new"))
    assert (found["restarts"], found["step"]) == (0, 20)


def test_the_best_interval_is_the_one_that_a_search_finds():
    found = report(attempt(1, 0, 0, 1500), attempt(2, 3100, 1000, 2500, "closed"))
    lost = {each["steps"]: each["saving_seconds"] + each["redone_seconds"] for each in found["alternatives"][:-1]}
    # 3000 steps were done, and the crash falls on any step of an interval, whose save takes 4 s to become durable.
    searched = {steps: 3000 / steps + 2 * sum(range(steps)) / steps + 4 for steps in range(1, 3001)}
    assert lost == {steps: pytest.approx(searched[steps]) for steps in lost} and {750, 3000} < set(lost)
    assert min(lost.values()) < 1.01 * min(searched.values())
    snapshots = found["alternatives"][-1]
    assert snapshots["kind"] == "snapshot_every"
    assert snapshots["would_have_saved_seconds"] == pytest.approx(1000 - (min(searched.values()) - 4), rel=0.01)
