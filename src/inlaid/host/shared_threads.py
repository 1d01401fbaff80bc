"""A module's pool of threads has to work in a forked process too, where an engine may be created anew."""

import os
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any


class SharedThreads(Executor):
    """A fork copies no threads, so a plain pool would wait for its idle ones for ever. This one starts afresh."""

    def __init__(self, num_threads: int, name: str) -> None:
        def start_afresh() -> None:
            self._pool = ThreadPoolExecutor(num_threads, name)

        start_afresh()
        os.register_at_fork(after_in_child=start_afresh)

    def submit(self, work: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future[Any]:
        return self._pool.submit(work, *arguments, **options)
