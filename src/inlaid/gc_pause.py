import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache


@contextmanager
def gc_paused() -> Iterator[None]:
    """For imports and loading, which make a million lasting objects: scanning them over and over takes a second."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@cache
def collect_once() -> None:
    """After loading. Python scans everything when a quarter of it is new, and that would stall the first requests."""
    gc.collect()
