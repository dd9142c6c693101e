"""Make the copy behind `overlap=True` slow enough for training to overtake it."""

import threading
from contextlib import contextmanager

from distckpt.save import stage


@contextmanager
def slow_background_copy(wait):
    """Holds up every copy that is not on the training thread, as a large state would."""
    copy, trainer = stage._copy, threading.current_thread()

    def slow(*arguments):
        if threading.current_thread() is not trainer:
            wait()
        copy(*arguments)

    stage._copy = slow
    try:
        yield
    finally:
        stage._copy = copy
