"""The decoder pool bounds how much decoding runs at once in the process, and decides whose turn it is.

Work runs on its request's own input thread, so a turn that is free costs no thread hop. Short, medium and long work
have lanes of their own, so a photo never queues behind a video. Within a lane, a lower `priority` goes first.

A cost is a rough measure of time: one unit is a pixel of video, or a byte of an image's scratch memory.
"""

import math
import threading
from bisect import insort
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from operator import itemgetter

from inlaid.errors import Result, raise_if_cancelled
from inlaid.host.budget import Stage
from inlaid.host.machine import NUM_CORES
from inlaid.host.waiting import wait_unless_cancelled
from inlaid.inputs.allowance import Allowance
from inlaid.inputs.data import InputContext

NUM_DECODERS = min(8, max(2, NUM_CORES))
MAX_SHORT_COST = 2**28  # a phone's photo, or four seconds of 1080p video
MAX_MEDIUM_COST = 2**33  # the largest images, or two minutes of 1080p video


class Lane:
    """A lane gives out a fixed number of turns at a time, by priority and then by arrival."""

    def __init__(self, num_turns: int, max_cost: float = math.inf) -> None:
        self.max_cost = max_cost
        self.waiting: list[tuple[int, Future[None]]] = []
        self._num_free = num_turns
        self._lock = threading.Lock()

    def turn(self, context: InputContext) -> "Lane":
        """Wait for a turn. Use the result in a `with` statement, which ends the turn."""
        with self._lock:
            if self._num_free:
                self._num_free -= 1
                return self
            granted: Future[None] = Future()
            waiter = (context.priority, granted)
            insort(self.waiting, waiter, key=itemgetter(0))
        try:
            wait_unless_cancelled(granted)
            raise_if_cancelled()
        except BaseException:
            with self._lock:
                if granted.done():
                    self._pass_on()
                else:
                    self.waiting.remove(waiter)
            raise
        return self

    def __enter__(self) -> None:
        return None

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._pass_on()

    def _pass_on(self) -> None:
        if self.waiting:
            _, granted = self.waiting.pop(0)
            granted.set_result(None)
        else:
            self._num_free += 1


class _WrongLane(Exception):
    """Work has cost more than its lane allows."""


class Job(Allowance):
    """A job is one turn's allowance of scratch memory, and a count of what the turn has cost."""

    def __init__(self, context: InputContext, subject: str, max_cost: float, *, is_lasting: bool) -> None:
        super().__init__(context, Stage.DECODING, subject, is_lasting=is_lasting)
        self.cost = 0
        self._max_cost = max_cost

    def spend(self, cost: int) -> None:
        """Count work whose cost wasn't known beforehand. Too much of it starts the job over in a slower lane."""
        self.cost += cost
        if self.cost > self._max_cost:
            raise _WrongLane


class DecoderPool:
    """The pool runs each job with its memory reserved, in the lane that its cost calls for."""

    def __init__(self, num_decoders: int) -> None:
        num_slow_turns = max(2, num_decoders // 2)
        self.short_lane = Lane(num_decoders, MAX_SHORT_COST)
        self.lanes = [self.short_lane, Lane(num_slow_turns, MAX_MEDIUM_COST), Lane(num_slow_turns)]

    def run(
        self, context: InputContext, subject: str, num_bytes: int, cost: int, work: Callable[[Job], Result]
    ) -> Result:
        """Do work that needs `num_bytes` of scratch memory. If it calls `need` or `spend`, it may be started over.

        Slow work takes its turn before its memory, so that it holds none while it queues. Short work takes its memory
        first, so that a short turn is never spent waiting. The work itself must wait for nothing.
        """
        context.budget.check_fits(Stage.DECODING, num_bytes, subject)
        while True:
            lane = next(lane for lane in self.lanes if cost <= lane.max_cost)
            job = Job(context, subject, lane.max_cost, is_lasting=lane is not self.short_lane)
            try:
                if lane is self.short_lane:
                    with job:
                        return job.run(num_bytes, partial(self._in_short_turn, work, job))
                with lane.turn(context), job:
                    return job.run(num_bytes, partial(work, job))
            except _WrongLane:
                cost = job.cost

    def _in_short_turn(self, work: Callable[[Job], Result], job: Job) -> Result:
        with self.short_lane.turn(job.context):
            return work(job)


DECODERS = DecoderPool(NUM_DECODERS)
