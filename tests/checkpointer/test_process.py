"""Signals, forks, the garbage collector and the end of the process."""

import subprocess
import sys
import textwrap
from signal import SIGTERM

START = """
import os, threading
from signal import *
from distckpt.checkpointer.process import Signals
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
