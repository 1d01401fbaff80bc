"""These kernels run a mixture of gated MLPs whose weights are packed. No launch depends on the routing."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from inlaid.kernels.activation import apply_activation
from inlaid.kernels.backend import cdiv, jit, next_power_of_2, tl, uses_triton
from inlaid.kernels.cpu.linear import LinearOp
from inlaid.kernels.fp8 import quantize, values_and_scales
from inlaid.kernels.gemm.split_k import store_outputs
from inlaid.kernels.moe.fused_moe import (
    TILINGS,
    ExpertsOp,
    find_expert,
    prepare_experts,
    run_each_expert,
    sum_expert_outputs,
)
from inlaid.kernels.moe.routing import Routing
from inlaid.kernels.packed.gemm import PackedTiling
from inlaid.kernels.packed.linear import prepare_packed_linear, warn_of_widening
from inlaid.kernels.packed.operands import KernelOptions, PackedWeights
from inlaid.kernels.packed.tiles import TiledWeights, can_tile, packed_dot, tile_weights

# These have the same bounds, in tokens per expert, as the wide experts' tilings.
PACKED_TILINGS = dict(
    zip(
        TILINGS,
        (
            PackedTiling(16, 64, 4, 4),
            PackedTiling(32, 64, 4, 4),
            PackedTiling(64, 128, 8, 3),
            PackedTiling(128, 128, 8, 3),
        ),
        strict=True,
    )
)
UNGROUPED_TILING = PackedTiling(16, 32, 2, 4)
BATCH_INVARIANT_TILING = PackedTiling(64, 64, 4, 3)


def prepare_packed_experts(
    gate_up: PackedWeights, down: PackedWeights, num_experts: int, activation: str, options: KernelOptions
) -> ExpertsOp:
    """Return a function that runs the experts. Their matrices lie end to end, each with its gate's rows first."""
    gate_up = _interleaved(gate_up, num_experts)
    if not uses_triton(gate_up.values.device):
        gate_up_layers = _expert_layers(gate_up, num_experts, activation, options)
        down_layers = _expert_layers(down, num_experts, "", options)
        return partial(run_each_expert, lambda expert, x: down_layers[expert](gate_up_layers[expert](x)))
    if can_tile(gate_up) and can_tile(down):
        return partial(_run_experts, tile_weights(gate_up), tile_weights(down), num_experts, activation, options)
    warn_of_widening(down.bits, min(gate_up.group_size, down.group_size))
    wide_gate_up = gate_up.dequantize().to(options.dtype).unflatten(0, (num_experts, -1, 2)).transpose(1, 2)
    wide_down = down.dequantize().to(options.dtype).unflatten(0, (num_experts, -1))
    return prepare_experts(wide_gate_up.flatten(1, 2).contiguous(), wide_down, options.is_deterministic, activation)


def _interleaved(gate_up: PackedWeights, num_experts: int) -> PackedWeights:
    """Interleave each expert's gate and up rows, so that one thread has both inputs of the activation."""
    rows = torch.arange(gate_up.shape[0], device=gate_up.values.device)
    return gate_up.rows(rows.view(num_experts, 2, -1).mT.flatten())


def _expert_layers(weights: PackedWeights, num_experts: int, activation: str, options: KernelOptions) -> list[LinearOp]:
    size = weights.shape[0] // num_experts
    matrices = (weights.rows(slice(expert * size, (expert + 1) * size)) for expert in range(num_experts))
    return [prepare_packed_linear(matrix, None, activation, options) for matrix in matrices]


def _run_experts(
    gate_up: TiledWeights,
    down: TiledWeights,
    num_experts: int,
    activation: str,
    options: KernelOptions,
    x: Tensor,
    routing: Routing,
) -> Tensor:
    num_tokens, top_k = routing.experts.shape
    num_pairs = num_tokens * top_k
    if routing.counts is None:  # The tokens aren't grouped by expert, so each pair has tiles of its own.
        tiling = UNGROUPED_TILING.fitted_to(options.dtype)
        max_tiles_m = num_pairs
    else:
        tiling = next(fit for max_tokens, fit in PACKED_TILINGS.items() if num_pairs <= max_tokens * num_experts)
        if options.is_deterministic:
            tiling = BATCH_INVARIANT_TILING
        tiling = tiling.fitted_to(options.dtype)
        max_tiles_m = min(num_pairs, num_pairs // tiling.block_m + num_experts)
    intermediate = x.new_empty(num_pairs, down.K)
    expert_outputs = x.new_empty(num_tokens, top_k, gate_up.K)
    gemms = (x, gate_up, intermediate, None), (intermediate, down, expert_outputs, routing.weights)
    for inputs, weights, outputs, topk_weights in gemms:
        N = weights.N // num_experts
        packed_experts_kernel[(max_tiles_m * cdiv(N, tiling.block_n),)](
            *values_and_scales(quantize(inputs) if options.fp8_inputs and weights.bits == 8 else inputs),
            weights.values,
            weights.scales,
            outputs,
            routing.experts,
            topk_weights,
            routing.counts,
            routing.pairs,
            num_tokens,
            activation,
            num_experts,
            top_k,
            N,
            weights.K,
            weights.bits,
            weights.group_size,
            weights.unpack_ptx(options.dtype),
            next_power_of_2(num_experts),
            tiling.block_m,
            tiling.block_n,
            num_warps=tiling.num_warps,
            num_stages=tiling.num_stages,
        )
    return sum_expert_outputs(expert_outputs)


@jit("num_tokens")
def packed_experts_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    counts: tl.tensor,
    expert_pairs: tl.tensor,
    num_tokens: tl.tensor,
    ACTIVATION: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    N: tl.constexpr,  # one expert's rows
    K: tl.constexpr,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    UNPACK_PTX: tl.constexpr,
    PADDED_NUM_EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Compute one tile of one expert's GEMM, with the two epilogues of `grouped_gemm_kernel`."""
    NUM_TILES_N: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    tile_m = tl.program_id(0) // NUM_TILES_N
    tile_n = tl.program_id(0) % NUM_TILES_N
    if counts is None:
        expert = tl.load(topk_ids + tile_m)
        mask_m = tl.arange(0, BLOCK_M) == 0
        pairs = tl.zeros((BLOCK_M,), tl.int64) + tile_m
    else:
        expert, tile_in_expert = find_expert(counts, tile_m, NUM_EXPERTS, PADDED_NUM_EXPERTS, BLOCK_M)
        if expert >= NUM_EXPERTS:  # The grid is sized for the worst routing.
            return
        offsets_m = tile_in_expert * BLOCK_M + tl.arange(0, BLOCK_M)
        mask_m = offsets_m < tl.load(counts + expert)
        pairs = tl.load(expert_pairs + expert * num_tokens + offsets_m, mask_m, 0).to(tl.int64)

    x_rows = pairs // TOP_K if topk_weights is None else pairs
    offsets_n = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = expert * N + (offsets_n if N % BLOCK_N == 0 else tl.minimum(offsets_n, N - 1))
    acc = packed_dot(
        x + x_rows * K,
        mask_m,
        values,
        scales,
        rows,
        0,
        (K + 127) // 128,
        NUM_EXPERTS * N,
        K,
        K % 128 == 0,
        BITS,
        GROUP_SIZE,
        UNPACK_PTX,
    )
    if x_scales is not None:
        acc *= tl.load(x_scales + x_rows)[:, None]
    if topk_weights is None:
        store_outputs(out, apply_activation(acc, ACTIVATION), pairs, mask_m, tile_n, N, BLOCK_N)
    else:
        store_outputs(out, acc * tl.load(topk_weights + pairs)[:, None], pairs, mask_m, tile_n, N, BLOCK_N)
