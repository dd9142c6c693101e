"""Signals, deadlines and an operator's requests."""

import subprocess
import sys
import textwrap
from datetime import datetime, timedelta, timezone
from signal import SIGTERM

import pytest

from distckpt.policy import clear, pending, post, seconds_left
from distckpt.storage import open_storage

START = """
import os, threading
from signal import *
from distckpt.policy import Signals
a, b = Signals(), Signals()
def elsewhere(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()
"""


def run(code):
    done = subprocess.run([sys.executable, "-uc", START + textwrap.dedent(code)], capture_output=True, text=True)
    assert not done.stderr
    return done.stdout.split(), done.returncode


def test_a_signal_is_noted_and_passed_on_to_the_users_handler():
    code = """
        mine = lambda number, frame: print("mine")
        signal(SIGUSR1, mine)
        signal(SIGINT, default_int_handler)  # a shell's background jobs start with it ignored
        a.install(); a.install()
        raise_signal(SIGUSR1); raise_signal(SIGTERM)
        print(a.received, getsignal(SIGINT) is default_int_handler)
        a.restore()
        print(getsignal(SIGUSR1) is mine)
        raise_signal(SIGTERM)
    """
    assert run(code) == (["mine", "SIGUSR1", "True", "True"], -SIGTERM)


def test_listeners_may_end_in_any_order_and_on_any_thread():
    code = """
        a.install(); b.install(); a.restore()
        raise_signal(SIGTERM)
        print(a.received, b.received)
        elsewhere(b.restore)
        raise_signal(SIGTERM)
    """
    assert run(code) == (["None", "SIGTERM"], -SIGTERM)


def test_a_handler_that_the_user_sets_later_stays():
    code = "a.install(); signal(SIGTERM, lambda *_: print('mine')); a.restore(); raise_signal(SIGTERM)"
    assert run(code) == (["mine"], 0)


def test_installing_off_the_main_thread_does_nothing():
    assert run("elsewhere(a.install); print('alive'); raise_signal(SIGTERM)") == (["alive"], -SIGTERM)


def test_a_forked_child_can_still_be_terminated():
    code = """
        a.install()
        if not os.fork():
            raise_signal(SIGTERM)
            os._exit(0)
        raise_signal(SIGTERM)
        print(os.waitstatus_to_exitcode(os.wait()[1]), a.received)
    """
    assert run(code) == (["-15", "SIGTERM"], 0)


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


def test_a_request_is_served_once_and_a_later_one_is_not_lost(tmp_path):
    storage = open_storage(tmp_path)
    assert pending(storage) == []
    post(storage, "save")
    (first,) = pending(storage)
    later = [post(storage, "save"), post(storage, "stop")]
    clear(storage, first)
    assert pending(storage) == later
    assert [request.kind for request in later] == ["save", "stop"]
    for request in later:
        clear(storage, request)
    assert list(tmp_path.iterdir()) == []


def test_a_request_can_be_made_with_touch_and_other_files_are_none(tmp_path):
    (tmp_path / ".distckpt-requests").mkdir()
    for name in ["stop", "save-1.0a1b2c3d.tmp", "notes"]:
        (tmp_path / ".distckpt-requests" / name).touch()
    assert [request.kind for request in pending(open_storage(tmp_path))] == ["stop"]
