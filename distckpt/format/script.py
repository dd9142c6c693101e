"""What a checkpoint knows of the values that its script began with. `state/settings` writes and reads it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ScriptRecord:
    """Of one object. A *mark* stands for a value: a number as text, or else a digest."""

    kind: str  # "group", "requires_grad", "scheduler" or "config"
    path: str
    began: dict[str, str]  # marks of the script's values, by the setting's name
    ended: dict[str, str]  # marks of the values at the save
