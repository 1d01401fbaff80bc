"""CUDA graphs of the decoder, for steps in which every sequence has one token."""

from bisect import bisect_left
from collections.abc import Sequence

import torch
from torch import Tensor

from inlaid.models.base import Model
from inlaid.runner.batches import BatchBuilder
from inlaid.step import Chunk

MAX_GRAPH_ROWS = 512


class DecodeGraphs:
    def __init__(self, model: Model, builder: BatchBuilder, max_rows: int) -> None:
        max_rows = min(max_rows, MAX_GRAPH_ROWS)
        self.sizes = [size for size in (1, 2, 4, 8, *range(16, max_rows, 16)) if size < max_rows] + [max_rows]
        self._builder = builder
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        for size in reversed(self.sizes):  # the smaller ones then fit in the largest one's memory
            batch = builder.build([], num_padding=size)
            model.forward(batch)  # nothing may compile during a capture
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                self._graphs[size] = graph, model.forward(batch)

    def covers(self, chunks: Sequence[Chunk]) -> bool:
        return len(chunks) <= self.sizes[-1] and all(chunk.end - chunk.start == 1 for chunk in chunks)

    def run(self, chunks: Sequence[Chunk]) -> Tensor:
        """The hidden states, which hold until the next run."""
        size = self.sizes[bisect_left(self.sizes, len(chunks))]
        self._builder.build(chunks, num_padding=size - len(chunks))
        graph, hidden = self._graphs[size]
        graph.replay()
        return hidden
