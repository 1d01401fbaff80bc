"""These kernels sample tokens by the Gumbel-max method.

A token's noise is SplitMix64 of the sample's seed and the token's id. No generator has state, so a sample can't depend
on the rest of the batch, and the Triton and PyTorch forms sample the same token.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from inlaid.kernels.backend import cdiv, jit, next_power_of_2, tl, to_device, uses_triton

BLOCK = 2048

# These are SplitMix64's constants.
INCREMENT = 0x9E3779B97F4A7C15
FIRST_MIX = 0xBF58476D1CE4E5B9
SECOND_MIX = 0x94D049BB133111EB


def splitmix64(seeds: np.ndarray, counters: np.ndarray) -> np.ndarray:
    """Return output number `counters` of the SplitMix64 generators that start from `seeds`."""
    state = seeds.view(np.uint64) + (counters.astype(np.uint64) + np.uint64(1)) * np.uint64(INCREMENT)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(FIRST_MIX)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(SECOND_MIX)
    return state ^ (state >> np.uint64(31))


def sample_tokens(scores: Tensor, seeds: Tensor | None, thresholds: Tensor | None = None) -> Tensor:
    """Sample one token from the softmax of each row of float32 `scores`, [samples, vocab_size].

    No token that scores below its row's threshold is sampled. A row is greedy if `seeds` is None, if its seed is 0, or
    if its threshold is infinity.
    """
    num_samples, vocab_size = scores.shape
    if uses_triton(scores.device):
        num_tiles = cdiv(vocab_size, BLOCK)
        tile_maxes = scores.new_empty(num_samples, num_tiles)
        tile_token_ids = torch.empty_like(tile_maxes, dtype=torch.int32)
        threshold_stride = 0 if thresholds is None else thresholds.stride(0)
        sample_kernel[(num_samples, num_tiles)](
            scores,
            seeds,
            thresholds,
            tile_maxes,
            tile_token_ids,
            threshold_stride,
            vocab_size,
            INCREMENT,
            FIRST_MIX,
            SECOND_MIX,
            BLOCK,
        )
        out = tile_token_ids.new_zeros(num_samples)  # These are used as indices even after `compile_only`.
        reduce_argmax_kernel[(num_samples,)](tile_maxes, tile_token_ids, out, num_tiles, next_power_of_2(num_tiles))
        return out
    if thresholds is not None and seeds is not None:
        is_greedy = thresholds == torch.inf
        scores = scores.masked_fill((scores < thresholds[:, None]) & ~is_greedy[:, None], -torch.inf)
        seeds = seeds * ~is_greedy
    if seeds is not None:
        bits = splitmix64(seeds.cpu().numpy()[:, None], np.arange(vocab_size)) >> np.uint64(41)
        uniform = (to_device(bits.astype(np.float32), scores.device) + 0.5) / 2**23
        scores = scores - (-uniform.log()).log() * (seeds != 0)[:, None]
    return scores.max(1).indices.int()


@jit()
def sample_kernel(
    scores: tl.tensor,
    seeds: tl.tensor,
    thresholds: tl.tensor,
    tile_maxes: tl.tensor,
    tile_token_ids: tl.tensor,
    THRESHOLD_STRIDE: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    INCREMENT: tl.constexpr,
    FIRST_MIX: tl.constexpr,
    SECOND_MIX: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Add Gumbel noise to one tile of a sample's scores, and write the tile's maximum and its token id."""
    sample = tl.program_id(0).to(tl.int64)
    tile = tl.program_id(1)
    token_ids = tile * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(scores + sample * VOCAB_SIZE + token_ids, token_ids < VOCAB_SIZE, float("-inf"))
    if seeds is not None:
        seed = tl.load(seeds + sample)
        if thresholds is not None:
            threshold = tl.load(thresholds + sample * THRESHOLD_STRIDE)
            seed = tl.where(threshold == float("inf"), 0, seed)
            threshold = tl.where(seed != 0, threshold, float("-inf"))
            x = tl.where(x < threshold, float("-inf"), x)
        state = seed.to(tl.uint64, bitcast=True) + (token_ids + 1).to(tl.uint64) * INCREMENT
        state = (state ^ (state >> 30)) * FIRST_MIX
        state = (state ^ (state >> 27)) * SECOND_MIX
        bits = (state ^ (state >> 31)) >> 41
        uniform = (bits.to(tl.float32) + 0.5) / 8388608.0  # 2**23
        x -= tl.where(seed != 0, tl.log(-tl.log(uniform)), 0.0)
    tile_max, tile_argmax = tl.max(x, 0, return_indices=True)
    out_offset = sample * tl.num_programs(1) + tile
    tl.store(tile_maxes + out_offset, tile_max)
    # Even a row of NaN must give an id that the next step can look up.
    tl.store(tile_token_ids + out_offset, tl.minimum(tile * BLOCK + tile_argmax, VOCAB_SIZE - 1))


@jit()
def reduce_argmax_kernel(
    tile_maxes: tl.tensor,
    tile_token_ids: tl.tensor,
    out: tl.tensor,
    NUM_TILES: tl.constexpr,
    PADDED_NUM_TILES: tl.constexpr,
) -> None:
    """Write the token id from the tile that has a sample's highest maximum."""
    row_start = tl.program_id(0) * NUM_TILES
    tiles = tl.arange(0, PADDED_NUM_TILES)
    best_tile = tl.argmax(tl.load(tile_maxes + row_start + tiles, tiles < NUM_TILES, float("-inf")), 0)
    tl.store(out + tl.program_id(0), tl.load(tile_token_ids + row_start + tl.minimum(best_tile, NUM_TILES - 1)))
