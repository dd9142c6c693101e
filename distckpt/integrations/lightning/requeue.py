"""SLURM's requeue, as Lightning offers it, but after the manager has saved between two steps."""

import logging
import os
import signal
import subprocess
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import lightning.pytorch as pl
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment

from distckpt.integrations import lightning_internals

log = logging.getLogger("distckpt")


def requeue_signal(trainer: pl.Trainer) -> int | None:
    """The signal at which Lightning would requeue the job. It leaves one alone that the script handles."""
    environment = lightning_internals.cluster_environment(trainer)
    if not isinstance(environment, SLURMEnvironment) or not environment.auto_requeue or not environment.requeue_signal:
        return None
    is_free = signal.getsignal(environment.requeue_signal) in (None, signal.SIG_DFL)
    return environment.requeue_signal if is_free and threading.current_thread() is threading.main_thread() else None


@contextmanager
def heard_as_sigusr1(number: int) -> Iterator[None]:
    """That is what the manager listens for. If it comes after the last step, the job just ends."""
    handlers = {number: lambda *_: signal.raise_signal(signal.SIGUSR1), signal.SIGUSR1: lambda *_: None}
    with ExitStack() as stack:
        for each, handler in handlers.items():
            stack.callback(signal.signal, each, signal.signal(each, handler))
        yield


def requeue(trainer: pl.Trainer) -> None:
    """Collective: SLURM may end the whole job as soon as one rank has left."""
    if trainer.is_global_zero:
        for logger in trainer.loggers:
            logger.finalize("finished")
        array = os.environ.get("SLURM_ARRAY_JOB_ID")
        job = f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}" if array else os.environ["SLURM_JOB_ID"]
        try:
            subprocess.run(["scontrol", "requeue", job], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            log.error("The job is saved, but could not be requeued: %s", error)
    trainer.strategy.barrier()
