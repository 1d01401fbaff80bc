"""A linear layer with packed weights chooses its kernel here, by the device and by M."""

import logging
from bisect import bisect_left
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from inlaid.kernels.activation import activate
from inlaid.kernels.backend import cdiv, num_multiprocessors, uses_triton
from inlaid.kernels.compilation import compile_only
from inlaid.kernels.cpu.linear import LinearOp, NativePackedLinear
from inlaid.kernels.fp8 import Quantized, quantize, quantize_with_torch
from inlaid.kernels.gemm.dispatch import M_BUCKETS, choose_tiling, prepare_linear
from inlaid.kernels.gemm.operands import LinearWeights
from inlaid.kernels.gemm.tiled import gemm
from inlaid.kernels.packed.block_fp8 import block_fp8_gemm, can_run_block_fp8
from inlaid.kernels.packed.gemm import PackedTiling, packed_gemm, widen
from inlaid.kernels.packed.operands import KernelOptions, PackedWeights
from inlaid.kernels.packed.tiles import CHUNK, TiledWeights, can_tile, tile_weights

# These are by bits, and each serves up to its key's M. They were measured on Hopper, and fit in sm_89's shared memory.
TILINGS = {
    4: {
        8: PackedTiling(8, 64, 2, 4, programs_per_sm=8),
        16: PackedTiling(16, 128, 4, 3, programs_per_sm=5),
        32: PackedTiling(32, 128, 4, 3, programs_per_sm=3),
        64: PackedTiling(64, 64, 4, 3, programs_per_sm=3),
        128: PackedTiling(64, 128, 8, 3, programs_per_sm=2),
        256: PackedTiling(64, 128, 8, 3, programs_per_sm=2),
    },
    8: {
        16: PackedTiling(16, 64, 4, 4, programs_per_sm=3),
        32: PackedTiling(32, 64, 4, 4, programs_per_sm=3),
        64: PackedTiling(64, 64, 4, 4, programs_per_sm=3),
        128: PackedTiling(128, 64, 4, 3, programs_per_sm=2),
        256: PackedTiling(128, 64, 4, 3, programs_per_sm=2),
    },
}
MAX_UNPACKING_M = 256  # Past this, it costs less to widen the weights once than to unpack them in each tile.
FP8_LARGE_M_TILING = PackedTiling(128, 64, 4, 3)
BATCH_INVARIANT_TILING = PackedTiling(64, 64, 4, 3)
MAX_SPLITS = 24
# These costs are in the time that a program takes for one element of K. They were fitted on Hopper.
PROGRAM_COST = 256
PARTIAL_ROW_COST = 4
SUM_KERNEL_COST = 768

_compiled_signatures: set[Any] = set()


def prepare_packed_linear(
    weights: PackedWeights, bias: Tensor | None, activation: str, options: KernelOptions
) -> LinearOp:
    """Return a function that applies the linear layer to [M, K] inputs of `options.dtype`."""
    is_on_triton = uses_triton(weights.values.device)
    if is_on_triton and can_tile(weights):
        return _DevicePackedLinear(tile_weights(weights), bias, activation, options)
    linear: LinearOp
    if not is_on_triton and NativePackedLinear.can_run(weights):
        linear = NativePackedLinear(weights, bias, activation)
    else:
        warn_of_widening(weights.bits, weights.group_size)
        linear = prepare_linear(
            LinearWeights(weights.dequantize(), None, bias, activation),
            options.dtype,
            in_decoder=options.in_decoder,
            is_deterministic=options.is_deterministic,
        )
    if options.fp8_inputs and weights.bits == 8:
        return lambda x: linear(quantize_with_torch(x).dequantize(x.dtype))
    return linear


@cache
def warn_of_widening(bits: int, group_size: int) -> None:
    logging.getLogger("inlaid").warning(
        "No kernel here reads %d-bit weights in groups of %d, so they are widened, and save no memory.",
        bits,
        group_size,
    )


class _DevicePackedLinear:
    def __init__(self, weights: TiledWeights, bias: Tensor | None, activation: str, options: KernelOptions) -> None:
        self._weights = weights
        self._bias = bias
        self._activation = activation
        self._dtype = options.dtype
        self.takes_fp8 = options.fp8_inputs and weights.bits == 8
        tilings = TILINGS[weights.bits]
        self._m_buckets = list(tilings)
        # The last tiling is for any larger M, and None there means that another kernel takes over.
        self._tilings: list[PackedTiling | None]
        if options.is_deterministic and options.in_decoder:
            self._tilings = [BATCH_INVARIANT_TILING.fitted_to(options.dtype)] * (len(tilings) + 1)
        else:
            self._tilings = [
                _with_splits(tiling.fitted_to(options.dtype), max_m, weights.N, weights.K, weights.values.device)
                for max_m, tiling in tilings.items()
            ]
            has_other_kernel = not self.takes_fp8 or can_run_block_fp8(weights, options.dtype)
            self._tilings.append(None if has_other_kernel else FP8_LARGE_M_TILING)

        # Compile every bucket's kernel here, since the profile run meets only some of the buckets.
        signature = (weights.signature, bias is None, activation, options)
        if weights.values.is_cuda and signature not in _compiled_signatures:
            _compiled_signatures.add(signature)
            with compile_only():
                for M in (*tilings, MAX_UNPACKING_M + 1):
                    self(weights.scales.new_zeros((M, weights.K), dtype=options.dtype))

    def __call__(self, x: Any) -> Tensor:
        if not isinstance(x, Quantized):
            x = quantize(x) if self.takes_fp8 else x.contiguous()
        tiling = self._tilings[bisect_left(self._m_buckets, x.shape[0])]
        if tiling:
            return packed_gemm(x, self._weights, self._bias, self._activation, self._dtype, tiling)
        if isinstance(x, Quantized):
            return block_fp8_gemm(x, self._weights, self._bias, self._activation, self._dtype)
        matrix = LinearWeights(widen(self._weights, self._dtype), None, self._bias, self._activation)
        wide_tiling = choose_tiling(matrix, M_BUCKETS[-1], needs_triton=False)
        if wide_tiling:
            return gemm(x, matrix, self._dtype, wide_tiling)
        return activate(F.linear(x, matrix.weight, self._bias), self._activation)


@cache
def _with_splits(tiling: PackedTiling, max_m: int, N: int, K: int, device: torch.device) -> PackedTiling:
    """Return the tiling with the number of splits for which the busiest SM ends soonest."""
    num_tiles = cdiv(max_m, tiling.block_m) * cdiv(N, tiling.block_n)

    def cost(num_splits: int) -> int:
        k_per_split = cdiv(K, num_splits * CHUNK) * CHUNK
        num_programs = cdiv(num_tiles * cdiv(K, k_per_split), num_multiprocessors(device))
        # An SM with fewer programs ends no sooner, since they keep too few bytes in flight.
        num_programs = max(num_programs, tiling.programs_per_sm)
        total = num_programs * (k_per_split + PROGRAM_COST)
        if num_splits > 1:
            total += num_programs * tiling.block_m * PARTIAL_ROW_COST + SUM_KERNEL_COST
        return total

    return tiling._replace(num_splits=min(range(1, MAX_SPLITS + 1), key=cost))
