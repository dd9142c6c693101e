"""After any load into a model: put right what `to_empty` has left undone, or note it as a doubt."""

from collections.abc import Mapping
from typing import SupportsFloat

from distckpt.state.models import constants, doubts, ties


def complete_model(
    modules: constants.Modules, stored: Mapping[str, str | None], magnitudes: Mapping[str, SupportsFloat], path: str
) -> list[str]:
    """`stored` names the saved tensor that each parameter was given, and `magnitudes` are those of `constants`.

    Returns warnings. An evaluator never takes the step that raises a doubt, and an empty buffer spoils its results too.
    """
    empty, apart = constants.complete(modules, magnitudes, path), ties.untied(modules, stored, path)
    doubts.note(modules[""], [doubt for doubt in (empty, apart) if doubt])
    return [problem] if empty and (problem := empty.problem()) else []
