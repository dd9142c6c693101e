"""Make the parts of the memory tier that a Checkpointer's options call for."""

from distckpt.checkpointer import process
from distckpt.checkpointer.directory import Opened
from distckpt.comm import Cluster
from distckpt.monitor.stats import Stats
from distckpt.run.lineage import new_run_id
from distckpt.run.run import Location
from distckpt.save.stage import Stager
from distckpt.snapshots.recovery import Recovery
from distckpt.snapshots.snapshotter import SnapshotOptions, Snapshotter
from distckpt.snapshots.staging import Staging


def open_staging(
    cluster: Cluster, opened: Opened, directory: Location, stager: Stager, stats: Stats
) -> tuple[Recovery, Staging]:
    """Collective. Every manager resumes snapshots, and one with `snapshot_every` also takes them."""
    options = opened.options
    recovery = Recovery(opened.run, directory, _launcher_pid, opened.copies, new_run_id(cluster.nonce))
    if not options.snapshot_every:
        return recovery, Staging(stager)
    taking = SnapshotOptions(options.snapshot_every, options.copies or 2, options.overlap, opened.ranks_on_host)
    return recovery, Snapshotter(cluster, opened.run, taking, recovery, stager, stats)


def _launcher_pid() -> int | None:
    launcher = process.launcher()
    return launcher.pid if launcher else None
