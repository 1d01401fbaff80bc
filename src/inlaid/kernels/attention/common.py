"""The paged and varlen attention kernels share these helpers, which tile the queries and run the online softmax."""

from __future__ import annotations

import math

import numpy as np
from torch import Tensor

from inlaid.kernels.backend import jit, tl

QUERY_TILE = 128


def ranks_within(lengths: np.ndarray) -> np.ndarray:
    """Return each element's index within its run, for runs that lie end to end: [2, 3] gives [0, 1, 0, 1, 2]."""
    run_starts = (lengths.cumsum() - lengths).repeat(lengths)
    return np.arange(len(run_starts)) - run_starts


def cut_into_tiles(lengths: np.ndarray, tile_size: int = QUERY_TILE) -> tuple[np.ndarray, np.ndarray]:
    """Cut runs of queries into tiles, and return the index of each tile's run and the tile's offset in that run."""
    tiles_per_run = -(-lengths // tile_size)
    run_indices = np.arange(len(lengths)).repeat(tiles_per_run)
    return run_indices, ranks_within(tiles_per_run) * tile_size


def choose_block_n(queries: Tensor) -> int:
    """Return the number of keys in a tile that keeps a pipelined kernel within sm_89's 99 KB of shared memory."""
    head_bytes = queries.shape[-1] * queries.element_size()
    return 64 if head_bytes <= 256 else 16


def base2_scale(head_size: int) -> float:
    """Return the softmax scale multiplied by log2(e), so that the kernels can use `exp2`."""
    return math.log2(math.e) / math.sqrt(head_size)


@jit()
def online_softmax_step(
    scores: tl.tensor, scale: tl.constexpr, row_max: tl.tensor, row_sum: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Fold a tile of scores, which `scale` takes to base 2, into an online softmax.

    Return the tile's unnormalised probabilities, the factor that rescales the accumulator, and the new maximum and sum.
    """
    new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
    probs = tl.exp2(tl.fma(scores, tl.full((), scale, tl.float32), -new_max[:, None]))
    rescale = tl.exp2(row_max - new_max)
    return probs, rescale[:, None], new_max, row_sum * rescale + tl.sum(probs, 1)


@jit()
def first_key_in_window(query: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    """Return the first key that a sliding window shows to the query at this index of its sequence."""
    return tl.maximum(query + 1 - WINDOW, 0)


@jit()
def tanh(x: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * x) - 1


@jit()
def apply_gates(result: tl.tensor, gate_ptrs: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Multiply attention's float32 result by the sigmoid of its gates."""
    return result * tl.sigmoid(tl.load(gate_ptrs, mask, 0.0).to(tl.float32))


@jit()
def load_channels(head_ptrs: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr, HEAD_SIZE: tl.constexpr) -> tl.tensor:
    """Load [keys, COUNT] channels through `head_ptrs`, which is [keys, 1]. Channels past the head's end are zero."""
    channels = FIRST + tl.arange(0, COUNT)[None, :]
    if FIRST + COUNT <= HEAD_SIZE:
        tile = tl.load(head_ptrs + channels)
    else:
        tile = tl.load(head_ptrs + channels, channels < HEAD_SIZE, 0.0)
    return tile
