"""In split-K, several programs each sum a part of a tile's K, and a second kernel adds their sums in order.

With few rows of input a GEMM has too few tiles to keep every SM reading its weights, unless it splits them.
"""

from __future__ import annotations

import torch
from torch import Tensor

from inlaid.kernels.backend import cdiv, is_hopper, jit, next_power_of_2, pdl_wait, tl
from inlaid.kernels.gemm.operands import epilogue

SUM_BLOCK_N = 512
MIN_PADDED_SPLITS = 4  # Layers with fewer splits share one compiled kernel.


def new_partial_sums(out: Tensor, N: int, num_splits: int) -> Tensor | None:
    """Allocate the splits' sums for an output, [M, splits, N]. One split needs none."""
    if num_splits == 1:
        return None
    return out.new_empty((out.shape[0], num_splits, N), dtype=torch.float32)


def sum_splits(partial_sums: Tensor, bias: Tensor | None, activation: str, out: Tensor) -> None:
    """Add the splits' sums and the bias, and write the activation's result to `out`."""
    M, num_splits, N = partial_sums.shape
    padded_splits = max(MIN_PADDED_SPLITS, next_power_of_2(num_splits))
    sum_splits_kernel[(M, cdiv(N, SUM_BLOCK_N))](
        partial_sums, bias, activation, out, N, num_splits, padded_splits, SUM_BLOCK_N, launch_pdl=is_hopper(out.device)
    )


@jit()
def finish_tile(
    acc: tl.tensor,
    bias: tl.tensor,
    ACTIVATION: tl.constexpr,
    out: tl.tensor,
    partial_sums: tl.tensor,
    offsets_m: tl.tensor,
    tile_n: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
) -> None:
    """Store a float32 tile as outputs or, given `partial_sums`, as the sums of the split `program_id(1)`."""
    BLOCK_N: tl.constexpr = acc.shape[1]
    if partial_sums is None:
        offsets_n = tl.minimum(tile_n * BLOCK_N + tl.arange(0, BLOCK_N), N - 1)
        y = epilogue(acc, offsets_m, offsets_n, None, None, bias, ACTIVATION)
        store_outputs(out, y, offsets_m, offsets_m < M, tile_n, N, BLOCK_N)
    else:
        split_rows = offsets_m * tl.num_programs(1) + tl.program_id(1)
        store_outputs(partial_sums, acc, split_rows, offsets_m < M, tile_n, N, BLOCK_N)


@jit()
def store_outputs(
    out: tl.tensor,
    y: tl.tensor,
    out_rows: tl.tensor,
    mask_m: tl.tensor,
    tile_n: tl.tensor,
    N: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> None:
    """Store a tile's outputs. After a gated activation, `y` is half as wide as BLOCK_N."""
    out_width = N // (BLOCK_N // y.shape[1])
    columns = tile_n * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
    tl.store(out + out_rows[:, None] * out_width + columns, y, mask_m[:, None] & (columns < out_width))


@jit("num_splits")
def sum_splits_kernel(
    partial_sums: tl.tensor,
    bias: tl.tensor,
    ACTIVATION: tl.constexpr,
    out: tl.tensor,
    N: tl.tensor,
    num_splits: tl.tensor,
    PADDED_SPLITS: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) + tl.arange(0, 1)
    offsets_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    sum_ptrs = partial_sums + row[:, None] * num_splits * N + offsets_n[None, :]
    acc = tl.zeros((1, BLOCK_N), tl.float32)
    pdl_wait()
    for split in tl.static_range(PADDED_SPLITS):  # Unrolling puts the loads in flight together.
        acc += tl.load(sum_ptrs + split * N, offsets_n[None, :] < tl.where(split < num_splits, N, 0), 0.0)
    y = epilogue(acc, row, tl.minimum(offsets_n, N - 1), None, None, bias, ACTIVATION)
    store_outputs(out, y, row, row >= 0, tl.program_id(1), N, BLOCK_N)
