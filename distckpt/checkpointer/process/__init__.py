"""All that touches the process as a whole: its end, its job, its signals and its garbage collector."""

from distckpt.checkpointer.process.collector import gc_paused as gc_paused
from distckpt.checkpointer.process.exits import Script as Script
from distckpt.checkpointer.process.exits import await_background_finishes as await_background_finishes
from distckpt.checkpointer.process.exits import cancel_at_exit as cancel_at_exit
from distckpt.checkpointer.process.exits import clear_exit_failure as clear_exit_failure
from distckpt.checkpointer.process.exits import ending_exception as ending_exception
from distckpt.checkpointer.process.exits import exit_now as exit_now
from distckpt.checkpointer.process.exits import fail_at_exit as fail_at_exit
from distckpt.checkpointer.process.exits import finish_at_exit as finish_at_exit
from distckpt.checkpointer.process.exits import finish_in_background as finish_in_background
from distckpt.checkpointer.process.exits import finish_later as finish_later
from distckpt.checkpointer.process.exits import frame_of as frame_of
from distckpt.checkpointer.process.exits import is_ending_with_exception as is_ending_with_exception
from distckpt.checkpointer.process.exits import is_handling_exception as is_handling_exception
from distckpt.checkpointer.process.exits import is_success as is_success
from distckpt.checkpointer.process.exits import write_to_stderr as write_to_stderr
from distckpt.checkpointer.process.job import job_start_time as job_start_time
from distckpt.checkpointer.process.job import launcher as launcher
from distckpt.checkpointer.process.signals import Signals as Signals
from distckpt.checkpointer.process.signals import ctrl_c_deferred as ctrl_c_deferred
