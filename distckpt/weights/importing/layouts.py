"""Where training scripts and frameworks put each part of their state in a checkpoint."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

from distckpt.values.generators import RNG
from distckpt.weights import entries
from distckpt.weights.formats import training
from distckpt.weights.source import materialized

log = logging.getLogger("distckpt")

SYNONYMS = {
    "model": entries.MODEL_KEYS,
    "optimizer": ("optimizer", "optim", "opt", "optimizer_states", "optim_wrapper"),
    "scheduler": ("scheduler", "lr_scheduler", "sched", "lr_schedulers", "param_schedulers"),
    "scaler": ("scaler", "grad_scaler", "amp_scaler"),
    "rng": ("rng", "torch_rng", "cpu_rng", "random"),
}
_STEP_KEYS = ("global_step", "step", "steps", "iteration", "iter", "iter_num", "num_updates", "global_steps", "epoch")
_DRAWERS = ("meta", "trainer", "_trainer", "train_state", "progress", training.TRAINER_STATE)


class FileLayout:
    """The top level of a checkpoint, and the few dicts in it that count as part of that."""

    def __init__(self, tree: Any) -> None:
        self._tree = tree
        self._is_folder = training.GENERATORS in entries.children(tree)
        self.scopes: list[Mapping[Any, Any]] = [entries.children(tree)]
        holders = {keys[:-1] for keys in entries.candidates(tree) if keys and keys[-1] in entries.MODEL_KEYS}
        # As in DCP's tutorials: {"app": {"model": ..., "optim": ...}}
        if len(holders) == 1 and (keys := holders.pop()):
            self.scopes.append(entries.descend(tree, keys))
        for scope in self.scopes:
            if len(self.scopes) < 16:
                self.scopes += [scope[key] for key in _DRAWERS if isinstance(scope.get(key), Mapping)]

    def find(self, name: str, role: str | None, taken: Collection[str]) -> tuple[Any, ...]:
        """The value of an entry, in a tuple that is empty if there is none. Keys in `taken` are other entries'."""
        synonyms = SYNONYMS.get(role or "") or next((group for group in SYNONYMS.values() if name in group), ())
        keys = [key + ending for key in (name, *synonyms) for ending in ("", "_state_dict", "_state")]
        found = (
            scope[key] for scope in self.scopes for key in keys if key in scope and (key == name or key not in taken)
        )
        return next(((value,) for value in found if value is not None), ())

    def at(self, path: str) -> tuple[Any, ...]:
        """Like `find`, for a key or a dotted path that the user gave."""
        for scope in self.scopes:
            if (keys := entries.follow(scope, path)) is not None:
                return (entries.descend(scope, keys),)
        return ()

    def weights_at_top_level(self) -> tuple[Any, ...]:
        """Like `find`, for a file that is one state dict, or that has the model's names beside its other parts."""
        found = entries.candidates(self._tree)
        if found == [()]:
            return (self._tree,)
        own = {key: value for key, value in self.scopes[0].items() if entries.is_module_state(str(key), value)}
        return (own,) if () in found else ()

    def random_state(self, rank: int, taken: Collection[str]) -> Any:
        """What the file has for this rank's global generators, or None."""
        if not self._is_folder:
            # Rank 0 wrote the file. On other ranks its state would repeat its numbers.
            return next(iter(self.find(RNG, RNG, taken)), None) if rank == 0 else None
        by_rank = self._tree[training.GENERATORS]
        if by_rank and rank not in by_rank:
            log.warning("The checkpoint has no random state for rank %d, which goes on with other numbers", rank)
        return by_rank.get(rank)

    def loose(self, keys: Collection[Any]) -> tuple[dict[Any, Any], ...]:
        """Like `find`, for a dict of counters: its items, if the file has them all at its top level."""
        found = {key: scope[key] for scope in reversed(self.scopes) for key in keys if key in scope}
        return (found,) if found and len(found) == len(keys) else ()

    def step(self) -> int:
        """The step that the file names. accelerate names none, so there the optimizer's own count stands in."""
        named = self._named_step()
        return (self._optimizer_steps() if named is None and self._is_folder else named) or 0

    def doubt_about(self, step: int) -> str | None:
        """Why `step` may not be the number of completed steps, to follow the file's name in a warning."""
        if self._is_folder:
            is_known = self._named_step() is not None or self._optimizer_steps() is not None
            return None if is_known else "names no step, and has no optimizer that counts them: `load` returns 0."
        if "ds_version" in self.scopes[0] and step == self.scopes[0].get("global_steps"):
            return None  # DeepSpeed counts completed steps, though some of its optimizers begin with an empty one
        if step + 1 in (self._scheduler_steps(), self._optimizer_steps()):
            return (
                f"names step {step}, but its optimizer or scheduler has taken one more. If it counts from 0, as "
                "fvcore does, add 1 to what `load` returns, or that step runs twice."
            )
        return None

    def _named_step(self) -> int | None:
        counts = (_count(scope[key]) for key in _STEP_KEYS for scope in self.scopes if key in scope)
        return next((count for count in counts if count is not None), None)

    def _scheduler_steps(self) -> int | None:
        found = self.find("scheduler", None, ())
        return _count(entries.children(found[0]).get("last_epoch")) if found else None

    def _optimizer_steps(self) -> int | None:
        """The highest count, since a parameter without a gradient skips the step."""
        found = self.find("optimizer", None, ())
        states = entries.children(entries.children(found[0]).get("state")) if found else {}
        counts = [_count(entries.children(state).get("step")) for state in states.values()]
        return max((count for count in counts if count is not None), default=None)


def _count(value: Any) -> int | None:
    value = materialized(value).item() if getattr(value, "shape", None) in ((), (1,)) else value
    return int(value) if type(value) in (int, float) and value >= 0 and value % 1 == 0 else None
