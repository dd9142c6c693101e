"""Check the metrics that a user gives, and record them from outside the job."""

import logging
import numbers
import re
from collections.abc import Collection, Mapping
from contextlib import suppress

from distckpt.errors import CheckpointError, InvalidArgumentError
from distckpt.format.manifest import Commit
from distckpt.run.catalog import Catalog
from distckpt.run.labels import Metrics, with_lag, write_labels
from distckpt.run.run import Run

_SYNONYMS = dict.fromkeys(("valid", "validation", "eval", "evaluation", "dev"), "val") | {"accuracy": "acc"}


def plain_metrics(metrics: object) -> Metrics:
    if not isinstance(metrics, Mapping):
        raise InvalidArgumentError(f"metrics must map names to numbers, not be a {type(metrics).__name__}")
    plain = {}
    for name, value in metrics.items():
        with suppress(AttributeError, RuntimeError, ValueError):
            value = value.item()
        if not isinstance(name, str) or not isinstance(value, numbers.Real):
            raise InvalidArgumentError(
                f"the metric {name!r} must be a number or a one-element tensor, not {value!r:.80}"
            )
        plain[name] = float(value)
    return plain


def nearly_matches(name: str, wanted: str) -> bool:
    """Whether two names differ only in spelling. `train_loss` is no misspelt `val_loss`, nor `val_mae` a `val_mse`."""

    def spellings(text: str) -> set[str]:
        words = [_SYNONYMS.get(word, word) for word in re.findall(r"[^\W_]+", text.lower())]
        return {re.sub(r"([a-z])\1", r"\1", "".join(each)) for each in (words, sorted(words))}

    return bool(spellings(name) & spellings(wanted))


def refuse_misspelt(names: Collection[object], wanted: str) -> None:
    """Under a misspelt ranking metric, no checkpoint would be kept as the best."""
    for name in names:
        if isinstance(name, str) and nearly_matches(name, wanted):
            raise InvalidArgumentError(
                f"the metrics have {name!r}, but the best checkpoint is kept by {wanted!r}: use one name for both"
            )


def record_scores(run: Run, commit: Commit, metrics: Metrics) -> None:
    """In every folder of a group of one, beside any running job. They go to this commit, not to its step's latest."""
    catalog = run.survey()
    if commit.id not in catalog.folders:
        logging.getLogger("distckpt").warning("Step %d has been removed, so its metrics were not recorded", commit.step)
        return
    name, labels = catalog.folders[commit.id], catalog.labels[commit.id]
    if commit.ranked_by and not any(commit.ranked_by[0] in each for each in (metrics, labels.metrics)):
        refuse_misspelt(metrics, commit.ranked_by[0])
    if all(catalog.listings[place][name].linked for place in catalog.manifest_holders(commit)):
        raise CheckpointError(f"{run.info(catalog, commit).path} is a link, and nothing is changed through one")
    scored = catalog.labels | {commit.id: labels.with_metrics(metrics, abandoned=labels.abandoned)}
    changed = with_lag(Catalog(catalog.listings, scored), commit.run, {commit.step: metrics}, frozenset()).labels
    changed = {key: each for key, each in changed.items() if each.revision != catalog.labels[key].revision}
    try:
        for place, folder in run.folders.items():
            write_labels(folder, catalog.listings[place], changed)
    except OSError as error:
        raise CheckpointError(f"cannot record the metrics of step {commit.step}: {error}") from error
