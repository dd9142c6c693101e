"""Every private name of Lightning that distckpt relies on, for both of its packages. Tests fail when one changes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import zip_longest
from operator import attrgetter
from typing import Any

from distckpt import ResumableLoader

# The stages of a Trainer that no hook marks, in their order: where each one's method is, and its name.
STAGES = {
    "restore_module": ("_checkpoint_connector", "_restore_modules_and_callbacks"),
    "restore_training": ("_checkpoint_connector", "restore_training_state"),
    "handle_signals": ("_signal_connector", "register_signal_handlers"),
    "check_sanity": ("fit_loop.trainer", "_run_sanity_check"),
    "train": ("fit_loop", "run"),
    "set_up_data": ("fit_loop", "setup_data"),
    "load_loaders": ("fit_loop", "_load_combined_loader_states"),  # of new loaders, before their first iterator
    "begin_epoch": ("fit_loop", "on_advance_start"),
    "begin_batches": ("fit_loop.epoch_loop", "on_run_start"),
    "fetch": ("fit_loop.epoch_loop", "_on_before_fetch"),
    "end_batch": ("fit_loop.epoch_loop", "on_advance_end"),  # with any validation, and the schedulers after it
    "validate": ("fit_loop.epoch_loop.val_loop", "run"),
    "set_up_validation": ("fit_loop.epoch_loop.val_loop", "setup_data"),
    "end_epoch": ("fit_loop", "on_advance_end"),
    "end_training": ("fit_loop", "on_run_end"),
}


@contextmanager
def stages_wrapped(trainer: Any, callback: object, **wrappers: Callable[..., Any]) -> Iterator[None]:
    """Have each wrapper called in place of its stage, with Lightning's own method as its first argument.

    A tuner takes the callbacks out of the Trainer for its trials, and these wrappers then stand aside too.
    """

    def call(wrapper: Callable[..., Any], own: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        return (partial(wrapper, own) if callback in trainer.callbacks else own)(*arguments, **options)

    with ExitStack() as stack:
        for stage, wrapper in wrappers.items():
            owner, name = attrgetter(STAGES[stage][0])(trainer), STAGES[stage][1]
            stack.enter_context(_replaced(owner, **{name: partial(call, wrapper, getattr(owner, name))}))
        yield


@contextmanager
def _replaced(owner: object, **attributes: object) -> Iterator[None]:
    before = {name: value for name, value in vars(owner).items() if name in attributes}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            vars(owner).pop(name, None)
        vars(owner).update(before)


# Lightning's checkpoint


def dump_checkpoint(trainer: Any, weights: Mapping[str, Any], callbacks: list[Any]) -> dict[str, Any]:
    """With these weights and callbacks, and without the state of optimizers and loaders. Nothing is gathered."""
    with (
        _replaced(trainer, callbacks=callbacks),
        _replaced(trainer.fit_loop, on_save_checkpoint=dict),
        _replaced(
            trainer.strategy,
            lightning_module_state_dict=lambda: weights,
            optimizer_state=lambda _: {"state": {}, "param_groups": []},
        ),
    ):
        checkpoint: dict[str, Any] = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
    return checkpoint


def restore_data_module_and_callbacks(trainer: Any, checkpoint: dict[str, Any]) -> None:
    connector = trainer._checkpoint_connector
    with _replaced(connector, _loaded_checkpoint=checkpoint):
        connector.restore_datamodule()
        connector.restore_callbacks()


def restore_loops_and_precision(trainer: Any, checkpoint: dict[str, Any]) -> None:
    """For a checkpoint from between two batches or epochs, whose counters need none of a restart's corrections."""
    connector, epochs, batches = trainer._checkpoint_connector, trainer.fit_loop, trainer.fit_loop.epoch_loop
    # Lightning refuses a run that is past `max_epochs`, as it is for an early stage of a restarted script.
    with _replaced(connector, _loaded_checkpoint=checkpoint), _replaced(epochs, max_epochs=-1):
        connector.restore_precision_plugin_state()
        connector.restore_loops()
    for loop in (epochs, batches, batches.val_loop, batches.automatic_optimization, batches.manual_optimization):
        loop.on_iteration_done()


# The loop


def cluster_environment(trainer: Any) -> object:
    """A strategy for one device does not have it."""
    return trainer._accelerator_connector.cluster_environment


def was_last_batch(trainer: Any) -> bool:
    return bool(trainer.fit_loop.epoch_loop._num_ready_batches_reached())


def continue_epoch(trainer: Any) -> None:
    """Have the loop over batches keep its counters and its iterator, once."""
    loop = trainer.fit_loop.epoch_loop
    loop.reset = lambda: delattr(loop, "reset")
    trainer.fit_loop._resuming_from_checkpoint = True
    trainer._logger_connector._first_loop_iter = False


def epoch_sums(trainer: Any) -> dict[str, dict[str, Any]]:
    """What `self.log(on_epoch=True)` has summed in this epoch. Lightning's own checkpoints lack it."""
    return {
        key: {name: getattr(result, name) for name in ("value", "cumulated_batch_size") if hasattr(result, name)}
        for key, result in trainer.fit_loop.epoch_loop._results.items()
        if result.is_tensor and result.meta.on_epoch and not result.has_reset
    }


@contextmanager
def sums_continued(trainer: Any, sums: dict[str, dict[str, Any]]) -> Iterator[None]:
    """Give each logged value its saved sum, as soon as Lightning has made a place for it."""
    results = trainer.fit_loop.epoch_loop._results
    update = results.update_metrics

    def continue_sum(key: str, value: Any, batch_size: int) -> None:
        for name, saved in sums.pop(key, {}).items():
            setattr(results[key], name, saved.to(value.device))
        update(key, value, batch_size)

    with _replaced(results, update_metrics=continue_sum):
        yield


def has_averaged_already(callback: Any) -> bool:
    """With batch norms, `StochasticWeightAveraging` puts its average into the model before the last epoch."""
    return bool(getattr(callback, "_model_contains_batch_norm", False))


# The loaders


def train_loaders(trainer: Any) -> list[Any]:
    return list(trainer.fit_loop._combined_loader.flattened)


def validation_loaders(trainer: Any) -> list[Any]:
    combined = trainer.fit_loop.epoch_loop.val_loop._combined_loader
    return [] if combined is None else list(combined.flattened)


def forget_train_loaders(trainer: Any) -> None:
    trainer.fit_loop._combined_loader = None


@contextmanager
def iterating_over(trainer: Any, stand_ins: list[Any]) -> Iterator[None]:
    """An iterator that is made meanwhile takes its batches from these, in place of the training loaders."""
    with _replaced(trainer.fit_loop._combined_loader, _flattened=stand_ins):
        yield


def set_sampler_epoch(loader: Any, epoch: int) -> None:
    from lightning.fabric.utilities.data import _set_sampler_epoch

    _set_sampler_epoch(loader, epoch)


def fetches_ahead(trainer: Any) -> bool:
    """Lightning keeps one batch in hand if it does not know how many there are."""
    fetcher = trainer.fit_loop._data_fetcher
    return fetcher.length is None and hasattr(fetcher, "prefetch_batches")


def cycled_loaders(trainer: Any) -> list[bool]:
    """Which of several loaders have run out in this epoch, and begun again. It is Lightning's own list."""
    flags: list[bool] = getattr(trainer.fit_loop._combined_loader._iterator, "_consumed", [])
    return flags


def loader_history(trainer: Any) -> dict[str, Any]:
    """The epochs in which the loaders were made, and whether those for validation have been used."""
    validation = trainer.fit_loop.epoch_loop.val_loop
    return {
        "train": trainer.fit_loop._last_train_dl_reload_epoch,
        "validation": validation._last_val_dl_reload_epoch,
        "has_validated": validation._has_run,
    }


def restore_loader_history(trainer: Any, history: Mapping[str, Any], *, makes_validation_loaders: bool) -> None:
    """Call it once the training loaders are made."""
    validation = trainer.fit_loop.epoch_loop.val_loop
    if makes_validation_loaders:
        trainer.validating = True
        validation.setup_data()
        trainer.training = True
    trainer.fit_loop._last_train_dl_reload_epoch = history["train"]
    validation._last_val_dl_reload_epoch, validation._has_run = history["validation"], history["has_validated"]


# Without the callback


def continue_loaders(trainer: Any) -> None:
    """Have each `ResumableLoader` go on where the checkpoint left it. Call it as training starts.

    Lightning loads a loader's state only in mid-epoch, and ends an epoch by its own count, not by an empty pass.
    """
    loaders = _stateful_loaders(trainer)
    if not any(isinstance(loader, ResumableLoader) for loader in loaders):
        return
    loop = trainer.fit_loop
    states, loop._combined_loader_states_to_load = loop._combined_loader_states_to_load, []
    for loader, state in zip_longest(loaders, states[: len(loaders)]):
        if isinstance(loader, ResumableLoader):
            if state:
                loader.load_state_dict(state)
            loader.roll_over()


def renew_iterator(trainer: Any) -> None:
    """Have a resumed epoch's iterator made where any other epoch's is, unless a loader has a state of its own.

    Lightning makes it before the generators are restored and the sampler knows the epoch, and making it draws seeds.
    """
    loop, epochs = trainer.fit_loop.epoch_loop, trainer.fit_loop.epoch_progress.total
    if _stateful_loaders(trainer) or not loop.batch_progress.is_last_batch or epochs.started != epochs.processed:
        return

    def on_run_start(fetcher: Any) -> None:
        once.close()
        with _replaced(trainer.fit_loop, _resuming_from_checkpoint=False), _replaced(loop, _restarting=False):
            loop.on_run_start(fetcher)

    once = ExitStack()
    once.enter_context(_replaced(loop, on_run_start=on_run_start))


def logging_step(trainer: Any) -> int:
    """The step under which Lightning logs the module's own metrics."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def build_from(cls: Any, checkpoint: dict[str, Any], path: str, strict: bool | None, overrides: dict[str, Any]) -> Any:
    """What `cls.load_from_checkpoint` does once it has read the file."""
    from lightning.pytorch.core.saving import _load_state
    from lightning.pytorch.utilities.migration.utils import _pl_migrate_checkpoint

    checkpoint = _pl_migrate_checkpoint(checkpoint, path)
    checkpoint.setdefault(cls.CHECKPOINT_HYPER_PARAMS_KEY, {}).update(overrides)
    return _load_state(cls, checkpoint, strict=strict, **overrides)


def _stateful_loaders(trainer: Any) -> list[Any]:
    """Every Trainer asks this, also one of Lightning 1, which has no such attribute."""
    combined = getattr(trainer.fit_loop, "_combined_loader", None)
    return [loader for loader in (combined.flattened if combined is not None else ()) if hasattr(loader, "state_dict")]
