"""These kernels multiply by packed weights, or widen them for a GEMM with many rows."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from inlaid.kernels.activation import output_width
from inlaid.kernels.backend import cdiv, is_hopper, jit, pdl_wait, tl
from inlaid.kernels.fp8 import MaybeQuantized, values_and_scales
from inlaid.kernels.gemm.operands import grouped_tile
from inlaid.kernels.gemm.split_k import finish_tile, new_partial_sums, sum_splits
from inlaid.kernels.packed.tiles import CHUNK, TiledWeights, load_int4, packed_dot, unpack_fp8

WIDEN_BLOCK_N = 32


class PackedTiling(NamedTuple):
    """A tiling gives a packed kernel its tile sizes and launch options. A tile's K is one chunk."""

    block_m: int
    block_n: int
    num_warps: int
    num_stages: int
    programs_per_sm: int = 1  # It takes this many to keep an SM busy.
    num_splits: int = 1  # This many programs share each tile's K.

    def fitted_to(self, dtype: torch.dtype) -> PackedTiling:
        """Return a tiling that fits in sm_89's shared memory, where float32 operands take twice the room."""
        if dtype.itemsize <= 2:
            return self
        return self._replace(block_m=min(self.block_m, 64), block_n=min(self.block_n, 64), num_stages=2)


def packed_gemm(
    x: MaybeQuantized,
    weights: TiledWeights,
    bias: Tensor | None,
    activation: str,
    dtype: torch.dtype,
    tiling: PackedTiling,
) -> Tensor:
    """Apply a linear layer to `x`, which is contiguous [M, K], and return a result of `dtype`."""
    x_values, x_scales = values_and_scales(x)
    M = x_values.shape[0]
    N = weights.N
    out = x_values.new_empty((M, output_width(activation, N)), dtype=dtype)
    chunks_per_split = cdiv(cdiv(weights.K, CHUNK), tiling.num_splits)
    num_splits = cdiv(weights.K, chunks_per_split * CHUNK)
    partial_sums = new_partial_sums(out, N, num_splits)
    packed_gemm_kernel[(cdiv(M, tiling.block_m) * cdiv(N, tiling.block_n), num_splits)](
        x_values,
        x_scales,
        weights.values,
        weights.scales,
        bias if partial_sums is None else None,
        activation if partial_sums is None else "",
        out,
        partial_sums,
        M,
        N,
        weights.K,
        chunks_per_split,
        weights.K % CHUNK == 0,
        weights.bits,
        weights.group_size,
        weights.unpack_ptx(dtype),
        tiling.block_m,
        tiling.block_n,
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
        launch_pdl=is_hopper(out.device),
    )
    if partial_sums is not None:
        sum_splits(partial_sums, bias, activation, out)
    return out


def widen(weights: TiledWeights, dtype: torch.dtype) -> Tensor:
    """Return the weights as [N, K] of `dtype`."""
    out = weights.values.new_empty((weights.N, weights.K), dtype=dtype)
    widen_kernel[(cdiv(weights.K, CHUNK), cdiv(weights.N, WIDEN_BLOCK_N))](
        weights.values,
        weights.scales,
        out,
        weights.N,
        weights.K,
        weights.bits,
        weights.group_size,
        weights.unpack_ptx(dtype),
        WIDEN_BLOCK_N,
    )
    return out


@jit("M", "chunks_per_split")
def packed_gemm_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    ACTIVATION: tl.constexpr,
    out: tl.tensor,
    partial_sums: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    chunks_per_split: tl.tensor,
    EVEN_K: tl.constexpr,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    UNPACK_PTX: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    tile_m, tile_n = grouped_tile(tl.program_id(0), tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N))
    offsets_m = (tile_m * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    mask_m = offsets_m < M
    rows = tl.minimum(tile_n * BLOCK_N + tl.arange(0, BLOCK_N), N - 1)
    first_chunk = tl.program_id(1) * chunks_per_split
    end_chunk = tl.minimum(first_chunk + chunks_per_split, tl.cdiv(K, 128))
    pdl_wait()
    x_rows = x + offsets_m * K
    acc = packed_dot(
        x_rows, mask_m, values, scales, rows, first_chunk, end_chunk, N, K, EVEN_K, BITS, GROUP_SIZE, UNPACK_PTX
    )
    if x_scales is not None:
        acc *= tl.load(x_scales + offsets_m, mask_m, 0.0)[:, None]
    finish_tile(acc, bias, ACTIVATION, out, partial_sums, offsets_m, tile_n, M, N)


@jit()
def widen_kernel(
    values: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    UNPACK_PTX: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    chunk = tl.program_id(0)
    rows = tl.minimum(tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N), N - 1).to(tl.int64)
    chunk_rows = chunk * N + rows
    columns = tl.arange(0, 128)[None, :]
    if BITS == 4:
        weights = load_int4(values, scales, chunk_rows, GROUP_SIZE, out.dtype.element_ty, UNPACK_PTX)
    else:
        weights = unpack_fp8(tl.load(values + chunk_rows[:, None] * 128 + columns), tl.float32)
        weights *= tl.load(scales + chunk_rows[:, None] * (128 // GROUP_SIZE) + columns // GROUP_SIZE)
    offsets_k = chunk * 128 + columns
    tl.store(out + rows[:, None] * K + offsets_k, weights, offsets_k < K)
