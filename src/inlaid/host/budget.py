"""The memory budget bounds the host memory that requests take, however many there are and whatever they hold.

A request reserves bytes before it takes them. It waits its turn if they can ever fit, and is refused at once if they
can't. Each stage of a request has a share of the budget to itself. Waiting can't deadlock as long as a request takes
its stages in order, and never waits for a stage in which it already holds a reservation. A reservation
may grow, but only if that needs no wait.
"""

import asyncio
import threading
from bisect import insort
from concurrent.futures import Future
from enum import Enum
from functools import cache
from typing import NamedTuple, Self

from inlaid.errors import RequestTooLarge
from inlaid.host.machine import memory_limit
from inlaid.host.waiting import wait_unless_cancelled

DEFAULT_MEMORY_SHARE = 0.5
CACHE_SHARE = 0.08  # The stages leave this for the uuid cache and the processor cache.
EXPRESS_SHARE = 1 / 8  # of each stage, for small reservations that would otherwise wait behind large ones
NEVER_WAITS_BYTES = 2**18  # a reservation this small is bounded by the limit on open requests


class Stage(Enum):
    """A request holds memory for these purposes, in this order. Each has a description and a share of the budget."""

    BODY = "request bodies", 0.10
    PARSED = "parsed requests and replies", 0.15
    DOWNLOAD = "downloads", 0.08
    PIXELS = "prepared media", 0.25
    DECODING = "decoding", 0.30
    SEQUENCES = "queued sequences", 0.04


class StageUsage(NamedTuple):
    """A stage's state, for the metrics."""

    limit_bytes: int
    reserved_bytes: int
    num_waiting: int


class _Lane:
    def __init__(self, num_bytes: int) -> None:
        self.num_bytes = num_bytes
        self.num_free = num_bytes
        self.num_lasting = 0  # Lasting reservations hold this many of its bytes.

    def charge(self, reservation: "Reservation", num_bytes: int) -> None:
        self.num_free -= num_bytes
        if reservation.is_lasting:
            self.num_lasting += num_bytes


class Reservation:
    """A claim on some bytes, which may still be waiting for its turn. Releasing it also gives up the wait."""

    def __init__(self, pool: "_Pool", num_bytes: int, priority: int, is_lasting: bool) -> None:
        self.num_bytes = num_bytes
        self.priority = priority
        self.is_lasting = is_lasting
        self.granted: Future[None] = Future()
        self.granted.set_running_or_notify_cancel()  # so that cancelling a task that waits for it changes nothing here
        self._pool = pool
        self._lane: _Lane | None = None
        self._is_released = False

    def wait(self) -> None:
        """Block until it is granted, or until the request that this thread works for is cancelled."""
        wait_unless_cancelled(self.granted)

    async def wait_async(self) -> None:
        if not self.granted.done():
            await asyncio.wrap_future(self.granted)

    def try_grow_to(self, num_bytes: int) -> bool:
        """Enlarge a granted reservation if there is room now. This never waits, so it can't deadlock."""
        return self._pool.try_grow(self, num_bytes)

    def shrink_to(self, num_bytes: int) -> None:
        """Give back what has turned out not to be needed."""
        self._pool.shrink(self, num_bytes)

    def release(self) -> None:
        """Give everything back. It is safe to repeat."""
        self._is_released = True
        self._pool.shrink(self, 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class _Pool:
    """One stage grants reservations by priority and then by arrival, so a large one can't starve."""

    def __init__(self, num_bytes: int) -> None:
        self.express = _Lane(int(num_bytes * EXPRESS_SHARE))
        self.main = _Lane(num_bytes - self.express.num_bytes)
        self.waiting: list[Reservation] = []
        self._lock = threading.Lock()

    def add(self, reservation: Reservation) -> None:
        with self._lock:
            insort(self.waiting, reservation, key=lambda waiting: waiting.priority)
        self._grant()

    def shrink(self, reservation: Reservation, num_bytes: int) -> None:
        with self._lock:
            num_bytes = min(num_bytes, reservation.num_bytes)
            if reservation._lane is not None:
                reservation._lane.charge(reservation, num_bytes - reservation.num_bytes)
            elif not num_bytes and reservation in self.waiting:
                self.waiting.remove(reservation)
            reservation.num_bytes = num_bytes
        self._grant()

    def try_grow(self, reservation: Reservation, num_bytes: int) -> bool:
        with self._lock:
            old_lane = reservation._lane
            if old_lane is None or reservation._is_released:
                return False
            if num_bytes <= reservation.num_bytes:
                return True
            old_lane.charge(reservation, -reservation.num_bytes)
            # One that is in the main lane came before all that wait, and the sooner it ends, the sooner they start.
            new_lane = self._lane_for(num_bytes, reservation.is_lasting, old_lane is self.main or not self.waiting)
            if new_lane is None:
                old_lane.charge(reservation, reservation.num_bytes)
                return False
            new_lane.charge(reservation, num_bytes)
            reservation._lane = new_lane
            reservation.num_bytes = num_bytes
        if new_lane is not old_lane:
            self._grant()
        return True

    def _grant(self) -> None:
        granted = []
        with self._lock:
            still_waiting: list[Reservation] = []
            is_main_promised = False
            for reservation in self.waiting:
                is_first = not (still_waiting if reservation.is_lasting else is_main_promised)
                reservation._lane = self._lane_for(reservation.num_bytes, reservation.is_lasting, is_first)
                if reservation._lane is None:
                    still_waiting.append(reservation)
                    # While it has to wait for lasting reservations anyway, brief ones may use what is free.
                    if is_first and reservation.num_bytes <= self.main.num_bytes - self.main.num_lasting:
                        is_main_promised = True
                else:
                    reservation._lane.charge(reservation, reservation.num_bytes)
                    granted.append(reservation)
            self.waiting = still_waiting
        for reservation in granted:  # outside the lock, since this runs the waiters' callbacks
            reservation.granted.set_result(None)

    def _lane_for(self, num_bytes: int, is_lasting: bool, is_first: bool) -> _Lane | None:
        if is_first and num_bytes <= self.main.num_free:
            return self.main
        # No one takes more than half of what is left, so there is always room for something smaller.
        fits_express = not is_lasting and num_bytes <= self.express.num_free // 2
        return self.express if fits_express or num_bytes <= NEVER_WAITS_BYTES else None


class MemoryBudget:
    """Any thread may reserve from the budget."""

    def __init__(self, num_bytes: int) -> None:
        self.num_bytes = num_bytes
        self.cache_bytes = int(num_bytes * CACHE_SHARE)
        self._pools = {stage: _Pool(int(num_bytes * stage.value[1])) for stage in Stage}

    def max_bytes(self, stage: Stage) -> int:
        """Return the largest reservation that the stage can ever grant."""
        return max(self._pools[stage].main.num_bytes, NEVER_WAITS_BYTES)

    def check_fits(self, stage: Stage, num_bytes: int, subject: str) -> None:
        """Refuse what the stage can never grant. `subject` begins the message, as in "decoding it"."""
        if num_bytes > self.max_bytes(stage):
            raise RequestTooLarge(
                f"{subject} needs {-(-num_bytes // 2**20)} MiB of memory, and the budget for {stage.value[0]} is "
                f"{self.max_bytes(stage) >> 20} MiB. Send less, or raise request_memory_gb"
            )

    def reserve(
        self, stage: Stage, num_bytes: int, subject: str, priority: int = 0, *, is_lasting: bool = False
    ) -> Reservation:
        """Join the stage's queue, without waiting, or refuse as `check_fits` does.

        A lasting reservation is for long work, and leaves the express lane to others.
        """
        self.check_fits(stage, num_bytes, subject)
        reservation = Reservation(self._pools[stage], num_bytes, priority, is_lasting)
        self._pools[stage].add(reservation)
        return reservation

    def usage(self, stage: Stage) -> StageUsage:
        pool = self._pools[stage]
        limit = pool.main.num_bytes + pool.express.num_bytes
        return StageUsage(limit, limit - pool.main.num_free - pool.express.num_free, len(pool.waiting))


@cache
def shared_budget(request_memory_gb: float | None) -> MemoryBudget:
    """Return the process's budget, which all of its front ends share: a split's roles, and data-parallel replicas."""
    if request_memory_gb is None:
        return MemoryBudget(int(memory_limit() * DEFAULT_MEMORY_SHARE))
    return MemoryBudget(int(request_memory_gb * 2**30))
