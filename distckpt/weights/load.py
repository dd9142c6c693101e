"""The two collective loads, `load_weights` and `import_state`: open, compare, and only then change anything."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from distckpt.comm import Cluster, Group
from distckpt.errors import CheckpointError, InvalidArgumentError
from distckpt.run.run import Location
from distckpt.run.select import Step, check_step
from distckpt.state import frozen
from distckpt.storage import redact
from distckpt.weights import names
from distckpt.weights.entries import Entry
from distckpt.weights.importing.plan import ImportPlan
from distckpt.weights.match import WeightMatch
from distckpt.weights.report import LoadReport
from distckpt.weights.request import Request, Transform
from distckpt.weights.runs import RunSource, use_checkpoint
from distckpt.weights.share import open_everywhere
from distckpt.weights.source import Source

log = logging.getLogger("distckpt")
_TIMEOUT = 1800  # seconds, as torch's own; a store's client may download for long with no sign of progress


@dataclass(frozen=True)
class _AskedStep:
    step: Any


@dataclass(frozen=True)
class _FrozenShares:
    shares: Any  # a list of frozen.Share


def load_weights(
    model: object,
    source: Location,
    *,
    entry: Entry = None,
    prefix: str | None = None,
    rename: names.Rules = (),
    transform: Transform | None = None,
    strict: bool = True,
    ignore: Iterable[str] = (),
    checksum: str | None = None,
    collective: bool = True,
    step: Step = None,
) -> LoadReport:
    """Fill `model` from a checkpoint of any known format, at a path or a URL, without running code from it.

    `entry` says where in the file the weights are, `prefix` takes one sub-module of them, `rename` is a list of
    (regular expression, replacement), and `transform` a function from state dict to state dict. With `strict`, any
    difference but in the `ignore` patterns is an error, raised before anything changes. `step` is a step of a distckpt
    run, or "best". Every rank makes the call, unless `collective` is false.
    """
    patterns = [ignore] if isinstance(ignore, str) else list(ignore or ())
    request = Request(model, entry, prefix, rename, transform, strict, patterns)
    with Cluster.join(None, _TIMEOUT) if collective else Cluster.alone() as cluster:
        group = cluster.caller
        group.begin("load_weights")
        step = _same_step(group, step)
        opened = open_everywhere(source, group, checksum=checksum, step=step)
        load = _WeightLoad(group, request, redact(source))
        with _admitting_changes("The model", lambda: load.has_begun):
            if isinstance(opened, Source):
                report = load.from_files(opened)
            else:
                report = use_checkpoint(group, opened, step, load.from_checkpoint)
        if group.rank == 0 or not report.is_complete:
            level = logging.INFO if report.is_complete else logging.WARNING
            log.log(level, "Loaded weights from %s:\n%s", redact(source), report)
    return report


def import_state(
    state: Mapping[str, object],
    source: Location,
    *,
    skip: Collection[str],
    group: Group,
    rename: Mapping[str, str] | None = None,
    before_change: Callable[[], object] = lambda: None,
) -> int:
    """Collective. Load `state` from a checkpoint that something else wrote, and return the step that it names, or 0."""
    opened = open_everywhere(source, group, whole_run=True)
    if not isinstance(opened, Source):
        raise CheckpointError(f"{redact(source)} is a distckpt checkpoint. Give its folder's own path, on every rank.")
    plan = group.run_on_all("plan", lambda: ImportPlan(state, opened, skip, rename or {}, group.rank, group.world))
    before_change()
    with _admitting_changes("The state", lambda: True):
        group.run_on_all("change the state", plan.apply)
    log.info("Took over step %d from %s", plan.step, opened.label)
    if group.rank == 0 and plan.doubt:
        log.warning("%s %s", opened.label, plan.doubt)
    return plan.step


class _WeightLoad:
    """The stages of one `load_weights`, each of which ends on all ranks before the next begins.

    Its methods are collective. `from_checkpoint` is called again, with an older step, if one has lost bytes.
    """

    def __init__(self, group: Group, request: Request, label: str) -> None:
        self._group, self._request, self._label = group, request, label
        self.has_begun = False  # to change the model
        self._overwritten: set[str] = set()  # by a step that then turned out to be damaged

    def from_files(self, source: Source) -> LoadReport:
        group, request = self._group, self._request
        match = group.run_on_all("match", lambda: request.match(*request.select(source), source))
        report = self._approve(match)
        self._begin(match)
        group.run_on_all("change the model", match.apply)
        return report

    def from_checkpoint(self, checkpoint: RunSource) -> LoadReport:
        group, request = self._group, self._request
        source = checkpoint.open(request.entry, self._label)
        view, weights = group.run_on_all("select", lambda: request.select(source))
        checkpoint.prefetch(lambda: request.read_by_match(view, weights))
        match = group.run_on_all("match", lambda: request.match(view, weights, source))
        report = self._approve(match)
        checkpoint.prefetch_indirect(match)
        self._begin(match)
        filled = set(checkpoint.fill_direct(match))
        group.run_on_all("change the model", lambda: match.apply(filled))
        return report

    def _approve(self, match: WeightMatch) -> LoadReport:
        """The final report. A frozen parameter that has other values than when it was left out counts as missing."""
        keys = {name: name for name in match.frozen}
        gathered = self._group.all_gather(
            "fingerprints", lambda: [_FrozenShares(frozen.shares(None, match.view, keys))]
        )
        here = frozen.totals(frozen.Share(*share) for each in gathered.distinct(_FrozenShares) for share in each.shares)
        different = [name for name, saved in match.frozen.items() if here[name] != saved]
        report = replace(match.report, missing=[*match.report.missing, *different])

        def judge() -> None:
            if blended := self._overwritten.difference(match.used):
                raise CheckpointError(f"A damaged step has overwritten {min(blended)}, which the step before it lacks.")
            self._request.judge(match, report, self._label)

        self._group.run_on_all("judge", judge)
        return report

    def _begin(self, match: WeightMatch) -> None:
        self.has_begun = True
        self._overwritten = set(match.used)
        self._group.run_on_all("untie", match.untie)
        if match.wrongly_tied:
            log.warning(
                "%s has values of its own for %s, so that is tied no longer, as in from_pretrained. "
                "An optimizer that was built before lacks the new parameter.",
                self._label,
                ", ".join(match.wrongly_tied),
            )


def _same_step(group: Group, step: object) -> Step:
    asked = group.all_gather("step", lambda: [_AskedStep(check_step(step))]).distinct(_AskedStep)
    if len(asked) > 1:
        steps = [message.step for message in asked]
        raise InvalidArgumentError(f"Every rank must ask for the same step, but they asked for {steps}.")
    return check_step(step)


@contextmanager
def _admitting_changes(what: str, has_begun: Callable[[], bool]) -> Iterator[None]:
    """Changes cannot be taken back, so an error that comes after the first one says so."""
    try:
        yield
    except CheckpointError as error:
        if not has_begun():
            raise
        raise type(error)(f"{error}\n{what} is partly loaded. Do not use it before a load has succeeded.") from error
