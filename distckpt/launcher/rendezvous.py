"""torchrun's rendezvous, with an empty store for each attempt.

torchrun's agent hosts one store for all attempts. After a restart, `init_process_group` finds the addresses of the dead
ranks in it, and fails or hangs.
"""

import os
import time
from collections.abc import Callable

from torch.distributed import DistError, PrefixStore, Store, TCPStore  # type: ignore[attr-defined]
from torch.distributed.elastic.rendezvous import RendezvousHandler, RendezvousInfo, RendezvousStoreInfo

from distckpt.launcher import internals
from distckpt.launcher.stores import Stores

_NO_SHARED_STORE = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"


class Rendezvous(RendezvousHandler):
    """Stands between the agent and torchrun's own handler. Only the agent's thread uses it.

    `store` is where the launchers of the current attempt can leave each other notes. The ranks have another.
    """

    def __init__(
        self,
        inner: RendezvousHandler,
        stores: Stores,
        *,
        between_attempts: Callable[[], None],
        while_healthy: Callable[[], None],
    ) -> None:
        self.store: Store | None = None
        self._inner = inner
        self._stores = stores
        self._between_attempts, self._while_healthy = between_attempts, while_healthy
        self._hosted: list[TCPStore] = []  # on the first node, the ranks' stores; one ends when it is dropped
        self._poll_seconds = self._polled_at = 0.0

    def next_rendezvous(self) -> RendezvousInfo:
        self._between_attempts()
        info = self._meet()
        self.store = self._notes(info.store)
        # All nodes together ask the rendezvous host about 200 times a second, or as often as under torchrun.
        self._poll_seconds = min(max(info.world_size / 200, 0.02), 1)
        internals.poll_every(self._poll_seconds, self._inner)
        address = info.bootstrap_store_info
        assert address is not None
        for_ranks = RendezvousStoreInfo(self._stores.address(address.master_addr), address.master_port)
        return RendezvousInfo(info.store, info.rank, info.world_size, for_ranks)

    def num_nodes_waiting(self) -> int:
        if time.monotonic() < self._polled_at + self._poll_seconds:
            return 0
        self._polled_at = time.monotonic()
        waiting = self._count_waiting()
        self._while_healthy()  # second, so that it sees the notes of whoever is waiting
        return waiting

    def _meet(self) -> RendezvousInfo:
        if not self._inner.use_agent_store:  # rank 0 hosts the store, which so ends with the attempt
            return self._inner.next_rendezvous()
        # With this variable the nodes agree on a free port, and leave it to us.
        os.environ[_NO_SHARED_STORE] = "1"
        try:
            info = self._inner.next_rendezvous()
        finally:
            del os.environ[_NO_SHARED_STORE]
        address = info.bootstrap_store_info
        assert address is not None
        # Not left to rank 0: a rank that connects before the store listens sleeps for up to a second.
        self._hosted = [self._host(address.master_addr, address.master_port)] if info.rank == 0 else []
        return info

    def _host(self, address: str, port: int) -> TCPStore:
        return self._stores.open(address, port, is_master=True, wait_for_workers=False)

    def _count_waiting(self) -> int:
        return self._inner.num_nodes_waiting()

    def _notes(self, store: Store) -> Store:
        return PrefixStore("distckpt", store)  # torchrun has put the attempt into the keys

    @property
    def use_agent_store(self) -> bool:
        return self._inner.use_agent_store

    def get_backend(self) -> str:
        return self._inner.get_backend()

    def get_run_id(self) -> str:
        return self._inner.get_run_id()

    def is_closed(self) -> bool:
        return self._inner.is_closed()

    def set_closed(self) -> None:
        self._inner.set_closed()

    def shutdown(self) -> bool:
        return self._inner.shutdown()


class StaticRendezvous(Rendezvous):
    """For `--master-addr` and `--node-rank`, where torchrun's nodes meet once and then restart on their own.

    The first attempt uses the store at `--master-port`. The first node keeps the next attempt's store ready, so a node
    that restarts waits for nobody, not even for one that has finished. The others see that and follow.
    """

    _attempt = 0
    _shared: Store | None = None  # at `--master-port`

    def _meet(self) -> RendezvousInfo:
        info = self._inner.next_rendezvous()
        store, address = info.store, info.bootstrap_store_info
        assert address is not None
        # No next store means that the first node has not reached this attempt, so no group has formed in it.
        if self._shared is not None and store.check([self._key("port", ahead=1)]):
            self._attempt += 1
            store.set(self._key("begun"), "")
        self._shared = store
        if info.rank == 0:
            self._hosted = [*self._hosted[-1:], self._host(address.master_addr, 0)]
            store.set(self._key("port", ahead=1), str(self._hosted[-1].port))
        if self._attempt:
            address = RendezvousStoreInfo(address.master_addr, int(store.get(self._key("port"))))
        return RendezvousInfo(store, info.rank, info.world_size, address)

    def _count_waiting(self) -> int:
        if self._shared is None or self.store is None:
            return 0
        try:
            return int(self._shared.check([self._key("begun", ahead=1)]))
        except DistError:  # The first node has ended. torchrun leaves it to the ranks whether that matters.
            self.store = None
            return 0

    def _notes(self, store: Store) -> Store:
        return PrefixStore(self._key("notes"), store)

    def _key(self, name: str, ahead: int = 0) -> str:
        return f"distckpt/attempt/{self._attempt + ahead}/{name}"
