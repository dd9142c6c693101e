"""Make the copy behind `overlap=True` slow enough for training to overtake it."""

import threading
from contextlib import contextmanager

from distckpt.save.copies import ShardCopy


@contextmanager
def slow_background_copy(wait):
    """Holds up every copy that is not on the training thread, as a large state would."""
    copy, trainer = ShardCopy.run, threading.current_thread()

    def slow(*arguments):
        if threading.current_thread() is not trainer:
            wait()
        copy(*arguments)

    ShardCopy.run = slow
    try:
        yield
    finally:
        ShardCopy.run = copy
