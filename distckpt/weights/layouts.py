"""Where training scripts and frameworks put each part of their state in a checkpoint."""

from collections.abc import Collection, Mapping
from typing import Any

from distckpt.weights import entries
from distckpt.weights.source import materialized

SYNONYMS = {
    "model": entries.MODEL_KEYS,
    "optimizer": ("optimizer", "optim", "opt", "optimizer_states", "optim_wrapper"),
    "scheduler": ("scheduler", "lr_scheduler", "sched", "lr_schedulers", "param_schedulers"),
    "scaler": ("scaler", "grad_scaler", "amp_scaler"),
    "rng": ("rng", "torch_rng", "cpu_rng", "random"),
}
_STEP_KEYS = ("global_step", "step", "steps", "iteration", "iter", "iter_num", "num_updates", "global_steps", "epoch")
_DRAWERS = ("meta", "trainer", "_trainer", "train_state", "progress")


class Layout:
    """The top level of a checkpoint, and the few dicts in it that count as part of that."""

    def __init__(self, tree: Any) -> None:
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

    def loose(self, keys: Collection[Any]) -> tuple[dict[Any, Any], ...]:
        """The items of a dict of counters, if the file has them all at its top level."""
        found = {key: scope[key] for scope in reversed(self.scopes) for key in keys if key in scope}
        return (found,) if found and len(found) == len(keys) else ()

    def step(self) -> int:
        counts = (_count(scope[key]) for key in _STEP_KEYS for scope in self.scopes if key in scope)
        return next((count for count in counts if count is not None), 0)

    def steps_taken(self) -> set[int | None]:
        """What the scheduler and the optimizer counted for themselves."""
        found = set()
        for scheduler in self.find("scheduler", None, ()):
            found.add(_count(entries.children(scheduler).get("last_epoch")))
        for optimizer in self.find("optimizer", None, ()):
            states = entries.children(entries.children(optimizer).get("state"))
            found.add(_count(entries.children(next(iter(states.values()), None)).get("step")))
        return found


def _count(value: Any) -> int | None:
    value = materialized(value).item() if getattr(value, "shape", None) in ((), (1,)) else value
    return int(value) if type(value) in (int, float) and value >= 0 and value % 1 == 0 else None
