"""Remembers what recent files became, so that a follow-up decodes nothing."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence

from inlaid.layout import Inlay, Piece

ENTRY_BYTES = 1024  # so that tiny images can't pile up without end


class Memo:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._num_bytes = max_bytes, 0
        self._entries: OrderedDict[Hashable, tuple[Sequence[Piece], int]] = OrderedDict()  # least recently used first
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Sequence[Piece] | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Hashable, pieces: Sequence[Piece]) -> None:
        items = {piece.media for piece in pieces if isinstance(piece, Inlay)}
        size = sum(ENTRY_BYTES + media.data.nbytes for media in items)
        with self._lock:
            if size > self._max_bytes or key in self._entries:
                return
            self._entries[key] = pieces, size
            self._num_bytes += size
            while self._num_bytes > self._max_bytes:
                self._num_bytes -= self._entries.popitem(last=False)[1][1]
