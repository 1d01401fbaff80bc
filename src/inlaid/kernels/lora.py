"""This kernel adds the adapters' term to a layer's output and applies the activation, in one pass over that output."""

from __future__ import annotations

from torch import Tensor

from inlaid.kernels.activation import GATED_ACTIVATIONS, apply_activation
from inlaid.kernels.backend import cdiv, is_hopper, jit, next_power_of_2, pdl_wait, tl
from inlaid.kernels.gemm.split_k import store_outputs

BLOCK_M = 64
BLOCK_N = 64
BLOCK_K = 16  # A slot's width is a multiple of this, so its sums have the same order wherever it lies.
NUM_WARPS = 4
NUM_STAGES = 4


def expand_and_activate(
    base: Tensor, shrunk: Tensor, lora_b: Tensor, is_unused: Tensor | None, activation: str
) -> Tensor:
    """Return `activation(base + shrunk @ lora_b.T)`. `base` is contiguous [M, N], and may be overwritten.

    `shrunk`, [M, slots * slot width], counts as zero wherever `is_unused`, [M, slots, 1], is true. Without that there
    is one slot, which every row uses.
    """
    M, N = base.shape
    out = base.new_empty(M, N // 2) if activation in GATED_ACTIVATIONS else base
    num_slots = 1 if is_unused is None else is_unused.shape[1]
    lora_expand_kernel[(cdiv(M, BLOCK_M) * cdiv(N, BLOCK_N),)](
        base,
        shrunk,
        lora_b,
        is_unused,
        out,
        M,
        N,
        lora_b.stride(0),
        activation,
        num_slots,
        next_power_of_2(num_slots),
        shrunk.shape[1] // num_slots,
        BLOCK_M,
        BLOCK_N,
        BLOCK_K,
        num_warps=NUM_WARPS,
        num_stages=NUM_STAGES,
        enable_fp_fusion=False,
        launch_pdl=is_hopper(base.device),
    )
    return out


@jit("M")
def lora_expand_kernel(
    base: tl.tensor,
    shrunk: tl.tensor,
    lora_b: tl.tensor,
    is_unused: tl.tensor,
    out: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    b_stride: tl.tensor,
    ACTIVATION: tl.constexpr,
    NUM_SLOTS: tl.constexpr,
    PADDED_NUM_SLOTS: tl.constexpr,
    SLOT_WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    tile_n = tl.program_id(0) % tl.cdiv(N, BLOCK_N)
    offsets_m = (tl.program_id(0) // tl.cdiv(N, BLOCK_N) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    offsets_n = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
    mask_m = offsets_m < M
    mask_n = offsets_n < N
    pdl_wait()
    base_tile = tl.load(base + offsets_m[:, None] * N + offsets_n[None, :], mask_m[:, None] & mask_n[None, :], 0.0)
    if is_unused is None:
        row_slots = tl.where(mask_m, 0, -1)
        first_slot = 0
        last_slot = 0
    else:
        # A prompt's rows share an adapter, so most tiles read one slot.
        slots = tl.arange(0, PADDED_NUM_SLOTS)[None, :]
        skips = tl.load(is_unused + offsets_m[:, None] * NUM_SLOTS + slots, mask_m[:, None] & (slots < NUM_SLOTS), 1)
        row_slots = tl.max(tl.where(skips, -1, slots), 1)
        first_slot = tl.min(tl.where(row_slots < 0, NUM_SLOTS, row_slots), 0)
        last_slot = tl.max(row_slots, 0)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(first_slot * (SLOT_WIDTH // BLOCK_K), (last_slot + 1) * (SLOT_WIDTH // BLOCK_K)):
        offsets_k = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        # Multiplying by a mask wouldn't do: another request's adapter may overflow on this row, and inf * 0 is NaN.
        is_own = (row_slots == step // (SLOT_WIDTH // BLOCK_K))[:, None]
        a = tl.load(shrunk + offsets_m[:, None] * (NUM_SLOTS * SLOT_WIDTH) + offsets_k, is_own, 0.0)
        b = tl.load(lora_b + offsets_n.to(tl.int64)[:, None] * b_stride + offsets_k, mask_n[:, None], 0.0)
        acc = tl.dot(a, tl.trans(b), acc, input_precision="ieee")
    y = apply_activation(acc + base_tile.to(tl.float32), ACTIVATION)
    store_outputs(out, y, offsets_m, mask_m, tile_n, N, BLOCK_N)
