"""Runs the encoder and keeps its rows or, for an item that is attended to, puts its keys in the KV cache."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from torch import Tensor

from inlaid.kernels.backend import to_device
from inlaid.models.base import Model
from inlaid.models.encoder import run_encoder
from inlaid.prompt import Media
from inlaid.runner.kv_cache import KVCache

CrossPages = Mapping[bytes, Sequence[int]]


class MediaStore:
    """One tensor, allocated at the start. An item's rows may lie anywhere in it, so it never fragments."""

    def __init__(self, model: Model, num_rows: int, cache: KVCache) -> None:
        self.rows = cache.layers[0].new_empty((num_rows, model.row_width))
        self.places: dict[bytes, np.ndarray] = {}  # for each item, where its rows are
        self._free = np.arange(num_rows)
        self._model, self._cache = model, cache

    def drop(self, keys: Iterable[bytes]) -> None:
        self._free = np.concatenate([*(self.places.pop(key) for key in keys), self._free])

    def encode(self, items: Sequence[Media], pages: CrossPages) -> dict[bytes, str]:
        """Encode the items, in one call for each modality. Returns, by key, why any failed; the rest are unharmed."""
        groups = [[item for item in items if item.label == label] for label in dict.fromkeys(i.label for i in items)]
        return {key: reason for group in groups for key, reason in self._try(group, pages).items()}

    def run(self, items: Sequence[Media]) -> Tensor:
        if name := items[0].encoder:
            return run_encoder(self._model.attached[name], items, self._model.hidden_size, self.rows)
        return self._model.encode(items)

    def _try(self, items: Sequence[Media], pages: CrossPages) -> dict[bytes, str]:
        try:
            if items[0].key in pages:
                self._cache.write_cross(self._model.cross_keys(self.run(items)), items, pages)
            else:
                self._encode(items)
            return {}
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
        if len(items) == 1:
            if items[0].key in pages:  # its step still runs, and a NaN there would spread to rows that others share
                self._cache.clear(pages[items[0].key])
            return {items[0].key: reason}
        return {key: reason for item in items for key, reason in self._try([item], pages).items()}

    def _encode(self, items: Sequence[Media]) -> None:
        num_rows = sum(item.num_rows for item in items)
        self.rows.index_copy_(0, to_device(self._free[:num_rows], self.rows.device), self.run(items))
        for item in items:
            self.places[item.key], self._free = self._free[: item.num_rows].copy(), self._free[item.num_rows :]
