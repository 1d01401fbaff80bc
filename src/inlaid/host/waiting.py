"""Input threads wait here for memory, turns and downloads, and stop waiting if their request is cancelled.

A waiting thread never wakes by itself. Thousands may be waiting, and if each woke to check, one long garbage collection
would queue them all for the interpreter lock. That queue never drains, since contending takes all the CPU's time.
"""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from inlaid.errors import cancel_reason, raise_if_cancelled

CANCEL_CHECK_SECONDS = 0.1


class _Watcher:
    """The watcher's one thread checks on behalf of all waiters. It runs only while there are some."""

    def __init__(self) -> None:
        self._cancel_reasons: dict[threading.Event, Callable[[], str | None]] = {}
        self._is_running = False
        self._lock = threading.Lock()

    @contextmanager
    def watch(self, wakeup: threading.Event) -> Iterator[None]:
        """Set `wakeup` if the request that this thread works for is cancelled during the `with` block."""
        with self._lock:
            if not self._is_running:
                threading.Thread(target=self._run, name="inlaid-cancel-watcher", daemon=True).start()
                self._is_running = True
            self._cancel_reasons[wakeup] = cancel_reason.get()
        try:
            yield
        finally:
            with self._lock:
                del self._cancel_reasons[wakeup]

    def _run(self) -> None:
        while True:
            time.sleep(CANCEL_CHECK_SECONDS)
            with self._lock:
                if not self._cancel_reasons:
                    self._is_running = False
                    return
            self._wake_the_cancelled()

    def _wake_the_cancelled(self) -> None:
        with self._lock:
            cancel_reasons = self._cancel_reasons.copy()
        for wakeup, reason in cancel_reasons.items():
            if reason():
                wakeup.set()


_WATCHER = _Watcher()


def wait_unless_cancelled(future: Future[Any]) -> None:
    """Block until the future is done, or raise if the request that this thread works for is cancelled."""
    if future.done():
        return
    wakeup = threading.Event()
    future.add_done_callback(lambda _: wakeup.set())
    with _WATCHER.watch(wakeup):
        while not future.done():
            raise_if_cancelled()
            wakeup.wait()
            wakeup.clear()
