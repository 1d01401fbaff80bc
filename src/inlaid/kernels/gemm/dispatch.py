"""A linear layer chooses its kernel from the weight's shape, [N, K], and from M. Nothing is autotuned at run time."""

from bisect import bisect_left
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from inlaid.kernels.activation import GATED_ACTIVATIONS, activate
from inlaid.kernels.backend import cdiv, is_hopper, num_multiprocessors, uses_triton
from inlaid.kernels.compilation import compile_only
from inlaid.kernels.cpu.linear import LinearOp, prepare_cpu_linear
from inlaid.kernels.fp8 import MaybeQuantized, Quantized, quantize
from inlaid.kernels.gemm.gemv import gemv
from inlaid.kernels.gemm.operands import LinearWeights
from inlaid.kernels.gemm.skinny import choose_skinny_tilings, skinny_gemm
from inlaid.kernels.gemm.tiled import GemmTiling, gemm

# These are the largest M in each bucket. A layer has one tiling for each bucket.
M_BUCKETS = (8, 16, 64, 128, 256, 512, 2**31)

# A tiling begins with BLOCK_M, BLOCK_N, BLOCK_K in bytes, the number of warps and the number of stages.
# The portable one fits in sm_89's shared memory. The rest were measured on Hopper.
PORTABLE_TILING = GemmTiling(64, 64, 128, 4, 3)
SMALL_M_NARROW_TILINGS = {
    8: GemmTiling(8, 32, 1024, 2, 4, prefetch_lines=16, swap_ab=True),
    16: GemmTiling(16, 16, 1024, 2, 4, prefetch_lines=16),
}
SMALL_M_WIDE_TILINGS = {
    8: GemmTiling(8, 64, 256, 4, 5, uses_tma=True, swap_ab=True),
    16: GemmTiling(16, 64, 512, 4, 4, prefetch_lines=8),
}
MEDIUM_M_TILINGS = (
    GemmTiling(64, 32, 256, 4, 5, prefetch_lines=16),
    GemmTiling(64, 64, 256, 4, 6, uses_tma=True),
    GemmTiling(64, 128, 256, 4, 4, uses_tma=True),
    GemmTiling(128, 128, 128, 8, 5, uses_tma=True),
)
LARGE_M_TILING = GemmTiling(128, 256, 128, 8, 3, uses_tma=True, is_persistent=True)

_compiled_signatures: set[Any] = set()


def prepare_linear(
    matrix: LinearWeights,
    dtype: torch.dtype,
    *,
    in_decoder: bool,
    is_deterministic: bool = False,
    in_float32: bool = False,
) -> LinearOp:
    """Return a function that applies the linear layer to [M, K] inputs of `dtype`.

    `in_decoder` says that M may be small, and that the rows may come from many requests. Neither holds in a tower.
    `in_float32` asks for a float32 output.
    """
    out_dtype = torch.float32 if in_float32 else dtype
    if not uses_triton(matrix.weight.device):
        linear = prepare_cpu_linear(matrix, out_dtype, in_decoder=in_decoder)
        if in_float32:
            return lambda x: linear(x.float())
        return linear
    if matrix.scales is None:
        matrix = matrix._replace(weight=matrix.weight.to(dtype, copy=matrix.weight.is_cpu).contiguous())
    return _DeviceLinear(matrix, dtype, out_dtype, in_decoder, is_deterministic)


def takes_fp8(layer: Any) -> bool:
    """Return whether a linear layer, or a layer that begins with one, may be given a `Quantized` input."""
    return getattr(layer, "takes_fp8", False)


class _DeviceLinear:
    """This linear layer sends each call to the GEMV kernel, a GEMM kernel or cuBLAS, according to M."""

    def __init__(
        self,
        matrix: LinearWeights,
        dtype: torch.dtype,
        out_dtype: torch.dtype,
        in_decoder: bool,
        is_deterministic: bool,
    ) -> None:
        self._matrix = matrix
        self._out_dtype = out_dtype
        self.takes_fp8 = matrix.scales is not None
        # In deterministic mode a tower runs one item at a time, which already fixes its shapes.
        is_batch_invariant = is_deterministic and in_decoder
        self._uses_gemv = in_decoder and not is_batch_invariant
        needs_triton = is_batch_invariant or dtype != out_dtype
        # The largest tiles leave no shared memory for a float32 output.
        m_limit = 512 if out_dtype.itemsize > 2 else M_BUCKETS[-1]
        self._tilings = [choose_tiling(matrix, min(max_m, m_limit), needs_triton) for max_m in M_BUCKETS]
        self._skinny_tilings = choose_skinny_tilings(matrix.weight) if in_decoder and not needs_triton else []

        weight, _, bias, activation = matrix
        # cuBLAS's epilogue has this one activation. It rounds once less than `activate`, so its bits are other ones.
        has_gelu_epilogue = activation == "gelu_tanh" and bias is not None and weight.is_cuda and dtype.itemsize == 2
        self._uses_gelu_epilogue = has_gelu_epilogue and not is_deterministic
        signature = (
            weight.shape,
            weight.dtype,
            weight.device,
            dtype,
            out_dtype,
            bias is None,
            activation,
            in_decoder,
            is_batch_invariant,
        )
        # Compile every bucket's kernel here, since the profile run meets only some of the buckets.
        if weight.is_cuda and signature not in _compiled_signatures:
            _compiled_signatures.add(signature)
            with compile_only():
                for M in (1, 2, *(max_m + 1 for max_m in M_BUCKETS[:-1])):
                    self(weight.new_zeros((M, weight.shape[1]), dtype=dtype))
                for tiling in self._skinny_tilings:
                    skinny_gemm(weight.new_zeros((tiling.block_m, weight.shape[1])), matrix, tiling)

    def __call__(self, x: Any) -> Tensor:
        matrix = self._matrix
        M = x.shape[0]
        kernel_input: MaybeQuantized
        if isinstance(x, Quantized):
            kernel_input = x
        elif self.takes_fp8:
            kernel_input = quantize(x)
        else:
            kernel_input = x.contiguous()
        if M == 1 and self._uses_gemv:
            return gemv(kernel_input, matrix, self._out_dtype)
        for skinny_tiling in self._skinny_tilings:
            if skinny_tiling.block_m >= M and torch.cuda.is_current_stream_capturing():
                return skinny_gemm(x.contiguous(), matrix, skinny_tiling)
        tiling = self._tilings[bisect_left(M_BUCKETS, M)]
        if tiling:
            return gemm(kernel_input, matrix, self._out_dtype, tiling)
        if self._uses_gelu_epilogue:
            assert matrix.bias is not None
            return torch._addmm_activation(matrix.bias, x, matrix.weight.T, use_gelu=True)
        return activate(F.linear(x, matrix.weight, matrix.bias), matrix.activation)


def choose_tiling(matrix: LinearWeights, max_m: int, needs_triton: bool) -> GemmTiling | None:
    """Return the GEMM kernel's tiling for the bucket that ends at `max_m`, or None to use cuBLAS.

    cuBLAS is as fast unless an activation follows, but the order of its sums depends on M. `needs_triton` rules it
    out, and asks for a tiling that gives the same bits as every other bucket's.
    """
    weight = matrix.weight
    N, K = weight.shape
    is_fp8 = matrix.scales is not None
    is_large_m = max_m > 512
    is_gated = matrix.activation in GATED_ACTIVATIONS
    if not is_hopper(weight.device) or weight.element_size() > 2 or N % 16 or K % 16:
        return PORTABLE_TILING if needs_triton or is_fp8 else None
    if not (needs_triton or is_fp8 or (is_large_m and is_gated)):
        return None
    if is_large_m:
        return LARGE_M_TILING._replace(num_stages=4) if is_fp8 and is_gated else LARGE_M_TILING
    # The small tilings use other instructions, which round FP8 sums differently.
    small_m_tilings = SMALL_M_WIDE_TILINGS if N > 4096 else SMALL_M_NARROW_TILINGS
    if max_m in small_m_tilings and not (needs_triton and is_fp8):
        return small_m_tilings[max_m]

    # Take the smallest tiles that all run in one wave or, failing that, the largest that M fills.
    candidates = [tiling for tiling in MEDIUM_M_TILINGS if tiling.block_m <= max(max_m, 64)]
    for tiling in candidates:
        num_tiles = cdiv(max_m, tiling.block_m) * cdiv(N, tiling.block_n)
        num_waves = cdiv(num_tiles, num_multiprocessors(weight.device))
        if num_waves == 1:
            return tiling
    return candidates[-1]
