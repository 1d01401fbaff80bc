"""The GEMM and GEMV kernels share a linear layer's operands, the order of its tiles and its epilogue."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from inlaid.kernels.activation import apply_activation, output_width
from inlaid.kernels.backend import jit, tl


class LinearWeights(NamedTuple):
    """A linear layer computes `activation(x @ weight.T * scales + bias)` from these operands, for `x` of [M, K]."""

    weight: Tensor  # contiguous [N, K]
    scales: Tensor | None = None  # float32 [N] if the weight is FP8, in which case the input is FP8 too
    bias: Tensor | None = None
    activation: str = ""

    def new_output(self, M: int, dtype: torch.dtype) -> Tensor:
        """Allocate the output for an input of M rows."""
        return self.weight.new_empty((M, output_width(self.activation, self.weight.shape[0])), dtype=dtype)


@jit()
def grouped_tile(tile: tl.tensor, num_tiles_m: tl.tensor, num_tiles_n: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return a tile's row and column. Tiles run down groups of rows, so those in progress share the L2 cache."""
    GROUP_M: tl.constexpr = 16
    group_start = tile // (GROUP_M * num_tiles_n) * GROUP_M
    tile_in_group = tile % (GROUP_M * num_tiles_n)
    group_size = tl.minimum(num_tiles_m - group_start, GROUP_M)
    return group_start + tile_in_group % group_size, tile_in_group // group_size


@jit()
def epilogue(
    acc: tl.tensor,
    offsets_m: tl.tensor,
    offsets_n: tl.tensor,
    x_scales: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> tl.tensor:
    """Apply the FP8 scales, the bias and the activation to a float32 accumulator, [BLOCK_M, BLOCK_N].

    The loads have no mask, so all the offsets must be in range.
    """
    if weight_scales is not None:
        acc = acc * tl.load(x_scales + offsets_m)[:, None] * tl.load(weight_scales + offsets_n)[None, :]
    if bias is not None:
        acc += tl.load(bias + offsets_n).to(tl.float32)[None, :]
    return apply_activation(acc, ACTIVATION)
