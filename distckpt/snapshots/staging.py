"""Where the state is staged. This is all that the Checkpointer knows of the difference that snapshots make."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from distckpt.errors import DivergedError
from distckpt.run.catalog import Catalog
from distckpt.run.labels import MetricsByStep
from distckpt.run.lineage import Lineage
from distckpt.save.memory import Buffer
from distckpt.save.shards import Draft
from distckpt.save.stage import Staged, Stager
from distckpt.snapshots.recovery import Recovered
from distckpt.state.capture import CapturedState
from distckpt.values.encode import Leaf


class Staging:
    """Stages each save in the staging buffer, and takes no snapshots. `Snapshotter` stages in slots instead.

    It belongs to the caller's thread. A save calls `make_room`, `arrange_save` and `stage_save`. A snapshot calls
    `make_room` and `take_snapshot`. All of those but `stage_save` are collective, and so is `discard`.
    """

    def __init__(self, stager: Stager) -> None:
        self._stager = stager

    @property
    def buffer(self) -> Buffer | None:
        """The one to have ready for the first save."""
        return self._stager.buffer

    @property
    def save_holds_slot(self) -> bool:
        return False

    @property
    def divergence(self) -> DivergedError | None:
        """Of the last snapshot since the last resume. Equal on all ranks after `wait` or a successful `make_room`."""
        return None

    def staged_snapshot(self, step: int) -> Draft | None:
        """The last one that was taken, if it is of this step, and has been sealed or has diverged. After `wait`."""
        return None

    def sound_snapshot(self) -> Draft | None:
        """The newest that all ranks are known to have sealed, if this attempt took it."""
        return None

    def restart(self, step: int, checkpoints: Catalog, resumed: Recovered | None) -> None:
        """After any resume."""

    def was_loaded(self, state: Mapping[str, object]) -> None:
        """After any resume or load."""

    def count_call(self, state: Mapping[str, object], step: int) -> bool:
        """Call it in every `maybe_save`. Says whether a snapshot is due, alike on all ranks."""
        return False

    def make_room(
        self, lineage: Lineage, trained_seconds: float, *, save_has_ended: bool, for_save: bool = False
    ) -> bool:
        """Says whether a snapshot can be taken now."""
        return False

    def arrange_save(self, draft: Draft, leaves: Sequence[Leaf]) -> Draft:
        """Have memory for the draft's plan. Returns the draft with this rank's shards."""
        self._stager.arrange_if_new(draft.plan, leaves)
        return replace(draft, staged=list(map(Staged, self._stager.shards)), is_streamed=self._stager.bounded)

    def stage_save(
        self,
        captured: CapturedState,
        draft: Draft,
        lineage: Lineage,
        recorded: MetricsByStep,
        start_save: Callable[[], object],
    ) -> None:
        """`recorded` is what `record` was given and no disk has."""
        self._stager.stage(captured, draft.staged, start_save)

    def take_snapshot(self, captured: CapturedState, draft: Draft, lineage: Lineage, recorded: MetricsByStep) -> bool:
        """Says whether it was taken."""
        return False

    def count_stall(self, seconds: float) -> None:
        """Of the snapshot that was just taken."""

    def report_lag(self, step: int, lineage: Lineage) -> None:
        """Put into the stats the most steps that the loss of a node would now cost."""

    def wait(self) -> None:
        """Until no snapshot is being sealed or sent."""

    def discard(self, *, are_needed: bool) -> None:
        """At `close`: free the snapshots, unless any rank says that they are needed."""

    def close(self, lineage: Lineage, error: BaseException | None) -> None:
        """`error` is the exception that is ending the job, if one is known."""
        self._stager.close()
