"""Runs an `Engine` on a thread of its own. Any thread may submit to it."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue

import torch

from inlaid.engine import Engine
from inlaid.errors import EngineError
from inlaid.request import Request
from inlaid.step import Update

logger = logging.getLogger("inlaid")

Listener = Callable[[Update], None]  # called on the engine's thread, so it must be quick and not raise


class EngineThread:
    engine: Engine

    def __init__(self, build: Callable[[], Engine]) -> None:
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._listeners: dict[int, Listener] = {}
        self._lock = threading.Lock()  # so that nothing is submitted after the last listener has been told
        self._stop_reason: str | None = None
        started: Future[None] = Future()
        # Built on that thread too: CUDA handles and OpenMP workers belong to the thread that warms them up.
        self._thread = threading.Thread(target=self._run, args=(build, started), name="inlaid-engine", daemon=True)
        self._thread.start()
        try:
            started.result()
        except BaseException:
            self._stop("The engine didn't start.")
            raise

    def submit(self, requests: Sequence[Request], listener: Listener) -> None:
        with self._lock:
            self.check_running()
            self._listeners.update({request.id: listener for request in requests})
            self._inbox.put(partial(self._add, requests))

    def abort(self, request_ids: Sequence[int]) -> None:
        self._inbox.put(partial(self._abort, request_ids))

    def check_running(self) -> None:
        if self._stop_reason is not None:
            raise EngineError(self._stop_reason)

    def close(self) -> None:
        self._stop("The engine has been closed.")
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _stop(self, reason: str) -> None:
        with self._lock:
            self._stop_reason = self._stop_reason or reason
        self._inbox.put(lambda: None)

    def _run(self, build: Callable[[], Engine], started: Future[None]) -> None:
        try:
            self.engine = build()
        except BaseException as error:
            started.set_exception(error)
            return
        started.set_result(None)
        try:
            while self._stop_reason is None:
                if self.engine.has_work and self._inbox.empty():
                    self._deliver(self.engine.step())
                else:
                    self._inbox.get()()
        except BaseException as error:
            logger.exception("The engine failed.")
            self._stop(f"The engine failed: {type(error).__name__}: {error}")
        self._deliver([Update(each, finish_reason="error", error=self._stop_reason) for each in self._listeners])
        while not self._inbox.empty():
            self._inbox.get()
        del self.engine
        torch.cuda.empty_cache()

    def _add(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self.engine.add(request)

    def _abort(self, request_ids: Sequence[int]) -> None:
        for request_id in request_ids:
            self._deliver(self.engine.abort(request_id))

    def _deliver(self, updates: Sequence[Update]) -> None:
        for update in updates:
            listeners = self._listeners
            listener = listeners.pop(update.request_id) if update.finish_reason else listeners[update.request_id]
            listener(update)
