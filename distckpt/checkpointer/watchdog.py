"""End this process when its job hangs, so that the launcher restarts the job."""

import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from itertools import takewhile
from types import FrameType
from typing import Any, NoReturn

import torch

from distckpt.background import spawn
from distckpt.checkpointer import hangs, process
from distckpt.checkpointer.hang_marks import HangMark, leave_mark, marks_in, remove_marks
from distckpt.checkpointer.hangs import Hang, Heartbeat, LastHeard
from distckpt.comm import Cluster
from distckpt.comm.failure_detector import WAITING, Failure
from distckpt.comm.star import Disconnected
from distckpt.launcher import messages
from distckpt.run.run import Run
from distckpt.save import cuda

TICK_SECONDS = 0.1
# A longer gap between ticks means that this process did not run, as when a scheduler suspends the whole job.
LONGEST_TICK_SECONDS = 1.0
STUCK_SECONDS = 1.0  # at one instruction
MARK_SECONDS = 2.0  # the longest that the end waits for its mark to be written
_COMMUNICATING_MODULES = ("torch.distributed.", "torch.autograd.", "torch.nn.parallel.")


@dataclass(frozen=True)
class Probes:
    """What the watchdog asks about its Checkpointer, from its own thread."""

    is_saving: Callable[[], bool]
    is_committing: Callable[[], bool]  # all that the save in flight still lacks may be its manifest
    was_terminated: Callable[[], bool]  # a SIGTERM has come that would have ended the process but for our handler
    before_exit: Callable[[], None]  # the last word before the process is ended. It returns within a moment.


class RunningClock:
    """Seconds for which this process has run. One thread calls `tick`, and any may read it."""

    def __init__(self) -> None:
        self._last_tick = 0.0, time.monotonic()

    def now(self) -> float:
        return self._at(time.monotonic())

    def tick(self) -> None:
        moment = time.monotonic()
        self._last_tick = self._at(moment), moment

    def _at(self, moment: float) -> float:
        seconds, ticked = self._last_tick
        return seconds + min(moment - ticked, LONGEST_TICK_SECONDS)


class Watchdog:
    """A thread that ends the process in these cases, after writing the reason and the caller's stack to stderr.

    With a step timeout: a rank is dead or frozen, or no rank has moved for that long. All ranks send heartbeats to
    rank 0, which decides for the job; they watch only rank 0 themselves. The first step counts only if the last attempt
    hung, and then has a longer limit.

    Always: a SIGTERM has come, the caller is stuck, and the save that our handler waits for cannot happen, because a
    peer is gone. Or a call of the manager has waited for training's kernels for `timeout`.

    Its methods are for the caller's thread, and only `recall_hangs` is collective.
    """

    def __init__(self, cluster: Cluster) -> None:
        """Every rank must have made its watchdog before any starts one."""
        self._cluster = cluster
        self._detector = cluster.detector
        self._caller = threading.get_ident()
        self._limit: float | None = None
        self._mark: HangMark | None = None  # of the last attempt's hang, until the first step is over
        self._training = False
        self._gpus: list[torch.device] = []
        self._kernels: dict[torch.device, Any] = {}  # how far training had launched them at the last call
        self._calls = 0  # of the manager, nested
        self._pauses: set[object] = set()
        self._closed = False
        self._wake = threading.Event()
        self._sending = threading.Lock()

        self._clock = RunningClock()
        self._moved_at = 0.0  # when this rank's clock last stood still
        self._paused_at = 0.0  # when any rank was last known to be paused
        self._sent_at = 0.0
        self._called_at = 0.0
        self._position: tuple[object, float] = (None, 0.0)  # the caller's instruction, and since when
        self._hang: Hang | None = None
        watched = range(1, cluster.world) if cluster.rank == 0 else [0]
        self._peers = dict.fromkeys(watched, (Heartbeat(hangs.PAUSED, 0.0), 0.0))  # with the time of arrival
        self._paused_peers = set(watched)

        star = self._detector.star
        star.subscribe(Heartbeat, self._on_heartbeat)
        star.subscribe(Hang, self._on_hang)
        star.subscribe(Failure, lambda *_: self._wake.set())
        star.subscribe(Disconnected, lambda *_: self._wake.set())

    def recall_hangs(self, directory: Run, step_timeout: timedelta | None) -> None:
        """Call it before `start`."""
        self._directory = directory
        if step_timeout:
            found = directory.group.all_gather(
                "earlier hangs", lambda: marks_in(directory.storage) if directory.leads_place else []
            )
            self._mark = max(found.distinct(HangMark), key=lambda mark: mark.doublings, default=None)

    def start(self, step_timeout: timedelta | None, probes: Probes) -> None:
        self._probes = probes
        self._limit = step_timeout.total_seconds() if step_timeout else None
        # Rank 0 takes in about a hundred heartbeats a second at most, unless the timeout needs more.
        self._interval = min(max(self._cluster.world / 100, 0.5), (self._limit or 0) / 10)
        if step_timeout or self._cluster.world > 1:
            threading.Thread(target=self._watch, name="distckpt-watchdog", daemon=True).start()

    def set_training(self, training: bool, gpu: torch.device | None = None) -> None:
        """The clock runs from the first `maybe_save`, and not after the job has been told to stop."""
        if training != self._training:
            self._gpus = [gpu] if gpu and (self._limit or self._cluster.world > 1) else []
            self._moved_at, self._training = self._clock.now(), training
            self._send_heartbeat()

    @contextmanager
    def inside_manager(self) -> Iterator[None]:
        self._caller, self._moved_at = threading.get_ident(), self._clock.now()
        self._called_at, self._kernels = self._moved_at, cuda.mark(self._gpus)
        self._calls += 1
        try:
            yield
        finally:
            self._moved_at = self._clock.now()
            self._calls -= 1
        if self._mark and self._training:  # All ranks are past the first step, since the first `maybe_save` votes.
            self._paused_at, self._mark = self._clock.now(), None
            if self._directory.leads_place:
                spawn(partial(remove_marks, self._directory.storage))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The others are told at once, since the block may hold the GIL and so silence this rank."""
        pause = object()
        self._pauses.add(pause)
        try:
            self._send_heartbeat()
            yield
        finally:
            self._moved_at = self._paused_at = self._clock.now()
            self._pauses.discard(pause)
            self._send_heartbeat()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._send_heartbeat()
            self._wake.set()

    # On the watchdog's thread

    def _watch(self) -> None:
        while True:
            self._wake.wait(TICK_SECONDS)
            self._wake.clear()
            if self._closed:
                return
            self._clock.tick()
            if self._limit:
                self._check_step_timeout(self._limit)
            self._check_sigterm()
            self._check_gpu()

    def _check_step_timeout(self, limit: float) -> None:
        mark = self._mark
        if mark:
            limit = max(limit, self._detector.timeout) * 2**mark.doublings
        if hang := self._hang or self._find_hang(limit):
            # Whoever finds it writes before it tells the others: their end makes the launcher stop this rank.
            if not self._hang or self._directory.leads_place:
                next_mark = HangMark(mark.doublings + 1 if mark else 0)
                wait([spawn(partial(leave_mark, self._directory.storage, next_mark))], MARK_SECONDS)
            if self._cluster.rank == 0:
                self._detector.star.send(hang)
            why = ". The first step has this limit since the last attempt hung, and the next gets twice as long"
            self._end(f"step_timeout has run out: {hang.reason}{why if mark else ''}", 1, hang.frozen)
        if self._detector.failure and not self._closed:  # closing sets a failure too
            self._end(self._detector.failure, 1, [])
        if self._clock.now() >= self._sent_at + self._interval:
            self._send_heartbeat()

    def _find_hang(self, limit: float) -> Hang | None:
        own, peers = self._heartbeat(), dict(self._peers)
        heartbeats = {self._cluster.rank: own} | {rank: heartbeat for rank, (heartbeat, _) in peers.items()}
        if own.activity == hangs.PAUSED or self._paused_peers:
            self._paused_at = self._clock.now()  # a rank that waits for the paused one may hold the GIL meanwhile
        heard = {
            # A rank may have run for a whole interval after its last heartbeat.
            rank: LastHeard(heartbeat, self._clock.now() - max(arrived + self._interval, self._paused_at))
            for rank, (heartbeat, arrived) in peers.items()
        }
        decides = self._cluster.rank == 0 or heartbeats[0].activity == hangs.CLOSED
        return hangs.find_frozen(heard, limit) or (hangs.find_stall(heartbeats, limit) if decides else None)

    def _check_sigterm(self) -> None:
        terminated = self._probes.was_terminated()
        # After a departure, a call of the manager may still be finishing good work.
        gone = self._detector.failure or (not self._calls and self._detector.departure())
        if not (terminated and gone and self._training) or self._closed:
            return
        frame = self._frame()
        position = frame and (frame.f_code, frame.f_lasti)
        # A script that handles the error, as with a last save of its own, is not stuck.
        if position != self._position[0] or process.is_handling_exception(self._caller):
            self._position = position, self._clock.now()
        elif self._clock.now() >= self._position[1] + STUCK_SECONDS:
            self._end(f"SIGTERM, and no save is possible: {gone}", 128 + signal.SIGTERM, [])

    def _check_gpu(self) -> None:
        timeout = self._detector.timeout
        if self._calls and self._clock.now() > self._called_at + timeout and not cuda.has_reached(self._kernels):
            self._end(f"the kernels that training has launched have not ended for {timeout:g} s", 1, [])

    def _end(self, reason: str, status: int, frozen: list[int]) -> NoReturn:
        try:
            stack = _format_stack(self._frame())
            process.write_to_stderr(f"distckpt: {reason}. Ending rank {self._cluster.rank}, which was here:\n{stack}")
            # With a peer lost, the save in flight can commit only if it has got as far as the manifest.
            self._detector.give_up(reason)
            patience = time.monotonic() + self._detector.timeout
            while self._probes.is_committing() and time.monotonic() < patience:
                time.sleep(0.01)
            if frozen and self._cluster.global_ranks:
                messages.report_frozen(self._cluster.global_ranks[rank] for rank in frozen)
            self._probes.before_exit()
        finally:
            process.exit_now(status)

    # On any thread

    def _heartbeat(self) -> Heartbeat:
        activity = self._activity()
        if activity in (hangs.PAUSED, hangs.CLOSED, hangs.WORKING):
            self._moved_at = self._clock.now()
        return Heartbeat(activity, self._clock.now() - self._moved_at)

    def _activity(self) -> str:
        if self._closed:
            return hangs.CLOSED
        if self._pauses or not (self._training or self._mark):
            return hangs.PAUSED
        # The CPU runs ahead of its GPU, so a call of the manager or a save may be waiting for a kernel that hangs.
        if (self._calls or self._probes.is_saving()) and not cuda.has_reached(self._kernels):
            return hangs.COMMUNICATING
        if self._probes.is_saving():
            return hangs.WORKING
        if self._calls:
            return hangs.WAITING if self._detector.activity("caller") == WAITING else hangs.WORKING
        frame = self._frame()
        module = f"{frame.f_globals.get('__name__')}." if frame else ""
        return hangs.COMMUNICATING if module.startswith(_COMMUNICATING_MODULES) else hangs.SCRIPT

    def _frame(self) -> FrameType | None:
        return process.frame_of(self._caller)

    def _send_heartbeat(self) -> None:
        if not self._limit or self._cluster.world == 1:
            return
        with self._sending:  # so that an older heartbeat never overtakes a newer one
            heartbeat = self._heartbeat()
            # To the other ranks, rank 0 speaks for the whole job.
            peer_paused = self._cluster.rank == 0 and self._paused_peers
            self._detector.star.send(Heartbeat(hangs.PAUSED, 0.0) if peer_paused and not self._closed else heartbeat)
            self._sent_at = self._clock.now()

    def _on_heartbeat(self, sender: int, heartbeat: Heartbeat) -> None:
        self._peers[sender] = heartbeat, self._clock.now()
        any_was_paused = bool(self._paused_peers)
        if heartbeat.activity == hangs.PAUSED:
            self._paused_peers.add(sender)
        else:
            self._paused_peers.discard(sender)
        if self._cluster.rank == 0 and any_was_paused != bool(self._paused_peers):
            self._send_heartbeat()

    def _on_hang(self, sender: int, hang: Hang) -> None:
        self._hang = hang
        self._wake.set()


def _format_stack(frame: FrameType | None) -> str:
    """Without the frames with which `distckpt run` has started the script."""
    if frame is None:
        return "  (its thread has ended)\n"
    frames = takewhile(
        lambda pair: pair[0].f_globals.get("__package__") != "distckpt.launcher", traceback.walk_stack(frame)
    )
    return "".join(traceback.format_list(traceback.StackSummary.extract(frames)[::-1]))
