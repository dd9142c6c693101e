"""TRL's trainers, and every private name of theirs that distckpt relies on. A test fails when one changes."""

import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from accelerate.utils import send_to_device

from distckpt.integrations.accelerate import entries_of_model
from distckpt.integrations.transformers.ranks import from_rank_zero
from distckpt.integrations.transformers.subclasses.base import Attributes, Subclass

COUNTERS = ("_total_train_tokens", "entropy_coef", "_last_world_entropy")
ENTROPY_FILE = "entropy_ctrl_state.json"
ARGUMENTS = ["loss_type", "f_divergence_type", "max_length", "packing", "completion_only_loss", "assistant_only_loss"]
ARGUMENTS += ["num_generations", "num_iterations", "max_completion_length", "top_k", "scale_rewards"]
ARGUMENTS += ["importance_sampling_level", "mask_truncated_completions", "use_adaptive_entropy", "sync_ref_model"]
ARGUMENTS += ["ref_model_sync_steps"]
# Beside the stock checkpoint these write only a model card, and GRPO its entropy. The asynchronous ones keep more.
_KNOWN = {"SFT", "DPO", "GRPO", "RLOO", "KTO", "Reward", "Distillation", "ORPO", "CPO"}


class TrlSubclass(Subclass):
    package = "trl"

    def replaces_overrides_in(self, cls: type) -> bool:
        return cls.__module__.startswith("trl.") and cls.__name__.removesuffix("Trainer") in _KNOWN

    def entries(self) -> dict[str, object]:
        trainer = self.trainer
        is_adaptive = getattr(trainer, "use_adaptive_entropy", False)  # otherwise `entropy_coef` is an argument
        names = COUNTERS if is_adaptive else COUNTERS[:1]
        entries: dict[str, object] = {"trl": Attributes(trainer, names, trainer.args.device)}
        if getattr(trainer.args, "sync_ref_model", False) and trainer.ref_model is not None:
            entries["ref_model"] = entries_of_model(trainer.ref_model)["model"]
        return entries

    def layout_entries(self) -> dict[str, object]:
        entries: dict[str, object] = {}
        if isinstance(getattr(self.trainer, "_metrics", None), dict):
            entries["trl_metrics"] = _Metrics(self.trainer)
        if hasattr(self.trainer, "_buffered_inputs"):
            entries["trl_generations"] = _Generations(self.trainer)
        return entries

    def settings(self) -> dict[str, object]:
        return {name: getattr(self.trainer.args, name) for name in ARGUMENTS if hasattr(self.trainer.args, name)}

    def load_stock(self, folder: Path) -> None:
        path = folder / ENTROPY_FILE
        if getattr(self.trainer, "use_adaptive_entropy", False):
            saved = from_rank_zero(lambda: json.loads(path.read_bytes()) if path.exists() else None)
            if saved:
                self.trainer.entropy_coef = saved["entropy_coef"]
                self.trainer._last_world_entropy = saved["last_world_entropy"]

    def before_first_save(self) -> None:
        args = self.trainer.args
        self.trainer.create_model_card(model_name=Path(args.hub_model_id or args.output_dir).name)


class _Metrics:
    """What the next log will average."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def state_dict(self) -> dict[str, Any]:
        return {"train": dict(self._trainer._metrics["train"])}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._trainer._metrics["train"] = defaultdict(list, state["train"])


class _Generations:
    """The completions that an earlier step has sampled, and that the next steps will train on."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        batches = trainer._buffered_inputs
        # Completions that are used up are left out. With None in their place, TRL would count its steps anew.
        if batches and trainer._step % (len(batches) * getattr(trainer, "num_iterations", 1)) == 0:
            batches = []
        return {"step": trainer._step, "batches": batches}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        trainer = self._trainer
        if not trainer.args.ignore_data_skip:
            trainer._step = state["step"]
            trainer._buffered_inputs = send_to_device(state["batches"], trainer.args.device)
