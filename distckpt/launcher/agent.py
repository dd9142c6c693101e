"""`distckpt run` itself: torchrun's parser and agent, and what is added between and during attempts."""

import logging
import os
import signal
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import psutil
from torch.distributed import DistError
from torch.distributed import run as torchrun
from torch.distributed.elastic.agent.server.api import WorkerSpec
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, record
from torch.distributed.launcher import api as torchrun_api

from distckpt.launcher import internals, messages
from distckpt.launcher.forking import ForkServer
from distckpt.launcher.rendezvous import Rendezvous, StaticRendezvous
from distckpt.launcher.sessions import end_sessions
from distckpt.launcher.stores import Stores
from distckpt.snapshots.keeper.client import finish_own_keeper

log = logging.getLogger("distckpt")


def launch(arguments: Sequence[str]) -> int:
    """Do as `torchrun` would with these arguments, and return its exit status. Call it once in a process."""
    parser = torchrun.get_args_parser()
    parser.prog, parser.description = "distckpt run", "torchrun, with restarts in about a second."
    parser.add_argument(
        "--deadline-status",
        type=int,
        choices=range(256),
        metavar="N",
        default=1,
        help="The exit status when the job has stopped for its deadline, so that a scheduler can tell that from a "
        "failure. If the deadline had passed before this launcher started, the status is 1.",
    )
    options = parser.parse_args(arguments)
    os.environ[messages.PID_VARIABLE] = str(os.getpid())
    stores = Stores(one_node=torchrun.parse_min_max_nnodes(options.nnodes)[1] == 1)
    if stores.one_node and sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    internals.open_stores_with(stores.open)
    torchrun_api.LocalElasticAgent = partial(Agent, stores)  # type: ignore[attr-defined, assignment]
    try:
        record(torchrun.run)(options)
    except (ChildFailedError, SignalException) as error:
        print(error, file=sys.stderr)
        return 1
    except _PastDeadline as stop:
        log.warning("The job has reached its deadline, so it is not restarted.")
        return 1 if stop.from_the_start else int(options.deadline_status)
    finally:
        _finish()
    return 0


def _finish() -> None:
    """The last thing that the launcher does, however the job ended. No rank is running, and none will start.

    Whatever must be done before a container or a SLURM step ends with the launcher is waited for here.
    """
    for failure in finish_own_keeper() if sys.platform == "linux" else ():
        log.error("The last snapshot is lost: %s", failure)
    sys.stdout.flush()


class _PastDeadline(BaseException):
    """Takes the agent out of its loop of restarts. It is no Exception, which torchrun would report as its own crash."""

    def __init__(self, from_the_start: bool) -> None:
        self.from_the_start = from_the_start


class Agent(LocalElasticAgent):
    """torchrun's agent for one node. It forks the ranks, kills frozen ones, and does not restart after a deadline.

    It overrides only public methods, and acts through the rendezvous handler, which torchrun calls before each attempt
    and at each look at healthy ranks. The `_on_` methods run on the inbox's thread as well.
    """

    def __init__(self, stores: Stores, spec: WorkerSpec, *arguments: Any, **keywords: Any) -> None:
        self._started = time.time()
        self._deadline: float | None = None
        self._first_deadline: float | None = None
        self._frozen: set[int] = set()  # ranks of this attempt that the other nodes have not been told about
        self._server = ForkServer([spec.entrypoint, *spec.args])
        self._inbox = messages.Inbox(
            deadline=self._on_deadline, frozen=self._on_frozen, imported=lambda report: self._server.on_import(*report)
        )
        static = spec.rdzv_handler.get_backend() == "static"
        self._meeting = (StaticRendezvous if static else Rendezvous)(
            spec.rdzv_handler, stores, between_attempts=self._between_attempts, while_healthy=self._while_healthy
        )
        spec.rdzv_handler = self._meeting
        spec.master_addr = spec.master_port = None  # the handler's, which change with each attempt
        super().__init__(spec, *arguments, **keywords)

    def run(self, *arguments: Any, **keywords: Any) -> Any:
        if sys.platform == "linux":
            self._inbox.open()
        if getattr(self.get_worker_group().spec, "numa_options", None):
            self._server.give_up("--numa-binding must apply before torch is imported")
        if not internals.start_ranks_with(self._server.start_rank):
            self._server.give_up("this version of torch starts them in a way that distckpt does not know")
        internals.skip_last_call_for_same_nodes()
        try:
            result = super().run(*arguments, **keywords)
        finally:
            self._server.close()
            self._share_frozen_ranks()
        if result is not None and result.is_failed():
            self._raise_if_past_deadline()
        return result

    def _between_attempts(self) -> None:
        self._share_frozen_ranks()
        self._raise_if_past_deadline()
        end_sessions([worker.id for worker in self.get_worker_group().workers if worker.id])
        self._server.prepare()

    def _while_healthy(self) -> None:
        self._kill_reported_ranks()
        if self.get_worker_group().spec.max_restarts:
            self._server.catch_up()

    def _raise_if_past_deadline(self) -> None:
        self._inbox.drain()
        if self._deadline is not None and time.time() >= self._deadline:
            raise _PastDeadline(self._first_deadline is not None and self._first_deadline < self._started)

    def _on_deadline(self, deadline: float | None) -> None:
        self._deadline = deadline
        if self._first_deadline is None:
            self._first_deadline = deadline

    def _on_frozen(self, ranks: list[int]) -> None:
        self._frozen.update(ranks)
        self._kill(ranks)

    def _share_frozen_ranks(self) -> None:
        """Tell the other nodes, for one whose ranks are all frozen has nobody else to tell it."""
        self._inbox.drain()
        frozen, self._frozen = self._frozen, set()
        if frozen and (store := self._meeting.store):
            with suppress(DistError):  # the store's host is gone, which torchrun is about to report
                store.append("frozen", "".join(f"{rank} " for rank in frozen))  # type: ignore[attr-defined]

    def _kill_reported_ranks(self) -> None:
        store = self._meeting.store
        with suppress(DistError):
            if store and store.check(["frozen"]):
                self._kill(map(int, store.get("frozen").split()))

    def _kill(self, ranks: Iterable[int]) -> None:
        """torchrun would send SIGTERM, and wait 30 s for a process that cannot react."""
        pids = {worker.global_rank: worker.id for worker in self.get_worker_group().workers}
        for rank in set(ranks) & pids.keys():
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                process = psutil.Process(pids[rank])
                if process.ppid() == os.getpid() and process.status() != psutil.STATUS_ZOMBIE:
                    log.warning("Killing rank %d (pid %d), which is frozen.", rank, process.pid)
                    kill = os.killpg if os.getpgid(process.pid) == process.pid else os.kill
                    kill(process.pid, signal.SIGKILL)
