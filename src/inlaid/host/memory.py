"""These functions tune how the process manages host memory, in Python's garbage collector and in glibc's allocator.

The garbage collector is kept from slowing down the start and the steps. The allocator is made to give a server's freed
memory back to the system, since it would otherwise keep each thread's largest burst of images for good.
"""

import ctypes
import gc
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import psutil

GC_THRESHOLD = 20_000
IDLE_CHECK_SECONDS = 1.0  # The trimming thread checks this often whether the process is idle.
IDLE_CPU_SHARE = 0.1
MIN_GROWTH_BYTES = 2**25  # Less is worth keeping, since the next request would only fault it in again.
M_ARENA_MAX = -8  # This is glibc's number for that `mallopt` option.
NUM_ARENAS = 2


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pause the garbage collector for imports and loading.

    They make a million lasting objects, and scanning those over and over takes a second.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def gc_relaxed() -> Iterator[None]:
    """Have the garbage collector wait for more new objects than a step makes and drops again.

    By default it takes those of a large batch for lasting ones, and so scans the whole heap every hundred steps.
    """
    threshold, *older_thresholds = gc.get_threshold()
    if not 0 < threshold < GC_THRESHOLD:  # The program has chosen for itself, or another engine is running.
        yield
        return
    gc.set_threshold(GC_THRESHOLD, *older_thresholds)
    try:
        yield
    finally:
        if gc.get_threshold()[0] == GC_THRESHOLD:
            gc.set_threshold(threshold)


@cache
def collect_once() -> None:
    """Run a full garbage collection after loading, once in each process.

    Python scans everything when a quarter of it is new, and that would stall the first requests.
    """
    gc.collect()


def share_arenas() -> None:
    """Limit the number of malloc arenas. Call this before starting many threads.

    Each thread could otherwise get an arena, whose last 64 MiB no trim reaches.
    """
    if "MALLOC_ARENA_MAX" in os.environ:
        return
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt:
        mallopt(M_ARENA_MAX, NUM_ARENAS)


@cache
def trim_when_idle() -> None:
    """Start this process's one thread that gives freed memory back to the system whenever the process is idle."""
    malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if malloc_trim:
        threading.Thread(target=_trim_loop, args=(malloc_trim,), name="inlaid-heap", daemon=True).start()


def _trim_loop(malloc_trim: Callable[[int], int]) -> None:
    process = psutil.Process()
    rss_after_trim = 0
    while True:
        cpu_seconds_before = time.process_time()
        time.sleep(IDLE_CHECK_SECONDS)
        is_idle = time.process_time() - cpu_seconds_before < IDLE_CPU_SHARE * IDLE_CHECK_SECONDS
        if is_idle and process.memory_info().rss > rss_after_trim + MIN_GROWTH_BYTES:
            malloc_trim(0)
            rss_after_trim = process.memory_info().rss
