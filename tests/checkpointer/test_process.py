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


def test_the_private_names_of_cpython_do_what_the_exit_relies_on():
    code = """
        import atexit, concurrent.futures.thread as executors
        pool = executors.ThreadPoolExecutor(1)
        worker = pool.submit(threading.current_thread).result()
        print(worker in executors._threads_queues)
        def when_the_script_ends():
            print(pool.submit(str, "pools-still-work").result())
            executors._python_exit()
            print(worker.is_alive())
            atexit._run_exitfuncs()
            os._exit(3)
        threading._register_atexit(when_the_script_ends)
        atexit.register(print, "atexit")
    """
    assert run(code) == (["True", "pools-still-work", "False", "atexit"], 3)


def test_work_is_finished_only_after_a_thread_that_outlives_the_script():
    code = """
        from distckpt.checkpointer import process
        def finish():
            process.cancel_at_exit(finish)
            print("finished")
        def train():
            threading.main_thread().join()
            print("trained")
        process.finish_at_exit(finish)
        threading.Thread(target=train).start()
    """
    assert run(code) == (["trained", "finished"], 0)
