"""Every private name of Lightning that distckpt relies on, for both of its packages. Tests fail when one changes."""

from itertools import zip_longest
from typing import Any

from distckpt import ResumableLoader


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
        del loop.on_run_start
        iter(fetcher)
        loop.on_run_start(fetcher)

    loop.on_run_start = on_run_start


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
