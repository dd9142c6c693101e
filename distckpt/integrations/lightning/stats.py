"""distckpt's numbers in the Trainer's loggers."""

import lightning.pytorch as pl

from distckpt.integrations import lightning_internals


class StatsLog:
    """Logs them as `distckpt/<name>` on rank 0, if they have changed."""

    def __init__(self) -> None:
        self._logged: dict[str, float] = {}

    def log(self, trainer: pl.Trainer, stats: dict[str, float]) -> None:
        if trainer.is_global_zero and stats != self._logged:
            self._logged = stats
            metrics = {f"distckpt/{name}": value for name, value in stats.items()}
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=lightning_internals.logging_step(trainer))
