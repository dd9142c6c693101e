"""The end of the job's time."""

from datetime import datetime, timedelta, timezone

import pytest

from distckpt.policy import seconds_left

NOW = 1_800_000_000


@pytest.mark.parametrize(
    ("deadline", "slurm", "left"),
    [
        (None, str(NOW + 90), 90),
        (None, "0", None),
        (None, "UNLIMITED", None),
        (timedelta(minutes=2), str(NOW + 90), 120),
        (datetime.fromtimestamp(NOW + 30), "", 30),
        (datetime.fromtimestamp(NOW - 30, timezone(timedelta(hours=9))), "", -30),
    ],
)
def test_the_deadline_is_the_users_or_else_slurms(deadline, slurm, left):
    assert seconds_left(deadline, {"SLURM_JOB_END_TIME": slurm}, NOW) == left


def test_a_bare_number_is_no_deadline():
    assert seconds_left(None, {}, NOW) is None
    with pytest.raises(TypeError, match="deadline"):
        seconds_left(3600, {}, NOW)
