"""The GEMM kernel serves any M, on the tensor cores.

It has no split-K: each sum runs once from its first term to its last. A row's result therefore depends on neither the
tiling nor the other rows.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from inlaid.kernels.activation import output_width
from inlaid.kernels.backend import cdiv, is_hopper, jit, num_multiprocessors, pdl_wait, tl
from inlaid.kernels.fp8 import MaybeQuantized, values_and_scales
from inlaid.kernels.gemm.operands import LinearWeights, epilogue, grouped_tile


class GemmTiling(NamedTuple):
    """A tiling gives the GEMM kernel its tile sizes and launch options."""

    block_m: int
    block_n: int
    block_k_bytes: int
    num_warps: int
    num_stages: int
    uses_tma: bool = False  # Tiles move by Hopper's Tensor Memory Accelerator.
    prefetch_lines: int = 0  # This many 128-byte lines of each weight row are prefetched before the PDL wait.
    is_persistent: bool = False  # Each SM has one program, which works through the tiles.
    swap_ab: bool = False  # The tensor cores take at least 16 rows in operand A, but only 8 in operand B.


def gemm(x: MaybeQuantized, matrix: LinearWeights, dtype: torch.dtype, tiling: GemmTiling) -> Tensor:
    """Apply a linear layer to `x`, which is [M, K], and return a result of `dtype`."""
    x_values, x_scales = values_and_scales(x)
    weight, weight_scales, bias, activation = matrix
    M = x_values.shape[0]
    N, K = weight.shape
    device = x_values.device
    block_k = tiling.block_k_bytes // x_values.element_size()
    even_k = K % block_k == 0
    out = matrix.new_output(M, dtype)
    operands: list[Any] = [x_values, weight, out]
    if tiling.uses_tma:
        from triton.tools.tensor_descriptor import TensorDescriptor

        operands = [
            TensorDescriptor.from_tensor(x_values, [tiling.block_m, block_k]),
            TensorDescriptor.from_tensor(weight, [tiling.block_n, block_k]),
            TensorDescriptor.from_tensor(out, [tiling.block_m, output_width(activation, tiling.block_n)]),
        ]
    num_programs = cdiv(M, tiling.block_m) * cdiv(N, tiling.block_n)
    if tiling.is_persistent:
        num_programs = min(num_programs, num_multiprocessors(device))
    gemm_kernel[(num_programs,)](
        *operands,
        x_scales,
        weight_scales,
        bias,
        activation,
        M,
        N,
        K,
        even_k,
        tiling.block_m,
        tiling.block_n,
        block_k,
        tiling.uses_tma,
        tiling.prefetch_lines,
        tiling.is_persistent,
        tiling.swap_ab,
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
        enable_fp_fusion=False,
        launch_pdl=is_hopper(device),
    )
    return out


@jit("M")
def gemm_kernel(
    x: tl.tensor,  # With TMA, `x`, `weight` and `out` are tensor descriptors.
    weight: tl.tensor,
    out: tl.tensor,
    x_scales: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor,
    ACTIVATION: tl.constexpr,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    EVEN_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_TMA: tl.constexpr,
    PREFETCH_LINES: tl.constexpr,
    PERSISTENT: tl.constexpr,
    SWAP_AB: tl.constexpr,
) -> None:
    num_tiles_m = tl.cdiv(M, BLOCK_M)
    num_tiles_n = tl.cdiv(N, BLOCK_N)
    if PREFETCH_LINES > 0:  # The first weights travel to the L2 cache while the previous kernels end.
        LINE_ELEMENTS: tl.constexpr = 1024 // weight.dtype.element_ty.primitive_bitwidth
        prefetch_n = tl.minimum(tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), N - 1)
        row_ptrs = weight + prefetch_n[:, None] * K
        line_ptrs = row_ptrs + tl.minimum(tl.arange(0, PREFETCH_LINES) * LINE_ELEMENTS, K - 1)[None, :]
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [line_ptrs], tl.int32, False, 1)
    pdl_wait()
    for tile in tl.range(tl.program_id(0), num_tiles_m * num_tiles_n, tl.num_programs(0), flatten=PERSISTENT):
        tile_m, tile_n = grouped_tile(tile, num_tiles_m, num_tiles_n)
        start_m = tile_m * BLOCK_M
        start_n = tile_n * BLOCK_N
        offsets_m = start_m + tl.arange(0, BLOCK_M)
        offsets_n = start_n + tl.arange(0, BLOCK_N)
        acc = tl.zeros((BLOCK_N, BLOCK_M) if SWAP_AB else (BLOCK_M, BLOCK_N), tl.float32)
        for start_k in range(0, K, BLOCK_K):
            if USE_TMA:
                a = x.load([start_m, start_k])
                b = weight.load([start_n, start_k])
            else:
                offsets_k = start_k + tl.arange(0, BLOCK_K)[None, :]
                a_mask = (offsets_m < M)[:, None]
                b_mask = (offsets_n < N)[:, None]
                if not EVEN_K:
                    a_mask = a_mask & (offsets_k < K)
                    b_mask = b_mask & (offsets_k < K)
                a = tl.load(x + offsets_m.to(tl.int64)[:, None] * K + offsets_k, a_mask, 0.0)
                b = tl.load(weight + offsets_n.to(tl.int64)[:, None] * K + offsets_k, b_mask, 0.0)
            if SWAP_AB:
                a, b = b, a
            acc = tl.dot(a, tl.trans(b), acc, input_precision="ieee")
        if SWAP_AB:
            acc = tl.trans(acc)

        clamped_m = tl.minimum(offsets_m, M - 1)
        clamped_n = tl.minimum(offsets_n, N - 1)
        y = epilogue(acc, clamped_m, clamped_n, x_scales, weight_scales, bias, ACTIVATION)
        # After a gated activation, `y` is half as wide as BLOCK_N.
        out_start = tile_n * y.shape[1]
        if USE_TMA:
            out.store([start_m, out_start], y.to(out.dtype))
        else:
            out_width = N // (BLOCK_N // y.shape[1])
            out_columns = out_start + tl.arange(0, y.shape[1])[None, :]
            out_ptrs = out + offsets_m.to(tl.int64)[:, None] * out_width + out_columns
            tl.store(out_ptrs, y, (offsets_m < M)[:, None] & (out_columns < out_width))
