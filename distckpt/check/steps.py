"""The steps of a check, in their order."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from distckpt.check import disks
from distckpt.check.cost import estimate_cost
from distckpt.check.findings import FAILED, OK, WARNING, Finding, Report, any_failed, failure, gather
from distckpt.check.gpus import check_gpus
from distckpt.check.hosts import Host, check_memory, find_hosts, try_links
from distckpt.check.operations import try_locks, try_operations
from distckpt.check.scratch import Scratch
from distckpt.check.speed import measure_speed
from distckpt.comm import Cluster
from distckpt.errors import CheckpointError, PeerError
from distckpt.run.catalog import Catalog
from distckpt.run.lineage import new_run_id
from distckpt.run.run import Location, Run
from distckpt.storage import Storage, open_storage

DEFAULT_TIMEOUT_SECONDS = 60.0
MOST_BYTES_PER_HOST = 768 << 20
_LEAST_BYTES_PER_RANK = 12 << 20  # for a small checkpoint, so that the speed is not just the latency
_MOST_OF_FREE_SPACE = 0.05  # a running job needs the rest

_NETWORK_REMEDY = (
    "Start the check on every node, allow TCP between the hosts on all ports, or name an interface that has it in "
    "NCCL_SOCKET_IFNAME."
)


def check(
    directory: Location,
    *,
    mirror: Location | None = None,
    size: int | None = None,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    show: Callable[[Report], None] = lambda report: None,
) -> Report:
    """Check with the other ranks of the launcher that started this process, or without one alone.

    Args:
        size: Of one checkpoint. By default, that of the newest in `directory` or `mirror`.
        timeout: The longest wait for a rank or for storage.
        show: Called on rank 0 before any rank returns, since a launcher kills all ranks when one has failed. Ranks
            that have lost each other all call it.
    """
    try:
        cluster = Cluster.of_launcher("distckpt-check", timeout)
    except PeerError as error:
        report = Report(0, size, {"network": [failure("links", error, _NETWORK_REMEDY)]})
        show(report)
        return report
    with cluster:
        report = check_on(cluster, directory, mirror=mirror, size=size)
        if cluster.detector.failure:
            show(report)
        else:
            cluster.caller.run_on_all("show the report", lambda: show(report) if cluster.rank == 0 else None)
    return report


def check_on(
    cluster: Cluster, directory: Location, *, mirror: Location | None = None, size: int | None = None
) -> Report:
    """Collective. A problem becomes a finding, and is not raised."""
    cluster.caller.begin("the check")
    with ExitStack() as cleanup:
        return _Checker(cluster, size, cleanup).run(directory, mirror)


@dataclass(frozen=True)
class _Home:
    """The directory or the mirror, which all ranks can list and write to."""

    run: Run
    scratch: Scratch
    catalog: Catalog
    rooms: dict[int, disks.Room]  # by disk


class _Checker:
    """One check on one rank's main thread. Every method is collective, and the ranks decide alike by the report."""

    def __init__(self, cluster: Cluster, size: int | None, cleanup: ExitStack) -> None:
        self._cluster = cluster
        self._group = cluster.caller
        self._cleanup = cleanup
        self._report = Report(cluster.world, size)
        self._subject = "network"  # what the findings are about at present
        self._hosts: list[Host] = []

    def run(self, directory: Location, mirror: Location | None) -> Report:
        try:
            self._check_all(directory, mirror)
        except PeerError as error:
            remedy = (
                _NETWORK_REMEDY if self._subject == "network" else "See whether that storage, GPU or rank responds."
            )
            self._add(failure("response", error, remedy))
        return self._report

    def _add(self, *findings: Finding) -> bool:
        """Returns whether the check of this subject can go on."""
        self._report.add(self._subject, *findings)
        return not any_failed(findings)

    def _check_all(self, directory: Location, mirror: Location | None) -> None:
        report = self._report
        self._hosts = find_hosts(self._group)
        if self._group.world > 1:
            self._add(*try_links(self._cluster, self._hosts))

        homes: dict[str, _Home] = {}
        for self._subject, location in (("directory", directory), ("mirror", mirror)):
            if location is not None and (home := self._open(location, mirror is not None, homes.get("directory"))):
                homes[self._subject] = home
        newest = [home.catalog.commits[-1] for home in homes.values() if home.catalog.commits]
        if report.size is None and newest:
            report.size = max(newest, key=lambda commit: commit.order).nbytes
        taken: Counter[str] = Counter()
        for home in homes.values():
            if report.size:
                taken += disks.bytes_by_filesystem(home.run, home.rooms, report.size)
        for self._subject, home in homes.items():
            self._add(*disks.check_space(home.run, home.rooms, home.catalog, taken))
            self._measure(home)

        self._subject = "memory"
        self._add(*check_memory(self._group, self._hosts, report.size))
        # A second process on a GPU takes memory that a running job may need.
        if not any(each.name == "running job" for found in report.findings.values() for each in found):
            self._subject = "gpus"
            self._add(*check_gpus(self._group, self._hosts))
        if "directory" in homes:
            copies = disks.default_copies(homes["directory"].run)
            if cost := estimate_cost(report, len(self._hosts), copies):
                report.add("cost", *cost)

    def _open(self, location: Location, mirrored: bool, directory: _Home | None) -> _Home | None:
        """Try all that does not depend on the size. `directory` is given when this is the mirror."""
        group, token, is_mirror = self._group, new_run_id(self._cluster.nonce), self._subject == "mirror"
        storages: list[Storage] = []

        def list_folder() -> list[Finding]:
            try:
                storages.append(open_storage(location))
                storages[0].names()
            except (OSError, CheckpointError) as error:
                return [failure("list", error)]
            if directory and directory.run.storage.identity() == storages[0].identity():
                return [Finding("list", FAILED, "this is the directory itself", "Name another place as the mirror.")]
            return [Finding("list", OK, "works")]

        if not self._add(*gather(group, "list the folder", lambda: group.with_timeout(list_folder))):
            return None
        scratch = group.run_on_all("choose a scratch folder", lambda: Scratch(storages[0], token, group.rank))
        self._cleanup.callback(scratch.close)
        try:
            run = Run.discover(group, storages[0], token)
            catalog = run.survey()
        except PeerError:
            raise
        except CheckpointError as error:
            self._add(failure("checkpoints", error))
            return None
        self._add(*disks.check_filesystems(run, mirrored=mirrored and not is_mirror))
        if not self._add(*try_operations(run, scratch)):
            return None
        self._add(*try_locks(run, scratch))
        self._add(*(self._check_shared(run) if is_mirror else self._describe_disks(run)))
        self._add(_check_checkpoints(catalog, directory.catalog if directory else None), *self._look_for_job(run))
        rooms = disks.free_space(run)
        if directory:
            self._add(*disks.check_apart(directory.rooms, rooms))
        return _Home(run, scratch, catalog, rooms)

    def _describe_disks(self, run: Run) -> list[Finding]:
        self._report.disks = disks.describe_disks(run, self._hosts)
        if self._group.world == 1:
            return []
        if len(run.disks) == 1:
            return [Finding("disks", OK, "all ranks' folders are one disk")]
        return [Finding("disks", OK, f"the ranks' folders are {len(run.disks)} disks, and each file will be on two")]

    def _check_shared(self, run: Run) -> list[Finding]:
        if len(run.disks) == 1:
            return []
        text = f"the ranks see {len(run.disks)} different folders there"
        return [Finding("disks", FAILED, text, "Give all ranks one mirror: a bucket, or a shared filesystem.")]

    def _look_for_job(self, run: Run) -> list[Finding]:
        def look() -> list[Finding]:
            holder = run.storage.running_writer() if run.led_disks else None
            text = f"a job is saving there ({holder}), and the speeds are what it leaves"
            remedy = "Stop it before another job starts in this folder, which would be refused."
            return [Finding("running job", WARNING, text, remedy)] if holder else []

        return gather(self._group, "look for a job", lambda: self._group.with_timeout(look))

    def _measure(self, home: _Home) -> None:
        run, size, world = home.run, self._report.size, self._group.world
        limits = [MOST_BYTES_PER_HOST // max(len(host.ranks) for host in self._hosts)]
        if size is not None:
            limits.append(max(size // world, _LEAST_BYTES_PER_RANK))
        for room in home.rooms.values():
            sharing = [disk for disk, other in home.rooms.items() if other.filesystem == room.filesystem]
            ranks = sum(place.ranks.bit_count() for place in run.places if place.disk in sharing)
            limits.append(int(_MOST_OF_FREE_SPACE * room.nbytes / ranks))
        self._add(*measure_speed(self._group, home.scratch, min(limits)))


def _check_checkpoints(catalog: Catalog, beside: Catalog | None) -> Finding:
    """Whether a job could resume. A mirror's checkpoints must be of the same run as those `beside` it."""
    if "" in catalog.names:
        return Finding("checkpoints", FAILED, "this is a step folder", "Name the run folder above it.")
    try:
        line = catalog.line()
        Catalog([*catalog.listings, *(beside.listings if beside else ())]).line()
    except CheckpointError as error:
        return failure("checkpoints", error, "Correct that, or give the job a folder of its own.")
    whole = next(filter(catalog.is_whole, line), None)
    if catalog.problems or (line and whole != line[0]):
        text = catalog.problems[0] if catalog.problems else f"step {line[0].step} lacks files here"
        return Finding("checkpoints", WARNING, text, "Run `distckpt verify` on the folders of all nodes.")
    text = f"{len(catalog.commits)}, of which a job would resume step {whole.step}" if whole else "none yet"
    return Finding("checkpoints", OK, text)
