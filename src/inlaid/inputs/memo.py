"""Keeps recent values within a number of bytes."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

ENTRY_BYTES = 1024  # so that tiny values can't pile up without end


class Memo:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._num_bytes = max_bytes, 0
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()  # least recently used first
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Any:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Hashable, value: Any, num_bytes: int) -> None:
        """A value that is too large still removes the key's last one."""
        with self._lock:
            self._num_bytes -= self._entries.pop(key, (None, 0))[1]
            if (num_bytes := num_bytes + ENTRY_BYTES) <= self._max_bytes:
                self._entries[key] = value, num_bytes
                self._num_bytes += num_bytes
            while self._num_bytes > self._max_bytes:
                self._num_bytes -= self._entries.popitem(last=False)[1][1]
