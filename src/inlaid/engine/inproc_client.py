"""This client runs the engine core in the caller's process."""

import logging
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch

from inlaid.config import EngineConfig
from inlaid.core.engine_request import EngineCoreRequest
from inlaid.core.request import Request, make_requests
from inlaid.engine.base import EngineCoreBase
from inlaid.engine.client import EngineClient
from inlaid.engine.core import EngineCore
from inlaid.engine.encoder_core import EncoderEngineCore
from inlaid.host.memory import gc_relaxed
from inlaid.models.checkpoint import Checkpoint
from inlaid.models.processing import MultiModalProcessor

logger = logging.getLogger("inlaid")

MAX_STUCK_JOIN_SECONDS = 5.0
STOP_CHECK_SECONDS = 0.1


def build_engine(
    checkpoint: Checkpoint, mm_processors: Mapping[str, MultiModalProcessor], config: EngineConfig
) -> EngineCoreBase:
    """Build the engine core for the config's role."""
    if config.role == "encoder":
        return EncoderEngineCore(checkpoint, mm_processors, config)
    return EngineCore(checkpoint, mm_processors, config)


class InprocClient(EngineClient):
    """An in-process client runs an engine core on a thread of its own, and sends it commands through a queue."""

    engine: Any  # This is an `EngineCoreBase`.

    def __init__(
        self, build: Callable[[], EngineCoreBase], after_turn: Callable[[EngineClient], None] | None = None
    ) -> None:
        """Start the engine's thread, and wait until it has built the engine.

        `after_turn` is called on that thread after each step or command, and once more when the engine stops.
        """
        super().__init__()
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._after_turn = after_turn or (lambda _: None)
        self._busy_since: float | None = None
        self._has_failed_elsewhere = False
        started: Future[None] = Future()
        # That thread builds the engine, since CUDA handles and OpenMP workers belong to the thread that warms them up.
        self._thread = threading.Thread(target=self._run, args=(build, started), name="inlaid-engine", daemon=True)
        self._thread.start()
        try:
            started.result()
        except BaseException:
            self._stop("The engine didn't start.")
            raise

    @property
    def health_error(self) -> str | None:
        busy_since = self._busy_since
        if self.stop_reason is None and busy_since and time.monotonic() - busy_since > self._max_step_seconds:
            return f"The engine has been in one step for more than {self._max_step_seconds:g} seconds."
        return self.stop_reason

    def describe_stack(self) -> str:
        """Return where the engine's thread is, as a traceback does."""
        frame = sys._current_frames().get(self._thread.ident or 0)
        return "".join(traceback.format_stack(frame)) if frame else ""

    def abort(self, request_ids: Sequence[int]) -> None:
        self._inbox.put(partial(self._abort, request_ids))

    def reset_prefix_cache(self) -> bool:
        """Have the engine's thread empty the prefix cache, and wait for it. Return False if a request is running."""
        done: Future[bool] = Future()
        self._inbox.put(lambda: done.set_result(self.engine.reset_prefix_cache()))
        while not wait([done], STOP_CHECK_SECONDS).done:
            self.check_running()
        return done.result()

    def _close(self) -> None:
        may_be_stuck = self._has_failed_elsewhere or (self.stop_reason is None and self.health_error is not None)
        self._stop("The engine has been closed.")
        if threading.current_thread() is not self._thread:
            self._thread.join(MAX_STUCK_JOIN_SECONDS if may_be_stuck else None)
            self.fail("The engine has been closed.")  # A stuck thread hasn't ended the requests.

    def _send(self, core_request: EngineCoreRequest) -> None:
        self._inbox.put(partial(self._add, make_requests(core_request)))

    def _stop(self, reason: str) -> None:
        self._mark_stopped(reason)
        self._inbox.put(lambda: None)  # An empty command wakes the loop.

    def _on_fatal_error(self, reason: str) -> None:
        """Stop the engine for a failure on another thread or in another process."""
        if self.stop_reason is None:
            logger.error("%s", reason)
            self._has_failed_elsewhere = True
            self._stop(reason)
            self.fail(reason)

    def _run(self, build: Callable[[], EngineCoreBase], started: Future[None]) -> None:
        """Build the engine, run its commands and steps until it is stopped or fails, and then free it."""
        try:
            self.engine = build()
        except BaseException as error:
            started.set_exception(error)
            return
        self.capacity = self.engine.capacity
        self.dtype = self.engine.dtype
        self.device_name = _device_name(self.engine.device)
        self._max_step_seconds = self.engine.max_step_seconds
        self.engine.wake = partial(self._inbox.put, lambda: None)
        self.engine.on_fatal_error = self._on_fatal_error
        started.set_result(None)
        try:
            with gc_relaxed():
                while self.stop_reason is None:
                    self._take_turn()
                    self.stats = self.engine.stats()
                    self._after_turn(self)
        except BaseException as error:
            logger.exception("The engine failed.")
            self._stop(f"The engine failed: {type(error).__name__}: {error}")
        self.fail("The engine has stopped.")
        self._after_turn(self)
        self.engine.close()
        while not self._inbox.empty():
            self._inbox.get()
        del self.engine
        torch.cuda.empty_cache()

    def _take_turn(self) -> None:
        """Run one command, or one step if no command is waiting. With nothing to do, wait for a command."""
        command = self._step if self.engine.has_work and self._inbox.empty() else self._inbox.get()
        self._busy_since = time.monotonic()
        command()
        self._busy_since = None

    def _step(self) -> None:
        self._deliver(self.engine.step())

    def _add(self, requests: Sequence[Request]) -> None:
        self._deliver(self.engine.add(*requests))

    def _abort(self, request_ids: Sequence[int]) -> None:
        for request_id in request_ids:
            self._deliver(self.engine.abort(request_id))


def _device_name(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)
