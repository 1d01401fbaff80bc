"""These kernels run a mixture of gated MLPs. No launch depends on the routing, so a CUDA graph can hold them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from inlaid.kernels.activation import GEGLU, SWIGLU, apply_gate
from inlaid.kernels.backend import cdiv, is_hopper, jit, next_power_of_2, pdl_wait, tl, uses_triton
from inlaid.kernels.fp8 import MaybeQuantized, Quantized, quantize, values_and_scales
from inlaid.kernels.moe.routing import Routing

# This takes [tokens, hidden_size], and returns the weighted sum of each token's experts' outputs.
ExpertsOp = Callable[[Tensor, Routing], Tensor]


class ExpertTiling(NamedTuple):
    """A tiling gives an expert kernel its tile sizes and launch options."""

    block_m: int
    block_n: int
    block_k_bytes: int
    num_warps: int
    num_stages: int


# Each tiling serves up to its key's average number of tokens per expert. All of them fit in sm_89's shared memory.
TILINGS = {
    12: ExpertTiling(16, 64, 256, 4, 4),
    28: ExpertTiling(32, 128, 128, 4, 4),
    128: ExpertTiling(64, 128, 128, 4, 4),
    2**31: ExpertTiling(128, 256, 64, 8, 4),
}
# Hopper has the shared memory for these, which take the place of the last two.
HOPPER_TILINGS = TILINGS | {128: ExpertTiling(128, 128, 128, 8, 3), 2**31: ExpertTiling(128, 256, 128, 8, 3)}
GATE_UP_GEMV_TILING = ExpertTiling(1, 2, 2048, 2, 1)
DOWN_GEMV_TILING = ExpertTiling(1, 4, 512, 4, 1)
SUM_BLOCK = 1024


def prepare_experts(
    gate_up: MaybeQuantized, down: MaybeQuantized, is_deterministic: bool, activation: str
) -> ExpertsOp:
    return lambda x, routing: run_experts(x, gate_up, down, routing, is_deterministic, activation)


def run_experts(
    x: Tensor,
    gate_up: MaybeQuantized,
    down: MaybeQuantized,
    routing: Routing,
    is_deterministic: bool = False,
    activation: str = SWIGLU,
) -> Tensor:
    """Return the weighted sum of each token's experts' outputs, for `x` of [tokens, hidden_size].

    `gate_up` is [experts, 2 * intermediate_size, hidden_size], with the gate's rows first. `down` is
    [experts, hidden_size, intermediate_size].
    """
    if not uses_triton(x.device):
        return run_each_expert(partial(_expert_mlp, gate_up, down, activation), x, routing)
    num_tokens, top_k = routing.experts.shape
    down_values = values_and_scales(down)[0]
    num_experts, hidden_size, intermediate_size = down_values.shape
    element_size = down_values.element_size()
    num_pairs = num_tokens * top_k
    is_fp8 = isinstance(down, Quantized)
    intermediate = x.new_empty(num_pairs, intermediate_size)

    def operands(inputs: Tensor, weight: MaybeQuantized) -> tuple[Tensor | None, ...]:
        """Return a kernel's first four arguments: the input, its scales, the weight and its scales."""
        return *values_and_scales(quantize(inputs) if is_fp8 else inputs), *values_and_scales(weight)

    if routing.counts is None:  # The tokens aren't grouped by expert, so each pair is a GEMV.
        out = torch.empty_like(x)
        tiling = GATE_UP_GEMV_TILING
        gate_up_gemv_kernel[(num_pairs, cdiv(intermediate_size, tiling.block_n))](
            *operands(x, gate_up),
            intermediate,
            routing.experts,
            activation,
            top_k,
            hidden_size,
            intermediate_size,
            tiling.block_n,
            _choose_block_k(tiling, element_size, hidden_size),
            num_warps=tiling.num_warps,
            launch_pdl=is_hopper(x.device),
        )
        tiling = DOWN_GEMV_TILING
        if top_k > 8:  # The accumulator has a row for each choice, and must stay in registers.
            tiling = tiling._replace(block_n=tiling.block_n // 2)
        down_gemv_kernel[(num_tokens, cdiv(hidden_size, tiling.block_n))](
            *operands(intermediate, down),
            out,
            routing.experts,
            routing.weights,
            top_k,
            hidden_size,
            intermediate_size,
            next_power_of_2(top_k),
            tiling.block_n,
            _choose_block_k(tiling, element_size, intermediate_size),
            num_warps=tiling.num_warps,
            launch_pdl=is_hopper(x.device),
        )
        return out

    tilings = HOPPER_TILINGS if is_hopper(x.device) else TILINGS
    tiling = next(candidate for max_tokens, candidate in tilings.items() if num_pairs <= max_tokens * num_experts)
    if is_deterministic and is_fp8:  # Smaller tiles use other instructions, which round FP8 sums differently.
        tiling = max(tiling, tilings[128])
    max_tiles_m = min(num_pairs, num_pairs // tiling.block_m + num_experts)
    expert_outputs = x.new_empty(num_tokens, top_k, hidden_size)
    gemms = (x, gate_up, intermediate, None), (intermediate, down, expert_outputs, routing.weights)
    for inputs, weight, outputs, topk_weights in gemms:
        _, N, K = weight.shape
        grouped_gemm_kernel[(max_tiles_m * cdiv(N, tiling.block_n),)](
            *operands(inputs, weight),
            outputs,
            topk_weights,
            routing.counts,
            routing.pairs,
            num_tokens,
            activation,
            num_experts,
            top_k,
            N,
            K,
            next_power_of_2(num_experts),
            tiling.block_m,
            tiling.block_n,
            _choose_block_k(tiling, element_size, K),
            num_warps=tiling.num_warps,
            num_stages=tiling.num_stages,
            enable_fp_fusion=False,
        )
    return sum_expert_outputs(expert_outputs)


def sum_expert_outputs(expert_outputs: Tensor) -> Tensor:
    """Sum [tokens, top_k, hidden_size] over each token's experts."""
    num_tokens, top_k, hidden_size = expert_outputs.shape
    out = expert_outputs.new_empty(num_tokens, hidden_size)
    moe_sum_kernel[(num_tokens, cdiv(hidden_size, SUM_BLOCK))](expert_outputs, out, top_k, hidden_size, SUM_BLOCK)
    return out


def _choose_block_k(tiling: ExpertTiling, element_size: int, K: int) -> int:
    """Return the tiling's BLOCK_K, shortened for a small K but never below 16 elements or 32 bytes."""
    return max(16, 32 // element_size, min(tiling.block_k_bytes // element_size, next_power_of_2(K)))


def run_each_expert(run_expert: Callable[[int, Tensor], Tensor], x: Tensor, routing: Routing) -> Tensor:
    """Run each expert that was chosen once, on all its tokens. This is how a CPU runs the experts."""
    num_tokens, top_k = routing.experts.shape
    sorted_experts, sorted_pairs = routing.experts.flatten().sort()
    used_experts, counts = sorted_experts.unique_consecutive(return_counts=True)
    inputs_by_expert = x[sorted_pairs // top_k].split(counts.tolist())
    outputs = list(map(run_expert, used_experts.tolist(), inputs_by_expert))
    outputs_by_token = torch.cat(outputs)[sorted_pairs.argsort()].view(num_tokens, top_k, -1)
    return (outputs_by_token * routing.weights[:, :, None]).sum(1).to(x.dtype)


def _expert_mlp(gate_up: MaybeQuantized, down: MaybeQuantized, activation: str, expert: int, x: Tensor) -> Tensor:
    gate, up = _expert_linear(x, gate_up, expert).chunk(2, 1)
    gate = F.gelu(gate, approximate="tanh") if activation == GEGLU else F.silu(gate)
    return _expert_linear(gate * up, down, expert)


def _expert_linear(x: Tensor, weight: MaybeQuantized, expert: int) -> Tensor:
    """Multiply `x` by one expert's part of `weight`, which is [experts, N, K]. FP8 is emulated in float32."""
    if isinstance(weight, Tensor):
        return F.linear(x, weight[expert])
    expert_weight = Quantized(weight.values[expert], weight.scales[expert])
    return F.linear(quantize(x).dequantize(torch.float32), expert_weight.dequantize(torch.float32)).to(x.dtype)


@jit()
def moe_sum_kernel(
    expert_outputs: tl.tensor, out: tl.tensor, TOP_K: tl.constexpr, HIDDEN_SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Sum a token's experts' outputs, in the same order whatever the number of tokens."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    acc = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        acc += tl.load(expert_outputs + pair * HIDDEN_SIZE + columns, columns < HIDDEN_SIZE).to(tl.float32)
    tl.store(out + token * HIDDEN_SIZE + columns, acc, columns < HIDDEN_SIZE)


@jit()
def find_expert(
    counts: tl.tensor,
    tile_m: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    PADDED_NUM_EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the expert that this tile belongs to, which may be past the last, and the tile's index among its tiles."""
    experts = tl.arange(0, PADDED_NUM_EXPERTS)
    tiles_per_expert = tl.cdiv(tl.load(counts + experts, experts < NUM_EXPERTS, 0), BLOCK_M)
    is_earlier_expert = tl.cumsum(tiles_per_expert, 0) <= tile_m
    expert = tl.sum(is_earlier_expert.to(tl.int32), 0)
    return expert, tile_m - tl.sum(tl.where(is_earlier_expert, tiles_per_expert, 0), 0)


@jit("num_tokens")
def grouped_gemm_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    out: tl.tensor,
    topk_weights: tl.tensor,
    counts: tl.tensor,
    expert_pairs: tl.tensor,
    num_tokens: tl.tensor,
    ACTIVATION: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    PADDED_NUM_EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Compute one tile of one expert's GEMM, and write a row of `out` for each of its pairs.

    The gate-up GEMM has no `topk_weights`: it reads a row of `x` for each token, and its epilogue is the gated
    activation. The down GEMM reads a row for each pair, and its epilogue multiplies by the pair's weight.
    """
    NUM_TILES_N: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    tile_m = tl.program_id(0) // NUM_TILES_N
    tile_n = tl.program_id(0) % NUM_TILES_N
    expert, tile_in_expert = find_expert(counts, tile_m, NUM_EXPERTS, PADDED_NUM_EXPERTS, BLOCK_M)
    if expert >= NUM_EXPERTS:  # The grid is sized for the worst routing.
        return
    offsets_m = tile_in_expert * BLOCK_M + tl.arange(0, BLOCK_M)
    mask_m = offsets_m < tl.load(counts + expert)
    pairs = tl.load(expert_pairs + expert * num_tokens + offsets_m, mask_m, 0).to(tl.int64)

    offsets_n = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
    x_rows = pairs
    weight_rows = offsets_n % N
    if topk_weights is None:
        x_rows = pairs // TOP_K
        # Interleave the gate and up rows, so that one thread has both inputs of the activation.
        weight_rows = weight_rows // 2 + weight_rows % 2 * (N // 2)
    offsets_k = tl.arange(0, BLOCK_K)
    a_ptrs = x + x_rows[:, None] * K + offsets_k[None, :]
    b_ptrs = weight + expert.to(tl.int64) * (N * K) + weight_rows[None, :] * K + offsets_k[:, None]
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start_k in range(0, K, BLOCK_K):
        if K % BLOCK_K == 0:
            a = tl.load(a_ptrs + start_k, mask_m[:, None], 0.0)
            b = tl.load(b_ptrs + start_k)
        else:
            a = tl.load(a_ptrs + start_k, mask_m[:, None] & (offsets_k[None, :] < K - start_k), 0.0)
            b = tl.load(b_ptrs + start_k, offsets_k[:, None] < K - start_k, 0.0)
        acc = tl.dot(a, b, acc, input_precision="ieee")
    if weight_scales is not None:
        acc *= tl.load(x_scales + x_rows)[:, None]
        acc *= tl.load(weight_scales + expert * N + weight_rows)[None, :]

    if topk_weights is None:
        gate, up = tl.split(tl.reshape(acc, (BLOCK_M, BLOCK_N // 2, 2)))
        out_columns = (tile_n * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2))[None, :]
        out_ptrs = out + pairs[:, None] * (N // 2) + out_columns
        tl.store(out_ptrs, apply_gate(gate, up, ACTIVATION), mask_m[:, None] & (out_columns < N // 2))
    else:
        acc *= tl.load(topk_weights + pairs)[:, None]
        out_ptrs = out + pairs[:, None] * N + offsets_n[None, :]
        tl.store(out_ptrs, acc, mask_m[:, None] & (offsets_n < N)[None, :])


@jit()
def gate_up_gemv_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    out: tl.tensor,
    topk_ids: tl.tensor,
    ACTIVATION: tl.constexpr,
    TOP_K: tl.constexpr,
    K: tl.constexpr,  # hidden_size
    N: tl.constexpr,  # intermediate_size
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Compute a few of one pair's gated outputs. Small programs let one token's few experts keep every SM reading."""
    pair = tl.program_id(0)
    offsets_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    pdl_wait()
    gate_ptrs = weight + tl.load(topk_ids + pair).to(tl.int64) * (2 * N * K) + (offsets_n % N)[:, None] * K
    gate_acc = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    up_acc = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    for start_k in tl.static_range(0, K, BLOCK_K):
        offsets_k = start_k + tl.arange(0, BLOCK_K)[None, :]
        mask_k = offsets_k < K
        x_tile = tl.load(x + pair // TOP_K * K + offsets_k, mask_k, 0.0).to(tl.float32)
        gate_acc += x_tile * tl.load(gate_ptrs + offsets_k, mask_k, 0.0).to(tl.float32)
        up_acc += x_tile * tl.load(gate_ptrs + N * K + offsets_k, mask_k, 0.0).to(tl.float32)
    gate = tl.sum(gate_acc, 1)
    up = tl.sum(up_acc, 1)
    if weight_scales is not None:
        gate_scale_ptrs = weight_scales + tl.load(topk_ids + pair) * 2 * N + offsets_n % N
        x_scale = tl.load(x_scales + pair // TOP_K)
        gate = gate * x_scale * tl.load(gate_scale_ptrs)
        up = up * x_scale * tl.load(gate_scale_ptrs + N)
    tl.store(out + pair * N + offsets_n, apply_gate(gate, up, ACTIVATION), offsets_n < N)


@jit()
def down_gemv_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    out: tl.tensor,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    TOP_K: tl.constexpr,
    N: tl.constexpr,  # hidden_size
    K: tl.constexpr,  # intermediate_size
    PADDED_TOP_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Compute a few of one token's outputs, as the weighted sum of its experts' down projections."""
    token = tl.program_id(0)
    offsets_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    choices = tl.arange(0, PADDED_TOP_K)[None, :, None]
    pairs = token * TOP_K + choices % TOP_K
    pdl_wait()
    weight_ptrs = weight + tl.load(topk_ids + pairs).to(tl.int64) * (N * K) + (offsets_n % N)[:, None, None] * K
    acc = tl.zeros((BLOCK_N, PADDED_TOP_K, BLOCK_K), tl.float32)
    for start_k in tl.static_range(0, K, BLOCK_K):
        offsets_k = start_k + tl.arange(0, BLOCK_K)[None, None, :]
        mask = (offsets_k < K) & (choices < TOP_K)
        x_tile = tl.load(x + pairs * K + offsets_k, mask, 0.0).to(tl.float32)
        acc += x_tile * tl.load(weight_ptrs + offsets_k, mask, 0.0).to(tl.float32)
    if weight_scales is not None:
        scale_ptrs = weight_scales + tl.load(topk_ids + pairs) * N + (offsets_n % N)[:, None, None]
        acc *= tl.load(x_scales + pairs) * tl.load(scale_ptrs)
    acc *= tl.load(topk_weights + pairs, choices < TOP_K, 0.0)
    tl.store(out + token * N + offsets_n, tl.sum(tl.sum(acc, 1), 1), offsets_n < N)
