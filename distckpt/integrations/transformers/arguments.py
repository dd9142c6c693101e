"""What `TrainingArguments` mean for a CheckpointManager, and those that cannot work with one."""

import inspect
import os
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from distckpt import CheckpointManager, InvalidArgumentError, Keep

_BEYOND_ANY_RUN = timedelta(days=36_500)
# Loggers that upload each `checkpoint-N` folder, with the variable and its values that tell them to.
_UPLOADERS = {
    "wandb": ("WANDB_LOG_MODEL", ("checkpoint",)),
    "mlflow": ("HF_MLFLOW_LOG_ARTIFACTS", ("1", "on", "true", "yes")),
    "clearml": ("CLEARML_LOG_MODEL", ("1", "on", "true", "yes")),
}


def check_arguments(args: Any) -> None:
    """Before the Trainer has made a repository on the Hub."""
    if args.enable_jit_checkpoint:
        raise InvalidArgumentError(
            "enable_jit_checkpoint saves in mid-step. Leave it out: distckpt saves and stops on SIGTERM, after the step"
        )
    if args.save_strategy == "no":
        return
    if args.push_to_hub and args.hub_strategy != "end":
        raise InvalidArgumentError(
            "distckpt's checkpoints cannot be pushed to the Hub one by one. Set hub_strategy='end' to push the trained "
            "model. For a remote copy of each checkpoint, pass checkpoint_options={'mirror': URL}"
        )
    for logger, (variable, values) in _UPLOADERS.items():
        if logger in (args.report_to or ()) and os.environ.get(variable, "").lower() in values:
            raise InvalidArgumentError(
                f"{variable} has {logger} upload each checkpoint-N folder, and distckpt writes none. Unset it: "
                "`distckpt export` makes a model folder of any checkpoint"
            )


def check_options(options: Mapping[str, Any]) -> None:
    parameters = inspect.signature(CheckpointManager).parameters.values()
    known = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    if unknown := [name for name in options if name not in known]:
        raise InvalidArgumentError(f"checkpoint_options has {unknown}, but CheckpointManager's options are {known}")


def manager_options(args: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """The Trainer says when to save, so the manager's clock adds saves only if the user sets `every`."""
    keep = options.get("keep", args.save_total_limit if (args.save_total_limit or 0) > 0 else None)
    if (metric := ranking_metric(args)) and not isinstance(keep, Keep):
        mode: Any = "max" if args.greater_is_better else "min"
        keep = Keep(last=keep, best=1 if keep else None, metric=metric, mode=mode, best_within_last=True)
    elif args.load_best_model_at_end and keep and (keep.last or keep.every or keep.best):
        keeps_best = keep.best and (keep.metric, keep.mode == "max") == (metric, args.greater_is_better)
        if not keeps_best:
            raise InvalidArgumentError(
                f"load_best_model_at_end needs the best checkpoint, so `keep` must keep the best by {metric!r}"
            )
    # With `timedelta.max` the job may never write, so the manager neither saves the last step nor checks that it could.
    every = _BEYOND_ANY_RUN if args.save_strategy in ("steps", "epoch") else timedelta.max
    return {"every": every, **options, "keep": keep}


def ranking_metric(args: Any) -> str | None:
    name: str | None = args.metric_for_best_model
    return name if name is None or name.startswith("eval_") else f"eval_{name}"
