"""Where a resumed run goes on, in the data and in the schedule. On another layout that follows from the samples."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from accelerate.utils.deepspeed import DeepSpeedSchedulerWrapper
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from distckpt.extend import LoaderPosition
from distckpt.integrations.transformers.loading import Start
from distckpt.integrations.transformers.progress import TrainerProgress
from distckpt.integrations.transformers.ranks import warn_on_rank_zero


@dataclass(frozen=True)
class DataPlace:
    epoch: int
    steps_in_epoch: int
    global_step: int
    is_exact: bool = True  # otherwise less than one step's samples come twice


def go_to_saved_place(
    trainer: Any, start: Start, progress: TrainerProgress, position: LoaderPosition | None, batches: int
) -> None:
    """Set `progress` and the loader, once the state is loaded. An epoch has `batches`, or 0 if it is a stream."""
    saved, accumulation = start.saved.progress, trainer.args.gradient_accumulation_steps
    if saved:
        is_out_of_pass = position is not None and "dataloader" not in start.skipped and not position.is_in_pass
        progress.was_epoch_cut = saved.was_epoch_cut or (is_out_of_pass and saved.steps_in_epoch > 0)
        progress.ended_epoch, progress.counts_steps_apart = saved.ended_epoch, saved.counts_steps_apart
    if saved and saved.layout == progress.layout:
        progress.epoch, progress.steps_in_epoch = saved.epoch, saved.steps_in_epoch
    else:
        if saved:
            place = _recount(saved, trainer.state.global_step, progress)
        else:
            place = _place_of_stock(start.saved.state, batches, accumulation)
        progress.epoch, progress.steps_in_epoch = place.epoch, place.steps_in_epoch
        if position and (done := place.steps_in_epoch * accumulation):
            position.begin_at(place.epoch, min(done, batches or done))
        elif position:
            position.end_pass()
        if not place.is_exact:
            warn_on_rank_zero("The run was saved within what is now one step, so a few samples come twice")
        if place.global_step != trainer.state.global_step:
            _set_global_step(trainer, place.global_step, start.saved.state["max_steps"], progress)
    if trainer.args.ignore_data_skip:
        progress.epoch += progress.is_epoch_over
        progress.steps_in_epoch, progress.was_epoch_cut = 0, False
        if position:
            position.end_pass()


def scheduler_of(trainer: Any) -> Any:
    """One that DeepSpeed steps is in a wrapper that does nothing."""
    scheduler = trainer.lr_scheduler
    return scheduler.scheduler if isinstance(scheduler, DeepSpeedSchedulerWrapper) else scheduler


def continue_schedule(trainer: Any, *, is_loaded: bool) -> None:
    """The learning rate itself is part of the optimizer, which `save_only_model` has left out."""
    warn_on_rank_zero("With save_only_model, the optimizer's moments start afresh")
    scheduler = scheduler_of(trainer)
    if not is_loaded or _is_deepspeeds(scheduler):
        _move_schedule(scheduler, trainer.state.global_step)
    elif hasattr(scheduler, "get_last_lr"):
        for group, rate in zip(trainer.optimizer.param_groups, scheduler.get_last_lr(), strict=False):
            group["lr"] = rate


def _set_global_step(trainer: Any, step: int, saved_max_steps: int, progress: TrainerProgress) -> None:
    state, saved_step = trainer.state, trainer.state.global_step
    is_by_epochs = trainer.args.max_steps <= 0
    progress.counts_steps_apart = not (
        is_by_epochs or _follows_recount(saved_step, step, saved_max_steps, state.max_steps)
    )
    if not progress.counts_steps_apart:
        warn_on_rank_zero(f"A step now has {progress.samples_per_step} samples, so step {saved_step} counts as {step}")
        state.global_step = step
        if state.best_global_step:
            state.best_global_step = state.best_global_step * step // saved_step
        _move_schedule(scheduler_of(trainer), step)


def _recount(saved: TrainerProgress, global_step: int, now: TrainerProgress) -> DataPlace:
    """From a checkpoint of ours. It rounds down, so that no sample is missed."""
    layout = saved.layout
    then = saved.samples_per_step or layout["world_size"] * layout["batch_size"] * layout["accumulation_steps"]
    steps, rest = divmod(saved.steps_in_epoch * then, now.samples_per_step)
    per_epoch = now.layout["steps_per_epoch"]
    if not per_epoch:  # a stream
        return DataPlace(saved.epoch, steps, global_step * then // now.samples_per_step, not rest)
    if saved.is_epoch_over or steps >= per_epoch:
        steps, rest = per_epoch, 0
    return DataPlace(saved.epoch, steps, saved.epoch * per_epoch + steps, not rest)


def _place_of_stock(state: Mapping[str, Any], batches: int, accumulation: int) -> DataPlace:
    """From a `trainer_state.json`, whose `epoch` is a fraction."""
    step, epochs = state["global_step"], state["epoch"] or 0.0
    if not batches:
        return DataPlace(0, step, step)
    per_epoch = math.ceil(batches / accumulation)
    epoch, steps = divmod(step, per_epoch)
    if math.isclose(epochs, epoch + steps * accumulation / batches):
        return DataPlace(epoch, steps, step)
    epoch, steps_done = int(epochs), round(epochs % 1 * batches / accumulation, 6)
    return DataPlace(epoch, int(steps_done), epoch * per_epoch + int(steps_done), steps_done.is_integer())


def _follows_recount(saved_step: int, recounted_step: int, saved_max_steps: int, max_steps: int) -> bool:
    """Whether the user has scaled `max_steps` to the new size of a step, and does not count on as before."""
    if not (saved_step and recounted_step and saved_max_steps):
        return False
    scaled = max_steps / saved_max_steps
    return abs(math.log(scaled * saved_step / recounted_step)) < abs(math.log(scaled))


def _is_deepspeeds(scheduler: object) -> bool:
    return hasattr(scheduler, "last_batch_iteration")


def _move_schedule(scheduler: Any, step: int) -> None:
    """Put a schedule at `step`. The Trainer's and DeepSpeed's go there directly. Others can only be stepped forward."""
    if _is_deepspeeds(scheduler) and step:
        scheduler.step(step - 1)  # it counts from -1
    if not isinstance(scheduler, LRScheduler) or isinstance(scheduler, ReduceLROnPlateau):
        return
    if isinstance(scheduler, LambdaLR):
        scheduler.last_epoch = step - 1
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # that the optimizer has not stepped yet
        for _ in range(step - getattr(scheduler, "last_epoch", step)):
            scheduler.step()
