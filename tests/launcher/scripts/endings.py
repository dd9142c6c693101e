"""Ends in another way after each restart, and at last waits for a signal."""

import atexit
import os
import signal
import subprocess
import sys
import time

import torch  # noqa: F401 (so that later attempts are forked)
from records import RESTARTS, record


def fail():
    raise ValueError("as planned")


def on_signal(number, frame):
    record("signal", [number, child.wait()])
    sys.exit(7)


atexit.register(lambda: print("atexit after", repr(getattr(sys, "last_value", None))))
if RESTARTS == 0:
    fail()
elif RESTARTS == 1:
    sys.exit("a message")
elif RESTARTS == 2:
    sys.exit(143)
elif RESTARTS == 3:
    raise KeyboardInterrupt
elif RESTARTS == 4:
    os.kill(os.getpid(), signal.SIGKILL)
child = subprocess.Popen(["sleep", "600"])
signal.signal(signal.SIGHUP, on_signal)
record(f"waiting-{RESTARTS}", os.getpid())
time.sleep(600)
