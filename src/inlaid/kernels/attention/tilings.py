"""Paged attention chooses its tiling from the head size and the kind of launch. Nothing is autotuned at run time."""

from typing import NamedTuple

from torch import Tensor

from inlaid.kernels.attention.common import choose_block_n
from inlaid.kernels.backend import is_hopper, next_power_of_2, num_multiprocessors

MIN_ROWS = 16  # Tensor cores take no fewer.


class AttentionTiling(NamedTuple):
    """A tiling says how much one program computes."""

    block_m: int  # rows of the Q tile, each of which is one head of one query
    block_n: int  # keys in a tile
    # These are the output's channels. A wide head's accumulator doesn't fit in one program's registers, so several
    # programs each compute all the scores and some of the channels.
    block_v: int
    num_warps: int
    num_stages: int
    programs_per_sm: int = 4  # Split-KV aims for this many.
    max_registers: int | None = None  # for each thread
    skips_masks: bool = False  # The key tiles that every query sees have a loop of their own, with no mask.


# These are for heads wider than 128, by their padded size. The first three were measured on Hopper, with 16-bit
# queries. All but the first fit in sm_89's shared memory.
HOPPER_PREFILL_TILINGS = {256: AttentionTiling(128, 64, 256, 8, 2), 512: AttentionTiling(128, 32, 256, 8, 3)}
DECODE_TILINGS = {256: AttentionTiling(16, 32, 256, 2, 2), 512: AttentionTiling(16, 32, 512, 4, 2)}
DETERMINISTIC_TILINGS = {256: AttentionTiling(64, 32, 128, 4, 3), 512: AttentionTiling(16, 32, 512, 4, 3)}
PORTABLE_PREFILL_TILINGS = {256: AttentionTiling(64, 32, 128, 4, 2), 512: AttentionTiling(32, 16, 256, 4, 2)}
FLOAT32_TILINGS = {256: AttentionTiling(16, 16, 256, 4, 2), 512: AttentionTiling(16, 16, 256, 4, 1)}
MAX_HEAD_SIZE = 512

# These were measured on Hopper, for 16-bit heads of 128. Prefill's register limit lets two programs share an SM, so
# that one's softmax overlaps the other's products.
FAST_PREFILL_TILING = AttentionTiling(128, 64, 128, 8, 2, max_registers=128, skips_masks=True)
MEDIUM_BATCH_TILING = AttentionTiling(MIN_ROWS, 128, 128, 4, 2, programs_per_sm=3)
LARGE_BATCH_TILING = AttentionTiling(MIN_ROWS, 64, 128, 2, 3, programs_per_sm=3)
MIN_MEDIUM_TILE_HEADS = 16  # Fewer leave each split too few keys for those tiles.


def pad_head_size(head_size: int) -> int:
    return max(16, next_power_of_2(head_size))


def choose_tiling(
    queries: Tensor, decode_rows: int, num_tile_heads: int, is_deterministic: bool, has_fp8_cache: bool
) -> AttentionTiling:
    """Return the tiling for decode tiles in which `decode_rows` rows read each KV head or, if that is 0, for prefill.

    `num_tile_heads` is the number of tiles times the number of KV heads. The tile's shape decides the order of its
    sums, so deterministic mode has one shape for both.
    """
    head_size = pad_head_size(queries.shape[-1])
    is_16_bit = queries.element_size() == 2
    on_hopper = is_hopper(queries.device)
    fitted_rows = max(MIN_ROWS, next_power_of_2(decode_rows))
    if head_size == 128 and is_16_bit and on_hopper and not (is_deterministic or has_fp8_cache):
        if not decode_rows:
            return FAST_PREFILL_TILING
        if fitted_rows == MIN_ROWS and num_tile_heads >= MIN_MEDIUM_TILE_HEADS:
            fits_at_once = num_tile_heads <= MEDIUM_BATCH_TILING.programs_per_sm * num_multiprocessors(queries.device)
            return MEDIUM_BATCH_TILING if fits_at_once else LARGE_BATCH_TILING
    if head_size <= 128:
        tiling = AttentionTiling(64, choose_block_n(queries), head_size, 4, 3 if is_16_bit else 2)
        if decode_rows and is_deterministic and on_hopper:
            return tiling._replace(num_stages=5)
        if decode_rows and not is_deterministic and fitted_rows == MIN_ROWS and has_fp8_cache:
            tiling = tiling._replace(num_warps=2)
    elif not is_16_bit:
        tiling = FLOAT32_TILINGS[head_size]
    elif is_deterministic:
        tiling = DETERMINISTIC_TILINGS[head_size]
    elif decode_rows and (fitted_rows == MIN_ROWS or head_size == 512):
        tiling = DECODE_TILINGS[head_size]
    elif on_hopper:
        tiling = HOPPER_PREFILL_TILINGS[head_size]
    else:
        tiling = PORTABLE_PREFILL_TILINGS[head_size]
    if decode_rows and not is_deterministic and fitted_rows < tiling.block_m:
        return tiling._replace(block_m=fitted_rows, num_warps=min(tiling.num_warps, 4))
    return tiling
