"""CUDA graphs run the decoder in steps of few tokens: decoding, and prompts that are short or nearly all cached."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from inlaid.core.capacity import Capacity
from inlaid.core.speculation import MAX_SPECULATING_REQUESTS
from inlaid.core.step import Chunk
from inlaid.kernels.attention.metadata import FEW_QUERIES, FixedTiles
from inlaid.kernels.backend import cdiv
from inlaid.layers.caches.kv_cache import KVCache
from inlaid.layers.cuda_graph import GraphPool, Replay
from inlaid.layers.lora_slots import BASE
from inlaid.models.base import Model
from inlaid.runner.batch_builder import BatchBuilder

# The largest decode graph has `max_num_seqs` tokens, within these bounds.
MIN_GRAPH_TOKENS = 128
MAX_GRAPH_TOKENS = 512
PREFILL_SIZES = (16, 32, 48, 64, 96, 128, 192, 256, 320, 384, 448, 512)
SPARE_TILES = 2  # A prefill graph needs these because a sequence's last tile is seldom full.
# In a decode graph each token of a prompt reads its keys by itself. More reads than this cost more than an eager run.
MAX_PROMPT_KEYS = 2**17


class GraphShape(NamedTuple):
    """A graph's shape fixes its number of tokens, padding included, and how they are tiled for attention."""

    num_tokens: int
    tiles: FixedTiles


class CudaGraphRunner:
    """The graph runner captures and replays two sets of graphs.

    A decode graph has an attention tile for each token, so it can run any batch that fits. In a prefill graph, the
    tokens of a few prompts share their tiles.
    """

    def __init__(self, model: Model, batch_builder: BatchBuilder, kv_cache: KVCache) -> None:
        self._model = model
        self._batch_builder = batch_builder
        self._kv_cache = kv_cache
        self._decode_shapes, self._prefill_shapes = _graph_shapes(kv_cache.capacity)

        pool = GraphPool()
        self._replays: dict[GraphShape, Replay] = {}
        self._adapter_replays: dict[GraphShape, Replay] = {}  # A step with no adapter needn't pay for their GEMMs.
        self._head_replays: dict[GraphShape, Replay] = {}
        # The largest is captured first, so that the rest fit in its memory.
        for shape in sorted(self._decode_shapes + self._prefill_shapes, reverse=True):
            padding_batch = batch_builder.build([], shape.num_tokens, shape.tiles)
            self._replays[shape] = pool.capture(partial(model.forward, padding_batch))
            if model.draft_head and shape.tiles.size == 1 and shape.num_tokens <= MAX_SPECULATING_REQUESTS:
                self._head_replays[shape] = pool.capture(partial(model.draft_head.draft_logits, padding_batch))
            if model.adapter_slots:
                model.adapter_slots.select_for_graph(np.full(shape.num_tokens, BASE))
                self._adapter_replays[shape] = pool.capture(partial(model.forward, padding_batch))

    def shape_for(self, chunks: Sequence[Chunk]) -> GraphShape | None:
        """Return the shape of the graph that should run the chunks, or None if they should run eagerly."""
        if self._model.reads_spans and any(any(chunk.prompt.spans_between(chunk.start, chunk.end)) for chunk in chunks):
            return None
        num_tokens = _count_tokens(chunks)
        if num_tokens > max(len(chunks), FEW_QUERIES // 2):
            shape = _smallest_fit(self._prefill_shapes, num_tokens)
            if shape is not None:
                num_tiles = sum(self._kv_cache.count_tiles(chunk, FEW_QUERIES) for chunk in chunks)
                num_padding_tiles = cdiv(shape.num_tokens - num_tokens, FEW_QUERIES)
                if num_tiles + num_padding_tiles <= shape.tiles.num_tiles:
                    return shape
        if num_tokens > len(chunks):
            prompt_chunks = (chunk for chunk in chunks if chunk.end - chunk.start > 1)
            num_extra_keys = sum(
                (chunk.end - chunk.start - 1) * self._kv_cache.count_keys(chunk) for chunk in prompt_chunks
            )
            if num_extra_keys > MAX_PROMPT_KEYS:
                return None
        return _smallest_fit(self._decode_shapes, num_tokens)

    def run(self, chunks: Sequence[Chunk], shape: GraphShape) -> Tensor:
        """Replay a graph and return its hidden states, [padded tokens, hidden], which are valid until the next run."""
        num_padding = shape.num_tokens - _count_tokens(chunks)
        self._batch_builder.build(chunks, num_padding, shape.tiles)  # This fills the buffers that the graph reads.
        if self._adapter_replays and any(chunk.prompt.adapter_key for chunk in chunks):
            return self._adapter_replays[shape]()
        return self._replays[shape]()

    def run_draft_head(self, chunks: Sequence[Chunk]) -> Tensor:
        """Do as `run` does, for the draft head and chunks of one token each, but return logits."""
        shape = _smallest_fit(self._decode_shapes, len(chunks))
        assert shape is not None
        self._batch_builder.build(chunks, shape.num_tokens - len(chunks), shape.tiles)
        return self._head_replays[shape]()


def compile_for_graphs(model: Model, batch_builder: BatchBuilder, capacity: Capacity) -> None:
    """Run a few of the graphs' batches, which between them have the kernels of nearly all."""
    for shapes in _graph_shapes(capacity):
        for shape in shapes[:-1:4] + shapes[-1:]:
            model.forward(batch_builder.build([], shape.num_tokens, shape.tiles))


def _graph_shapes(capacity: Capacity) -> tuple[list[GraphShape], list[GraphShape]]:
    """Return the shapes of the decode graphs and of the prefill graphs, each in ascending order."""
    max_tokens = min(max(capacity.max_num_seqs, MIN_GRAPH_TOKENS), MAX_GRAPH_TOKENS)
    max_tokens = min(max_tokens, capacity.max_num_batched_tokens)
    decode_sizes = [size for size in (1, 2, 4, 8, *range(16, max_tokens, 16)) if size < max_tokens] + [max_tokens]
    prefill_sizes = [size for size in PREFILL_SIZES if size <= capacity.max_num_batched_tokens]
    return (
        [GraphShape(size, FixedTiles(1, size)) for size in decode_sizes],
        [GraphShape(size, FixedTiles(FEW_QUERIES, size // FEW_QUERIES + SPARE_TILES)) for size in prefill_sizes],
    )


def _smallest_fit(shapes: Sequence[GraphShape], num_tokens: int) -> GraphShape | None:
    """Return the first of the ascending shapes that holds `num_tokens`."""
    for shape in shapes:
        if shape.num_tokens >= num_tokens:
            return shape
    return None


def _count_tokens(chunks: Sequence[Chunk]) -> int:
    return sum(chunk.end - chunk.start for chunk in chunks)
