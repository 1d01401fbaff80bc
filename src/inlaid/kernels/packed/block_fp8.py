"""On Hopper, this kernel multiplies many rows of FP8 inputs by FP8 weights that have a scale for each chunk.

A second accumulator for each chunk's sum would leave an SM room for only one program, and the tensor cores would idle
while it scaled. So the one accumulator is kept in units of the next chunk's scale.
"""

from __future__ import annotations

import torch
from torch import Tensor

from inlaid.kernels.activation import output_width
from inlaid.kernels.backend import cdiv, is_hopper, jit, pdl_wait, tl
from inlaid.kernels.fp8 import FP8, Quantized
from inlaid.kernels.gemm.operands import epilogue, grouped_tile
from inlaid.kernels.packed.tiles import CHUNK, TiledWeights

BLOCK_M = 128
BLOCK_N = 128
NUM_WARPS = 4
NUM_STAGES = 3


def can_run_block_fp8(weights: TiledWeights, dtype: torch.dtype) -> bool:
    is_aligned = weights.N % 16 == 0 and weights.K % 16 == 0
    return is_hopper(weights.values.device) and weights.group_size == CHUNK and is_aligned and dtype.itemsize == 2


def block_fp8_gemm(
    x: Quantized, weights: TiledWeights, bias: Tensor | None, activation: str, dtype: torch.dtype
) -> Tensor:
    """Apply a linear layer to `x`, which is contiguous [M, K], and return a result of `dtype`."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    M = x.shape[0]
    out = x.values.new_empty((M, output_width(activation, weights.N)), dtype=dtype)
    block_fp8_kernel[(cdiv(M, BLOCK_M) * cdiv(weights.N, BLOCK_N),)](
        TensorDescriptor.from_tensor(x.values, [BLOCK_M, CHUNK]),
        TensorDescriptor.from_tensor(weights.values.view(FP8).view(-1, CHUNK), [BLOCK_N, CHUNK]),
        TensorDescriptor.from_tensor(out, [BLOCK_M, output_width(activation, BLOCK_N)]),
        x.scales,
        weights.scales,
        bias,
        activation,
        M,
        weights.N,
        weights.K,
        BLOCK_M,
        BLOCK_N,
        num_warps=NUM_WARPS,
        num_stages=NUM_STAGES,
        launch_pdl=is_hopper(out.device),
    )
    return out


@jit("M")
def block_fp8_kernel(
    x: tl.tensor,  # This, `values` and `out` are tensor descriptors.
    values: tl.tensor,
    out: tl.tensor,
    x_scales: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    ACTIVATION: tl.constexpr,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    tile_m, tile_n = grouped_tile(tl.program_id(0), tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N))
    offsets_m = tl.minimum(tile_m * BLOCK_M + tl.arange(0, BLOCK_M), M - 1)
    offsets_n = tl.minimum(tile_n * BLOCK_N + tl.arange(0, BLOCK_N), N - 1)
    num_chunks = tl.cdiv(K, 128)
    # The weights are operand A, so that a thread needs the scales of only a few rows.
    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    pdl_wait()
    for chunk in range(num_chunks):
        x_tile = x.load([tile_m * BLOCK_M, chunk * 128])
        weight_tile = values.load([chunk * N + tile_n * BLOCK_N, 0])
        own_scales = tl.load(scales + chunk * N + offsets_n)
        next_scales = tl.load(scales + tl.minimum(chunk + 1, num_chunks - 1) * N + offsets_n)
        acc = tl.dot(weight_tile, tl.trans(x_tile), acc) * (own_scales / next_scales)[:, None]
    last_scales = scales + (num_chunks - 1) * N
    y = epilogue(tl.trans(acc), offsets_m, offsets_n, x_scales, last_scales, bias, ACTIVATION)
    out.store([tile_m * BLOCK_M, tile_n * y.shape[1]], y.to(out.dtype))
