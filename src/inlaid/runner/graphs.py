"""CUDA graphs of the decoder, for steps of few rows: decoding, and prompts that are short or nearly all cached."""

from bisect import bisect_left
from collections.abc import Sequence

import torch
from torch import Tensor

from inlaid.config import Capacity
from inlaid.models.base import Model
from inlaid.runner.batches import BatchBuilder
from inlaid.step import Chunk

MIN_GRAPH_ROWS, MAX_GRAPH_ROWS = 128, 512
# In a graph each row of a prompt reads its keys by itself. Past this many, that costs more than launching eagerly.
MAX_PROMPT_KEYS = 2**17


class DecodeGraphs:
    def __init__(self, model: Model, builder: BatchBuilder, capacity: Capacity) -> None:
        max_rows = min(max(capacity.max_num_seqs, MIN_GRAPH_ROWS), MAX_GRAPH_ROWS, capacity.max_step_tokens)
        self.sizes = [size for size in (1, 2, 4, 8, *range(16, max_rows, 16)) if size < max_rows] + [max_rows]
        self._builder, self._model, self._page_size = builder, model, capacity.page_size
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        for size in reversed(self.sizes):  # the smaller ones then fit in the largest one's memory
            batch = builder.build([], num_padding=size)
            model.forward(batch)  # nothing may compile during a capture
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                self._graphs[size] = graph, model.forward(batch)

    def covers(self, chunks: Sequence[Chunk]) -> bool:
        if self._model.reads_spans and any(any(c.prompt.spans_between(c.start, c.end)) for c in chunks):
            return False
        num_prompt_keys = sum((c.end - c.start - 1) * (c.end + c.cross.bounds[-1] * self._page_size) for c in chunks)
        return _count_rows(chunks) <= self.sizes[-1] and num_prompt_keys <= MAX_PROMPT_KEYS

    def run(self, chunks: Sequence[Chunk]) -> Tensor:
        """The hidden states, which hold until the next run."""
        num_rows = _count_rows(chunks)
        size = self.sizes[bisect_left(self.sizes, num_rows)]
        self._builder.build(chunks, num_padding=size - num_rows, row_by_row=True)
        graph, hidden = self._graphs[size]
        graph.replay()
        return hidden


def _count_rows(chunks: Sequence[Chunk]) -> int:
    return sum(chunk.end - chunk.start for chunk in chunks)
