"""The skinny GEMM serves a decode step of 2 to 64 tokens on Hopper, where the time is that of reading the weights.

Unlike cuBLAS, it starts under PDL and fuses the activation. It costs the host more to launch, which a CUDA graph hides.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from inlaid.kernels.backend import cdiv, is_hopper, jit, num_multiprocessors, pdl_wait, tl
from inlaid.kernels.gemm.operands import LinearWeights
from inlaid.kernels.gemm.split_k import finish_tile, new_partial_sums, sum_splits


class SkinnyTiling(NamedTuple):
    """A tiling serves up to `block_m` rows, since one tile has them all."""

    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    num_splits: int = 1


TILINGS = (SkinnyTiling(16, 64, 256, 4, 4), SkinnyTiling(32, 64, 256, 4, 4), SkinnyTiling(64, 64, 128, 4, 6))
MIN_K_PER_SPLIT = 512


def choose_skinny_tilings(weight: Tensor) -> list[SkinnyTiling]:
    """Return a weight's tilings by ascending M, or none if this kernel can't read it."""
    N, K = weight.shape
    if not is_hopper(weight.device) or weight.element_size() != 2 or K % 16:
        return []
    tilings = []
    for tiling in TILINGS:
        # A program takes most of an SM's shared memory, so K is split only as far as all run in one wave.
        num_splits = min(num_multiprocessors(weight.device) // cdiv(N, tiling.block_n), K // MIN_K_PER_SPLIT)
        tilings.append(tiling._replace(num_splits=max(1, num_splits)))
    return tilings


def skinny_gemm(x: Tensor, matrix: LinearWeights, tiling: SkinnyTiling) -> Tensor:
    """Apply a linear layer to `x`, which is contiguous [M, K]."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    weight, _, bias, activation = matrix
    M = len(x)
    N, K = weight.shape
    out = matrix.new_output(M, x.dtype)
    k_per_split = cdiv(K, tiling.num_splits * tiling.block_k) * tiling.block_k
    num_splits = cdiv(K, k_per_split)
    partial_sums = new_partial_sums(out, N, num_splits)
    skinny_gemm_kernel[(cdiv(N, tiling.block_n), num_splits)](
        TensorDescriptor.from_tensor(x, [tiling.block_m, tiling.block_k]),
        TensorDescriptor.from_tensor(weight, [tiling.block_n, tiling.block_k]),
        bias if partial_sums is None else None,
        activation if partial_sums is None else "",
        out,
        partial_sums,
        M,
        N,
        K,
        k_per_split,
        tiling.block_m,
        tiling.block_n,
        tiling.block_k,
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
        launch_pdl=is_hopper(x.device),
    )
    if partial_sums is not None:
        sum_splits(partial_sums, bias, activation, out)
    return out


@jit("M")
def skinny_gemm_kernel(
    x: tl.tensor,  # This and `weight` are tensor descriptors.
    weight: tl.tensor,
    bias: tl.tensor,
    ACTIVATION: tl.constexpr,
    out: tl.tensor,
    partial_sums: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    k_per_split: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    tile_n = tl.program_id(0)
    first_k = tl.program_id(1) * k_per_split
    # The weights are operand A, since Hopper's tensor cores take 64 rows there, and any multiple of 8 in operand B.
    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    pdl_wait()
    for start_k in range(first_k, tl.minimum(first_k + k_per_split, K), BLOCK_K):
        acc = tl.dot(weight.load([tile_n * BLOCK_N, start_k]), tl.trans(x.load([0, start_k])), acc)
    finish_tile(tl.trans(acc), bias, ACTIVATION, out, partial_sums, tl.arange(0, BLOCK_M), tile_n, M, N)
