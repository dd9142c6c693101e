"""Whether a checkpoint is of the experiment that a Trainer is about to train, and not of an earlier one.

A sound restart may change the initial weights, logging, the length of the run, the ranks, the batch size and the
accumulation. So none of those is part of an experiment.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from enum import Enum
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils.data import IterableDataset
from transformers import TrainingArguments

from distckpt.integrations.loader_position import dataset_of
from distckpt.integrations.transformers.data_sample import DataSample, is_other_data, sample_data

_ARGUMENTS = ["learning_rate", "lr_scheduler_type", "optim", "optim_args", "weight_decay", "max_grad_norm"]
_ARGUMENTS += ["adam_beta1", "adam_beta2", "adam_epsilon", "label_smoothing_factor", "neftune_noise_alpha"]
_ARGUMENTS += ["seed", "data_seed", "train_sampling_strategy"]
_SCALED_WITH_LENGTH = ["warmup_steps", "lr_scheduler_kwargs"]  # scripts compute them from the number of steps
# Of other people's settings, one with such a word in its name says how a job runs, or is noted as it goes.
_OPERATIONAL = {"log", "logging", "eval", "save", "step", "steps", "epoch", "epochs", "memory", "timeout", "time"}
_OPERATIONAL |= {"hours", "minutes", "seconds", "interval", "vllm", "batch", "chunk", "world", "rank", "tp", "ep"}
_OPERATIONAL |= {"device", "dtype", "impl", "implementation", "backend", "name", "path", "dir", "id", "problem"}
_OPERATIONAL |= {"key", "token", "password", "secret"}


@dataclass(frozen=True)
class Experiment:
    """What shapes a run's result. What either of two experiments does not know is no difference between them."""

    settings: dict[str, Any] = field(default_factory=dict)
    max_steps: int = 0
    base_model: dict[str, Any] = field(default_factory=dict)  # its name, and a few of its weights
    samples: int | None = None
    data: DataSample = field(default_factory=dict)
    # A stream may shard and batch itself, and may be shuffled by a generator that is seeded anew at each start.
    stream_setup: list[object] = field(default_factory=list)

    @staticmethod
    def of(trainer: Any, loader: Any, more_settings: Mapping[str, object], data_seeds: str) -> "Experiment":
        """Before anything is loaded. Not collective."""
        args, dataset = trainer.args, dataset_of(loader)
        settings = _arguments(args) | _model_settings(trainer.model) | dict(more_settings)
        settings |= _optimizer_settings(trainer.optimizer)
        settings |= {f"the collator's {name}": value for name, value in _float_fields(trainer.data_collator).items()}
        streams = isinstance(dataset, IterableDataset)
        is_readable = streams or (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__"))
        return Experiment(
            settings=_as_json(settings),
            max_steps=trainer.state.max_steps,
            base_model=_base_model(trainer.model),
            samples=len(dataset) if is_readable and not streams else None,
            data=sample_data(dataset) if is_readable else {},
            stream_setup=[args.world_size, trainer.state.train_batch_size, data_seeds] if streams else [],
        )

    def changes_since(self, saved: "Experiment") -> list[str]:
        ignored = _SCALED_WITH_LENGTH if saved.max_steps != self.max_steps else []
        changes = [
            f"{name} was {saved.settings[name]!r} and is {value!r}"
            for name, value in self.settings.items()
            if name in saved.settings and saved.settings[name] != value and name not in ignored
        ]
        then, now = saved.base_model, self.base_model
        if then and now and then["name"] != now["name"] and then["weights"] != now["weights"]:
            changes.append(f"the model was {then['name']!r} and is {now['name']!r}")
        if saved.samples and self.samples and saved.samples != self.samples:
            changes.append(f"the training data had {saved.samples} samples and has {self.samples}")
        elif saved.stream_setup == self.stream_setup and is_other_data(saved.data, self.data):
            changes.append("the training data has other samples, or another order (seed any shuffle or split)")
        return changes


def _arguments(args: Any) -> dict[str, Any]:
    stock = {each.name for each in fields(TrainingArguments)}
    added = {name: value for name, value in _float_fields(args).items() if name not in stock}
    return {name: getattr(args, name, None) for name in (*_ARGUMENTS, *_SCALED_WITH_LENGTH)} | added


def _float_fields(obj: Any) -> dict[str, Any]:
    """Those of a dataclass are its hyperparameters."""
    return {
        each.name: getattr(obj, each.name, None)
        for each in (fields(obj) if is_dataclass(obj) else ())
        if "float" in str(each.type) and each.default_factory is MISSING and not _is_operational(each.name)
    }


def _is_operational(name: str) -> bool:
    return name.startswith("_") or not _OPERATIONAL.isdisjoint(name.split("_"))


def _optimizer_settings(optimizer: Any) -> dict[str, Any]:
    """It may be the user's own, of which the arguments know nothing."""
    defaults = getattr(optimizer, "defaults", {})
    settings: dict[str, Any] = {
        name: value
        for name, value in defaults.items()
        if isinstance(value, float | tuple) or (type(value) is int and value == 0)  # any other int may count steps
    }
    rates = [group.get("initial_lr", defaults.get("lr")) for group in optimizer.param_groups]
    settings["lr"] = sorted({float(rate) for rate in rates if rate is not None})
    return {f"the optimizer's {name}": value for name, value in settings.items()}


def _model_settings(model: Any) -> dict[str, Any]:
    """Dropout, the activation, the number of heads and the like, which change no tensor's shape."""
    settings = {}
    for name, value in getattr(getattr(model, "config", None), "__dict__", {}).items():
        is_word = isinstance(value, str) and re.fullmatch("[a-z_]+", value)
        if (is_word or value is None or type(value) in (int, float)) and not _is_operational(name):
            settings[f"config.{name}"] = value
    for adapter, config in getattr(model, "peft_config", {}).items():
        names = [name for name in ("lora_alpha", "lora_dropout", "use_rslora") if hasattr(config, name)]
        settings |= {f"{name} of the adapter {adapter!r}": getattr(config, name) for name in names}
    return settings


def _base_model(model: Any) -> dict[str, Any]:
    """Its name changes when it is copied, and its weights if they are unseeded. For another model both do."""
    names = (getattr(module, "name_or_path", None) for module in model.modules())
    name, first = next(filter(None, names), None), next(model.parameters(), None)
    if name is None or first is None:
        return {}
    local = first.to_local() if isinstance(first, DTensor) else getattr(first, "ds_tensor", first)  # ZeRO-3's part
    weights = [] if local.is_meta else local.detach().flatten()[:8].to(torch.bfloat16).tolist()
    return {"name": Path(name).name, "weights": weights}


def _as_json(settings: Mapping[str, Any]) -> dict[str, Any]:
    """As they will come back from a checkpoint."""

    def plain(value: Any) -> Any:
        if isinstance(value, Enum):
            return value.value
        return value.tolist() if hasattr(value, "tolist") else type(value).__name__

    values: dict[str, Any] = json.loads(json.dumps(settings, default=plain, skipkeys=True))
    if isinstance(values.get("optim"), str):  # the default depends on the version of torch
        values["optim"] = values["optim"].removesuffix("_fused")
    return values
