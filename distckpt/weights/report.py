"""What `load_weights` did."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from distckpt.weights.formats.opaque import Opaque
from distckpt.weights.source import materialized

Shape = tuple[int, ...]
_MOST_ROWS = 8


class Extras(Mapping[str, Any]):
    """Reads a value from the file each time that it is asked for."""

    def __init__(self, values: Mapping[str, Any], keep: object) -> None:
        self._keep = keep
        self._values = {name: value for name, value in values.items() if not isinstance(value, Opaque)}

    def __getitem__(self, name: str) -> Any:
        return materialized(self._values[name])

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Extras({list(self)})"


@dataclass(frozen=True, repr=False)
class LoadReport:
    """All names are the model's own, free of wrappers; the file's names are given as they are after renaming."""

    loaded: list[str]
    missing: list[str]  # in the model, not in the file
    unexpected: list[str]  # in the file, not in the model
    mismatched: dict[str, tuple[Shape, Shape]]  # the shape in the file, and in the model
    extras: Mapping[str, Any] = field(default_factory=dict, compare=False)

    @property
    def is_complete(self) -> bool:
        return not (self.missing or self.unexpected or self.mismatched)

    def __repr__(self) -> str:
        shapes = [
            f"{name}: {file} in the file, {model} in the model" for name, (file, model) in self.mismatched.items()
        ]
        lines = []
        for title, count, rows in (
            ("loaded", len(self.loaded), _by_module(self.loaded)),
            ("missing", len(self.missing), _grouped(self.missing)),
            ("unexpected", len(self.unexpected), _grouped(self.unexpected)),
            ("mismatched", len(shapes), shapes),
        ):
            if len(rows) > _MOST_ROWS:
                rows = [*rows[: _MOST_ROWS - 1], f"... and {len(rows) - _MOST_ROWS + 1} more"]
            heads = [f"{title:<10} {count:>5}", *[""] * len(rows)]
            lines += [f"{head:<16}  {_printable(row)}" for head, row in zip(heads, rows, strict=False)]
        return "\n".join(lines) or "loaded         0"


def _by_module(names: list[str]) -> list[str]:
    counts = Counter(name.partition(".")[0] + (".*" if "." in name else "") for name in names)
    return [f"{head} ({count})" for head, count in counts.items()]


def _grouped(names: list[str]) -> list[str]:
    """`head.{weight, bias}`. In a long list, numbered layers share a row."""
    leaves: dict[str, dict[str, None]] = {}
    for name in names:
        module, dot, leaf = name.rpartition(".")
        module = re.sub(r"(?<![^.])\d+(?![^.])", "*", module) if len(names) > 2 * _MOST_ROWS else module
        leaves.setdefault(module + dot or name, {})[leaf if dot else ""] = None
    return [
        module + ("".join(group) if len(group) == 1 else f"{{{', '.join(group)}}}") for module, group in leaves.items()
    ]


def _printable(text: str) -> str:
    return text if text.isprintable() else ascii(text)[1:-1]
