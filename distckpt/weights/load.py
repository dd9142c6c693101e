"""The two collective loads, `load_weights` and `import_state`: open, compare, and only then change anything."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from distckpt.comm import Cluster, Group
from distckpt.errors import CheckpointError, InvalidArgumentError, StateMismatchError
from distckpt.redaction import redact
from distckpt.restore.load import StateLoader
from distckpt.restore.rename import check_rename
from distckpt.run.run import Location
from distckpt.run.select import Step, check_step
from distckpt.state.adapters.bind_module import bind_module
from distckpt.state.models import frozen
from distckpt.state.plan import LoadPlan
from distckpt.state.targets import Targets
from distckpt.tensors.uneven import UnevenCell
from distckpt.weights import names
from distckpt.weights.entries import Entry
from distckpt.weights.importing.checkpoint import ForeignCheckpoint
from distckpt.weights.importing.encoder import FileEncoder
from distckpt.weights.importing.manifest import FileManifest, PendingRead, run_reads
from distckpt.weights.importing.modules import matched_fields
from distckpt.weights.match import WeightMatch
from distckpt.weights.report import LoadReport
from distckpt.weights.request import Transform, WeightRequest
from distckpt.weights.runs import RunSource, use_checkpoint
from distckpt.weights.share import open_everywhere
from distckpt.weights.source import Source
from distckpt.wording import abridged

log = logging.getLogger("distckpt")
_PATH = "model"  # in messages
_TIMEOUT = 1800  # seconds, as torch's own; a store's client may download for long with no sign of progress


@dataclass(frozen=True)
class _AskedStep:
    step: Any


@dataclass(frozen=True)
class _BaseShares:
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
    request = WeightRequest(model, entry, prefix, rename, transform, strict, patterns)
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
            log.log(level, "Loaded weights from %s:\n%s", source, report)
    return report


def import_state(
    loader: StateLoader,
    state: Mapping[str, object],
    source: Location,
    *,
    skip: Collection[str],
    group: Group,
    rename: Mapping[str, str] | None = None,
) -> int:
    """Collective. Have the loader of `state` load what something else wrote. Returns the step that it names, or 0."""
    opened = open_everywhere(source, group, whole_run=True)
    if not isinstance(opened, Source):
        raise CheckpointError(f"{source} is a distckpt checkpoint. Give its folder's own path, on every rank.")

    def look_into() -> ForeignCheckpoint:
        check_rename(state, rename or {})
        return ForeignCheckpoint(group, opened, rename or {})

    checkpoint = group.run_on_all("look into the file", look_into)
    with _admitting_changes("The state", lambda: loader.undefined):
        loader.load(group, checkpoint, skip, resuming=False)
    log.info("Took over step %d from %s", checkpoint.step, opened.label)
    if group.rank == 0 and checkpoint.doubt:
        log.warning("%s %s", opened.label, checkpoint.doubt)
    return checkpoint.step


class _WeightLoad:
    """The stages of one `load_weights`, each of which ends on all ranks before the next begins.

    Its methods are collective. `from_checkpoint` is called again, with an older step, if one has lost bytes.
    """

    def __init__(self, group: Group, request: WeightRequest, label: str) -> None:
        self._group, self._request, self._label = group, request, label
        self.has_begun = False  # to change the model
        self._overwritten: set[str] = set()  # by a step that then turned out to be damaged

    def from_files(self, source: Source) -> LoadReport:
        group, request = self._group, self._request
        match = group.run_on_all("match", lambda: request.match(*request.select(source), source))
        report = self._approve(match)
        self._load(match, lambda reads: group.run_on_all("read tensors", partial(run_reads, reads)), {})
        return report

    def from_checkpoint(self, checkpoint: RunSource) -> LoadReport:
        group, request = self._group, self._request
        source = checkpoint.open(request.entry, self._label)
        view, weights = group.run_on_all("select", lambda: request.select(source))
        checkpoint.prefetch(
            group.run_on_all("list what is matched by value", lambda: request.read_by_match(view, weights))
        )
        match = group.run_on_all("match", lambda: request.match(view, weights, source))
        report = self._approve(match)
        checkpoint.prepare(weights, match)
        self._load(match, checkpoint.read, checkpoint.constants(match))
        return report

    def _approve(self, match: WeightMatch) -> LoadReport:
        """The final report. A frozen parameter that has other values than when it was left out counts as missing."""
        keys = {name: name for name in match.frozen}
        gathered = self._group.all_gather("fingerprints", lambda: [_BaseShares(frozen.shares(None, match.view, keys))])
        here = frozen.totals(frozen.Share(*share) for each in gathered.distinct(_BaseShares) for share in each.shares)
        different = [name for name, saved in match.frozen.items() if here[name] != saved]
        report = replace(match.report, missing=[*match.report.missing, *different])

        def judge() -> None:
            if blended := self._overwritten.difference(match.used):
                raise CheckpointError(f"A damaged step has overwritten {min(blended)}, which the step before it lacks.")
            self._request.judge(match, report, self._label)

        self._group.run_on_all("judge", judge)
        return report

    def _load(self, match: WeightMatch, read: Callable[[list[PendingRead]], object], constants: dict[str, Any]) -> None:
        """Hand the weights to the binder. `read` is collective."""
        group, view, encoder = self._group, match.view, FileEncoder(self._label)
        fields = group.run_on_all("make a tree", lambda: matched_fields(encoder, match, match.last_of_tied(), _PATH))
        fields["constants"] = encoder.value(constants, f"{_PATH}/constants")
        manifest = FileManifest.of({}, encoder.tensors(), 0, group.world)
        plan = LoadPlan(Targets(manifest, None, None), resuming=False, entry=_PATH)

        def bind() -> Callable[[], object]:
            finish = bind_module(plan, view.module, view, fields, _PATH, {}, required=True)
            if plan.problems:
                raise StateMismatchError(f"{self._label} does not fit the model: {abridged(plan.problems)}")
            return finish

        self._begin(match)
        finish = group.run_on_all("bind", bind)
        if uneven := group.all_gather("find uneven parts", lambda: plan.targets.uneven).distinct(UnevenCell):
            group.run_on_all("place uneven parts", lambda: plan.targets.place_uneven(uneven))
        read(manifest.reads(plan.targets))
        group.run_on_all("change the model", finish)
        for note in dict.fromkeys(plan.notes) if group.rank == 0 else ():
            log.log(note.level, "%s", note.text)

    def _begin(self, match: WeightMatch) -> None:
        self.has_begun = True
        self._overwritten = set(match.used)
        self._group.run_on_all("untie", match.untie)
        if match.wrongly_tied:
            untied = ", ".join(match.wrongly_tied)
            log.warning("%s has values of its own for %s, so that is tied no longer", self._label, untied)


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
