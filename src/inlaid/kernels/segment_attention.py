"""Full attention inside each segment of a packed batch: an encoder's images, tiles or windows."""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from inlaid.kernels.backend import jit, next_power_of_2, tl, to_device, uses_triton
from inlaid.kernels.tiles import QUERY_TILE, base2_scale, cut_into_tiles, keys_per_block, softmax_step

# For Triton, [tiles, 3] of (first query, segment's start, segment's end).
# For PyTorch, the rows [segments, length] of the segments of each length.
SegmentPlan = Tensor | list[Tensor]


def plan_segments(lengths: np.ndarray, device: torch.device) -> SegmentPlan:
    """Plan, once for all layers, for segments that lie end to end."""
    ends = np.cumsum(lengths)
    starts = ends - lengths
    if uses_triton(device):
        owner, offset = cut_into_tiles(lengths)
        return to_device(np.stack((starts[owner] + offset, starts[owner], ends[owner]), 1).astype(np.int32), device)
    return [to_device(starts[lengths == length, None] + np.arange(length), device) for length in np.unique(lengths)]


def segment_attention(qkv: Tensor, plan: SegmentPlan) -> Tensor:
    """Contiguous [rows, 3 * heads, head_size] to [rows, heads * head_size]."""
    num_rows, num_heads, head_size = qkv.shape[0], qkv.shape[1] // 3, qkv.shape[2]
    if isinstance(plan, list) and len(plan) == 1:
        return _attend(qkv.unflatten(0, plan[0].shape))
    out = qkv.new_empty(num_rows, num_heads * head_size)
    if isinstance(plan, list):
        for rows in plan:
            out[rows.flatten()] = _attend(qkv[rows])
        return out
    # A head of 80 channels runs as 64 + 16, not padded to 128.
    main = max(16, 1 << (head_size.bit_length() - 1))
    tail = max(16, next_power_of_2(head_size - main)) if head_size > main else 0
    segment_attention_kernel[(plan.shape[0], num_heads)](
        qkv, out, plan, base2_scale(head_size), num_heads, head_size, main, tail, QUERY_TILE, keys_per_block(qkv),
        num_stages=3,
    )  # fmt: skip
    return out


def _attend(segments: Tensor) -> Tensor:
    queries, keys, values = segments.transpose(1, 2).chunk(3, 1)
    attended = F.scaled_dot_product_attention(queries, keys, values)
    return attended.transpose(1, 2).flatten(2).flatten(0, 1)


@jit()
def segment_attention_kernel(
    qkv: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    scale: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    MAIN: tl.constexpr,
    TAIL: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = HEADS * HEAD_SIZE
    tile, head = tl.program_id(0), tl.program_id(1)
    rows = (tl.load(tiles + 3 * tile) + tl.arange(0, BLOCK_QUERIES)).to(tl.int64)[:, None]
    start, end = tl.load(tiles + 3 * tile + 1), tl.load(tiles + 3 * tile + 2)
    qkv += head * HEAD_SIZE
    out += head * HEAD_SIZE

    main = tl.arange(0, MAIN)[None, :]
    q = tl.load(qkv + rows * 3 * WIDTH + main, (rows < end) & (main < HEAD_SIZE), 0.0)
    weighted = tl.zeros((BLOCK_QUERIES, MAIN), tl.float32)
    if TAIL > 0:
        tail = MAIN + tl.arange(0, TAIL)[None, :]
        q_tail = tl.load(qkv + rows * 3 * WIDTH + tail, (rows < end) & (tail < HEAD_SIZE), 0.0)
        weighted_tail = tl.zeros((BLOCK_QUERIES, TAIL), tl.float32)
    peak = tl.full((BLOCK_QUERIES,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK_QUERIES,), tl.float32)

    for first_key in range(start, end, BLOCK_KEYS):
        keys = first_key + tl.arange(0, BLOCK_KEYS)
        inside = (keys < end)[:, None]
        cells = qkv + keys.to(tl.int64)[:, None] * 3 * WIDTH + WIDTH
        k = tl.load(cells + main, inside & (main < HEAD_SIZE), 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if TAIL > 0:
            k_tail = tl.load(cells + tail, inside & (tail < HEAD_SIZE), 0.0)
            scores = tl.dot(q_tail, tl.trans(k_tail), scores, input_precision="ieee")
        scores = tl.where(keys[None, :] < end, scores * scale, float("-inf"))
        weights, decay, peak, total = softmax_step(scores, peak, total)
        v = tl.load(cells + WIDTH + main, inside & (main < HEAD_SIZE), 0.0)
        weights = weights.to(v.dtype)
        weighted = tl.dot(weights, v, weighted * decay, input_precision="ieee")
        if TAIL > 0:
            v_tail = tl.load(cells + WIDTH + tail, inside & (tail < HEAD_SIZE), 0.0)
            weighted_tail = tl.dot(weights, v_tail, weighted_tail * decay, input_precision="ieee")

    tl.store(out + rows * WIDTH + main, weighted / total[:, None], (rows < end) & (main < HEAD_SIZE))
    if TAIL > 0:
        tl.store(out + rows * WIDTH + tail, weighted_tail / total[:, None], (rows < end) & (tail < HEAD_SIZE))
